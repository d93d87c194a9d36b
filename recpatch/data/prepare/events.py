"""Make `Events` of the data's rows, and of those that a warm start carries on."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from recpatch.config.layout import IS_TARGET, Layout
from recpatch.data.merge import Merge
from recpatch.data.prepare.carried_events import Carrier
from recpatch.data.prepare.catalogue import knowing_added_items
from recpatch.data.prepare.split import SETS, ParsedSlice, sets_by_last
from recpatch.data.row_files import map_rows
from recpatch.data.spill import Arrays, Spill
from recpatch.features.encoder import Encoder, EncoderWarmStart
from recpatch.features.events import CARRIED, CODES, NOW, TIMES, Events
from recpatch.features.rows import Rows
from recpatch.features.statistics import IdSet
from recpatch.features.trend import Trend
from recpatch.features.vocabulary import OTHER_ITEMS
from recpatch.read.ids import MISSING, is_hashed, positions_among

log = logging.getLogger(__name__)

_USERS, _INSTANTS, _KINDS = "users", "instants", "kinds"


class EventsBuilder:
    """Puts the rows in order before the features are fitted, and encodes their events after.

    Only the rows are sorted, on disk. The older run's events are in order already.

    Attributes:
        spans: [rows, 2], each row's past among the events for training.
        sets: Indices into SETS, for a split that holds out each user's last rows.
    """

    def __init__(
        self,
        layout: Layout,
        slices: list[ParsedSlice],
        warm_start: EncoderWarmStart | None,
        disk: Spill,
    ) -> None:
        self._layout = layout
        self._slices = slices
        self._disk = disk
        self._set_starts = [
            sum(part.size for part in slices if part.file_set in SETS[:index])
            for index in range(1, len(SETS))
        ]
        self._carrier = carrier = Carrier.of(layout, warm_start) if warm_start else None
        columns = disk.arrays(map(self._columns_for_ordering, slices))
        # A row's number counts the rows of all files.
        users, times, self._numbers = disk.sorted(columns.pop(_USERS), columns.pop(_INSTANTS))
        if carrier:
            kept = disk.array(carrier.kept(users, times, columns[CODES], self._numbers))
            carrier.tell()
            self._merge = Merge(users, times, disk, carrier.events, kept)
        else:
            self._merge = Merge(users, times, disk)
        self._by_file_set = self._order_by_file_set()
        self.spans = self._spans()
        self.sets = None
        if layout.data.split.by == "last":
            self.sets = self._sets_by_last(users, times, columns.get(IS_TARGET))

    def _columns_for_ordering(self, part: ParsedSlice) -> Arrays:
        layout, matrices = self._layout, map_rows(part.path).matrices
        users = matrices["users"][:, 0]
        if layout.keeps_only_events:
            users = np.where(matrices["is_event"][:, 0], users, MISSING)
        columns = {_USERS: users, _INSTANTS: matrices["times"][:, 1].copy().view(np.int64)}
        if layout.target_filter:
            columns[IS_TARGET] = matrices["is_event"][:, -1] > 0
        if self._carrier:
            item = layout.single_id_features.index(str(layout.event_item))
            columns[CODES] = matrices["ids"][:, item]
        return columns

    def _order_by_file_set(self) -> tuple[Events, np.ndarray] | None:
        """In file order, a user's rows in `data.train` precede those of held-out files.

        If that is another order, return its events, and each one's place in the order by time.
        Their times are turns: each set of files has its own stretch of them.
        """
        disk, numbers, events = self._disk, self._numbers, self._merge.events
        if self._layout.hides_ties or self._set_starts[0] == len(numbers):
            return None
        sets = disk.zeros((events.count,), np.int8)  # The older run's events count as training.
        for block in disk.blocks(len(numbers)):
            of_rows = np.searchsorted(self._set_starts, numbers[block], "right")
            sets[self._merge.places[block]] = of_rows
        span = len(events.times)

        def keys_of(block: slice) -> np.ndarray:
            of_users, of_times = events.indices(block)
            return of_users * (len(SETS) * span + 1) + sets[block] * np.int64(span) + of_times

        keys = disk.array(map(keys_of, disk.blocks(events.count)))
        if all((np.diff(keys[b.start : b.stop + 1]) >= 0).all() for b in disk.blocks(len(keys))):
            return None
        log.warning(
            "under ties: file_order, held-out rows see training rows that are later than they "
            "are. Remove data.history.ties to get the figures that serving would"
        )
        keys, order = disk.sorted(keys)
        turns = disk.array(np.arange(b.start, b.stop) for b in disk.blocks(len(SETS) * span))
        return replace(events, times=turns, keys=keys), order

    def _spans(self) -> np.ndarray:
        disk, events, moved = self._disk, self._merge.events, None
        if self._by_file_set:
            events, order = self._by_file_set
            moved = disk.zeros(order.shape, np.int64)
            for block in disk.blocks(len(order)):
                moved[order[block]] = np.arange(block.start, block.stop)
        spans = disk.zeros((len(self._numbers), 2), np.int64)
        for block in disk.blocks(len(spans)):
            places = (
                self._merge.places[block] if moved is None else moved[self._merge.places[block]]
            )
            spans[self._numbers[block]] = events.before_each(places, self._layout.hides_ties)
        return spans

    def _sets_by_last(
        self, all_users: np.ndarray, all_times: np.ndarray, is_target: np.ndarray | None
    ) -> np.ndarray:
        """The rows are sorted by user and time. Those without a user stay in training."""
        split, sets = self._layout.data.split, self._disk.zeros(all_users.shape, np.int8)
        for block in _runs_of_users(all_users, self._disk):
            users, times, numbers = all_users[block], all_times[block], self._numbers[block]
            rows = np.flatnonzero(numbers < self._set_starts[0])
            if is_target is not None:
                rows = rows[is_target[numbers[rows]]]
            if split.whole_times:  # Rows of one time count as one, which the first stands for.
                is_tied = (np.diff(users[rows]) == 0) & (np.diff(times[rows]) == 0)
                rows = np.delete(rows, 1 + np.flatnonzero(is_tied))
            counts = np.append(0, np.cumsum(np.bincount(rows, minlength=len(users))))
            starts, stops = (np.searchsorted(users, users, side) for side in ("left", "right"))
            later, totals = counts[stops] - counts[1:], counts[stops] - counts[starts]
            sets[numbers] = sets_by_last(split, users, later, totals)
        return sets

    def encoded(
        self, encoder: Encoder, sets: Sequence[Iterable[Rows]]
    ) -> tuple[Events, Events | None]:
        """Return the events of all parsed rows, and those for training if their order differs.

        `sets` has the rows of each, with the training rows first.
        """
        layout, disk, carrier = self._layout, self._disk, self._carrier
        rows = disk.rows(self._encoded_rows(encoder))

        def carried(kept: np.ndarray) -> Rows:
            assert carrier is not None
            return knowing_added_items(encoder, carrier.reencoded(encoder, rows, kept))

        columns = self._merge.columns(rows, self._numbers, carried)
        codes = columns.matrices[CODES]
        _record_other_items(encoder, (codes[block] for block in disk.blocks(len(codes))))
        events = self._merge.events.with_columns(columns)
        if layout.retrieval and layout.retrieval.trend:
            events = replace(events, trend=_trend(events, layout.retrieval.repeat, sets, disk))
        for_training = None
        if self._by_file_set:
            ordered, order = self._by_file_set
            for_training = replace(ordered, columns=disk.take(columns, order), trend=events.trend)
        if layout.tally_features and layout.rows_keep_times:
            last_trained, starts = _limits(sets)
            horizons = np.unique([last_trained + 1, *starts, events.times[-1] + 1])
            events = replace(events, horizons=horizons[horizons > last_trained])
        return events, for_training

    def _encoded_rows(self, encoder: Encoder) -> Iterator[Rows]:
        """Yield what the rows carry as events, in the order of their numbers."""
        for part in self._slices:
            columns = event_columns(encoder, map_rows(part.path))
            if self._carrier:
                columns.matrices[CARRIED] = np.zeros(len(columns), np.int8)
            yield knowing_added_items(encoder, columns)


def _runs_of_users(users: np.ndarray, disk: Spill) -> Iterator[slice]:
    """Yield a few whole users at a time, of these sorted ones. MISSING is left out."""
    first = int(np.searchsorted(users, MISSING, "right"))
    return (slice(first + run.start, first + run.stop) for run in disk.runs(users[first:]))


def _trend(events: Events, repeat: bool, sets: Sequence[Iterable[Rows]], disk: Spill) -> Trend:
    """It counts all events, and apart from them a `where`'s targets and the repeats."""
    matrices = events.columns.matrices
    who_and_when = disk.arrays(
        dict(zip((_USERS, _INSTANTS), events.users_and_times(block), strict=True))
        for block in disk.blocks(events.count)
    )
    kinds = [matrices[IS_TARGET]] if IS_TARGET in matrices else []
    if repeat:
        kinds.append(_repeats(who_and_when[_USERS], matrices[CODES], disk))
    instants, by_time = disk.sorted(who_and_when[_INSTANTS])

    def counted(chosen: np.ndarray) -> Arrays:
        flags = np.column_stack([np.ones(len(chosen), np.int8), *(kind[chosen] for kind in kinds)])
        return {CODES: matrices[CODES][chosen], _KINDS: flags}

    found = disk.arrays(counted(by_time[block]) for block in disk.blocks(events.count))
    return Trend.of(found[CODES], instants, found[_KINDS], *_limits(sets), disk.on_progress)


