"""The columns that a config asks for, from data files and the side tables joined to them."""

from collections.abc import Iterator
from functools import cache

from recpatch.config.schema.base import KeyPath
from recpatch.config.schema.features import BucketFeature, HistoryFeature, IdFeature, NumberFeature
from recpatch.config.schema.models import TwoTowerConfig
from recpatch.config.schema.root import Config
from recpatch.data.io.base import Block, ColumnRequest, DataFile, FileSplit
from recpatch.data.io.chunk import Chunk
from recpatch.data.io.csv_file import CsvFile
from recpatch.data.io.detect_format import open_file, require_columns
from recpatch.data.io.side_table_file import SideTableFile
from recpatch.errors import UserError
from recpatch.utils.filesystem import FileInfo, find_files


def columns_used(config: Config) -> Iterator[tuple[str | None, KeyPath, bool]]:
    """Each column that training reads, the key that asks for it, and whether it is one number."""
    for name, feature in config.features.items():
        if isinstance(feature, IdFeature):
            for column in feature.cross or [feature.column]:
                yield column, ("features", name, "cross" if feature.cross else "column"), False
            yield (
                feature.weights,
                ("features", name, "weights"),
                not (feature.separator or feature.is_list),
            )
        elif not isinstance(feature, HistoryFeature):
            is_number = isinstance(feature, NumberFeature) and (
                not feature.length or (feature.separator or ",") not in ", "
            )
            yield (
                feature.column,
                ("features", name, "column"),
                is_number or isinstance(feature, BucketFeature),
            )
    data = config.data
    for name, task in config.labelled_tasks.items() if not data.negatives else ():
        yield task.column, ("tasks", name, "column"), getattr(task, "positive", None) is None
    for name, column in config.grouped_tasks.items():
        yield column, ("tasks", name, "group_by"), False
    for key, column in data.history or ():
        yield column, ("data", "history", key), False
    yield data.split.column, ("data", "split", "column"), False
    yield data.sample_weight, ("data", "sample_weight"), True
    for index, join in enumerate(data.join):
        yield join.key, ("data", "join", index, "key"), False


def wanted_columns(config: Config) -> ColumnRequest:
    uses = [(column, is_number) for column, _, is_number in columns_used(config) if column]
    return ColumnRequest(
        list(dict(uses)), frozenset(column for column, is_number in uses if is_number)
    )


def open_side_tables(config: Config) -> list[SideTableFile]:
    wanted, joined_by = wanted_columns(config), set()
    sides = [
        SideTableFile(config, join, ("data", "join", n), wanted)
        for n, join in enumerate(config.data.join)
    ]
    # A later join's key may come from an earlier side table, but never the other way round.
    for side in sides:
        joined_by.add(side.key)
        side.columns = [name for name in side.columns if name not in joined_by]
    return sides


class DataSource:
    def __init__(self, config: Config) -> None:
        self.config, data, wanted = config, config.data, wanted_columns(config)
        keys = {column: key for column, key, _ in reversed(list(columns_used(config)))}
        self.files = {name: find_files(data.root, path) for name, path in data.paths().items()}
        self.open = cache(lambda found: open_file(found, data, wanted))
        self.side_tables = open_side_tables(config)
        joined = {name for side in self.side_tables for name in side.columns}
        self._own_columns = {name: keys[name] for name in wanted.names if name not in joined}

    def first_files(self) -> list[DataFile]:
        """Of each set and each side table, with their columns checked."""
        firsts = []
        for files in self.files.values():
            first = next((file for file in map(self.open, files) if file.column_names()), None)
            if first is None:
                raise UserError(f"{files[0].name} is empty")
            self._check_columns(first)
            firsts.append(first)
        return [*firsts, *(side.files[0] for side in self.side_tables)]

    def missing_words(self) -> dict[str, list[str]]:
        """For each column that comes from delimited text, as its first file has it."""
        files = [file for file in self.first_files()[::-1] if isinstance(file, CsvFile)]
        return {
            n: file.missing_words(n) for file in files for n in file.wanted.names if file.matches(n)
        }

    def completed_config(self) -> Config:
        """With what only the files say: which columns hold lists, and what goes with an item."""
        config, files = self.config, self.first_files()
        features, data = dict(config.features), config.data
        for name, feature in config.id_features.items():
            is_list = any(
                match in file.list_columns()
                for file in files
                for match in file.matches(feature.column)
            )
            if (
                is_list
                and isinstance(feature, IdFeature)
                and not (feature.cross or feature.separator)
            ):
                features[name] = feature.model_copy(update={"is_list": True})
        model = config.model
        if data.negatives:
            of_item = self._going_with(data.negatives.item, data.negatives.features)
            data = data.model_copy(
                update={"negatives": data.negatives.model_copy(update={"features": of_item})}
            )
        if config.retrieval and isinstance(model, TwoTowerConfig):
            # In the query's tower they would give the answer away.
            of_item = self._going_with(config.retrieval.item, model.item_features)
            model = model.model_copy(update={"item_features": of_item})
        return config.model_copy(
            update={"features": features, "data": data, "model": model}
        ).rechecked()

    def _going_with(self, item: str, named: list[str]) -> list[str]:
        """The named features, and those that read the item's column or what is joined on it."""
        columns = {self.config.id_features[item].column}
        for side in self.side_tables:
            columns |= set(side.columns) if side.key in columns else set()
        features = self.config.features.items()
        reading = [
            n
            for n, f in features
            if columns & set(getattr(f, "cross", None) or [getattr(f, "column", None)])
        ]
        return sorted({*named, *reading})

    def blocks(self, found: FileInfo, piece: FileSplit) -> Iterator[Block]:
        file = self.open(found)
        if file.column_names():
            file.may_lack_columns = True
            require_columns(self.config, file, self._own_columns)
            yield from file.read(list(self._own_columns), piece)

    def joined(self, chunk: Chunk) -> Chunk:
        for side in self.side_tables:
            side.extend(chunk)
        return chunk

    def _check_columns(self, file: DataFile) -> None:
        elsewhere = [name for side in self.side_tables for name in side.files[0].column_names()]
        require_columns(self.config, file, self._own_columns, elsewhere)
        homes: dict[str, str] = {}
        for side in self.side_tables:
            for name in side.columns:
                if other := homes.get(name) or (file.matches(name) and file.name):
                    raise UserError(
                        f"column {name!r} is in both {other} and {side.name}; rename it in one"
                    )
                homes[name] = side.name
