"""The columns of the items' tables, features or not, which `where` and `max_per` name.

Values are compared as ids are, so only their codes are kept.
"""

import logging
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache, partial
from typing import Any, NamedTuple, Self

import numpy as np
import pyarrow as pa

from recpatch.data.batch import Cap
from recpatch.errors import UserError, suggest
from recpatch.features.encoder import Encoder
from recpatch.read.ids import MISSING, codes_as_text, id_codes
from recpatch.read.join import SideTable, SideTableFile
from recpatch.read.lists import is_list, read_lists
from recpatch.read.raw_rows import RawRows
from recpatch.read.table import folded
from recpatch.read.values import BadValue

log = logging.getLogger(__name__)

# The keys of the stored arrays. The first holds the columns' names, and the others get a number.
_NAMES, _CODES, _OWNERS = "item_columns", "item_codes/", "item_owners/"
_REMEMBERED_FILTERS = 32
_SPELLINGS = ["true", "1"], ["false", "0"]
# A file may give 9.5 as 9.50, with up to so many zeros.
_MOST_ZEROS = 6


class Column(NamedTuple):
    # One for each item of the catalogue, unless the column has lists.
    codes: np.ndarray
    # For lists: the position of each code's item.
    owners: np.ndarray | None = None


@dataclass(frozen=True)
class ItemColumns:
    item_count: int
    # None in a bundle of a release that did not store them.
    columns: dict[str, Column] | None

    @classmethod
    def read(cls, encoder: Encoder, tables: Sequence[SideTableFile]) -> Self:
        """Join the tables that the item leads to. Of two values, the earlier table's holds."""
        layout, catalogue = encoder.layout, encoder.catalogue
        if not layout.retrieval or layout.features[catalogue.item].is_cross:
            return cls(len(catalogue), {})
        key = layout.sparse_features[catalogue.item].column
        items = RawRows.in_memory("the items", pa.table({key: codes_as_text(catalogue.codes)}))
        spellings, found_by_item = {folded(key): key}, {key}
        for table in tables:
            if found_by_item.issuperset(table.key_columns):
                found_by_item.update(table.columns)
                _with_all_columns(table, spellings).extend(items)

        separators = {
            feature.column: getattr(feature, "separator", None)
            for feature in layout.sparse_features.values()
            if not feature.is_cross
        }
        columns = {
            name: _column(items, name, separators.get(name))
            for name, values in items.columns.items()
            if name != key and _can_be_compared(values.type)
        }
        return cls(len(catalogue), columns)

    @classmethod
    def from_arrays(cls, item_count: int, arrays: Mapping[str, np.ndarray]) -> Self:
        if _NAMES not in arrays:
            return cls(item_count, None)
        names = arrays[_NAMES].tobytes().decode().split("\0")[:-1]
        columns = {
            name: Column(arrays[f"{_CODES}{number}"], arrays.get(f"{_OWNERS}{number}"))
            for number, name in enumerate(names)
        }
        return cls(item_count, columns)

    def to_arrays(self) -> dict[str, np.ndarray]:
        assert self.columns is not None
        names = "".join(name.replace("\0", "") + "\0" for name in self.columns)
        arrays = {_NAMES: np.frombuffer(names.encode(), np.uint8)}
        for number, (codes, owners) in enumerate(self.columns.values()):
            arrays[f"{_CODES}{number}"] = codes
            if owners is not None:
                arrays[f"{_OWNERS}{number}"] = owners
        return arrays

    def matching(self, where: Any) -> np.ndarray:
        """Flag the items that have, in each of the columns, one of its values."""
        is_kept = np.ones(self.item_count, bool)
        for name, _, values in self._named("where", where, '{"category": ["bags", "shoes"]}'):
            codes, is_truth = _codes_to_match(name, values)
            is_kept &= self._remembered_flags(name, codes.tobytes(), is_truth)
        return is_kept

    @cached_property
    def _remembered_flags(self) -> Callable[[str, bytes, bool], np.ndarray]:
        """A shop's pages ask for the same few values, and each takes a pass over all items."""
        return lru_cache(_REMEMBERED_FILTERS)(self._flags)

    def _flags(self, name: str, codes: bytes, is_truth: bool) -> np.ndarray:
        assert self.columns is not None
        column, wanted = self.columns[name], np.frombuffer(codes, np.int64)
        spellings = np.array([id_codes(pa.array(texts)) for texts in _SPELLINGS])
        named = spellings[np.isin(spellings, wanted).any(axis=1)]
        if len(named) and np.isin(column.codes, np.append(spellings, MISSING)).all():
            wanted = named
        elif is_truth:  # It would find nothing among "yes" and "no", and nobody would know why.
            problem = "has values other than true and false; name one of those"
            raise UserError(f"where: {name!r} {problem}")
        matches = np.isin(column.codes, wanted)
        if column.owners is None:
            return matches
        return np.bincount(column.owners[matches], minlength=self.item_count) > 0

    def caps(self, max_per: Any) -> tuple[Cap, ...]:
        caps = []
        for name, column, most in self._named("max_per", max_per, '{"brand": 2}'):
            if isinstance(most, bool) or not isinstance(most, int | np.integer) or most < 1:
                raise UserError(f"max_per: {name!r} takes a whole number from 1, not {most!r:.60}")
            if column.owners is not None:
                raise UserError(f"max_per: {name!r} has lists, and must have one value an item")
            caps.append(Cap(column.codes, min(int(most), self.item_count)))
        return tuple(caps)

    def _named(self, option: str, given: Any, example: str) -> list[tuple[str, Column, Any]]:
        if not isinstance(given, Mapping) or not all(isinstance(name, str) for name in given):
            raise UserError(f"{option} takes a dict such as {example}, not {given!r:.60}")
        if self.columns is None:
            raise UserError(
                f"{option} needs the items' columns, which this bundle lacks; export the run again"
            )
        if not self.columns:
            raise UserError(
                f"{option} needs a table of the items' columns, and this model has none; "
                "give one to `export` or `predict` with --items"
            )
        known, named = {folded(name): name for name in self.columns}, {}
        for name, value in given.items():
            if not (match := known.get(folded(name))):
                hint = suggest(name[:80], self.columns)
                raise UserError(f"{option}: the items have no column {name!r:.80}; {hint}")
            if match in named:
                raise UserError(f"{option} names {match!r} twice")
            named[match] = match, self.columns[match], value
        return list(named.values())


