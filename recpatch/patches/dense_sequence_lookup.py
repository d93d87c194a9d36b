from typing import Any

import torch
from fbgemm_gpu.split_embedding_configs import SparseType
from torch.nn.functional import embedding
from torchrec import KeyedJaggedTensor

from recpatch.patches._record import Hook, Original, Patch


def look_up(original: Original, self: Any, features: KeyedJaggedTensor) -> torch.Tensor:
    if features.device().type != "cpu":
        return original(self, features)
    kernel, width = self.emb_module, self._local_cols[0]
    parts = features.values().long().split(features.length_per_key())
    rows = [
        # Row 0 for an id out of range, as the fused kernels have it.
        ids.where((ids >= 0) & (ids < self._local_rows[table]), 0)
        + kernel.weights_physical_offsets[table] // width
        for ids, table in zip(parts, self._feature_table_map, strict=True)
    ]
    vectors = embedding(torch.cat(rows), kernel.weights.view(-1, width))
    return vectors.to(SparseType.from_int(kernel.output_dtype).as_dtype())


PATCH = Patch(
    fault=(
        "On a CPU the dense kernel, which data-parallel tables use, pools even where a sequence "
        "is asked for. That crashes, or with one id in each bag silently mixes up the features."
    ),
    fix="Such tables are looked up by plain PyTorch.",
    example="the second of one feature's ids 1 and 2, beside another's 3 and 4",
    stock="3",
    right="2",
    hooks=(
        Hook(
            "torchrec.distributed.batched_embedding_kernel:BatchedDenseEmbedding.forward", look_up
        ),
    ),
)
