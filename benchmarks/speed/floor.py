"""The bare MLP: forward, backward and Adam."""

from itertools import pairwise

import torch
from torch import nn

from benchmarks.speed.workload import BATCH, DIM, HIDDEN, IDS, NUMBERS, ms_a_step, report

WIDTH = len(IDS) * DIM + len(NUMBERS)


def mlp() -> nn.Sequential:
    layers = [(nn.Linear(*sizes), nn.ReLU()) for sizes in pairwise([WIDTH, *HIDDEN])]
    return nn.Sequential(*(part for layer in layers for part in layer), nn.Linear(HIDDEN[-1], 1))


def measure(trains_inputs: bool) -> float:
    model, inputs = mlp(), torch.randn(BATCH, WIDTH, requires_grad=trains_inputs)
    optimizer, labels = torch.optim.Adam(model.parameters()), torch.rand(BATCH, 1).round()

    def take_step(step: int) -> None:
        optimizer.zero_grad()
        inputs.grad = None
        nn.functional.binary_cross_entropy_with_logits(model(inputs), labels).backward()
        optimizer.step()

    return ms_a_step(take_step, steps=60)


if __name__ == "__main__":
    report(step_ms=measure(trains_inputs=True), without_input_gradient_ms=measure(False))
