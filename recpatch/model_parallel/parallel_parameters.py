"""What DistributedModelParallel does for parallel layers: gradients, DDP and state dicts."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed._shard.metadata import ShardMetadata
from torch.distributed._shard.sharded_tensor import (
    Shard,
    ShardedTensor,
    ShardedTensorMetadata,
    TensorProperties,
)

from recpatch.distributed.groups import Group, members
from recpatch.distributed.rank_group import RankGroup
from recpatch.parallel.base import Layout, keys_of, parallel_modules


@contextmanager
def hidden_from_ddp(root: nn.Module, device: torch.device) -> Iterator[None]:
    """Take them out of the model while it is wrapped, which works with any wrapper."""
    layers = [layer.to(device) for _, layer in parallel_modules(root)]
    hidden = {id(t) for layer in layers for t in (*layer.parameters(), *layer.buffers())}
    registries: list[Any] = [r for m in root.modules() for r in (m._parameters, m._buffers)]
    taken = [(r, name, t) for r in registries for name, t in r.items() if id(t) in hidden]
    for registry, name, _ in taken:
        registry[name] = None
    try:
        yield
    finally:
        for registry, name, tensor in taken:
            registry[name] = tensor


def average_gradients_like_ddp(root: nn.Module, world: Group) -> None:
    """Collective. A layer on a subgroup has copies on the other subgroups, which must agree."""
    ranks, done = members(world), set()
    copies_by_team: dict[tuple[int, ...], Group] = {}
    for _, layer in parallel_modules(root):
        team = layer.team
        if team.size < len(ranks) and tuple(team.members) not in copies_by_team:
            copies_by_team[tuple(team.members)] = _group_of_copies(team, world)
        copies = copies_by_team.get(tuple(team.members))
        divisor = len(ranks) if layer.sums_losses else len(ranks) // team.size
        for parameter in layer.parameters():
            if id(parameter) in done:
                continue
            done.add(id(parameter))
            if copies is not None:
                dist.broadcast(parameter.data, members(copies)[0], copies)
            if parameter.requires_grad and divisor > 1:
                parameter.register_hook(partial(_average, copies, divisor))


def _group_of_copies(team: RankGroup, world: Group) -> Group:
    places, sizes = RankGroup(world).all_gather_ints(team.rank, team.size)
    if len(set(sizes)) > 1:
        raise ValueError(f"the groups of a parallel layer must be of one size, not {sizes}")
    same = [rank for rank, place in zip(members(world), places, strict=True) if place == team.rank]
    return dist.new_group(same, use_local_synchronization=True)


def _average(copies: Group, divisor: int, gradient: torch.Tensor) -> torch.Tensor:
    gradient = gradient / divisor
    if copies is not None:
        dist.all_reduce(gradient, group=copies)
    return gradient


def mark_as_sharded(root: nn.Module, state: dict[str, Any], prefix: str) -> None:
    """A checkpoint would take plain tensors for copies, and keep only one rank's."""
    for key, (layer, name) in _split_entries(root, state, prefix).items():
        state[key] = _as_sharded(state[key].detach(), layer.layouts[name], layer.team)


def with_own_parts(root: nn.Module, state: dict[str, Any], prefix: str) -> dict[str, Any]:
    """A layer cuts its own entries, but not those of the modules that it is tied into."""
    entries = _split_entries(root, state, prefix)
    own = copy.copy(state) if entries else state
    own.update({key: layer.own_part(name, state[key]) for key, (layer, name) in entries.items()})
    return own


def _split_entries(root: nn.Module, state: dict[str, Any], prefix: str) -> dict[str, Any]:
    return {
        prefix + key: (layer, name)
        for _, layer in parallel_modules(root)
        for name in layer.layouts
        for key in keys_of(root, getattr(layer, name))
        if prefix + key in state
    }


def _as_sharded(local: torch.Tensor, layout: Layout, team: RankGroup) -> ShardedTensor:
    def describe(rank: int, start: int, size: int) -> ShardMetadata:
        offsets, sizes = [0] * len(layout.shape), list(layout.shape)
        offsets[layout.dim], sizes[layout.dim] = start, size
        return ShardMetadata(offsets, sizes, f"rank:{team.members[rank]}/{local.device}")

    own = layout.spans[team.rank]
    parts = local.split([size for _, size in own], layout.dim)
    shards = [
        Shard(p, describe(team.rank, *span)) for p, span in zip(parts, own, strict=True) if span[1]
    ]
    everyones = [
        describe(r, *span) for r, spans in enumerate(layout.spans) for span in spans if span[1]
    ]
    metadata = ShardedTensorMetadata(
        everyones, torch.Size(layout.shape), TensorProperties(local.dtype)
    )
    return ShardedTensor._init_from_local_shards_and_global_metadata(shards, metadata, team.group)
