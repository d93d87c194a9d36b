"""Skip a ZCH table's admission filter on a rank that has received no ids."""

from typing import Any

from recpatch.patches._record import ZCH_ID_MAP, Hook, Original, Patch


def coalesce_history(original: Original, self: Any) -> None:
    has_ids = self._current_history_buffer_offset > 0
    has_filter = self._eviction_policy._threshold_filtering_func is not None
    if has_ids or not has_filter:
        original(self)


PATCH = Patch(
    fault=(
        "A ZCH table's admission filter also runs on a rank that got no ids, where "
        "`dynamic_threshold_filter` divides by their number."
    ),
    fix="With no ids to admit, the filter is not called.",
    example="a batch of small ids on 2 ranks, with `dynamic_threshold_filter`",
    stock="a crash",
    right="no error",
    hooks=(Hook(f"{ZCH_ID_MAP}._coalesce_history", coalesce_history),),
)
