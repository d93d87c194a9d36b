"""Warn when a sharded table asks for a fused optimizer but has the dense kernel."""

from typing import Any

from recpatch.patches._kernel_options import asks_for_optimizer
from recpatch.patches._record import Patch
from recpatch.patches._table_warnings import warn_about_tables


def find_problem(sharded: Any, table: Any) -> str | None:
    placement = sharded.module_sharding_plan[table.name]
    is_sharded = placement.sharding_type != "data_parallel"
    if is_sharded and placement.compute_kernel == "dense" and asks_for_optimizer(table):
        return (
            "the plan has the dense kernel, which is slow and ignores fused_params; set "
            "compute_kernel = 'fused' on the plan's entry, or call apply_optimizer_in_backward "
            "before construct_module_sharding_plan"
        )
    return None


PATCH = Patch(
    fault=(
        "A hand-built plan takes the dense kernel even when the sharder has `fused_params`. The "
        "fused optimizer then never moves the table, and each step builds a gradient of its size."
    ),
    fix="A warning names the tables and how to get the fused kernel.",
    example="a hand-built plan with a learning rate in `fused_params`",
    stock="silence",
    right="a warning",
    hooks=warn_about_tables(find_problem),
)
