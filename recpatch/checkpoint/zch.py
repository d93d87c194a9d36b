"""A ZCH table's ids: saved by row, and dealt out again by raw value."""

from collections.abc import Iterator
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import torch
from torch import nn

from recpatch.checkpoint.fqn import keyed_modules
from recpatch.checkpoint.reader import IndexMap, TensorReader
from recpatch.checkpoint.shards import Shard, ShardedView
from recpatch.patches.internal import is_in_force
from recpatch.patches.internal.tables import (
    Residents,
    is_resident,
    owner_ranks,
    replace_residents,
    weight_key,
)

IDS, ROWS = "_mch_sorted_raw_ids", "_mch_remapped_ids_mapping"
_SEGMENTS, _CLOCK = "_output_segments_tensor", "_current_iter_tensor"
_MAPS = "_managed_collision_collection._managed_collision_modules"


def id_map_prefix(key: str) -> str:
    """Of the state-dict keys of the id map that would go with the weight at `key`."""
    path, _, rest = key.rpartition("_embedding_module.")
    return f"{path}{_MAPS}.{rest.split('.')[-2]}." if "." in rest else ""


@dataclass(frozen=True)
class ZchTable:
    key: str
    id_map: Any
    rank: int
    ranks: int

    @classmethod
    def all_of(cls, model: nn.Module) -> Iterator["ZchTable"]:
        for path, module in keyed_modules(model):
            if not hasattr(module, "_managed_collision_collection"):
                continue
            maps, inner = module._managed_collision_collection, f"{path}._embedding_module"
            place = (maps._env.rank, maps._env.world_size) if hasattr(maps, "_env") else (0, 1)
            for name, id_map in maps._managed_collision_modules.items():
                if hasattr(id_map, IDS):
                    key = weight_key(inner.lstrip("."), module._embedding_module, name)
                    yield cls(key, id_map, *place)

    @property
    def prefix(self) -> str:
        return id_map_prefix(self.key)

    @property
    def waiting_count(self) -> int:
        """The ids that training has seen since the last admission."""
        return self.id_map._current_history_buffer_offset

    def describe(self, before: int, total: int, tensors: dict[str, ShardedView]) -> dict[str, Any]:
        """`before` of the `total` waiting ids are on lower ranks."""
        for name, values in self._waiting().items() if self.waiting_count else ():
            own = Shard((before,), values[: self.waiting_count])
            tensors[f"waiting.{self.key}.{name}"] = ShardedView((total,), [own])
        since = self.id_map._current_iter - self.id_map._last_eviction_iter
        return {"layout": self._layout(), "steps_since_admission": since}

    def restore(self, source: TensorReader, key: str) -> tuple[IndexMap | None, int]:
        """From the table saved at `key`: where this rank's rows were, and how many ids it lost."""
        prefix, id_map = f"model.{id_map_prefix(key)}", self.id_map
        facts = source.metadata.get("zch", {}).get(key, {})
        history = [name for name in id_map._mch_metadata if f"{prefix}_mch_{name}" in source.shapes]
        clock = source.whole(prefix + _CLOCK) if prefix + _CLOCK in source.shapes else 0
        id_map._current_iter_tensor.fill_(int(clock))
        self._restore_waiting(source, key, facts.get("steps_since_admission", 0))
        first = id_map._output_global_offset
        if facts.get("layout") == self._layout() and len(history) == len(id_map._mch_metadata):
            # Each id keeps its very row, on which the values of later ids depend.
            for name in (IDS, ROWS, *(f"_mch_{name}" for name in history)):
                source.fill(prefix + name, Shard((first,), getattr(id_map, name)))
            return None, 0
        mine = self._own_residents(source, prefix, history)
        kept = replace_residents(id_map, mine)
        rows = torch.full((id_map.output_size(),), -1)
        rows[: len(kept.ids)] = kept.rows
        rows[-1] = spare_row(source, key)
        return IndexMap(rows, first), len(mine.ids) - len(kept.ids)

    def _layout(self) -> list[Any]:
        segments = [row for row in getattr(self.id_map, _SEGMENTS).tolist() if row >= 0]
        routing = is_in_force("zch_even_routing"), self.id_map.input_size()
        return [segments, list(routing) if self.ranks > 1 else None]

    def _is_mine(self, ids: torch.Tensor) -> torch.Tensor:
        return is_resident(ids) & (owner_ranks(ids, self.id_map, self.ranks) == self.rank)

    def _own_residents(self, source: TensorReader, prefix: str, history: list[str]) -> Residents:
        others = [prefix + name for name in (ROWS, *(f"_mch_{name}" for name in history))]
        ids, rows, *values = self._own_entries(source, prefix + IDS, others)
        return Residents(ids, rows, dict(zip(history, values, strict=True)))

    def _own_entries(
        self, source: TensorReader, ids_key: str, others: list[str]
    ) -> list[torch.Tensor]:
        """The saved ids that belong on this rank, and what each of `others` has beside them."""
        found = [torch.empty(1 + len(others), 0, dtype=torch.int64)]
        for offsets, ids in source.blocks(ids_key):
            columns = torch.stack([ids] * (1 + len(others)))
            for key, column in zip(others, columns[1:], strict=True):
                source.fill(key, Shard(offsets, column))
            found.append(columns[:, self._is_mine(ids)])
        return list(torch.cat(found, dim=1))

    def _waiting(self) -> dict[str, torch.Tensor]:
        return {"ids": self.id_map._history_accumulator, **self.id_map._history_metadata}

    def _restore_waiting(self, source: TensorReader, key: str, steps: int) -> None:
        id_map, prefix = self.id_map, f"waiting.{key}."
        id_map._current_iter = int(id_map._current_iter_tensor)
        # Admission comes when the count is exactly the interval, which may have shrunk.
        id_map._last_eviction_iter = id_map._current_iter - min(
            steps, id_map._eviction_interval - 1
        )
        id_map._current_history_buffer_offset, id_map._evicted = 0, False
        if prefix + "ids" not in source.shapes:
            return
        others = [k for k in source.shapes if k.startswith(prefix) and k != prefix + "ids"]
        own = self._own_entries(source, prefix + "ids", others)
        if len(own[0]):
            id_map._init_history_buffers({"": SimpleNamespace(values=lambda: own[0])})
            saved = dict(zip(["ids", *(k.removeprefix(prefix) for k in others)], own, strict=True))
            for name, buffer in self._waiting().items():
                buffer[: len(own[0])] = saved.get(name, id_map._current_iter)
            id_map._current_history_buffer_offset = len(own[0])


def spare_row(source: TensorReader, key: str) -> int:
    """What the first saved shard gave to ids without a row."""
    segments = f"model.{id_map_prefix(key)}{_SEGMENTS}"
    has_segments = segments in source.shapes
    return (
        int(source.whole(segments)[1]) if has_segments else source.shapes[f"model.{key}"][0]
    ) - 1
