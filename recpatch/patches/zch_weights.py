from typing import Any

import torch
from torchrec import JaggedTensor, KeyedJaggedTensor

from recpatch.patches._features import replaced, sample_weights
from recpatch.patches._record import Hook, Original, Patch
from recpatch.patches._tables import overridden
from recpatch.patches._targets import ZCH_BAGS


def input_dist(original: Original, self: Any, ctx: Any, features: KeyedJaggedTensor) -> Any:
    id_maps = self._managed_collision_collection
    if sample_weights(features) is None:
        return original(self, ctx, features)
    if not self._embedding_module._is_weighted:
        return original(self, ctx, replaced(features, weights=None))
    if id_maps.need_preprocess:
        features = replaced(features, values=_preprocessed_ids(id_maps, features))
    # The weights get lost in the preprocessing step alone.
    with overridden(id_maps, "need_preprocess", False):
        return original(self, ctx, features)


@torch.no_grad()
def _preprocessed_ids(id_maps: Any, features: KeyedJaggedTensor) -> torch.Tensor:
    names = [name for tables in id_maps._sharding_tables for name in tables]
    parts = []
    for name, part in zip(names, features.split(id_maps._table_feature_splits), strict=True):
        raw = JaggedTensor(part.values(), lengths=part.lengths())
        parts.append(
            id_maps._managed_collision_modules[name].preprocess({name: raw})[name].values()
        )
    return torch.cat(parts)


PATCH = Patch(
    fault="A weighted managed-collision collection drops the weights of its ids.",
    fix="The weights travel with their ids.",
    example="the sum of two ZCH rows that hold 1, with weights 2 and 3",
    stock="2",
    right="5",
    requires="zch_input_dist",
    # Inside that patch, which has put the features in table order.
    hooks=(Hook(f"{ZCH_BAGS}.input_dist", input_dist, layer=1),),
)
