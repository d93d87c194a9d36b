"""Draw negatives: a step's for a sampled softmax, and a row's for a log of clicks alone.

Rows name an item by its position in the catalogue. Only the catalogue has its id for the table,
and its features, so each distinct item of a step is looked up once.
"""

from dataclasses import replace

import numpy as np
import torch

from recpatch.config.layout import Layout, item_key
from recpatch.config.schema.tasks import SamplingMix
from recpatch.data.batch import Batch, Negatives, StepItems, split_rows
from recpatch.data.collate import collate, feature_group, with_keys
from recpatch.data.sampler import random_words
from recpatch.data.windows import TARGETS
from recpatch.features.catalogue import Catalogue
from recpatch.features.events import ITEM_CODES, by_feature
from recpatch.features.rows import Rows
from recpatch.features.statistics import sorted_distinct
from recpatch.hashing import splitmix64
from recpatch.read.ids import MISSING, positions_among

# Keep the draws apart from each other, and from the shuffle of the epoch with the step's number.
_UNIFORM, _FREQUENCY, _IN_BATCH, _ABSENT = range(2**40, 2**40 + 4)


class NegativeSampler:
    """Draws among the items that have a training row. No step's cost grows with their number."""

    def __init__(self, layout: Layout, catalogue: Catalogue) -> None:
        task = layout.retrieval
        assert task is not None
        self._layout = layout
        self._catalogue = catalogue
        self._readers = layout.item_readers
        self._item = task.item
        self._counts = catalogue.counts
        self._candidates = np.flatnonzero(self._counts)
        self._cumulative_counts = np.cumsum(self._counts)
        if not len(self._candidates):
            raise layout.error(("features", task.item), "no training row has an item")
        self._draws = _divide(task.negative_count, task.sampling_mix)

    def add_to(self, batch: Batch, whole: Batch, more_items: np.ndarray | None = None) -> Batch:
        """Add the negatives, and this rank's share of the items of `whole`, the global batch."""
        targets = _ids_of(whole, [self._item])
        in_sequences = _ids_of(whole, self._readers)
        if TARGETS in whole.keys:
            targets = _ids_of(whole, [TARGETS])
        elif self._layout.model.trains_on_windows:
            targets = np.concatenate([in_sequences, targets])
        drawn, uniform_draws = self._draw(whole.step, targets)
        absent = draw_absent(self._catalogue, len(drawn), self._layout.seed, whole.step)
        negatives, repeats = np.unique(np.append(drawn, absent), return_counts=True)
        needed = [
            targets,
            in_sequences,
            negatives,
            targets[:0] if more_items is None else more_items,
        ]
        positions = sorted_distinct(*needed)

        # How often each item is expected among the draws. A batch's targets follow the frequencies.
        frequencies = self._counts[positions].clip(min=1) / self._cumulative_counts[-1]
        expected = uniform_draws / len(self._candidates)
        expected = expected + (len(drawn) - uniform_draws) * frequencies
        if len(absent):
            is_absent = positions_among(self._catalogue.absent, positions) != MISSING
            expected[is_absent] = len(absent) / len(self._catalogue.absent)
        sampled = Negatives(
            places=torch.from_numpy(np.searchsorted(positions, negatives)),
            log_repeats=torch.from_numpy(np.log(repeats, dtype=np.float32)),
            log_expected=torch.from_numpy(np.log(expected, dtype=np.float32)),
            global_targets=len(targets),
        )
        shares = split_rows(range(len(positions)), len(batch.rows_by_rank))
        return _with_items(self._layout, self._catalogue, batch, positions, shares, sampled)

    def _draw(self, step: int, targets: np.ndarray) -> tuple[np.ndarray, int]:
        """Return the step's negatives, with repeats, and how many of them are uniform."""
        uniform, by_frequency, in_batch = self._draws
        seed = self._layout.seed

        def below(limit: int, count: int, stream: int) -> np.ndarray:
            return (random_words(count, seed, step, stream) % np.uint64(limit)).astype(np.int64)

        parts = [self._candidates[below(len(self._candidates), uniform, _UNIFORM)]]
        rows = below(self._cumulative_counts[-1], by_frequency, _FREQUENCY)
        parts.append(np.searchsorted(self._cumulative_counts, rows, side="right"))
        if in_batch:
            order = np.argsort(random_words(len(targets), seed, step, _IN_BATCH))
            # A step needs a negative even if none of its rows has an item.
            parts.append(targets[order[:in_batch]] if len(targets) else self._candidates[:1])
        return np.concatenate(parts), uniform


def draw_absent(catalogue: Catalogue, other_negatives: int, seed: int, step: int) -> np.ndarray:
    """Draw evenly among the items that only the runs before a warm start had rows of."""
    absent = catalogue.absent
    if not len(absent):
        return absent
    words = random_words(catalogue.absent_draws(other_negatives), seed, step, _ABSENT)
    return absent[(words % np.uint64(len(absent))).astype(np.int64)]


