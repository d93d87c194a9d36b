"""Warn when the weights of a batch's ids need a gradient, which sharded bags do not give."""

from typing import Any

import torch

from recpatch.patches._features import as_jagged, sample_weights
from recpatch.patches._record import BAGS, ZCH_BAGS, Hook, Original, Patch, warn_once


def input_dist(original: Original, self: Any, ctx: Any, features: Any) -> Any:
    features = as_jagged(features)
    weights = sample_weights(features)
    if weights is not None and weights.requires_grad and torch.is_grad_enabled():
        warn_once(
            "a batch's weights need a gradient, but get none from bags that are sharded over "
            "ranks, so the layer that makes them does not train; make it the feature processor of "
            "a FeatureProcessedEmbeddingBagCollection, or look the ids up in an "
            "EmbeddingCollection, and weigh and pool the vectors yourself"
        )
    return original(self, ctx, features)


PATCH = Patch(
    fault=(
        "Weights that a layer makes for each id, such as attention or a gate, lose their gradient "
        "on the way to the table's rank. That layer never trains."
    ),
    fix="A warning names two ways to build such a model.",
    example="a batch whose weights need a gradient",
    stock="silence",
    right="a warning",
    # Outermost, since other patches may reorder the batch without a gradient.
    hooks=tuple(Hook(f"{bags}.input_dist", input_dist, layer=-4) for bags in (BAGS, ZCH_BAGS)),
)
