"""One loaded bundle, which answers several requests at a time."""

from itertools import islice
from pathlib import Path
from typing import Any

import pyarrow as pa
from pydantic_core import to_json

from recpatch.bundle.api import Bundle
from recpatch.bundle.loading import read_bundle
from recpatch.serving.grouping import RequestGrouper, merge
from recpatch.serving.metrics import Metrics
from recpatch.serving.request import PredictRequest


class ServedModel:
    def __init__(self, path: Path, allow_code: bool, metrics: Metrics) -> None:
        # `cp` writes into the old files, which would change or crash a model that maps them.
        self.manifest, scorer = read_bundle(path, allow_code, copy=True)
        self.bundle = Bundle(scorer)
        self.output_schema: pa.Schema = self.bundle.predict([]).schema
        self._grouper = RequestGrouper(scorer.config)
        self._metrics = metrics

    def answer(self, requests: list[PredictRequest]) -> list[bytes | Exception]:
        """Return each request's JSON, or the error that it causes on its own."""
        answers: dict[int, bytes | Exception] = {}
        for positions in self._grouper.group(requests):
            group = [requests[position] for position in positions]
            answers.update(zip(positions, self._answer_group(group), strict=True))
        return [answers[position] for position in range(len(requests))]

    def _answer_group(self, requests: list[PredictRequest]) -> list[bytes | Exception]:
        """Halve a group that fails, until the bad requests are alone."""
        rows, options = merge(requests)
        try:
            predicted = iter(self.bundle.predict(rows, **options).to_pylist())
            answers: list[bytes | Exception] = [
                _as_json(list(islice(predicted, len(request.rows)))) for request in requests
            ]
        except Exception as error:
            if len(requests) == 1:
                return [error]
        else:
            self._metrics.batch_rows.observe(len(rows))
            return answers
        middle = len(requests) // 2
        return self._answer_group(requests[:middle]) + self._answer_group(requests[middle:])


def _as_json(rows: list[dict[str, Any]]) -> bytes:
    return to_json({"rows": rows}, inf_nan_mode="null", bytes_mode="hex")
