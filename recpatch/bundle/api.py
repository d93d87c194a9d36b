"""`recpatch.load`."""

import os
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from safetensors import SafetensorError

from recpatch.bundle.input_conversion import InputConverter
from recpatch.bundle.manifest import Manifest
from recpatch.bundle.onnx_graph import feeds
from recpatch.bundle.scorer import Scorer
from recpatch.config.schema.models import OwnModelConfig
from recpatch.data.batch import collate
from recpatch.data.rows import Rows
from recpatch.errors import UserError
from recpatch.tasks.predictions import PredictionColumns


def load(path: str | os.PathLike[str], *, allow_code: bool = False) -> "Bundle":
    """Open what `recpatch export` wrote. A user's own model is imported only with `allow_code`."""
    folder = Path(path)
    manifest = Manifest.load(folder)
    if isinstance(manifest.config.model, OwnModelConfig) and not allow_code:
        raise UserError(
            f"{folder} would import and run {manifest.config.model.type}; "
            "if you trust it, pass allow_code=True"
        )
    try:
        return Bundle(Scorer(folder, manifest))
    except (OSError, SafetensorError, pa.ArrowException, LookupError, RuntimeError) as error:
        raise UserError(f"{folder} is damaged, or does not fit its model: {error}") from None


class Bundle:
    """Its methods take an Arrow table, a pandas DataFrame, a list of dicts or a dict of lists."""

    def __init__(self, scorer: Scorer) -> None:
        self._scorer, self._columns = scorer, PredictionColumns(scorer.encoder)
        self._given = InputConverter(scorer.config, scorer.new_rows)

    @property
    def columns(self) -> list[str]:
        """Those that an input needs."""
        return self._scorer.new_rows.columns(lambda column: False)[1]

    @torch.inference_mode()
    def predict(self, table: Any, *, k: int | None = None) -> pa.Table:
        """A row for each row, and a column for each task. For retrieval, the best `k` items."""
        scorer, k = self._scorer, self._columns.checked(k)
        found = [
            scorer.objective.predict(scorer.inputs(batch), batch, k)
            for batch in scorer.batches(self._encode(table))
        ]
        return pa.table(self._columns.of(torch.cat(found).numpy() if found else None, k))

    def onnx_inputs(self, table: Any) -> dict[str, np.ndarray]:
        """The same rows as `model.onnx` takes them."""
        rows = self._encode(table)
        if self._scorer.config.retrieval or not len(rows):
            raise UserError("model.onnx is for ranking models, and takes at least one row")
        return feeds(self._scorer, collate(self._scorer.config, rows, len(rows), len(rows), False))

    def _encode(self, table: Any) -> Rows:
        try:
            return self._scorer.new_rows.encode_clean(self._given.as_chunk(table))
        except (pa.ArrowException, UnicodeError) as error:
            raise UserError(f"the table holds a value that cannot be read: {error}") from None
