"""Run FBGEMM's kernels once. A build without code for a card imports well, and fails only here."""

import torch
from fbgemm_gpu.split_embedding_configs import EmbOptimType
from fbgemm_gpu.split_table_batched_embeddings_ops_training import (
    ComputeDevice,
    EmbeddingLocation,
    SplitTableBatchedEmbeddingBagsCodegen,
)

_ROWS, _WIDTH = 4, 8
_BAGS = [[0, 2], [2, 3]]
_LEARNING_RATE = 0.5


def probe_every_device() -> None:
    """Look up and update on the CPU and on each GPU, and raise an error that names the device."""
    gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
    for name in ["cpu", *(f"cuda:{index}" for index in range(gpus))]:
        try:
            look_up_and_update(torch.device(name))
        except Exception as error:
            reason = str(error).strip().partition("\n")[0]
            raise RuntimeError(f"on {name}: {reason}") from error
        print(f"A lookup and an update are right on {name}.")


def look_up_and_update(device: torch.device) -> None:
    """Raise unless a fused table's sums and its step of SGD are right."""
    kernel = EmbeddingLocation.HOST, ComputeDevice.CPU
    if device.type == "cuda":
        torch.cuda.set_device(device)
        kernel = EmbeddingLocation.DEVICE, ComputeDevice.CUDA
    table = SplitTableBatchedEmbeddingBagsCodegen(
        [(_ROWS, _WIDTH, *kernel)],
        optimizer=EmbOptimType.EXACT_SGD,
        learning_rate=_LEARNING_RATE,
        device=device,
    )
    # Small whole numbers and halves, so that nothing is rounded.
    before = torch.arange(_ROWS * _WIDTH, dtype=torch.float32).view(_ROWS, _WIDTH)
    (weights,) = table.split_embedding_weights()
    weights.copy_(before)
    bags = torch.tensor(_BAGS)
    offsets = torch.arange(0, bags.numel() + 1, bags.shape[1])

    sums = table(bags.flatten().to(device), offsets.to(device))
    if not torch.equal(sums.cpu(), before[bags].sum(dim=1)):
        raise RuntimeError("the lookup gives wrong sums")
    sums.backward(torch.ones_like(sums))
    lookups = bags.flatten().bincount(minlength=_ROWS)
    if not torch.equal(weights.cpu(), before - _LEARNING_RATE * lookups[:, None]):
        raise RuntimeError("the update gives wrong weights")
