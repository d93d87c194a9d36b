"""Warn when a collection with `is_weighted=False` gets a batch with weights."""

from typing import Any

from recpatch.patches._features import as_jagged, sample_weights
from recpatch.patches._record import BAGS, Hook, Original, Patch, warn_once


def input_dist(original: Original, self: Any, ctx: Any, features: Any) -> Any:
    features = as_jagged(features)
    if not self._is_weighted and sample_weights(features) is not None:
        warn_once(
            "a collection with is_weighted=False got a batch with weights, which it applies when "
            "sharded and ignores when not; leave the weights out, or set is_weighted=True"
        )
    return original(self, ctx, features)


PATCH = Patch(
    fault=(
        "Bags with `is_weighted=False` ignore a batch's weights when unsharded, and multiply by "
        "them when sharded."
    ),
    fix="A warning names both ways to make them agree.",
    example="a batch with weights for an unweighted collection",
    stock="silence",
    right="a warning",
    hooks=(Hook(f"{BAGS}.input_dist", input_dist),),
)
