"""Warn about options in `fused_params` that have no effect."""

from typing import Any

from recpatch.patches._kernel_options import ignored_options
from recpatch.patches._record import Patch
from recpatch.patches._table_warnings import warn_about_tables


def find_problem(sharded: Any, table: Any) -> str | None:
    device_type = sharded._device.type if sharded._device else "cpu"
    ignored = ignored_options(table, device_type)
    if not ignored:
        return None
    listed = " and ".join(f"{option} ({reason})" for option, reason in ignored.items())
    return f"FBGEMM ignores {listed}; remove it"


PATCH = Patch(
    fault=(
        "FBGEMM's SGD and Adagrad accept `momentum` and `weight_decay` and ignore them. Row-wise "
        "Adagrad ignores `weight_decay` without `weight_decay_mode`, and on a CPU also for any "
        "pooled fp32 table with a single feature."
    ),
    fix="A warning names the tables, the option and why it has no effect.",
    example="fused SGD with a momentum of 0.9",
    stock="silence",
    right="a warning",
    hooks=warn_about_tables(find_problem),
)
