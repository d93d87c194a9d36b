"""Make all ranks exchange their embeddings in the same dtype."""

from functools import partial, reduce
from typing import Any

import torch
from fbgemm_gpu.split_embedding_configs import SparseType

from recpatch.patches._record import BAGS, SEQUENCES, Hook, Original, Patch
from recpatch.patches._tables import placed_tables, shardings


def create_lookups(original: Original, self: Any) -> None:
    original(self)
    for sharding, lookup in zip(shardings(self), self._lookups, strict=True):
        dtypes = {_output_dtype(table) for table in placed_tables(sharding)}
        if dtypes != {torch.float32}:
            widest = reduce(torch.promote_types, dtypes)
            lookup.register_forward_hook(partial(_cast_output, widest))


def _output_dtype(table: Any) -> torch.dtype:
    options = table.fused_params or {}
    return options.get("output_dtype", SparseType.FP32).as_dtype()


def _cast_output(
    dtype: torch.dtype, lookup: Any, inputs: Any, output: torch.Tensor
) -> torch.Tensor:
    return output.to(dtype)


PATCH = Patch(
    fault=(
        "With fp16 output, a rank that owns no table still takes part in the exchange as fp32, and "
        "misreads the other ranks' bytes. The same happens when tables have different output "
        "types."
    ),
    fix="All ranks exchange in the widest output type of the tables concerned.",
    example="the fp16 sum of rows 2 and 10, while one rank owns no table",
    stock="garbage",
    right="12",
    hooks=tuple(
        Hook(f"{collection}._create_lookups", create_lookups) for collection in (BAGS, SEQUENCES)
    ),
)
