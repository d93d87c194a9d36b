"""Train sequence tables on variable batches on a CPU."""

from typing import Any

import torch

from recpatch.patches._record import Hook, Original, Patch


def reindex(original: Original, embeddings: torch.Tensor, seq_vbe_ctx: Any) -> tuple[Any, ...]:
    if embeddings.device.type != "cpu" or not embeddings.requires_grad:
        return original(embeddings, seq_vbe_ctx)
    # The CPU's operator has no gradient, so it only works out which vector goes where.
    positions = torch.arange(len(embeddings), device="cpu")[:, None]
    sources, *others = original(positions, seq_vbe_ctx)
    return embeddings.index_select(0, sources.flatten()), *others


PATCH = Patch(
    fault=(
        "On a CPU, a sharded EmbeddingCollection gives the right vectors for a batch with inverse "
        "indices, but passes no gradient back, so its tables never train."
    ),
    fix="The vectors are repeated by an operator that has a gradient.",
    example="a row that holds 3 and is read twice, after a step of SGD at 0.1",
    stock="3",
    right="2.8",
    hooks=(Hook("torchrec.modules.utils:_vbe_reindex", reindex),),
)