def _divide(count: int, mix: SamplingMix) -> list[int]:
    """Return the number of uniform, frequency and in-batch draws, which add up to `count`."""
    shares = np.cumsum([0, mix.uniform, mix.frequency, mix.in_batch])
    return np.diff(np.rint(count * shares / shares[-1]).astype(np.int64)).tolist()


def with_query_items(layout: Layout, catalogue: Catalogue, batch: Batch) -> Batch:
    """For scoring: add the items that this rank's queries read, if the model needs any."""
    if catalogue.is_table or batch.items:
        return batch
    positions = sorted_distinct(_ids_of(batch, layout.item_readers))
    return _with_items(layout, catalogue, batch, positions)


def catalogue_batch(layout: Layout, catalogue: Catalogue, positions: np.ndarray) -> Batch:
    """Return a batch for which the model's first outputs "items" are those at these positions."""
    if not catalogue.is_table:
        filler = collate(layout, catalogue.rows.take(np.zeros(1, np.int64)), 0, 0, training=True)
        return _with_items(layout, catalogue, filler, positions)
    rows = catalogue.rows.take(positions if len(positions) else np.zeros(1, np.int64))
    return collate(layout, rows, len(positions), len(positions), training=True)


def _with_items(
    layout: Layout,
    catalogue: Catalogue,
    batch: Batch,
    positions: np.ndarray,
    shares: tuple[range, ...] = (),
    negatives: Negatives | None = None,
) -> Batch:
    share = shares[batch.rank] if shares else range(len(positions))
    names = layout.of_items
    entries = by_feature(layout, catalogue.rows, names).take(positions[share.start : share.stop])
    # Any row will do for an item's ids. Even rows are what the kernels are best at.
    rows = len(batch.numbers)
    group, by_name = feature_group(layout, entries, names, np.arange(rows + 1) * len(share) // rows)
    batch = with_keys(batch, {item_key(name): bags for name, bags in by_name.items()})
    return replace(batch, items=StepItems(torch.from_numpy(positions), group, shares, negatives))


def _ids_of(batch: Batch, keys: list[str]) -> np.ndarray:
    return np.concatenate([np.empty(0, np.int64), *(batch.feature(key)[0] for key in keys)])


def with_negatives(
    layout: Layout, clicks: Rows, catalogue: Catalogue, salt: int, first_row: int
) -> Rows:
    """Follow each row with copies that have the label 0 and another item.

    The items are drawn uniformly from those with a training row, since any other would lack its
    features and so give its label away. A draw depends only on `salt` and the row's number, which
    counts from `first_row`.
    """
    negatives = layout.data.negatives
    assert negatives is not None
    copies = negatives.count + 1
    rows = clicks.take(np.arange(len(clicks)).repeat(copies))
    row_numbers = first_row * copies + np.arange(len(rows))
    is_negative = row_numbers % copies > 0

    clicked = rows.matrices["ids"][:, layout.single_id_features.index(negatives.item)]
    candidates = np.flatnonzero(catalogue.counts)
    drawn = _draw_others(candidates, clicked, row_numbers + (salt << 48))
    items = catalogue.rows.take(np.where(is_negative, drawn, clicked.clip(0, len(catalogue) - 1)))
    # If only clicks had today's price, that would give them away.
    is_changed = is_negative.copy()
    if not negatives.clicks_keep_features:
        is_changed |= positions_among(candidates, clicked) != MISSING

    column_owners = {"ids": layout.single_id_features, "numbers": layout.number_columns}
    for matrix, owners in column_owners.items():
        is_replaced = is_changed[:, None] & np.isin(owners, negatives.features)
        np.copyto(rows.matrices[matrix], items.matrices[matrix], where=is_replaced)
    if ITEM_CODES in rows.matrices and layout.event_item in negatives.features:
        rows.matrices[ITEM_CODES][is_negative] = items.matrices[ITEM_CODES][is_negative]
    features = [layout.features[name] for name in negatives.features]
    for index, column in enumerate(layout.model.raw_columns):
        if any(column in feature.value_columns for feature in features):
            rows.matrices["raw"][is_changed, index] = items.matrices["raw"][is_changed, index]
    for name in set(rows.bags) & set(negatives.features):
        rows.bags[name] = rows.bags[name].replace_rows(is_changed, items.bags[name])
    rows.matrices["labels"][is_negative] = [_label(layout, task) for task in layout.label_columns]
    return rows


def _label(layout: Layout, name: str) -> float:
    """What was not clicked was not bought either, but it has no rating and no class."""
    task = layout.pointwise_tasks[name]
    is_no = name == layout.click_task or (task.takes_negatives and task.missing == "error")
    return 0.0 if is_no else np.nan


def _draw_others(candidates: np.ndarray, excluded: np.ndarray, seeds: np.ndarray) -> np.ndarray:
    """For each seed, draw one of the sorted candidates other than that row's excluded one."""
    position = np.searchsorted(candidates, excluded).clip(max=len(candidates) - 1)
    is_candidate = candidates[position] == excluded
    choices = (len(candidates) - is_candidate).astype(np.uint64)
    drawn = (splitmix64(seeds) % choices).astype(np.int64)
    return candidates[drawn + (is_candidate & (drawn >= position))]
