from typing import Any

from recpatch.patches._advice import warn_about_tables
from recpatch.patches._kernel_options import ignored_options
from recpatch.patches._record import Patch


def inspect(sharded: Any, table: Any) -> str | None:
    ignored = ignored_options(table, sharded._device.type if sharded._device else "cpu")
    causes = [f"{option} ({why})" for option, why in ignored.items()]
    return f"FBGEMM ignores {' and '.join(causes)}; remove it" if causes else None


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
    hooks=warn_about_tables(inspect),
)
