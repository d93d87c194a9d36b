"""`nn.Linear`, steered around the slow kernels that torch's usual MKL picks on AMD's CPUs."""

from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.nn.functional import linear, pad

# Below this many multiplications, setting up the kernel costs more than it saves.
_LEAST_WORK = 2**23


class Linear(nn.Linear):
    def forward(self, values: torch.Tensor) -> torch.Tensor:
        is_plain = values.is_cpu and values.dim() == 2 and values.dtype == torch.float32
        if (
            is_plain
            and not (torch.is_autocast_enabled("cpu") or torch.compiler.is_compiling())
            and len(values) * self.weight.numel() >= _LEAST_WORK
            and is_amd()
        ):
            return _Product.apply(values, self.weight, self.bias)
        return super().forward(values)


@cache
def is_amd() -> bool:
    with suppress(OSError), Path("/proc/cpuinfo").open() as description:
        return "AuthenticAMD" in description.read(200)
    return False


@cache
def prefers_onednn() -> bool:
    """MKL leaves AVX-512 unused there."""
    has_kernel = torch.backends.mkldnn.is_available() and hasattr(
        torch.ops.mkldnn, "_linear_pointwise"
    )
    return has_kernel and torch.backends.cpu.get_cpu_capability() == "AVX512"


def _times_transposed(left: torch.Tensor, right: torch.Tensor, bias: Any = None) -> torch.Tensor:
    if torch.is_grad_enabled():  # In a backward pass that is to have a gradient of its own.
        return linear(left, right, bias)
    if prefers_onednn():
        return torch.ops.mkldnn._linear_pointwise(left, right, bias, "none", [], "")
    # MKL takes 1.7 times as long over a result whose width is no multiple of 4.
    if not (extra := -len(right) % 4):
        return linear(left, right, bias)
    bias = None if bias is None else pad(bias, (0, extra))
    return linear(left, pad(right, (0, 0, 0, extra)), bias)[:, : len(right)]


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: torch.Tensor, weight: torch.Tensor, bias: Any) -> torch.Tensor:
        ctx.save_for_backward(values, weight)
        return _times_transposed(values, weight, bias).contiguous()

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        (values, weight), wanted = ctx.saved_tensors, ctx.needs_input_grad
        # Padding would copy the whole batch, and MKL is as quick at this product without.
        over_batch = _times_transposed if prefers_onednn() else linear
        return (
            _times_transposed(gradient, weight.T) if wanted[0] else None,
            over_batch(gradient.T, values.T) if wanted[1] else None,
            gradient.sum(dim=0) if wanted[2] else None,
        )
