"""`nn.Linear`, through oneDNN on those CPUs for which torch's usual MKL has no fast kernel."""

from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import nn

# Below this many multiplications, setting up the kernel costs more than it saves.
_LEAST_WORK = 2**23


class Linear(nn.Linear):
    def forward(self, values: torch.Tensor) -> torch.Tensor:
        is_plain = values.is_cpu and values.dim() == 2 and values.dtype == torch.float32
        if (
            is_plain
            and not (torch.is_autocast_enabled("cpu") or torch.compiler.is_compiling())
            and len(values) * self.weight.numel() >= _LEAST_WORK
            and prefers_onednn()
        ):
            return _Product.apply(values, self.weight, self.bias)
        return super().forward(values)


@cache
def prefers_onednn() -> bool:
    """MKL leaves AVX-512 unused on AMD's processors."""
    has_kernel = torch.backends.mkldnn.is_available() and hasattr(
        torch.ops.mkldnn, "_linear_pointwise"
    )
    if not (has_kernel and torch.backends.cpu.get_cpu_capability() == "AVX512"):
        return False
    with Path("/proc/cpuinfo").open() as description:
        return "AuthenticAMD" in description.read(200)


def _times_transposed(left: torch.Tensor, right: torch.Tensor, bias: Any = None) -> torch.Tensor:
    if torch.is_grad_enabled():  # In a backward pass that is to have a gradient of its own.
        return nn.functional.linear(left, right, bias)
    return torch.ops.mkldnn._linear_pointwise(left, right, bias, "none", [], "")  # noqa: SLF001


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: torch.Tensor, weight: torch.Tensor, bias: Any) -> torch.Tensor:
        ctx.save_for_backward(values, weight)
        return _times_transposed(values, weight, bias)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        (values, weight), wanted = ctx.saved_tensors, ctx.needs_input_grad
        return (
            _times_transposed(gradient, weight.T) if wanted[0] else None,
            _times_transposed(gradient.T, values.T) if wanted[1] else None,
            gradient.sum(dim=0) if wanted[2] else None,
        )
