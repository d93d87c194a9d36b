"""Warn when a model that is sharded for training is to be quantized."""

from typing import Any

from torch import nn
from torchrec.distributed.embedding import ShardedEmbeddingCollection
from torchrec.distributed.embeddingbag import ShardedEmbeddingBagCollection

from recpatch.patches._record import Hook, Original, Patch, warn_once

_SHARDED = ShardedEmbeddingBagCollection | ShardedEmbeddingCollection


def quantize_embeddings(original: Original, module: nn.Module, *args: Any, **kwargs: Any) -> Any:
    if any(isinstance(child, _SHARDED) for child in module.modules()):
        warn_once(
            "tables that are sharded for training are not quantized; save the model with "
            "recpatch.save_checkpoint, load that into an unsharded one, and quantize that"
        )
    return original(module, *args, **kwargs)


PATCH = Patch(
    fault=(
        "`quantize_inference_model` passes over tables that are sharded for training, and returns "
        "the model as if it were quantized."
    ),
    fix="A warning says how to get an unsharded model to quantize.",
    example="quantizing a `DistributedModelParallel`",
    stock="silence",
    right="a warning",
    hooks=(Hook("torchrec.inference.modules:quantize_embeddings", quantize_embeddings),),
)
