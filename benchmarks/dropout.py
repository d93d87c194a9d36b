"""Time `recpatch.parallel.Dropout` against torch's, forward and backward, on one CPU thread."""

import time

import torch

from recpatch.cpu_tuning.allocator import keep_freed_memory
from recpatch.parallel import Dropout

SHAPES = [(128, 64), (1024, 128), (4096, 256), (64, 51, 64)]
ROUNDS = 50


def seconds(layer: torch.nn.Module, values: torch.Tensor) -> float:
    started = time.process_time()
    layer(values).backward(values.detach())
    return time.process_time() - started


def main() -> None:
    torch.set_num_threads(1)
    keep_freed_memory()
    for shape in SHAPES:
        values = torch.randn(shape, requires_grad=True)
        layers = Dropout(0.2), torch.nn.Dropout(0.2)
        rounds = [[seconds(layer, values) for layer in layers] for _ in range(ROUNDS)]
        ours, torchs = map(min, zip(*rounds, strict=True))
        print(f"{list(shape)}: {ours / torchs:.2f} times torch's {1000 * torchs:.2f} ms")


if __name__ == "__main__":
    main()
