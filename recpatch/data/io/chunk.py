"""Some consecutive rows, with their joined columns and where each value came from."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import TypeVar

import numpy as np
import pyarrow as pa

from recpatch.data.columns.validation import BadValue
from recpatch.data.io.base import Block, Locator, plain
from recpatch.errors import UserError

T = TypeVar("T")
_SHORT = 512


class BadRows(UserError):
    """The message is about the first of them."""

    def __init__(self, rows: np.ndarray, describe: Callable[[], str]) -> None:
        super().__init__()
        self.rows, self.describe = rows, describe

    def __str__(self) -> str:
        return self.describe()


@dataclass
class Chunk:
    columns: dict[str, pa.Array]
    locators: dict[str, Locator]
    # For each side table, how many of the rows found their key in it.
    matches: dict[str, int] = field(default_factory=dict)

    @classmethod
    def of(cls, block: Block) -> "Chunk":
        return cls(dict(block.columns), dict.fromkeys(block.columns, block.locate))

    @classmethod
    def in_memory(cls, name: str, table: pa.Table) -> "Chunk":
        columns = {key: plain(table[key].combine_chunks()) for key in table.column_names}
        return cls(columns, dict.fromkeys(columns, lambda row: f"{name}, row {row + 1}"))

    def __len__(self) -> int:
        return len(next(iter(self.columns.values())))

    def read(self, name: str, convert: Callable[[pa.Array], T]) -> T:
        column = self.columns[name]
        try:
            return convert(
                column.dictionary_decode() if pa.types.is_dictionary(column.type) else column
            )
        except BadValue as error:
            bad, error.column = error, name
            raise BadRows(
                bad.rows, lambda: f"{self.locators[name](int(bad.rows[0]))}, {bad.describe()}"
            ) from None

    def read_together(
        self, names: Iterable[str], convert: Callable[[pa.Array], np.ndarray]
    ) -> dict[str, np.ndarray]:
        """Short columns of one type in one call. What fails is left for `read`, to be located."""
        by_type: dict[pa.DataType, list[str]] = {}
        for name in dict.fromkeys(names) if len(self) <= _SHORT else ():
            by_type.setdefault(self.columns[name].type, []).append(name)
        found: dict[str, np.ndarray] = {}
        for kind, alike in by_type.items():
            if not pa.types.is_dictionary(kind):
                with suppress(BadValue):
                    values = convert(pa.concat_arrays([self.columns[name] for name in alike]))
                    found.update(zip(alike, values.reshape(len(alike), len(self)), strict=True))
        return found

    def without(self, rows: np.ndarray) -> "Chunk":
        return self.take(np.delete(np.arange(len(self)), rows))

    def take(self, kept: np.ndarray) -> "Chunk":
        def moved(locate: Locator) -> Locator:
            return lambda row: locate(int(kept[row]))

        columns = {name: column.take(kept) for name, column in self.columns.items()}
        return Chunk(columns, {name: moved(locate) for name, locate in self.locators.items()})
