"""Keep the ids and the vectors of a trained ZCH module when it is sharded."""

from typing import Any

import torch
from torchrec.modules.mc_modules import MCHManagedCollisionModule

from recpatch.patches._record import ZCH_BASE, Hook, Original, Patch, warn_once
from recpatch.patches._tables import holds_values, table_modules
from recpatch.patches._zch_ids import owner_ranks, read_residents, replace_residents


def construct(original: Original, self: Any, module: Any, *args: Any, **kwargs: Any) -> None:
    original(self, module, *args, **kwargs)
    for name, id_map in module._managed_collision_collection._managed_collision_modules.items():
        if not isinstance(id_map, MCHManagedCollisionModule):
            continue
        vectors = table_modules(module._embedding_module)[name].weight
        is_on_meta = vectors.is_meta or id_map._mch_sorted_raw_ids.is_meta
        if not is_on_meta and holds_values(self):
            _copy_local_ids(self, name, id_map, vectors.data)


def _copy_local_ids(sharded: Any, name: str, unsharded_map: Any, vectors: torch.Tensor) -> None:
    """Copy the ids that are routed to this rank, and their vectors, into its shard."""
    residents = read_residents(unsharded_map)
    if len(residents.ids) == 0:
        return
    rank = sharded._env.rank
    owners = owner_ranks(residents.ids, unsharded_map, sharded._env.world_size)
    candidates = residents.select(owners == rank)
    id_map = sharded._managed_collision_collection._managed_collision_modules[name]
    kept = replace_residents(id_map, candidates)
    id_map._current_iter_tensor.copy_(unsharded_map._current_iter_tensor)

    weight = table_modules(sharded._embedding_module)[name].weight.data
    weight[: len(kept.ids)] = vectors[kept.rows.to(vectors.device)]
    weight[-1] = vectors[-1]  # The spare row, which ids without a row read.
    dropped_count = len(candidates.ids) - len(kept.ids)
    if dropped_count:
        warn_once(
            f"rank {rank} has no room for the {dropped_count} coldest ids of table {name!r}; "
            "enlarge the table, or call recpatch.patches.apply(enable=['zch_even_routing'])"
        )


PATCH = Patch(
    fault="Sharding a trained ZCH module empties its id map, so every id loses its vector.",
    fix=(
        "Each id moves to the rank that it is routed to, with its vector and its counts. Where a "
        "rank has no room for all, the least used are dropped, with a warning."
    ),
    example="ids that own a row after sharding a module that knew 3",
    stock="0",
    right="3",
    hooks=(Hook(f"{ZCH_BASE}.__init__", construct),),
)
