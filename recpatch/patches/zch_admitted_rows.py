"""Initialize the rows of newly admitted ZCH ids as rows of the full table."""

from contextlib import ExitStack
from functools import partial
from typing import Any

import torch

from recpatch.patches._initializers import Recipe, derive_seed, record
from recpatch.patches._record import ZCH_BASE, Hook, Original, Patch
from recpatch.patches._tables import overridden


def evict(original: Original, self: Any, evictions_per_table: dict[str, Any]) -> None:
    id_maps = self._managed_collision_collection
    with ExitStack() as stack:
        for name, local_rows in evictions_per_table.items():
            id_map = id_maps._managed_collision_modules[name]
            if local_rows is None or not hasattr(id_map, "_current_iter"):
                continue
            config = self._embedding_module._table_name_to_config[name]
            recipe = _cached_recipe(self, config)
            if recipe is None:
                continue
            first_row = id_maps._table_to_offset[name]
            # The seed depends on no generator's state, so a resumed run draws the same values.
            seed = derive_seed(torch.initial_seed(), name, first_row, id_map._current_iter)
            init_fn = partial(recipe.fill, rows=local_rows + first_row, seed=seed)
            stack.enter_context(overridden(config, "init_fn", init_fn))
        original(self, evictions_per_table)


def _cached_recipe(sharded: Any, config: Any) -> Recipe | None:
    recipes = vars(sharded).setdefault("_recpatch_recipes", {})
    if config.name not in recipes:
        recipes[config.name] = record(config.init_fn, (config.num_embeddings, config.embedding_dim))
    return recipes[config.name]


PATCH = Patch(
    fault=(
        "The rows that a ZCH table hands to new ids go through `init_fn` as if they were a table "
        "of their own. The scale then depends on how many ids are new, and ranks with one seed "
        "draw the same rows."
    ),
    fix=(
        "An `init_fn` of in-place elementwise operations is recorded for the whole table's shape, "
        "and each rank replays them with a generator of its own. Any other `init_fn` is called as "
        "in stock TorchRec."
    ),
    example="the standard deviation of 100 new rows, in a Xavier table of 3,000 by 16",
    stock="0.13",
    right="0.026",
    hooks=(Hook(f"{ZCH_BASE}._evict", evict),),
)
