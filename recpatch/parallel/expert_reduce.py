"""The ways to add up experts' results, each in at least fp32 and in one fixed order."""

import torch

from recpatch.distributed.rank_group import RankGroup
from recpatch.parallel.quantized_comms import Payload, send


def _zeros(like: torch.Tensor, *shape: int) -> torch.Tensor:
    return like.new_zeros(shape, dtype=torch.promote_types(like.dtype, torch.float32))


def add_choices(results: torch.Tensor) -> torch.Tensor:
    """[tokens, k, width] over k, first to last."""
    total = _zeros(results, len(results), results.shape[2])
    for choice in results.unbind(dim=1):
        total += choice
    return total


def add_by_sender(
    rows: torch.Tensor, slots: torch.Tensor, sizes: list[int], count: int
) -> torch.Tensor:
    """Add rows into `count` slots. No sender names a slot twice, which fixes the order."""
    total = _zeros(rows, count, rows.shape[1])
    for part, where in zip(rows.split(sizes), slots.split(sizes), strict=True):
        total[where] += part
    return total


def _post(
    rows: torch.Tensor,
    labels: torch.Tensor,
    destinations: torch.Tensor,
    team: RankGroup,
    payload: Payload,
) -> tuple[torch.Tensor, torch.Tensor, list[int]]:
    """The rows and the labels that arrive here, and how many each rank sent."""
    order = destinations.argsort(stable=True)
    outgoing = torch.bincount(destinations, minlength=team.size).tolist()
    incoming, _ = team.counts(outgoing)
    arrived = send(rows[order], payload, team, outgoing, incoming)
    return arrived, team.all_to_all(labels[order], outgoing, incoming), incoming


def at_source(
    results: torch.Tensor,
    is_local: torch.Tensor,
    sources: torch.Tensor,
    count: int,
    team: RankGroup,
    payload: Payload,
) -> torch.Tensor:
    """Every result travels by itself, so the sum is the same to the bit on any number of ranks."""
    tokens, choices = torch.where(is_local)
    labels = torch.stack([sources[tokens, 1], choices], dim=1)
    rows, labels, _ = _post(results[tokens, choices], labels, sources[tokens, 0], team, payload)
    by_choice = rows.new_zeros(count, *results.shape[1:])
    by_choice[labels.unbind(dim=1)] = rows
    return add_choices(by_choice)


def by_node(
    sums: torch.Tensor,
    sources: torch.Tensor,
    count: int,
    team: RankGroup,
    payload: Payload,
    per_node: int,
) -> torch.Tensor:
    """A node's sums meet on the rank that has the source's place in it, and cross over as one."""
    relays = team.rank - team.rank % per_node + sources[:, 0] % per_node
    rows, labels, sizes = _post(
        sums, sources[:, 1] * team.size + sources[:, 0], relays, team, payload
    )
    labels, slots = labels.unique(return_inverse=True)
    of_node = add_by_sender(rows, slots, sizes, len(labels)).to(sums.dtype)
    rows, positions, sizes = _post(of_node, labels // team.size, labels % team.size, team, payload)
    return add_by_sender(rows, positions, sizes, count)
