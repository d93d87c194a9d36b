"""What concerns a model as a whole, though its layers are split over the ranks."""

from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from recpatch.distributed.groups import collective_device
from recpatch.distributed.rank_group import RankGroup
from recpatch.parallel.base import keys_of, parallel_modules


def full_state_dict(module: nn.Module) -> dict[str, Any]:
    """Collective: the state dict that the unsplit model would have, on every rank."""
    state = dict(module.state_dict())
    for prefix, layer in parallel_modules(module):
        parts: list[Any] = [None] * layer.team.size
        own = {name: value.cpu() for name, value in layer.state_dict().items()}
        dist.all_gather_object(parts, own, layer.team.group)
        for part in reversed(parts):
            state |= {prefix + name: value for name, value in part.items()}
        for name, layout in layer.layouts.items():
            whole = layout.join([part[name] for part in parts])
            state |= dict.fromkeys(keys_of(module, getattr(layer, name)), whole)
    return state


@torch.no_grad()
def clip_grad_norm_(module: nn.Module, max_norm: float) -> torch.Tensor:
    """Collective: clip by the 2-norm over all ranks' parts, and return that norm.

    Parameters that a fused optimizer has updated during the backward pass are left out.
    """
    gradients = {
        id(parameter): parameter.grad
        for parameter in module.parameters()
        if not hasattr(parameter, "_in_backward_optimizers") and parameter.grad is not None
    }
    squares = {key: _sum_of_squares(gradient) for key, gradient in gradients.items()}
    by_team: dict[tuple[int, ...], tuple[RankGroup, list[torch.Tensor]]] = {}
    for _, layer in parallel_modules(module):
        _, parts = by_team.setdefault(tuple(layer.team.members), (layer.team, []))
        parts += [squares.pop(id(p)) for p in layer.distinct_parameters() if id(p) in squares]
    total = sum(squares.values(), torch.zeros(()))
    for team, parts in by_team.values():
        own = sum(parts, torch.zeros(())).to(collective_device(team.group))
        total = total + team.reduce(own)
    norm = total.sqrt()
    factor = (max_norm / (norm + 1e-6)).clamp(max=1)
    for gradient in gradients.values():
        gradient.mul_(factor)
    return norm


def _sum_of_squares(gradient: torch.Tensor) -> torch.Tensor:
    values = gradient.coalesce().values() if gradient.is_sparse else gradient
    dtype = torch.promote_types(values.dtype, torch.float32)
    return torch.linalg.vector_norm(values, dtype=dtype).square()
