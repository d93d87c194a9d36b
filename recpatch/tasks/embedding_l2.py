"""The L2 penalty on the rows that a batch has looked up."""

import torch

from recpatch.config.root import Config
from recpatch.data.batch import Batch
from recpatch.data.row_penalty import penalized_features
from recpatch.models.inputs import pool_jagged


class EmbeddingL2:
    """It is part of the loss, so it reaches the tables through any optimizer, on any device."""

    def __init__(self, config: Config) -> None:
        self._features = penalized_features(config)
        unpooled_tables = config.sequence_tables | config.penalized_bag_tables
        self._unpooled = {
            name for name in self._features if config.table_of(name) in unpooled_tables
        }
        # For each feature that is pooled here and not by TorchRec: whether it takes the mean.
        self._takes_mean = {
            name: config.table_owner(name).pooling_mode == "mean"
            for name in config.sparse_features
            if config.table_of(name) in config.penalized_bag_tables
        }

    def penalty(self, looked_up: dict[str, torch.Tensor], batch: Batch) -> torch.Tensor | float:
        """Return the sum over this rank's lookups."""
        if batch.penalty_weights is None:
            return 0.0
        weights_by_key = dict(
            zip(batch.keys, batch.penalty_weights.split(batch.ids_per_key), strict=True)
        )
        terms = []
        for name in self._features:
            weights = weights_by_key[name]
            if name not in self._unpooled:  # A row has one id or none, and then a vector of zeros.
                has_id = batch.feature(name)[1] > 0
                weights = weights.new_zeros(len(has_id)).masked_scatter_(has_id, weights)
            terms.append(looked_up[name].float().square().sum(dim=1) @ weights)
        return torch.stack(terms).sum() / 2

    def pooled(self, looked_up: dict[str, torch.Tensor], batch: Batch) -> dict[str, torch.Tensor]:
        """Pool the features whose rows were looked up one by one for their penalty."""
        if not self._takes_mean:
            return looked_up
        pooled = dict(looked_up)
        for name, mean in self._takes_mean.items():
            weights = None
            if batch.id_weights is not None:
                weights = batch.id_weights.split(batch.ids_per_key)[batch.keys.index(name)]
            pooled[name] = pool_jagged(looked_up[name], batch.feature(name)[1], weights, mean)
        return pooled
