"""Warn when a data-parallel table ignores the optimizer in its `fused_params`."""

from typing import Any

from recpatch.patches._kernel_options import asks_for_optimizer
from recpatch.patches._record import Patch
from recpatch.patches._registry import is_in_force
from recpatch.patches._table_warnings import warn_about_tables


def find_problem(sharded: Any, table: Any) -> str | None:
    if sharded.module_sharding_plan[table.name].sharding_type != "data_parallel":
        return None
    if asks_for_optimizer(table) and not is_in_force("data_parallel_optimizer"):
        return (
            "a data-parallel table ignores the fused optimizer and is left to your dense one; to "
            "change that, call recpatch.patches.apply(enable=['data_parallel_optimizer'])"
        )
    return None


PATCH = Patch(
    fault="A data-parallel table is silently left to the dense optimizer.",
    fix="A warning names the tables and `data_parallel_optimizer`, while that patch is off.",
    example="a data-parallel table with a learning rate in `fused_params`",
    stock="silence",
    right="a warning",
    hooks=warn_about_tables(find_problem),
)
