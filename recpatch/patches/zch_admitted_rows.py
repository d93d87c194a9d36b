from contextlib import ExitStack
from functools import partial
from typing import Any

import torch

from recpatch.patches._initializers import Recipe, derive_seed, record
from recpatch.patches._record import Hook, Original, Patch
from recpatch.patches._tables import overridden
from recpatch.patches._targets import ZCH_BASE


def evict(original: Original, self: Any, evictions_per_table: dict[str, Any]) -> None:
    id_maps = self._managed_collision_collection
    recipes = vars(self).setdefault("_recpatch_recipes", {})
    with ExitStack() as stack:
        for name, rows in evictions_per_table.items():
            id_map = id_maps._managed_collision_modules[name]
            if rows is None or not hasattr(id_map, "_current_iter"):
                continue
            config = self._embedding_module._table_name_to_config[name]
            if name not in recipes:
                recipes[name] = record(
                    config.init_fn, (config.num_embeddings, config.embedding_dim)
                )
            if recipes[name]:
                first_row = id_maps._table_to_offset[name]
                # From no generator's state, so that a resumed run draws the same.
                seed = derive_seed(torch.initial_seed(), name, first_row, id_map._current_iter)
                fill = partial(_fill, recipes[name], rows + first_row, seed)
                stack.enter_context(overridden(config, "init_fn", fill))
        original(self, evictions_per_table)


def _fill(recipe: Recipe, rows: torch.Tensor, seed: int, values: torch.Tensor) -> torch.Tensor:
    return recipe.fill(values, rows, seed)


PATCH = Patch(
    fault=(
        "The rows that a ZCH table hands to new ids go through `init_fn` as if they were a table "
        "of their own. The scale then depends on how many ids are new, and ranks with one seed "
        "draw the same rows."
    ),
    fix=(
        "An `init_fn` of in-place elementwise steps is recorded for the whole table's shape, and "
        "each rank takes those steps with a generator of its own. Any other is called as before."
    ),
    example="the spread of 100 new rows, in a Xavier table of 3,000 by 16",
    stock="0.13",
    right="0.026",
    hooks=(Hook(f"{ZCH_BASE}._evict", evict),),
)
