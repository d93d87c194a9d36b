"""Give zeros to an id that has no row in a ZCH table."""

from typing import Any

from torchrec.modules.mc_modules import MCHManagedCollisionModule

from recpatch.patches._record import ZCH_BASE, Hook, Original, Patch
from recpatch.patches._serving import QUANTIZED, UNSHARDED_ZCH
from recpatch.patches._tables import table_modules


def compute(original: Original, self: Any, ctx: Any, dist_input: Any) -> Any:
    tables = table_modules(self._embedding_module)
    for name, id_map in self._managed_collision_collection._managed_collision_modules.items():
        if isinstance(id_map, MCHManagedCollisionModule):
            # Zero the spare row before every lookup, since the fused optimizer trains it too.
            tables[name].weight.data[-1].zero_()
    return original(self, ctx, dist_input)


def construct(original: Original, self: Any, *args: Any, **kwargs: Any) -> None:
    """Tell the collection inside which tables have a spare row, since it is quantized by itself."""
    original(self, *args, **kwargs)
    id_maps = self._managed_collision_collection._managed_collision_modules
    self._embedding_module._recpatch_zch_tables = [
        name for name, id_map in id_maps.items() if isinstance(id_map, MCHManagedCollisionModule)
    ]


def quantize(original: Original, module: Any, *args: Any, **kwargs: Any) -> Any:
    """Zero the spare rows, which hold whatever the last training step added to them."""
    for name in getattr(module, "_recpatch_zch_tables", ()):
        table_modules(module)[name].weight.data[-1].zero_()
    return original(module, *args, **kwargs)


PATCH = Patch(
    fault=(
        "An id without a ZCH row reads the last row of whichever shard it was routed to, so its "
        "vector depends on the number of ranks."
    ),
    fix="An id without a row reads zeros, also once quantized. It still counts toward a mean.",
    example="an unseen id in a table of 12 rows on 2 ranks; on 1 rank stock gives 11",
    stock="5",
    right="0",
    opt_in="a pipeline may have learned to rely on the shared row",
    hooks=(
        Hook(f"{ZCH_BASE}.compute", compute),
        Hook(f"{UNSHARDED_ZCH}.__init__", construct),
        Hook(f"{QUANTIZED}:quantize_state_dict", quantize),
    ),
)
