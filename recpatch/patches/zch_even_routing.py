"""Route ZCH ids to ranks by a hash, so that small ids use the rows of every rank."""

from typing import Any

from torchrec import KeyedJaggedTensor
from torchrec.distributed.embedding_types import KJTList
from torchrec.modules.mc_modules import MCHManagedCollisionModule

from recpatch.patches._features import copy_with
from recpatch.patches._record import ZCH_ID_MAPS, Hook, Original, Patch
from recpatch.patches._zch_ids import block_size, mix_bits


def create_input_dists(original: Original, self: Any, input_feature_names: list[str]) -> None:
    original(self, input_feature_names)
    # Other kinds of id map hash for themselves, and rely on their own routing.
    id_maps = self._managed_collision_modules.values()
    if all(isinstance(id_map, MCHManagedCollisionModule) for id_map in id_maps):
        for router in self._input_dists:
            router._feature_block_sizes_tensor.fill_(block_size(router._world_size))
            router._recpatch_hashes_ids = router._world_size > 1


def route(original: Original, self: Any, sparse_features: KeyedJaggedTensor) -> Any:
    """Hash the ids before they are sent."""
    if getattr(self, "_recpatch_hashes_ids", False):
        sparse_features = copy_with(sparse_features, values=mix_bits(sparse_features.values()))
    return original(self, sparse_features)


def compute(original: Original, self: Any, ctx: Any, dist_input: KJTList) -> KJTList:
    """Undo the hash on the rank that has received the ids."""
    is_hashed = getattr(self._input_dists[0], "_recpatch_hashes_ids", False)
    # A batch with a vector of weights for each id goes through another router, unhashed.
    if is_hashed and not getattr(self, "_use_2d_weights", False):
        unhashed = [
            copy_with(features, values=mix_bits(features.values(), undo=True))
            for features in dist_input
        ]
        dist_input = KJTList(unhashed)
    return original(self, ctx, dist_input)


PATCH = Patch(
    fault=(
        "Raw ids are routed to ranks in blocks of 2^63 / ranks, so small ids all go to the first "
        "rank and the other ranks' rows stay empty."
    ),
    fix="Ids are routed by a multiplicative hash. The tables still store the raw ids.",
    example="ids that own a row, of 1000 to 1099 in 120 rows on 3 ranks",
    stock="39",
    right="100",
    opt_in="ids move to other ranks, so a checkpoint only fits runs that make the same choice",
    hooks=(
        Hook(f"{ZCH_ID_MAPS}._create_input_dists", create_input_dists),
        Hook("torchrec.distributed.sharding.rw_sharding:RwSparseFeaturesDist.forward", route),
        Hook(f"{ZCH_ID_MAPS}.compute", compute),
    ),
)