def _with_all_columns(table: SideTableFile, spellings: dict[str, str]) -> SideTable:
    """Read the columns that the model does not, too. `spellings` gives each one name."""
    spellings.update({folded(name): name for name in (*table.key_columns, *table.columns)})
    names = dict.fromkeys([*table.key_columns, *table.columns])
    for name in table.files[0].column_names():
        if name.strip() and all(len(file.matches(name)) == 1 for file in table.files):
            names[spellings.setdefault(folded(name), name)] = None
    _ = table.index  # A fault in the model's own columns is no reason to go on.
    try:
        parts = [rows.well_formed() for file in table.files for rows in file.read(list(names))]
        columns = RawRows.concatenate(parts).columns
    except (UserError, pa.ArrowException) as error:
        log.warning(f"where and max_per get only the model's columns of {table.name}: {error}")
        return table
    return SideTable.of(table.name, table.key_columns, pa.table(columns))


def _can_be_compared(dtype: pa.DataType) -> bool:
    """Vectors and structs cannot."""
    if is_list(dtype):
        return not (pa.types.is_floating(dtype.value_type) or pa.types.is_nested(dtype.value_type))
    return not pa.types.is_nested(dtype)


def _column(items: RawRows, name: str, separator: str | None) -> Column:
    """A value that cannot be an id, such as a huge float, counts as missing."""
    has_lists = bool(separator) or is_list(items.columns[name].type)
    convert: Any = partial(read_lists, separator=separator, convert=id_codes)
    convert = convert if has_lists else id_codes
    good, read = items.select([name]).convert_good_rows(lambda rows: rows.read(name, convert))
    codes = np.full(len(items), MISSING)
    if read is None:
        return Column(codes)
    if has_lists:
        return Column(read[1], good.repeat(read[0]))
    codes[good] = read
    return Column(codes)


def _codes_to_match(name: str, given: Any) -> tuple[np.ndarray, bool]:
    """Also return whether any value is True or False."""
    is_truth = False
    is_many = isinstance(given, Collection) and not isinstance(given, str | bytes | Mapping)
    texts: list[str] = []
    for value in given if is_many else [given]:
        if isinstance(value, pa.Scalar | np.generic):
            value = value.as_py() if isinstance(value, pa.Scalar) else value.item()
        if not isinstance(value, str | int | float) or value != value or not str(value).strip():
            problem = f"takes a text, a number, true or false, or a list of them, not {value!r:.60}"
            raise UserError(f"where: {name!r} {problem}")
        is_truth |= isinstance(value, bool)
        texts.append(text := str(value))
        if isinstance(value, float) and "e" not in text:
            texts += [text + "0" * zeros for zeros in range(1, 1 + _MOST_ZEROS)]
    try:
        return id_codes(pa.array(texts, pa.string())), is_truth
    except (BadValue, UnicodeError):
        raise UserError(f"where: {name!r} has a value that cannot be compared exactly") from None
