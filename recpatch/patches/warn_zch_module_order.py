"""Warn when a ZCH collection's id maps are not listed in the order of its tables."""

from typing import Any

from recpatch.patches._record import Hook, Original, Patch, warn_once


def construct(original: Original, self: Any, *args: Any, **kwargs: Any) -> None:
    original(self, *args, **kwargs)
    tables = [config.name for config in self.embedding_configs()]
    if list(self._managed_collision_modules) != tables:
        warn_once(
            f"managed_collision_modules are not in the order of their tables, {tables}, so the "
            "unsharded module swaps their id maps and the sharded one does not; reorder them"
        )


PATCH = Patch(
    fault=(
        "An unsharded ZCH collection pairs id maps with tables by position, and a sharded one by "
        "name. If the id maps are listed in another order than the tables, the two read one "
        "checkpoint differently."
    ),
    fix="A warning gives the right order.",
    example="two id maps listed in the reverse order of their tables",
    stock="silence",
    right="a warning",
    hooks=(Hook("torchrec.modules.mc_modules:ManagedCollisionCollection.__init__", construct),),
)
