"""The columns that a config asks for, from data files and the side tables joined to them."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TypeVar

import numpy as np
import pyarrow as pa

from recpatch.config.features import HistoryFeature
from recpatch.config.files import find_files
from recpatch.config.schema import Config
from recpatch.config.section import KeyPath
from recpatch.data.bad_value import BadValue
from recpatch.data.csv_file import CsvFile
from recpatch.data.data_file import DataFile
from recpatch.data.ids import MISSING, id_codes
from recpatch.data.parquet_file import ParquetFile
from recpatch.errors import UserError, suggest

T = TypeVar("T")


def open_files(root: str, pattern: str) -> list[DataFile]:
    return [_open_file(path) for path in find_files(root, pattern)]


def _open_file(path: Path) -> DataFile:
    try:
        with path.open("rb") as file:
            is_parquet = file.read(4) == b"PAR1" or path.suffix.lower() == ".parquet"
    except OSError as error:
        raise UserError(f"{path}: {error.strerror}") from None
    return ParquetFile(path) if is_parquet else CsvFile(path)


def wanted_columns(config: Config) -> dict[str, KeyPath]:
    """Each column that training reads, and the key of the config that asks for it."""
    wanted: dict[str, KeyPath] = {}
    for name, feature in config.features.items():
        if not isinstance(feature, HistoryFeature):
            wanted.setdefault(feature.column, ("features", name, "column"))
    for name, task in config.labelled_tasks.items():
        wanted.setdefault(task.column, ("tasks", name, "column"))
    for name, column in config.grouped_tasks.items():
        wanted.setdefault(column, ("tasks", name, "group_by"))
    for key, column in config.data.history or ():
        if column:
            wanted.setdefault(column, ("data", "history", key))
    for index, join in enumerate(config.data.join):
        wanted.setdefault(join.key, ("data", "join", index, "key"))
    return wanted


@dataclass
class Chunk:
    """Some consecutive rows, with their joined columns."""

    columns: dict[str, pa.Array]
    # For each column, where a person finds the value that it has in a row.
    locators: dict[str, Callable[[int], str]]

    def read(self, name: str, convert: Callable[[pa.Array], T]) -> T:
        with self._explained(name):
            column = self.columns[name]
            is_coded = pa.types.is_dictionary(column.type)
            return convert(column.dictionary_decode() if is_coded else column)

    @contextmanager
    def _explained(self, name: str) -> Iterator[None]:
        try:
            yield
        except BadValue as bad:
            bad.column = name
            raise UserError(f"{self.locators[name](bad.row)}, {bad.describe()}") from None


class SideTable:
    """Held in memory. A row whose key it lacks gets missing values."""

    def __init__(self, config: Config, index: int, wanted: dict[str, KeyPath]) -> None:
        join = config.data.join[index]
        self.key, self.files = join.key, open_files(config.data.root, join.path)
        self.available = self.files[0].column_names()
        self.columns = [name for name in wanted if name in self.available and name != join.key]
        for file in self.files:
            _require(
                config, file, dict.fromkeys([join.key, *self.columns], ("data", "join", index))
            )

    def extend(self, chunk: Chunk) -> None:
        table, codes, order, _ = self._contents
        wanted = chunk.read(self.key, id_codes)
        found = np.searchsorted(codes, wanted).clip(max=len(codes) - 1)
        absent = codes[found] != wanted
        rows, locate_key = pa.array(order[found], mask=absent), chunk.locators[self.key]

        def locate(row: int) -> str:
            if absent[row]:
                return f"{locate_key(row)}, whose {self.key} is not in {self.files[0].path}"
            return self._locate(rows[row].as_py(), self._contents[3])

        for name in self.columns:
            chunk.columns[name], chunk.locators[name] = table[name].take(rows), locate

    @cached_property
    def _contents(self) -> tuple[dict[str, pa.Array], np.ndarray, np.ndarray, list[int]]:
        names = [self.key, *self.columns]
        batches = [list(file.read(names)) for file in self.files]
        sizes = [sum(map(len, of_file)) for of_file in batches]
        if not any(sizes):
            raise UserError(f"{self.files[0].path}: the side table has no rows")
        tables = [pa.Table.from_batches(of_file) for of_file in batches if of_file]
        whole = pa.concat_tables(tables, promote_options="permissive")
        table = {name: whole[name].combine_chunks() for name in names}
        keys = Chunk(table, {self.key: lambda row: self._locate(row, sizes)})
        codes = keys.read(self.key, id_codes)
        order = np.argsort(codes, kind="stable")
        order = order[codes[order] != MISSING]
        if not len(order):
            raise UserError(f"{self.files[0].path}: the join key {self.key!r} is always empty")
        for repeat in np.flatnonzero(np.diff(codes[order]) == 0)[:1]:
            first, second = order[repeat], order[repeat + 1]
            raise UserError(
                f"{self._locate(second, sizes)}, column {self.key!r}: the join key "
                f"{table[self.key][second].as_py()!r} is already at {self._locate(first, sizes)}"
            )
        return table, codes[order], order, sizes

    def _locate(self, row: int, sizes: list[int]) -> str:
        index = int(np.searchsorted(np.cumsum(sizes), row, side="right"))
        return self.files[index].locate(int(row) - sum(sizes[:index]))


class Source:
    def __init__(self, config: Config) -> None:
        data = config.data
        self.files = {name: open_files(data.root, path) for name, path in data.paths().items()}
        wanted = wanted_columns(config)
        self._config = config
        self.side_tables = [SideTable(config, index, wanted) for index in range(len(data.join))]
        # A later join's key may come from an earlier side table, but never the other way round.
        keys: set[str] = set()
        for side in self.side_tables:
            keys.add(side.key)
            side.columns = [name for name in side.columns if name not in keys]
        joined = {name for side in self.side_tables for name in side.columns}
        self._own_columns = {name: why for name, why in wanted.items() if name not in joined}

    def check_columns(self, file: DataFile) -> None:
        """Reads no more than the header."""
        elsewhere = [name for side in self.side_tables for name in side.available]
        _require(self._config, file, self._own_columns, elsewhere)
        homes = dict.fromkeys(file.column_names(), file.path)
        for side in self.side_tables:
            for name in side.columns:
                if name in homes:
                    raise UserError(
                        f"column {name!r} is in both {homes[name]} and {side.files[0].path}; "
                        "rename it in one of them"
                    )
                homes[name] = side.files[0].path

    def chunks(self, file: DataFile) -> Iterator[Chunk]:
        self.check_columns(file)
        start = 0
        for batch in file.read(list(self._own_columns)):
            if not len(batch):
                continue

            def locate(row: int, start: int = start) -> str:
                return file.locate(start + row)

            names = batch.schema.names
            chunk = Chunk({name: batch[name] for name in names}, dict.fromkeys(names, locate))
            for side in self.side_tables:
                side.extend(chunk)
            yield chunk
            start += len(batch)


def _require(
    config: Config, file: DataFile, wanted: dict[str, KeyPath], elsewhere: list[str] | None = None
) -> None:
    names = file.column_names()
    if not names:
        raise UserError(f"{file.path} is empty")
    for name, key in wanted.items():
        if name not in names:
            hint = suggest(name, [*names, *(other for other in elsewhere or [] if other != name)])
            raise config.mistake(key, f"{file.path} has no column {name!r}; {hint}")
        if names.count(name) > 1:
            raise UserError(f"{file.path} has more than one column {name!r}")
