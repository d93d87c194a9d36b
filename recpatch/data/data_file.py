"""What every kind of data file offers."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from pathlib import Path

import pyarrow as pa


class DataFile(ABC):
    def __init__(self, path: Path) -> None:
        self.path = path

    @abstractmethod
    def column_names(self) -> list[str]: ...

    @abstractmethod
    def read(self, columns: list[str]) -> Iterator[pa.RecordBatch]:
        """The rows in order, a bounded number at a time."""

    def locate(self, row: int) -> str:
        """Where a person finds the row with this 0-based number."""
        return f"{self.path}, row {row + 1}"
