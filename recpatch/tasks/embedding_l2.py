"""The L2 penalty on the rows that a batch has looked up."""

import torch

from recpatch.config.feature_roles import FeatureRoles
from recpatch.config.root import Config
from recpatch.data.batch import Batch
from recpatch.data.row_penalty import penalized_lookups


class EmbeddingL2:
    """It is part of the loss, so it reaches the tables through any optimizer, on any device."""

    def __init__(self, config: Config) -> None:
        lookups, unpooled = penalized_lookups(config), FeatureRoles(config).unpooled_tables
        self._keys = list(lookups)
        self._unpooled = {
            key for key in lookups if config.table_of(lookups[key].feature) in unpooled
        }

    def penalty(self, looked_up: dict[str, torch.Tensor], batch: Batch) -> torch.Tensor | float:
        """Return the sum over this rank's lookups."""
        if batch.penalty_weights is None:
            return 0.0
        weights_by_key = dict(
            zip(batch.keys, batch.penalty_weights.split(batch.ids_per_key), strict=True)
        )
        terms = []
        for name in self._keys:
            weights = weights_by_key[name]
            if name not in self._unpooled:  # A row has one id or none, and then a vector of zeros.
                has_id = batch.feature(name)[1] > 0
                weights = weights.new_zeros(len(has_id)).masked_scatter_(has_id, weights)
            terms.append(looked_up[name].float().square().sum(dim=1) @ weights)
        return torch.stack(terms).sum() / 2
