from typing import Any

import torch
from torchrec.modules.mc_modules import MCHManagedCollisionModule

from recpatch.patches._record import Hook, Original, Patch, warn_once
from recpatch.patches._tables import holds_values, table_modules
from recpatch.patches._targets import ZCH_BASE
from recpatch.patches._zch_ids import owner_ranks, read_residents, replace_residents


def construct(original: Original, self: Any, module: Any, *args: Any, **kwargs: Any) -> None:
    original(self, module, *args, **kwargs)
    for name, source in module._managed_collision_collection._managed_collision_modules.items():
        vectors = table_modules(module._embedding_module)[name].weight
        is_filled = isinstance(source, MCHManagedCollisionModule) and not vectors.is_meta
        if is_filled and not source._mch_sorted_raw_ids.is_meta and holds_values(self):
            _move_in(self, name, source, vectors.data)


def _move_in(sharded: Any, name: str, source: Any, vectors: torch.Tensor) -> None:
    everyone = read_residents(source)
    if not len(everyone.ids):
        return
    id_map = sharded._managed_collision_collection._managed_collision_modules[name]
    mine = everyone.select(
        owner_ranks(everyone.ids, source, sharded._env.world_size) == sharded._env.rank
    )
    kept = replace_residents(id_map, mine)
    id_map._current_iter_tensor.copy_(source._current_iter_tensor)
    weight = table_modules(sharded._embedding_module)[name].weight.data
    weight[: len(kept.ids)] = vectors[kept.rows.to(vectors.device)]
    weight[-1] = vectors[-1]  # What an id without a row reads.
    if lost := len(mine.ids) - len(kept.ids):
        warn_once(
            f"rank {sharded._env.rank} has no room for the {lost} coldest ids of table {name!r}; "
            "enlarge the table, or call recpatch.patches.apply(enable=['zch_even_routing'])"
        )


PATCH = Patch(
    fault="Sharding a trained ZCH module empties its id map, so every id loses its vector.",
    fix=(
        "Each id moves to the rank that it is routed to, with its vector and its counts. Where a "
        "rank has no room for all, the coldest go, with a warning."
    ),
    example="ids that own a row after sharding a module that knew 3",
    stock="0",
    right="3",
    hooks=(Hook(f"{ZCH_BASE}.__init__", construct),),
)
