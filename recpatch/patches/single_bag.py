"""Plan and run a lone `nn.EmbeddingBag` under `EmbeddingBagSharder`."""

from typing import Any

import torch
from torch.nn.functional import pad

from recpatch.patches._record import Hook, Original, Patch

_SHARDER = "torchrec.distributed.embeddingbag:EmbeddingBagSharder"
_BAG = "torchrec.distributed.embeddingbag:ShardedEmbeddingBag"


def sharding_types(original: Original, self: Any, compute_device_type: str) -> list[str]:
    return [kind for kind in original(self, compute_device_type) if kind != "table_wise"]


def construct(original: Original, self: Any, module: Any, *args: Any, **kwargs: Any) -> None:
    original(self, module, *args, **kwargs)
    self._recpatch_lacks_last_offset = not module.include_last_offset


def input_dist(
    original: Original,
    self: Any,
    ctx: Any,
    input: torch.Tensor,
    offsets: torch.Tensor | None = None,
    per_sample_weights: torch.Tensor | None = None,
) -> Any:
    if offsets is None and input.dim() == 2:
        offsets = torch.arange(len(input) + 1, device=input.device) * input.shape[1]
        input = input.flatten()
        if per_sample_weights is not None:
            per_sample_weights = per_sample_weights.flatten()
    elif offsets is not None and vars(self).get("_recpatch_lacks_last_offset"):
        offsets = pad(offsets, (0, 1), value=len(input))
    return original(self, ctx, input, offsets, per_sample_weights)


PATCH = Patch(
    fault=(
        "For a lone `nn.EmbeddingBag` the planner picks table-wise sharding, which its sharder "
        "then refuses. Under any other plan, it takes only offsets that include the last one."
    ),
    fix="Table-wise sharding is not offered, and the input is read as `nn.EmbeddingBag` reads it.",
    example="the default planner on an `nn.EmbeddingBag` of 10,000 rows",
    stock="a crash",
    right="no error",
    hooks=(
        Hook(f"{_SHARDER}.sharding_types", sharding_types),
        Hook(f"{_BAG}.__init__", construct),
        Hook(f"{_BAG}.input_dist", input_dist),
    ),
)
