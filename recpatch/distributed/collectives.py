"""Collectives on small CPU tensors that also work without a process group."""

import torch
import torch.distributed as dist

from recpatch.distributed.groups import Group, group_size


def sum_over_ranks(values: torch.Tensor, group: Group) -> torch.Tensor:
    total = values.detach().to("cpu", copy=True)
    if group_size(group) > 1:
        dist.all_reduce(total, group=group)
    return total


def stack_over_ranks(values: torch.Tensor, group: Group) -> torch.Tensor:
    parts = [values.clone() for _ in range(group_size(group))]
    if len(parts) > 1:
        dist.all_gather(parts, values, group)
    return torch.stack(parts)


def send_rows(rows: torch.Tensor, destinations: torch.Tensor, group: Group) -> torch.Tensor:
    """Send each row to its rank of `group`, and return those that arrive here."""
    if group_size(group) == 1:
        return rows
    outgoing = torch.bincount(destinations, minlength=group_size(group))
    incoming = torch.empty_like(outgoing)
    dist.all_to_all_single(incoming, outgoing, group=group)
    arrived = rows.new_empty(int(incoming.sum()), *rows.shape[1:])
    in_order = rows[destinations.argsort()]
    dist.all_to_all_single(arrived, in_order, incoming.tolist(), outgoing.tolist(), group)
    return arrived