def _repeats(users: np.ndarray, codes: np.ndarray, disk: Spill) -> np.ndarray:
    """Flag the events whose user has had their item before."""
    is_repeat = disk.zeros(users.shape, bool)
    for run in _runs_of_users(users, disk):
        order = run.start + np.lexsort([codes[run], users[run]])
        later, earlier = order[1:], order[:-1]
        is_repeat[later] = (users[later] == users[earlier]) & (codes[later] == codes[earlier])
    return is_repeat


def _limits(sets: Sequence[Iterable[Rows]]) -> tuple[int, list[int]]:
    """Return the time of the last training row, and of each held-out set's first."""
    training, *held_out = ((rows.matrices[NOW] for rows in of_set) for of_set in sets)
    return max(map(np.max, training)), [min(map(np.min, times)) for times in held_out]


def event_columns(encoder: Encoder, parsed: Rows) -> Rows:
    """Return a copy of what parsed rows carry as events, which keeps no file open."""
    layout = encoder.layout
    item = str(layout.event_item)
    columns = encoder.encode_by_feature(parsed, layout.of_stored_events)
    columns.matrices[CODES] = parsed.matrices["ids"][:, layout.single_id_features.index(item)]
    if layout.timed or layout.rows_keep_times:
        columns.matrices[TIMES] = parsed.matrices["times"][:, 0]
    for index, history in enumerate(layout.history_filters):
        columns.matrices[history] = parsed.matrices["is_event"][:, index]
    return columns.take(np.arange(len(parsed)))


def _record_other_items(encoder: Encoder, blocks: Iterable[np.ndarray]) -> None:
    """The texts of these are kept, though neither a vocabulary nor the catalogue has them."""
    layout, item = encoder.layout, str(encoder.layout.event_item)
    if layout.table_owner(item).lookup != "computed" and not layout.features[item].is_cross:
        found = IdSet(np.empty(0, np.int64))
        for codes in blocks:
            found.merge(IdSet.of(codes[is_hashed(codes)]))
        codes = found.array
        vocabulary = encoder.fitted_of(layout.table_of(item)).get("vocabulary", codes[:0])
        catalogue = encoder.catalogue
        with_text = vocabulary if catalogue.is_table else np.sort(catalogue.codes)
        encoder.fitted[OTHER_ITEMS] = codes[positions_among(with_text, codes) == MISSING]
