"""The bare MLP: forward, backward and Adam."""

from itertools import pairwise

import torch
from torch import nn

from benchmarks.speed.workload import BATCH, DIM, HIDDEN, IDS, NUMBERS, ms_a_step, report
from recpatch.cpu_tuning.allocator import keep_freed_memory
from recpatch.cpu_tuning.amd_linear import Linear

WIDTH = len(IDS) * DIM + len(NUMBERS)


def mlp(linear: type[nn.Linear] = nn.Linear) -> nn.Sequential:
    layers = [(linear(*sizes), nn.ReLU()) for sizes in pairwise([WIDTH, *HIDDEN])]
    return nn.Sequential(*(part for layer in layers for part in layer), nn.Linear(HIDDEN[-1], 1))


def measure(linear: type[nn.Linear]) -> float:
    # The tables need the gradient of the input.
    model, inputs = mlp(linear), torch.randn(BATCH, WIDTH, requires_grad=True)
    optimizer, labels = torch.optim.Adam(model.parameters()), torch.rand(BATCH, 1).round()

    def take_step(step: int) -> None:
        optimizer.zero_grad()
        inputs.grad = None
        nn.functional.binary_cross_entropy_with_logits(model(inputs), labels).backward()
        optimizer.step()

    return ms_a_step(take_step, steps=60)


if __name__ == "__main__":
    keep_freed_memory()  # Or page faults would raise the floor.
    report(step_ms=measure(nn.Linear), own_kernel_ms=measure(Linear))
