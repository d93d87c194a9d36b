"""An `nn.Linear` that avoids the slow kernels that MKL, torch's usual BLAS, picks on AMD CPUs."""

from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.nn.functional import linear, pad

# Below this many multiplications, setting up the faster kernel costs more than it saves.
_MIN_MULTIPLICATIONS = 2**23
# MKL takes 1.7 times as long when the width of the output is not a multiple of this.
_MKL_WIDTH_MULTIPLE = 4


class Linear(nn.Linear):
    """`nn.Linear`, with faster kernels for large fp32 batches on AMD CPUs."""

    def forward(self, values: torch.Tensor) -> torch.Tensor:
        is_fp32_cpu_matrix = values.is_cpu and values.dim() == 2 and values.dtype == torch.float32
        if (
            is_fp32_cpu_matrix
            and not torch.is_autocast_enabled("cpu")
            and not torch.compiler.is_compiling()
            and len(values) * self.weight.numel() >= _MIN_MULTIPLICATIONS
            and is_amd()
        ):
            return _MatrixProduct.apply(values, self.weight, self.bias)
        return super().forward(values)


@cache
def is_amd() -> bool:
    with suppress(OSError), Path("/proc/cpuinfo").open() as cpuinfo:
        return "AuthenticAMD" in cpuinfo.read(200)
    return False


@cache
def prefers_onednn() -> bool:
    """Return whether oneDNN can use AVX-512, which MKL leaves unused on AMD CPUs."""
    return (
        torch.backends.mkldnn.is_available()
        and hasattr(torch.ops.mkldnn, "_linear_pointwise")
        and torch.backends.cpu.get_cpu_capability() == "AVX512"
    )


def _fast_linear(
    values: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None
) -> torch.Tensor:
    """Compute `values @ weight.T + bias` with oneDNN, or with MKL on a padded weight."""
    # Gradients are enabled here only in a backward pass that is itself to be differentiated.
    if torch.is_grad_enabled():
        return linear(values, weight, bias)
    if prefers_onednn():
        return torch.ops.mkldnn._linear_pointwise(values, weight, bias, "none", [], "")

    width = len(weight)
    padding = -width % _MKL_WIDTH_MULTIPLE
    if padding == 0:
        return linear(values, weight, bias)
    padded_weight = pad(weight, (0, 0, 0, padding))
    padded_bias = None if bias is None else pad(bias, (0, padding))
    return linear(values, padded_weight, padded_bias)[:, :width]


class _MatrixProduct(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, values: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None
    ) -> torch.Tensor:
        ctx.save_for_backward(values, weight)
        return _fast_linear(values, weight, bias).contiguous()

    @staticmethod
    def backward(ctx: Any, grad_output: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        values, weight = ctx.saved_tensors
        values_need_grad, weight_needs_grad, bias_needs_grad = ctx.needs_input_grad
        grad_values = grad_weight = grad_bias = None
        if values_need_grad:
            grad_values = _fast_linear(grad_output, weight.T)
        if weight_needs_grad:
            # Padding would copy the whole batch, and MKL is as fast at this product without it.
            multiply = _fast_linear if prefers_onednn() else linear
            grad_weight = multiply(grad_output.T, values.T)
        if bias_needs_grad:
            grad_bias = grad_output.sum(dim=0)
        return grad_values, grad_weight, grad_bias
