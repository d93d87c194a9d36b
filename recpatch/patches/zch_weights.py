"""Keep the weights of a batch's ids on their way through a ZCH collection."""

from typing import Any

import torch
from torchrec import JaggedTensor, KeyedJaggedTensor

from recpatch.patches._features import copy_with, sample_weights
from recpatch.patches._record import ZCH_BAGS, Hook, Original, Patch
from recpatch.patches._tables import overridden


def input_dist(original: Original, self: Any, ctx: Any, features: KeyedJaggedTensor) -> Any:
    if sample_weights(features) is None:
        return original(self, ctx, features)
    if not self._embedding_module._is_weighted:
        return original(self, ctx, copy_with(features, weights=None))
    # Only TorchRec's preprocessing step loses the weights, so do that step here instead.
    id_maps = self._managed_collision_collection
    if id_maps.need_preprocess:
        features = copy_with(features, values=_preprocessed_ids(id_maps, features))
    with overridden(id_maps, "need_preprocess", False):
        return original(self, ctx, features)


@torch.no_grad()
def _preprocessed_ids(id_maps: Any, features: KeyedJaggedTensor) -> torch.Tensor:
    table_names = [name for tables in id_maps._sharding_tables for name in tables]
    features_per_table = features.split(id_maps._table_feature_splits)
    ids_per_table = []
    for name, table_features in zip(table_names, features_per_table, strict=True):
        raw_ids = JaggedTensor(table_features.values(), lengths=table_features.lengths())
        preprocessed = id_maps._managed_collision_modules[name].preprocess({name: raw_ids})
        ids_per_table.append(preprocessed[name].values())
    return torch.cat(ids_per_table)


PATCH = Patch(
    fault="A weighted managed-collision collection drops the weights of its ids.",
    fix="The weights are sent to the other ranks along with their ids.",
    example="the sum of two ZCH rows that hold 1, with weights 2 and 3",
    stock="2",
    right="5",
    requires="zch_input_dist",
    # This runs inside zch_input_dist, which has put the features in table order.
    hooks=(Hook(f"{ZCH_BAGS}.input_dist", input_dist, layer=1),),
)
