from typing import Any

import numpy as np
import torch
from torchrec import JaggedTensor
from torchrec.modules.mc_modules import LFU_EvictionPolicy

from recpatch.patches._record import Hook, Original, Patch
from recpatch.patches._targets import ZCH_ID_MAP
from recpatch.patches._zch_ids import FREE, find_slots

_POLICY = "torchrec.modules.mc_modules:MCHEvictionPolicy"


def _is_plain(*tensors: torch.Tensor) -> bool:
    """A GPU sorts fast, and would have to be waited for. A tracer cannot follow NumPy."""
    is_traced = torch.jit.is_tracing() or torch.compiler.is_compiling()
    return not is_traced and all(type(t) is torch.Tensor and t.is_cpu for t in tensors)


def choose(original: Original, self: Any, pivot: int, eviction_scores: torch.Tensor) -> Any:
    """Of residents and then newcomers, the `pivot` best stay; among equals, the earlier ones."""
    if not _is_plain(eviction_scores):
        return original(self, pivot, eviction_scores)
    scores = eviction_scores.numpy()
    losers = _lowest(scores, len(scores) - pivot)
    winners = np.delete(np.arange(pivot, len(scores)), losers[losers >= pivot] - pivot)
    evicted, admitted = (
        chosen[np.argsort(-scores[chosen], kind="stable")]
        for chosen in (losers[losers < pivot], winners)
    )
    return torch.from_numpy(evicted), torch.from_numpy(admitted - pivot)


def _lowest(scores: np.ndarray, count: int) -> np.ndarray:
    """The places of so many. Equal scores come in the order of their places."""
    if not count:
        return np.empty(0, np.int64)
    # Free rows have the lowest score, and stand just before the newcomers.
    start = max(0, len(scores) - 2 * count - 1)
    if len(ties := start + np.flatnonzero(scores[start:] == scores.min())) >= count:
        return ties[-count:]
    bar = np.partition(scores, count - 1)[count - 1]
    ties, below = np.flatnonzero(scores == bar), np.flatnonzero(scores < bar)
    return np.concatenate([ties[len(below) - count :], below])


def sort(original: Original, self: Any) -> None:
    if not _is_plain(self._mch_sorted_raw_ids):
        return original(self)
    ids = self._mch_sorted_raw_ids.numpy()
    if (ids[:-1] <= ids[1:]).all():
        return None
    is_free = ids == FREE
    taken = np.flatnonzero(~is_free)
    # NumPy's stable sort merges the runs that are in order already.
    order = taken[np.argsort(ids[taken], kind="stable")]
    for buffer in (
        self._mch_sorted_raw_ids,
        self._mch_remapped_ids_mapping,
        *self._mch_metadata.values(),
    ):
        values = buffer.numpy()
        values[: len(order)], values[len(order) :] = values[order], values[is_free]
    return None


def coalesce(original: Original, self: Any) -> None:
    """Counting needs no record of where each id stood, which is the dear part of `unique`."""
    policy = self._eviction_policy
    if type(policy) is not LFU_EvictionPolicy or not _is_plain(self._history_accumulator):
        return original(self)
    seen = self._history_accumulator[: self._current_history_buffer_offset].numpy()
    ids, counts = map(torch.from_numpy, np.unique(seen, return_counts=True))
    if policy._threshold_filtering_func:
        passes, _ = policy._threshold_filtering_func(counts)
        ids, counts = ids[passes], counts[passes]
    self._update_and_evict(ids, counts, {})
    self._current_history_buffer_offset = 0
    return None


def match(
    original: Original, self: Any, sorted_sequence: torch.Tensor, search_values: torch.Tensor
) -> Any:
    if not _is_plain(sorted_sequence, search_values):
        return original(self, sorted_sequence, search_values)
    known, ids = sorted_sequence.numpy(), search_values.numpy()
    found = find_slots(known, ids)
    is_known = known[found] == ids
    return torch.from_numpy(is_known), torch.from_numpy(found[is_known])


def remap(
    original: Original, self: Any, features: dict[str, JaggedTensor], *args: Any, **kwargs: Any
) -> Any:
    all_ids = [feature.values() for feature in features.values()] if type(features) is dict else []
    if not all_ids or not _is_plain(self._mch_sorted_raw_ids, *all_ids):
        return original(self, features, *args, **kwargs)
    known, rows = self._mch_sorted_raw_ids.numpy(), self._mch_remapped_ids_mapping.numpy()
    spare, remapped = self._output_global_offset + self._zch_size - 1, {}
    for (name, feature), ids in zip(features.items(), all_ids, strict=True):
        found = find_slots(known, ids.numpy())
        own_rows = torch.from_numpy(
            np.where(known.take(found) == ids.numpy(), rows.take(found), spare)
        )
        remapped[name] = JaggedTensor(
            own_rows.to(ids.dtype),
            feature.weights_or_none(),
            feature.lengths(),
            feature.offsets(),
        )
    return remapped


PATCH = Patch(
    fault=(
        "Each admission sorts a ZCH table twice over, however few ids are new and however many "
        "rows are free. On a CPU that takes longer than the rest of a step."
    ),
    fix=(
        "On a CPU, only the ids that come and go are ranked, and they are merged in. Every id gets "
        "the very row that it would have got."
    ),
    example="the longest sort, when 3 ids join a table of 100 rows",
    stock="103",
    right="3",
    hooks=(
        Hook(f"{_POLICY}._compute_selected_eviction_and_replacement_indices", choose),
        Hook(f"{ZCH_ID_MAP}._sort_mch_buffers", sort),
        Hook(f"{ZCH_ID_MAP}._coalesce_history", coalesce, layer=1),
        Hook(f"{ZCH_ID_MAP}._match_indices", match),
        Hook(f"{ZCH_ID_MAP}.remap", remap),
    ),
)
