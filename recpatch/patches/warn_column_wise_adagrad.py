"""Warn when a table with a row-wise optimizer is split by column."""

from typing import Any

from recpatch.patches._kernel_options import optimizer_of
from recpatch.patches._record import Patch
from recpatch.patches._table_warnings import warn_about_tables


def find_problem(sharded: Any, table: Any) -> str | None:
    is_split_by_column = table.local_cols < table.embedding_dim
    if is_split_by_column and "ROWWISE" in optimizer_of(table).name:
        return (
            "a row-wise optimizer keeps one sum for each column shard, so the plan changes what "
            "is learned; shard by table or by row, or use plain Adagrad"
        )
    return None


PATCH = Patch(
    fault=(
        "Under column-wise or grid sharding, row-wise Adagrad averages over a shard's columns and "
        "not the row's, so it takes a different step from the unsharded table's."
    ),
    fix="A warning names the tables and the alternatives.",
    example="a column-wise table with row-wise Adagrad",
    stock="silence",
    right="a warning",
    hooks=warn_about_tables(find_problem),
)
