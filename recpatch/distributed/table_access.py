"""What the trainer needs from inside tables: their optimizer, their rows, and ZCH counters."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import nn

from recpatch.distributed.exchange import sum_over_ranks
from recpatch.distributed.groups import Group
from recpatch.patches._tables import local_shards
from recpatch.patches._zch_ids import FREE


def set_fused_params(weight: Any, params: dict[str, Any]) -> None:
    """For one table, where a sharder's `fused_params` are for all. Set before sharding."""
    weight._optimizer_kwargs, weight._optimizer_classes = [params], [None]


def write_table_rows(
    collection: Any, table: str, rows: torch.Tensor, vectors: torch.Tensor
) -> None:
    """Set the first columns of those of `rows` that this rank holds."""
    for shard in local_shards(collection).get(table, ()):
        held = (rows >= shard.rows.start) & (rows < shard.rows.stop)
        part = vectors[held][:, shard.columns].to(shard.weights)
        shard.weights[(rows[held] - shard.rows.start).to(part.device), : part.shape[1]] = part


def id_maps(root: nn.Module) -> Iterator[tuple[str, Any]]:
    for module in root.modules():
        yield from getattr(module, "_managed_collision_modules", {}).items()


class ZchMeter:
    """Counts on the device what training does to this rank's part of a ZCH table."""

    def __init__(self, id_map: Any) -> None:
        self._id_map, self._profile, self._evict = id_map, id_map.profile, id_map.evict
        self._hits = torch.zeros((), dtype=torch.int64, device=id_map.device)
        self._lookups, self._admitted, self._residents = 0, 0, 0
        id_map.profile, id_map.evict = self._count_lookups, self._count_admissions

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
        return int((self._id_map._mch_sorted_raw_ids != FREE).sum())

    def _count_lookups(self, features: dict[str, Any]) -> Any:
        known = self._id_map._mch_sorted_raw_ids
        for ids in (jagged.values() for jagged in features.values() if self._id_map.training):
            self._hits += (known[torch.searchsorted(known[:-1], ids)] == ids).sum()
            self._lookups += len(ids)
        return self._profile(features)

    def _count_admissions(self) -> torch.Tensor | None:
        rows = self._evict()
        self._admitted += 0 if rows is None else len(rows)
        return rows
