"""A task type: predict several quantiles of a number, with the pinball loss."""

import pyarrow as pa
import torch
from pydantic import Field

import recpatch


class Quantiles(recpatch.PointwiseTask):
    percents: list[int] = Field(default=[10, 50, 90], min_length=2)

    @property
    def output_shape(self):
        return (len(self.percents),)

    def column_keys(self):
        return {"column": "number"}

    def parse_labels(self, columns):
        return columns.numbers(self.column)

    def output_scaling(self, label_mean, label_std):
        return label_mean, label_std

    def compute_loss(self, outputs, labels, spec):
        return self._pinball(outputs, labels) / spec.std

    def row_metrics(self, outputs, labels):
        is_covered = (outputs[:, 0] <= labels) & (labels <= outputs[:, -1])
        return {"pinball": self._pinball(outputs, labels), "coverage": is_covered}

    def metric_directions(self):
        return {"pinball": "min"}

    def prediction_columns(self, name, predictions):
        return {f"{name}_p{p}": pa.array(predictions[:, i]) for i, p in enumerate(self.percents)}

    def _pinball(self, outputs, labels):
        quantiles = outputs.new_tensor(self.percents) / 100
        errors = labels[:, None] - outputs
        return torch.maximum(quantiles * errors, (quantiles - 1) * errors).mean(dim=1)
