"""Find a ZCH id's row first, and then send it to the quantized shard that holds that row."""

from typing import Any

from torchrec import KeyedJaggedTensor
from torchrec.distributed.embedding_types import KJTList
from torchrec.distributed.quant_embedding import ShardedQuantEmbeddingCollection
from torchrec.distributed.quant_embeddingbag import ShardedQuantEmbeddingBagCollection
from torchrec.modules.mc_modules import ManagedCollisionCollection, MCHManagedCollisionModule

from recpatch.patches._record import Hook, Original, Patch
from recpatch.patches._serving import (
    QUANT_ZCH_BAGS_SINCE,
    SHARDED_QUANT_ZCH_BAGS,
    SHARDED_QUANT_ZCH_SEQUENCES,
)
from recpatch.patches._tables import table_configs
from recpatch.patches._zch_ids import FREE


def input_dist(original: Original, self: Any, ctx: Any, features: KeyedJaggedTensor) -> Any:
    if "_recpatch_id_maps" not in vars(self):
        # Not as a submodule, which would add keys to the state dict.
        vars(self)["_recpatch_id_maps"] = _whole_id_maps(self, features)
    if self._recpatch_id_maps is None:
        return original(self, ctx, features)

    # torch.fx can only follow `__call__` of a submodule.
    rows = self._recpatch_id_maps.forward(features)
    if self._return_remapped_features and hasattr(ctx, "remapped_kjt"):
        ctx.remapped_kjt = KJTList([rows])
    return _plain_class(self).input_dist(self, ctx, rows)


def compute(original: Original, self: Any, ctx: Any, dist_input: Any) -> Any:
    if vars(self).get("_recpatch_id_maps") is None:
        return original(self, ctx, dist_input)
    return _plain_class(self).compute(self, ctx, dist_input)


def _whole_id_maps(sharded: Any, features: KeyedJaggedTensor) -> Any:
    """Return the id maps of the unsharded module, or None if the shards' own are to be used."""
    collection = sharded._managed_collision_collection
    configs = table_configs(sharded)
    id_maps = {
        config.name: collection._managed_collision_modules[config.name] for config in configs
    }
    # Other kinds of id map hash for themselves, and rely on their own routing.
    if not all(isinstance(id_map, MCHManagedCollisionModule) for id_map in id_maps.values()):
        return None
    ranks = collection._managed_collision_modules_per_rank
    shard_maps = [id_map for rank in ranks for id_map in rank.values()]
    if any(id_map._mch_sorted_raw_ids.is_meta for id_map in [*id_maps.values(), *shard_maps]):
        return None
    was_loaded_by_shard = any((id_map._mch_sorted_raw_ids != FREE).any() for id_map in shard_maps)
    if was_loaded_by_shard:
        return None
    return ManagedCollisionCollection(id_maps, configs).to(features.device()).eval()


def _plain_class(sharded: Any) -> Any:
    """Return the base class, which looks rows up without id maps."""
    if isinstance(sharded, ShardedQuantEmbeddingBagCollection):
        return ShardedQuantEmbeddingBagCollection
    return ShardedQuantEmbeddingCollection


PATCH = Patch(
    fault=(
        "The shards of a quantized ZCH collection get empty id maps, and ids are routed to them by "
        "another rule than in training. So every id reads a spare row."
    ),
    fix=(
        "The unsharded id map finds each id's row, however the ids were routed in training, and "
        "the shard with that row looks it up. Id maps that you load shard by shard are still used."
    ),
    example="the id that owns row 3, in a quantized table of 12 rows in 2 shards",
    stock="11",
    right="3",
    hooks=(
        Hook(f"{SHARDED_QUANT_ZCH_BAGS}.input_dist", input_dist, since=QUANT_ZCH_BAGS_SINCE),
        Hook(f"{SHARDED_QUANT_ZCH_BAGS}.compute", compute, since=QUANT_ZCH_BAGS_SINCE),
        Hook(f"{SHARDED_QUANT_ZCH_SEQUENCES}.input_dist", input_dist),
        Hook(f"{SHARDED_QUANT_ZCH_SEQUENCES}.compute", compute),
    ),
)
