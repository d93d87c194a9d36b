"""Warn when a quantized table behind a feature processor is split by row."""

from typing import Any

from recpatch.patches._record import Hook, Original, Patch, warn_once
from recpatch.patches._served_means import is_split_by_row
from recpatch.patches._serving import SHARDED_QUANT_PROCESSED_BAGS


def construct(original: Original, self: Any, *args: Any, **kwargs: Any) -> None:
    original(self, *args, **kwargs)
    if any(map(is_split_by_row, self._lookups)):
        warn_once(
            "a quantized table that is split by row gives its feature processor only a part of "
            "each bag, so position weights go to the wrong ids; shard it table-wise or column-wise"
        )


PATCH = Patch(
    fault=(
        "A hand-built plan may split a quantized feature-processed table by row. Each shard then "
        "counts positions among its own ids only."
    ),
    fix="A warning names the plans that are right.",
    example="a row-wise plan for a quantized table with position weights",
    stock="silence",
    right="a warning",
    hooks=(Hook(f"{SHARDED_QUANT_PROCESSED_BAGS}.__init__", construct),),
)
