"""`recpatch.load`, and the `Bundle` that it returns."""

import os
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from safetensors import SafetensorError

from recpatch.bundle.input_conversion import InputConverter
from recpatch.bundle.manifest import Manifest
from recpatch.bundle.onnx_graph import onnx_feeds
from recpatch.bundle.scorer import Scorer
from recpatch.data.collate import collate
from recpatch.data.rows import Rows
from recpatch.errors import UserError
from recpatch.tasks.predictions import PredictionColumns


def load(path: str | os.PathLike[str], *, allow_code: bool = False) -> "Bundle":
    """Open a bundle, which needs neither TorchRec nor FBGEMM.

    Args:
        path: The folder that `recpatch export` wrote.
        allow_code: Import the model, feature and task types of your own that the bundle names.

    Returns:
        The bundle. Its tables stay on disk, and are read as they are needed.

    Raises:
        UserError: The folder is not a bundle, is damaged, or names code that is not allowed.
    """
    folder = Path(path)
    manifest = Manifest.load(folder, allow_code)
    try:
        return Bundle(Scorer(folder, manifest))
    except (OSError, SafetensorError, pa.ArrowException, LookupError, RuntimeError) as error:
        raise UserError(f"{folder} is damaged, or does not fit its model: {error}") from None


class Bundle:
    """An exported model, which takes raw rows."""

    def __init__(self, scorer: Scorer) -> None:
        self._scorer = scorer
        self._converter = InputConverter(scorer.config, scorer.inference_encoder)
        self._prediction_columns = PredictionColumns(scorer.encoder)

    @property
    def columns(self) -> list[str]:
        """The columns that an input needs."""
        return self._scorer.inference_encoder.required_columns

    @torch.inference_mode()
    def predict(self, table: Any, *, k: int | None = None) -> pa.Table:
        """Predict each row.

        Args:
            table: An Arrow table, a pandas DataFrame, a list of dicts or a dict of lists.
            k: For a retrieval task, the number of items to find. By default the task's largest.

        Returns:
            One row for each input row, in order, with a column named after each task. A
            retrieval task's holds the best items, and `TASK_scores` their scores.

        Raises:
            UserError: A column is missing, or a value cannot be read. The message names it.
        """
        scorer, columns = self._scorer, self._prediction_columns
        k = columns.resolve_k(k)
        predictions = [
            scorer.objective.predict(outputs, batch, k).numpy()
            for batch, outputs in scorer.score(self._encode(table))
        ]
        values = np.concatenate(predictions) if predictions else np.empty((0, columns.width(k)))
        return pa.table(columns.to_arrow(values, k))

    def onnx_inputs(self, table: Any) -> dict[str, np.ndarray]:
        """Encode rows for the bundle's `model.onnx`.

        Args:
            table: At least one row, in any form that `predict` takes.

        Returns:
            The arrays to pass to onnxruntime's `run`, by input name.

        Raises:
            UserError: As for `predict`, or the model is one for retrieval.
        """
        config, rows = self._scorer.config, self._encode(table)
        if config.retrieval or not len(rows):
            raise UserError("model.onnx is for ranking models, and takes at least one row")
        return onnx_feeds(self._scorer, collate(config, rows, len(rows), len(rows), training=False))

    def _encode(self, table: Any) -> Rows:
        try:
            return self._scorer.inference_encoder.encode_clean(self._converter.as_chunk(table))
        except (pa.ArrowException, UnicodeError) as error:
            raise UserError(f"the table holds a value that cannot be read: {error}") from None
