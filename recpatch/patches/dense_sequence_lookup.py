"""Look sequences up without pooling in the dense kernel on a CPU."""

from typing import Any

import torch
from fbgemm_gpu.split_embedding_configs import SparseType
from torch.nn.functional import embedding
from torchrec import KeyedJaggedTensor

from recpatch.patches._record import KERNELS, Hook, Original, Patch


def look_up(original: Original, self: Any, features: KeyedJaggedTensor) -> torch.Tensor:
    if features.device().type != "cpu":
        return original(self, features)
    kernel = self.emb_module
    # The kernel's tables have one width, and lie one after another in one buffer.
    width = self._local_cols[0]
    ids_per_feature = features.values().long().split(features.length_per_key())
    rows = []
    for ids, table in zip(ids_per_feature, self._feature_table_map, strict=True):
        # An id that is out of range reads row 0, as it does in the fused kernels.
        in_range = (ids >= 0) & (ids < self._local_rows[table])
        first_row = kernel.weights_physical_offsets[table] // width
        rows.append(torch.where(in_range, ids, 0) + first_row)
    vectors = embedding(torch.cat(rows), kernel.weights.view(-1, width))
    return vectors.to(SparseType.from_int(kernel.output_dtype).as_dtype())


PATCH = Patch(
    fault=(
        "On a CPU the dense kernel, which data-parallel tables use, pools even where a sequence "
        "is asked for. That crashes, or with one id in each bag silently mixes up the features."
    ),
    fix="Such tables are looked up in plain PyTorch.",
    example=(
        "the row read for the second of one feature's ids 1 and 2, beside another feature's 3 and 4"
    ),
    stock="3",
    right="2",
    hooks=(Hook(f"{KERNELS}:BatchedDenseEmbedding.forward", look_up),),
)
