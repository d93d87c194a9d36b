"""The full state dict and the gradient norm of a model that has parallel layers."""

from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from recpatch.distributed.groups import collective_device
from recpatch.distributed.rank_group import RankGroup
from recpatch.parallel.base import keys_of, parallel_modules


def full_state_dict(module: nn.Module) -> dict[str, Any]:
    """Gather the state dict that the model would have if its parallel layers were not sharded.

    Every rank must call this.

    Args:
        module: A parallel layer, or a model that contains some.

    Returns:
        The same state dict on every rank. The tensors that were gathered are on the CPU.
    """
    state = dict(module.state_dict())
    for prefix, layer in parallel_modules(module):
        local_state = {name: value.cpu() for name, value in layer.state_dict().items()}
        rank_states: list[Any] = [None] * layer.team.size
        dist.all_gather_object(rank_states, local_state, layer.team.group)

        # This adds the experts of other ranks. Of replicated values, the first rank's is kept.
        for rank_state in reversed(rank_states):
            for name, value in rank_state.items():
                state[prefix + name] = value
        for name, layout in layer.layouts.items():
            full = layout.join([rank_state[name] for rank_state in rank_states])
            for key in keys_of(module, getattr(layer, name)):
                state[key] = full
    return state


@torch.no_grad()
def clip_grad_norm_(module: nn.Module, max_norm: float) -> torch.Tensor:
    """Clip the gradients in place by their 2-norm over the shards of all ranks.

    Every rank must call this. Parameters that a fused optimizer has already updated during the
    backward pass are left out.

    Args:
        module: The model. Unlike `torch.nn.utils.clip_grad_norm_`, this takes the module and not
            its parameters, because it must find the parallel layers.
        max_norm: The largest norm that the gradients may have afterwards.

    Returns:
        The norm before clipping, as a scalar tensor.
    """
    gradients = {
        parameter: parameter.grad
        for parameter in module.parameters()
        if not hasattr(parameter, "_in_backward_optimizers") and parameter.grad is not None
    }
    squared_norms = {parameter: _squared_norm(grad) for parameter, grad in gradients.items()}

    # Move the sharded parameters out of `squared_norms`, to one list for each set of ranks.
    sharded: dict[tuple[int, ...], tuple[RankGroup, list[torch.Tensor]]] = {}
    for _, layer in parallel_modules(module):
        _, shard_squares = sharded.setdefault(tuple(layer.team.members), (layer.team, []))
        for parameter in layer.distinct_parameters():
            if parameter in squared_norms:
                shard_squares.append(squared_norms.pop(parameter))

    # What remains is replicated, and so counts once.
    total = sum(squared_norms.values(), torch.zeros(()))
    for group, shard_squares in sharded.values():
        local_total = sum(shard_squares, torch.zeros(())).to(collective_device(group.group))
        total = total + group.reduce(local_total)

    norm = total.sqrt()
    scale = (max_norm / (norm + 1e-6)).clamp(max=1)
    for gradient in gradients.values():
        gradient.mul_(scale)
    return norm


def _squared_norm(gradient: torch.Tensor) -> torch.Tensor:
    values = gradient.coalesce().values() if gradient.is_sparse else gradient
    dtype = torch.promote_types(values.dtype, torch.float32)
    return torch.linalg.vector_norm(values, dtype=dtype).square()
