"""Read the histories that new rows bring along, in place of their users' stored ones.

The column with a history's name lists its ids. Whatever else its events carry is joined on those
ids or on the row's user, or listed beside them in columns named `HISTORY.COLUMN`.
"""

from collections.abc import Callable, Iterable
from difflib import get_close_matches
from functools import partial

import numpy as np
import pyarrow as pa

from recpatch.config.feature_roles import FeatureRoles
from recpatch.config.root import Config
from recpatch.data.columns.ids import MISSING, id_codes
from recpatch.data.columns.lists import flatten_lists, read_lists
from recpatch.data.columns.times import read_times
from recpatch.data.columns.validation import is_text, mask, raise_where
from recpatch.data.features.encoder import Encoder
from recpatch.data.io.base import folded
from recpatch.data.io.chunk import BadRows, Chunk
from recpatch.data.rows import Rows
from recpatch.data.timelines import TIMES, by_feature
from recpatch.errors import UserError

_SEPARATOR = "|"

# Turns the words for a missing value into nulls. It takes a column's name, its values, and whether
# they were cut out of text.
_Cleaner = Callable[[str, pa.Array, bool], pa.Array]


def listed_columns(config: Config) -> dict[str, dict[str, str]]:
    """By history: each optional input with a value for each event, and the column it stands for."""
    roles = FeatureRoles(config)
    listed = {}
    for name, history in config.history_features.items():
        features = [config.features[feature] for feature in roles.of_events[name]]
        columns = [use.name for feature in features for use in feature.used_columns()]
        assert config.data.history is not None
        if name in roles.timed and config.data.history.time:
            columns.append(config.data.history.time)
        own_columns = [*config.features[history.of].value_columns, config.data.history.user]
        listed[name] = {f"{name}.{c}": c for c in columns if c not in own_columns}
    return listed


def reject_misspelt_lists(config: Config, input_name: str, columns: Iterable[str]) -> None:
    """The lists are optional, so a misspelt one would silently count as missing values."""
    by_folded_name = {folded(column): column for column in columns}
    for history, listed in listed_columns(config).items():
        prefix = folded(f"{history}.")
        known = {folded(column): column for column in listed}
        absent = [name.removeprefix(prefix) for name in known if name not in by_folded_name]
        for name, column in by_folded_name.items():
            if name in known or not name.startswith(prefix):
                continue
            if similar := get_close_matches(name.removeprefix(prefix), absent, n=1, cutoff=0.8):
                hint = f"did you mean {known[prefix + similar[0]]!r}?"
                raise UserError(f"{input_name} has {column!r}, which is not read; {hint}")


def read_given_history(
    encoder: Encoder,
    chunk: Chunk,
    name: str,
    clean: _Cleaner,
    encode_events: Callable[[Chunk], Rows],
) -> tuple[np.ndarray, Rows]:
    """Return each row's span in the events, or -1 if it gives none, and the events."""
    config = encoder.config
    roles, id_feature = FeatureRoles(config), config.history_features[name].of
    lengths, codes = chunk.read(name, partial(read_lists, separator=_SEPARATOR, convert=id_codes))
    stops = np.cumsum(lengths)
    spans = np.stack([stops - lengths, stops], axis=1)
    spans[mask(chunk.columns[name].is_null())] = -1
    matrices = {id_feature: _encoded_ids(encoder, id_feature, codes)}
    if not (roles.of_events[name] or name in roles.timed):
        return spans, Rows(matrices, {})

    row_of_event = np.arange(len(chunk)).repeat(lengths)
    columns = _event_columns(config, chunk, name, lengths, clean)
    locate = chunk.locators[name]
    locators = dict.fromkeys(
        columns, lambda event: f"{locate(int(row_of_event[event]))}, in {name}"
    )
    events = Chunk(columns, locators)
    try:
        carried = by_feature(config, encode_events(events), roles.of_events[name])
        if name in roles.timed:
            matrices[TIMES] = _times(config, events)
    except BadRows as bad:
        raise BadRows(np.unique(row_of_event[bad.rows]), bad.describe) from None
    return spans, Rows(carried.matrices | matrices, carried.bags)


def _encoded_ids(encoder: Encoder, feature: str, codes: np.ndarray) -> np.ndarray:
    """An id outside the table is unknown here, where training would have refused it."""
    ids = encoder.encode_ids(feature, codes)
    if encoder.config.table_owner(feature).lookup != "size":
        return ids
    return np.where((ids >= 0) & (ids < encoder.table_rows(feature)), ids, MISSING)


def _event_columns(
    config: Config, chunk: Chunk, name: str, lengths: np.ndarray, clean: _Cleaner
) -> dict[str, pa.Array]:
    """A row that leaves a list out gets missing values."""

    def one_for_each_event(lists: pa.Array) -> pa.Array:
        counts, values = flatten_lists(lists, _SEPARATOR)
        problem = f"does not give one value for each id of {name!r}"
        raise_where((counts != lengths) & (counts > 0), lists, problem)
        is_listed = (counts > 0).repeat(lengths)
        return values.take(pa.array(np.cumsum(is_listed) - 1, mask=~is_listed))

    id_column = config.sparse_features[config.history_features[name].of].column
    columns = {}
    assert config.data.history is not None
    if (user := config.data.history.user) in chunk.columns:
        columns[user] = chunk.columns[user].take(np.arange(len(chunk)).repeat(lengths))
    for listed, column in {name: id_column, **listed_columns(config)[name]}.items():
        if listed in chunk.columns:
            values = chunk.read(listed, one_for_each_event)
            columns[column] = clean(column, values, is_text(chunk.columns[listed]))
    return columns


def _times(config: Config, events: Chunk) -> np.ndarray:
    assert config.data.history is not None
    column = config.data.history.time
    if column not in events.columns:
        return np.full(len(events), np.nan)
    return events.read(column, partial(read_times, day_first=config.data.day_first))
