from typing import Any

from recpatch.patches._record import Hook, Original, Patch
from recpatch.patches._targets import ZCH_ID_MAP


def coalesce_history(original: Original, self: Any) -> None:
    has_filter = self._eviction_policy._threshold_filtering_func is not None
    if self._current_history_buffer_offset or not has_filter:
        original(self)


PATCH = Patch(
    fault=(
        "A ZCH table's admission filter also runs on a rank that got no ids, where "
        "`dynamic_threshold_filter` divides by their number."
    ),
    fix="With no ids to admit, the filter is not asked.",
    example="a batch of small ids on 2 ranks, with `dynamic_threshold_filter`",
    stock="a crash",
    right="no error",
    hooks=(Hook(f"{ZCH_ID_MAP}._coalesce_history", coalesce_history),),
)
