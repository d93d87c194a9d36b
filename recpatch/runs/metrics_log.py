"""`metrics.jsonl`, and the same numbers for TensorBoard."""

import json
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from torch.utils.tensorboard import SummaryWriter

from recpatch.runs.run_folder import finite
from recpatch.utils.atomic_io import atomic_write_text

Record = dict[str, Any]


class MetricsLog:
    def __init__(self, folder: Path, still_holds: Callable[[Record], bool]) -> None:
        """Earlier records go unless they still hold, since those steps will be taken again."""
        kept, path = list(filter(still_holds, read_records(folder))), folder / "metrics.jsonl"
        atomic_write_text(path, "".join(map(_line, kept)))
        self._file = path.open("a", encoding="utf-8")
        shutil.rmtree(folder / "tensorboard", ignore_errors=True)
        self._board = SummaryWriter(str(folder / "tensorboard"))
        for record in kept:
            self._plot(record)

    def add(self, record: Record) -> None:
        self._file.write(_line(record))
        self._file.flush()
        self._plot(record)

    def fsync(self) -> None:
        """Before a checkpoint, which must not outlive the records that led to it."""
        os.fsync(self._file.fileno())

    def close(self) -> None:
        # On a full disk, the error that is on its way already says more.
        for output in (self._file, self._board):
            with suppress(OSError):
                output.close()

    def _plot(self, record: Record) -> None:
        for name, value in scalars(record):
            if name not in ("step", "elapsed_s"):
                self._board.add_scalar(f"{record['split']}/{name}", value, record["step"])


def read_records(folder: Path) -> Iterator[Record]:
    path = folder / "metrics.jsonl"
    for line in path.read_bytes().splitlines() if path.exists() else ():
        try:
            yield json.loads(line)
        except ValueError:  # A kill cut it short.
            continue


def scalars(record: Record, prefix: str = "") -> Iterator[tuple[str, float]]:
    for key, value in record.items():
        if isinstance(value, dict | list):
            parts = value if isinstance(value, dict) else {str(n): v for n, v in enumerate(value)}
            yield from scalars(parts, f"{prefix}{key}/")
        elif isinstance(value, int | float):
            yield prefix + key, value


def _line(record: Record) -> str:
    return json.dumps(finite(record)) + "\n"
