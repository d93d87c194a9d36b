"""Measure the occupancy, the hit rate and the evictions of a ZCH table during training."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from recpatch.distributed.collectives import sum_over_ranks
from recpatch.distributed.groups import Group
from recpatch.patches.internal.tables import count_residents


class _Totals(NamedTuple):
    """Checkpoints store these as a list, so their order must not change."""

    residents: int = 0
    capacity: int = 0
    hits: int = 0
    lookups: int = 0
    evictions: int = 0


_NO_TOTALS = _Totals()


class ZchMeter:
    """Counts this rank's lookups and admissions, by wrapping three methods of a table's id map.

    A hit is a lookup of an id that owned a row before the step. Only training steps count.
    """

    def __init__(self, id_map: Any) -> None:
        self._id_map = id_map
        # On the device, so that a step does not wait for it.
        self._hits = torch.zeros((), dtype=torch.int64, device=id_map.device)
        self._lookups = 0
        self._admissions = 0
        self._residents_at_restart = 0
        self._counts_next_remap = True

        self._original_profile = id_map.profile
        self._original_remap = id_map.remap
        self._original_evict = id_map.evict
        id_map.profile = self._profile
        id_map.remap = self._remap
        id_map.evict = self._evict

    def take(self, group: Group) -> dict[str, float]:
        """Return the metrics since the last call, and restart. Every rank must call this."""
        totals = _Totals(*self.totals(group))
        self.restart()
        return {
            "occupancy": totals.residents / totals.capacity,
            "hit_rate": totals.hits / max(1, totals.lookups),
            "evictions": totals.evictions,
        }

    def totals(self, group: Group) -> list[int]:
        """Sum the counters over the ranks. Every rank must call this."""
        residents = count_residents(self._id_map)
        # An admitted id has either filled a free row or evicted another id.
        newly_filled = residents - self._residents_at_restart
        local = _Totals(
            residents=residents,
            capacity=self._id_map.output_size() - 1,
            hits=int(self._hits),
            lookups=self._lookups,
            evictions=self._admissions - newly_filled,
        )
        return sum_over_ranks(torch.tensor(local), group).tolist()

    def restart(self, totals: Sequence[int] = _NO_TOTALS) -> None:
        """Count from zero, or go on from what `totals` returned."""
        start = _Totals(*totals)
        self._hits.fill_(start.hits)
        self._lookups = start.lookups
        self._admissions = start.evictions
        self._residents_at_restart = count_residents(self._id_map)

    def _profile(self, features: dict[str, Any]) -> Any:
        id_map = self._id_map
        self._counts_next_remap = id_map.training
        steps_since_admission = id_map._current_iter - id_map._last_eviction_iter
        if id_map.training and steps_since_admission + 1 == id_map._eviction_interval:
            # This step admits ids before it looks them up, so count the hits ahead of that.
            self._remap(features)
            self._counts_next_remap = False
        return self._original_profile(features)

    def _remap(self, features: dict[str, Any], **options: Any) -> Any:
        remapped = self._original_remap(features, **options)
        if self._counts_next_remap:
            spare_row = self._id_map._output_global_offset + self._id_map.output_size() - 1
            for feature in remapped.values():
                rows = feature.values()
                self._hits += (rows != spare_row).count_nonzero()
                self._lookups += len(rows)
        return remapped

    def _evict(self) -> torch.Tensor | None:
        reassigned_rows = self._original_evict()
        if reassigned_rows is not None:
            self._admissions += len(reassigned_rows)
        return reassigned_rows
