"""Train sharded tables, quantize them, and serve them as TorchScript.

torchrun --nproc-per-node=2 examples/quantized_serving.py train FOLDER
python examples/quantized_serving.py export FOLDER
"""

import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor, PoolingType
from torchrec.fx import symbolic_trace
from torchrec.inference.modules import quantize_inference_model

import recpatch
from recpatch import DistributedModelParallel  # Applies the patches, which exporting needs too.

CPU = torch.device("cpu")


class Model(nn.Module):
    def __init__(self, device):
        super().__init__()
        tables = [
            EmbeddingBagConfig(100, 8, "users", feature_names=["user"]),
            EmbeddingBagConfig(50, 8, "films", feature_names=["seen"], pooling=PoolingType.MEAN),
        ]
        self.tables = EmbeddingBagCollection(tables, is_weighted=True, device=device)

    def forward(self, features: KeyedJaggedTensor) -> torch.Tensor:
        pooled = self.tables(features)
        return (pooled["user"] * pooled["seen"]).sum(dim=1)


def random_batch(seed, rows=16):
    generator = torch.Generator().manual_seed(seed)
    seen_counts = torch.randint(5, (rows,), generator=generator)
    users = torch.randint(100, (rows,), generator=generator)
    seen = torch.randint(50, (int(seen_counts.sum()),), generator=generator)
    ratings = 1 + 4 * torch.rand(len(seen), generator=generator)
    return KeyedJaggedTensor(
        keys=["user", "seen"],
        values=torch.cat([users, seen]),
        weights=torch.cat([torch.ones(rows), ratings]),
        lengths=torch.cat([torch.ones_like(seen_counts), seen_counts]),
    )


def train(folder, steps=10):
    model = DistributedModelParallel(Model(torch.device("meta")), device=CPU)
    optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
    for step in range(steps):
        optimizer.zero_grad()
        scores = model(random_batch(step * dist.get_world_size() + dist.get_rank()))
        (scores - 1).square().mean().backward()
        optimizer.step()
    recpatch.save_checkpoint(Path(folder) / "checkpoint", model)
    return model


def export(folder):
    model = Model(CPU)
    recpatch.load_checkpoint(Path(folder) / "checkpoint", model)
    model = quantize_inference_model(model)
    model(random_batch(0))  # TorchRec builds some parts at the first call.
    torch.jit.script(symbolic_trace(model)).save(Path(folder) / "model.pt")


if __name__ == "__main__":
    command, folder = sys.argv[1:]
    if command == "train":
        dist.init_process_group("gloo")
        train(folder)
        dist.destroy_process_group()
    else:
        export(folder)
