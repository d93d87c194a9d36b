"""Give a batch what `repeat` and `trend` read: its users' own items, and the items' counts."""

from dataclasses import dataclass, replace

import numpy as np
import torch

from recpatch.config.layout import Layout
from recpatch.data.batch import Batch, ItemLists, Memory, StepPairs
from recpatch.data.sampler import random_words
from recpatch.data.windows import listed_targets
from recpatch.features.events import NOW
from recpatch.features.repeats import WIDTH, Repeats
from recpatch.features.rows import Rows
from recpatch.features.statistics import sorted_distinct
from recpatch.read.ids import MISSING

# One in so many training rows goes without its user's id.
_HIDE_USER_EVERY = 10
# Keeps those draws apart from the negatives'.
_HIDDEN_USERS = 2**41


def memory_for_scoring(layout: Layout, rows: Rows, real_rows: int) -> Memory:
    task, events = layout.retrieval, rows.events
    assert task is not None
    assert events is not None
    periods = np.zeros(real_rows, np.int64)
    if events.trend:
        periods = events.trend.periods(rows.matrices[NOW][:real_rows, 0])
    firsts = of_rows = np.arange(real_rows)
    if not events.given:  # The rows of an order have the same past.
        firsts, of_rows = _distinct(_moments(rows)[:real_rows])
    repeats = Repeats.of(layout, rows.take(firsts)) if task.repeat else Repeats.none()
    spans = np.searchsorted(repeats.rows, np.column_stack([of_rows, of_rows + 1]))
    own = ItemLists(torch.from_numpy(repeats.items), torch.from_numpy(spans))
    return Memory(own, *map(torch.from_numpy, (repeats.features, firsts, of_rows, periods)))


@dataclass(frozen=True)
class Pairs:
    """The pairs of a query and an item that a step scores exactly: its targets and own items.

    Attributes:
        sources: For each query, the first of the batch's targets that has it.
        periods: Each query's.
        queries: Of each pair, as are `items` and `repeats`. The last is 0 unless `is_own`.
        of_targets: The pair of each known target.
    """

    sources: np.ndarray
    periods: np.ndarray
    queries: np.ndarray
    items: np.ndarray
    is_own: np.ndarray
    repeats: np.ndarray
    of_targets: np.ndarray

    @classmethod
    def of(cls, layout: Layout, rows: Rows) -> "Pairs":
        """A window's targets of one time share a query, so an order costs as much as one line."""
        task, events = layout.retrieval, rows.events
        assert task is not None
        assert events is not None
        if layout.model.trains_on_windows:
            owners, items, targets = listed_targets(rows)
        else:
            owners, targets = np.arange(len(rows)), rows
            items = rows.matrices["ids"][:, layout.single_id_features.index(task.item)]
        (known,) = np.where(items != MISSING)
        firsts, queries = _distinct(np.column_stack([owners, _moments(targets)])[known])
        asking = targets.take(known[firsts])
        own = Repeats.of(layout, asking) if task.repeat else Repeats.none()
        periods = np.zeros(len(firsts), np.int64)
        if events.trend:
            periods = events.trend.periods(asking.matrices[NOW][:, 0])

        size = max(items.max(initial=0), own.items.max(initial=0)) + 1
        own_keys, target_keys = own.rows * size + own.items, queries * size + items[known]
        keys = sorted_distinct(own_keys, target_keys)
        places = np.searchsorted(keys, own_keys)
        is_own, repeats = np.zeros(len(keys), bool), np.zeros((len(keys), WIDTH), np.float32)
        is_own[places], repeats[places] = True, own.features
        of_targets = np.searchsorted(keys, target_keys)
        return cls(known[firsts], periods, *np.divmod(keys, size), is_own, repeats, of_targets)

    @property
    def target_weights(self) -> np.ndarray:
        """An order weighs the root of its lines, or a few large ones would decide every list."""
        queries = self.queries[self.of_targets]
        return np.bincount(queries)[queries] ** -0.5

    def add_to(self, batch: Batch, rows: Rows, codes: np.ndarray, whole: "Pairs") -> Batch:
        """The batch has its step's items already. `codes` are the catalogue's.

        `whole` is of the global batch.
        """
        assert batch.items is not None
        assert batch.items.negatives is not None
        assert rows.events is not None
        negatives = batch.items.positions[batch.items.negatives.places].numpy()
        periods, of_queries = np.unique(self.periods, return_inverse=True)
        of_pairs = of_negatives = np.empty(0, np.float32)
        if trend := rows.events.trend:
            of_pairs = trend.features(codes[self.items], self.periods[self.queries])
            of_negatives = trend.features(codes[negatives, None], periods)
        arrays = self.sources, self.queries, self.items, self.is_own, self.repeats, self.of_targets
        shares = (self.target_weights / whole.target_weights.sum()).astype(np.float32)
        tensors = map(torch.from_numpy, (*arrays, shares, of_queries, of_pairs, of_negatives))
        return replace(batch, pairs=StepPairs(*tensors))


def _moments(rows: Rows) -> np.ndarray:
    """Rows that agree in these have the same past, at the same time."""
    return np.hstack([rows.matrices[name] for name in ("spans", NOW) if name in rows.matrices])


def _distinct(matrix: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the first row of each kind, and each row's kind."""
    _, firsts, kinds = np.unique(matrix, axis=0, return_index=True, return_inverse=True)
    return firsts, kinds.ravel()


def hide_some_users(layout: Layout, rows: Rows, step: int) -> None:
    """Teach the model what to answer an id that it does not know. This changes the rows.

    A user's first rows go without the id, since it was new then, and so do some of the others.
    """
    assert layout.data.history is not None
    columns = [layout.sparse_features[name].value_columns for name in layout.single_id_features]
    is_user = np.array([layout.data.history.user in of_feature for of_feature in columns])
    starts, stops = rows.matrices["spans"].T
    is_drawn = random_words(len(rows), layout.seed, step, _HIDDEN_USERS) % _HIDE_USER_EVERY == 0
    rows.matrices["ids"][(is_drawn | (starts == stops))[:, None] & is_user] = MISSING
