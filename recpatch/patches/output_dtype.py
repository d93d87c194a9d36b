from functools import partial, reduce
from typing import Any

import torch
from fbgemm_gpu.split_embedding_configs import SparseType

from recpatch.patches._record import Hook, Original, Patch
from recpatch.patches._tables import placed_tables, shardings
from recpatch.patches._targets import BAGS, SEQUENCES


def create_lookups(original: Original, self: Any) -> None:
    original(self)
    for sharding, lookup in zip(shardings(self), self._lookups, strict=True):
        options = [table.fused_params or {} for table in placed_tables(sharding)]
        dtypes = {option.get("output_dtype", SparseType.FP32).as_dtype() for option in options}
        if dtypes != {torch.float32}:
            lookup.register_forward_hook(partial(_cast, reduce(torch.promote_types, dtypes)))


def _cast(dtype: torch.dtype, lookup: Any, inputs: Any, output: torch.Tensor) -> torch.Tensor:
    return output.to(dtype)


PATCH = Patch(
    fault=(
        "With fp16 output, a rank that owns no table still takes part in the exchange as fp32, "
        "and reads the others' bytes as that. The same happens when tables differ in their types."
    ),
    fix="All ranks exchange in the widest output type of the tables concerned.",
    example="the fp16 sum of rows 2 and 10, while one rank owns no table",
    stock="garbage",
    right="12",
    hooks=tuple(Hook(f"{kind}._create_lookups", create_lookups) for kind in (BAGS, SEQUENCES)),
)
