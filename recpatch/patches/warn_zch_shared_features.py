"""Warn when ZCH tables share a feature, in a module that is quantized or not sharded."""

from collections import Counter
from typing import Any

from recpatch.patches._record import Hook, Original, Patch, warn_once
from recpatch.patches._serving import (
    QUANT_ZCH_BAGS,
    QUANT_ZCH_BAGS_SINCE,
    QUANT_ZCH_SEQUENCES,
    UNSHARDED_ZCH,
)


def forward(original: Original, self: Any, *args: Any, **kwargs: Any) -> Any:
    _warn_if_shared(self._managed_collision_collection)
    return original(self, *args, **kwargs)


def construct(original: Original, self: Any, *args: Any, **kwargs: Any) -> None:
    original(self, *args, **kwargs)
    _warn_if_shared(self._managed_collision_collection)


def _warn_if_shared(id_maps: Any) -> None:
    features = id_maps._feature_names
    if len(set(features)) < len(features):
        shared = [feature for feature, count in Counter(features).items() if count > 1]
        warn_once(
            f"ZCH tables share the features {shared}, which only sharded training looks up with "
            "each table's own id map; give each table its own copy of a feature, under another key"
        )


PATCH = Patch(
    fault=(
        "If ZCH tables share a feature, an unsharded or quantized collection reads all of them at "
        "the rows that one table's id map gives. Sharded training uses each table's own."
    ),
    fix="A warning says to give each table its own key.",
    example="a lookup in two quantized ZCH tables that share a feature",
    stock="silence",
    right="a warning",
    hooks=(
        Hook(f"{UNSHARDED_ZCH}.forward", forward),
        Hook(f"{QUANT_ZCH_BAGS}.__init__", construct, since=QUANT_ZCH_BAGS_SINCE),
        Hook(f"{QUANT_ZCH_SEQUENCES}.__init__", construct),
    ),
)
