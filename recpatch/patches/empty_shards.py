"""Return zeros from a CPU kernel whose shards have no rows."""

from typing import Any

import torch
from fbgemm_gpu.split_embedding_configs import SparseType
from torchrec import KeyedJaggedTensor

from recpatch.patches._record import KERNELS, Hook, Original, Patch


def look_up_pooled(
    original: Original, self: Any, features: KeyedJaggedTensor, *args: Any, **kwargs: Any
) -> torch.Tensor:
    if not _is_empty_on_cpu(self, features):
        return original(self, features, *args, **kwargs)
    widths = [self._local_cols[table] for table in self._feature_table_map]
    if not features.variable_stride_per_key():
        return _zero_output(self, features, (features.stride(), sum(widths)))
    # The output of a variable batch is flat.
    shapes = zip(features.stride_per_key(), widths, strict=True)
    size = sum(rows * width for rows, width in shapes)
    return _zero_output(self, features, (size,))


def look_up_sequences(original: Original, self: Any, features: KeyedJaggedTensor) -> torch.Tensor:
    if not _is_empty_on_cpu(self, features):
        return original(self, features)
    return _zero_output(self, features, (features.values().numel(), self._local_cols[0]))


def _is_empty_on_cpu(kernel: Any, features: KeyedJaggedTensor) -> bool:
    return not any(kernel._local_rows) and features.device().type == "cpu"


def _zero_output(kernel: Any, features: KeyedJaggedTensor, shape: tuple[int, ...]) -> torch.Tensor:
    dtype = SparseType.from_int(kernel.emb_module.output_dtype).as_dtype()
    # Without a gradient, this rank would skip the backward collective that the others wait in.
    return torch.zeros(shape, dtype=dtype, device=features.device(), requires_grad=True).clone()


PATCH = Patch(
    fault=(
        "A small row-wise table leaves the last ranks without rows. FBGEMM assumes that a kernel "
        "without host memory is on a GPU, and so fails on a CPU."
    ),
    fix="A kernel without rows returns zeros.",
    example="a row-wise table of 4 rows on 3 ranks",
    stock="a crash",
    right="no error",
    hooks=(
        Hook(f"{KERNELS}:BatchedFusedEmbeddingBag.forward", look_up_pooled),
        Hook(f"{KERNELS}:BatchedFusedEmbedding.forward", look_up_sequences),
    ),
)
