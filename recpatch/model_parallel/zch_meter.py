"""What training does to a ZCH table."""

from collections.abc import Sequence
from typing import Any

import torch

from recpatch.distributed.collectives import sum_over_ranks
from recpatch.distributed.groups import Group
from recpatch.patches.internal.tables import count_residents


class ZchMeter:
    """Counts on the device what training does to this rank's part of a ZCH table."""

    def __init__(self, id_map: Any) -> None:
        self._id_map, self._profile = id_map, id_map.profile
        self._remap, self._evict = id_map.remap, id_map.evict
        self._is_counted = False
        self._hits = torch.zeros((), dtype=torch.int64, device=id_map.device)
        self._lookups, self._admitted, self._residents = 0, 0, 0
        id_map.profile, id_map.remap = self._count_before_admission, self._count_lookups
        id_map.evict = self._count_admissions

    def take(self, group: Group) -> dict[str, float]:
        """Collective: the share of rows in use, and what has happened since the last call."""
        used, capacity, hits, lookups, evictions = self.totals(group)
        self.restart()
        return {
            "occupancy": used / capacity,
            "hit_rate": hits / max(1, lookups),
            "evictions": evictions,
        }

    def totals(self, group: Group) -> list[int]:
        residents = self._count_residents()
        evicted = self._admitted - (residents - self._residents)
        own = [residents, self._id_map.output_size() - 1, int(self._hits), self._lookups, evicted]
        return sum_over_ranks(torch.tensor(own), group).tolist()

    def restart(self, totals: Sequence[int] = (0,) * 5) -> None:
        hits, self._lookups, self._admitted = totals[2:]
        self._hits.fill_(hits)
        self._residents = self._count_residents()

    def _count_residents(self) -> int:
        return count_residents(self._id_map)

    def _count_before_admission(self, features: dict[str, Any]) -> Any:
        """In other steps, the lookup's own result says which ids had a row."""
        id_map, self._is_counted = self._id_map, not self._id_map.training
        since = id_map._current_iter - id_map._last_eviction_iter
        if id_map.training and since + 1 == id_map._eviction_interval:
            self._count_lookups(features)
            self._is_counted = True
        return self._profile(features)

    def _count_lookups(self, features: dict[str, Any], **options: Any) -> Any:
        found = self._remap(features, **options)
        spare = self._id_map._output_global_offset + self._id_map.output_size() - 1
        for rows in (jagged.values() for jagged in found.values() if not self._is_counted):
            self._hits += (rows != spare).count_nonzero()
            self._lookups += len(rows)
        return found

    def _count_admissions(self) -> torch.Tensor | None:
        rows = self._evict()
        self._admitted += 0 if rows is None else len(rows)
        return rows
