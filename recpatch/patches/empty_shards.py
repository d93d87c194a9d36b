from typing import Any

import torch
from fbgemm_gpu.split_embedding_configs import SparseType
from torchrec import KeyedJaggedTensor

from recpatch.patches._record import Hook, Original, Patch
from recpatch.patches._targets import KERNELS


def _zeros(kernel: Any, features: KeyedJaggedTensor, *shape: int) -> torch.Tensor:
    dtype = SparseType.from_int(kernel.emb_module.output_dtype).as_dtype()
    # With a gradient, or this rank would skip the backward collective that the others wait in.
    return torch.zeros(shape, dtype=dtype, device=features.device(), requires_grad=True).clone()


def _is_empty_on_cpu(kernel: Any, features: KeyedJaggedTensor) -> bool:
    return not any(kernel._local_rows) and features.device().type == "cpu"


def pooled(
    original: Original, self: Any, features: KeyedJaggedTensor, *args: Any, **kwargs: Any
) -> torch.Tensor:
    if not _is_empty_on_cpu(self, features):
        return original(self, features, *args, **kwargs)
    widths = [self._local_cols[table] for table in self._feature_table_map]
    if not features.variable_stride_per_key():
        return _zeros(self, features, features.stride(), sum(widths))
    sizes = zip(features.stride_per_key(), widths, strict=True)
    return _zeros(self, features, sum(rows * width for rows, width in sizes))


def unpooled(original: Original, self: Any, features: KeyedJaggedTensor) -> torch.Tensor:
    if not _is_empty_on_cpu(self, features):
        return original(self, features)
    return _zeros(self, features, features.values().numel(), self._local_cols[0])


PATCH = Patch(
    fault=(
        "A small row-wise table leaves the last ranks without rows. FBGEMM takes a kernel without "
        "host memory for one that lives on a GPU, and fails on a CPU."
    ),
    fix="A kernel without rows returns zeros.",
    example="a row-wise table of 4 rows on 3 ranks",
    stock="a crash",
    right="no error",
    hooks=(
        Hook(f"{KERNELS}:BatchedFusedEmbeddingBag.forward", pooled),
        Hook(f"{KERNELS}:BatchedFusedEmbedding.forward", unpooled),
    ),
)
