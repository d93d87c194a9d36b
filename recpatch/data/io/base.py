"""What every kind of data file offers."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from urllib.parse import unquote

import pyarrow as pa

from recpatch.config.schema.data import Files
from recpatch.utils.filesystem import FileInfo

# Where a person finds the row with this number.
Locator = Callable[[int], str]
# A part of a file that can be read by itself, in the file's own units. None is all of it.
FileSplit = tuple[int, int] | None
PIECE_BYTES = 2**24


@dataclass(frozen=True)
class ColumnRequest:
    """The columns that a config asks for, which help to tell how a file is laid out."""

    names: list[str]
    numeric: frozenset[str] = frozenset()


@dataclass
class Block:
    columns: dict[str, pa.Array]
    locate: Locator
    # Each describes a row that could not be taken apart, and is not among the columns.
    bad_rows: list[Callable[[], str]] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def __len__(self) -> int:
        return len(next(iter(self.columns.values())))


class Misaligned(Exception):
    """A piece starts or ends inside a quoted value, so the file must be read as a whole."""


def folded(name: str) -> str:
    return name.strip().casefold()


def plain(column: pa.Array) -> pa.Array:
    """In a type that Arrow's functions take."""
    if isinstance(column.type, pa.BaseExtensionType):
        if column.type.extension_name == "arrow.uuid":
            return pa.array([uuid and str(uuid) for uuid in column.to_pylist()], pa.string())
        return column.storage
    return column.cast(pa.string()) if pa.types.is_string_view(column.type) else column


class DataFile(ABC):
    # Set once another file of the same set has shown that the wanted columns exist.
    may_lack_columns = False

    def __init__(self, found: FileInfo, options: Files, wanted: ColumnRequest) -> None:
        self.found, self.name, self.options, self.wanted = found, found.name, options, wanted

    @abstractmethod
    def stored_names(self) -> list[str]:
        """The columns that are in the file itself. None at all if it is empty."""

    @abstractmethod
    def read_stored(self, names: dict[str, str], piece: FileSplit) -> Iterator[Block]:
        """The rows in order, in blocks. `names` maps the wanted ones to the stored ones."""

    @abstractmethod
    def pieces(self) -> list[FileSplit]: ...

    @abstractmethod
    def describe(self) -> str:
        """What was detected."""

    def list_columns(self) -> list[str]:
        return []

    def column_names(self) -> list[str]:
        stored = self.stored_names()
        return stored and [*stored, *(key for key in self._partitions() if key not in stored)]

    def matches(self, name: str) -> list[str]:
        """Another letter case will do, and spaces around a name, unless the exact one is there."""
        names = self.column_names()
        return [n for n in names if n == name] or [n for n in names if folded(n) == folded(name)]

    def read(self, names: list[str], piece: FileSplit = None) -> Iterator[Block]:
        found, stored = {name: self.matches(name)[0] for name in names}, self.stored_names()
        inside = {name: match for name, match in found.items() if match in stored}
        for block in self.read_stored(inside or {"": stored[0]}, piece):
            for name in set(found) - set(inside):
                value = pa.scalar(self._partitions()[found[name]], pa.string())
                block.columns[name] = pa.repeat(value, len(block))
            yield block

    def _partitions(self) -> dict[str, str | None]:
        """Hive's folders, such as `day=2024-01-31`."""
        pairs = [part.split("=", 1) for part in self.name.split("/")[:-1] if "=" in part]
        return {
            unquote(k): None if v == "__HIVE_DEFAULT_PARTITION__" else unquote(v) for k, v in pairs
        }
