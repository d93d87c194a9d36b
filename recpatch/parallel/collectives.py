"""Collectives with gradients. Each is a forward step and the step that mirrors it."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from recpatch.distributed.rank_group import RankGroup

Step = Callable[[torch.Tensor], torch.Tensor]


class _Mirrored(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: torch.Tensor, forward: Step, backward: Step) -> torch.Tensor:
        ctx.step = backward
        return forward(values)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        return ctx.step(gradient), None, None


def _mirrored(values: torch.Tensor, team: RankGroup, forward: Step, backward: Step) -> torch.Tensor:
    return values if team.size == 1 else _Mirrored.apply(values, forward, backward)


def _same(values: torch.Tensor) -> torch.Tensor:
    return values.view_as(values)


def _sum(team: RankGroup, values: torch.Tensor) -> torch.Tensor:
    return team.reduce(_fresh(values))


def _own_part(team: RankGroup, sizes: list[int], dim: int, values: torch.Tensor) -> torch.Tensor:
    return _fresh(values.split(sizes, dim)[team.rank])


def _fresh(values: torch.Tensor) -> torch.Tensor:
    """Never a view, or the caller could not change it in place."""
    return values.clone(memory_format=torch.contiguous_format)


# Both go by all-to-all, the one collective that takes uneven sizes on every backend.
def _gather(team: RankGroup, sizes: list[int], dim: int, part: torch.Tensor) -> torch.Tensor:
    rows = part.movedim(dim, 0)
    whole = team.all_to_all(torch.cat([rows] * team.size), [len(rows)] * team.size, sizes)
    return whole if dim == 0 else _fresh(whole.movedim(0, dim))


def _sum_parts(team: RankGroup, sizes: list[int], dim: int, whole: torch.Tensor) -> torch.Tensor:
    own = sizes[team.rank]
    parts = team.all_to_all(whole.movedim(dim, 0), sizes, [own] * team.size)
    summed = parts.unflatten(0, (team.size, own)).sum(dim=0, dtype=whole.dtype)
    return summed if dim == 0 else _fresh(summed.movedim(0, dim))


def agree_on_rows(rows: torch.Tensor, team: RankGroup) -> tuple[torch.Tensor, list[int]]:
    """Each rank's number of rows, and these rows, which need a gradient if any rank's do."""
    width = rows.shape[1:].numel() if rows.dim() > 1 else -1
    counts, widths, needs = team.all_gather_ints(len(rows), width, rows.requires_grad)
    if len(set(widths)) > 1 or width < 0:
        raise ValueError(f"the ranks' batches must be rows of one shape; here {list(rows.shape)}")
    # Or this rank would skip the backward collective that the others wait in.
    return rows.detach().requires_grad_() if any(needs) and not rows.requires_grad else rows, counts


def copy_to_ranks(values: torch.Tensor, team: RankGroup) -> torch.Tensor:
    """All ranks hold `values`, and each uses them for its part of the work."""
    return _mirrored(values, team, _same, partial(_sum, team))


def sum_over_ranks(values: torch.Tensor, team: RankGroup) -> torch.Tensor:
    """For a sum that all ranks go on to use alike."""
    return _mirrored(values, team, partial(_sum, team), _same)


def keep_own_part(
    whole: torch.Tensor, team: RankGroup, sizes: list[int], dim: int = 0
) -> torch.Tensor:
    where = team, sizes, dim
    return _mirrored(whole, team, partial(_own_part, *where), partial(_gather, *where))


def join_parts(part: torch.Tensor, team: RankGroup, sizes: list[int], dim: int = 0) -> torch.Tensor:
    """For a whole that all ranks go on to use alike."""
    where = team, sizes, dim
    return _mirrored(part, team, partial(_gather, *where), partial(_own_part, *where))


def gather_rows(rows: torch.Tensor, team: RankGroup, sizes: list[int]) -> torch.Tensor:
    """For a whole that each rank goes on to use in its own way."""
    where = team, sizes, 0
    return _mirrored(rows, team, partial(_gather, *where), partial(_sum_parts, *where))


def reduce_scatter(
    whole: torch.Tensor, team: RankGroup, sizes: list[int], dim: int = 0
) -> torch.Tensor:
    where = team, sizes, dim
    return _mirrored(whole, team, partial(_sum_parts, *where), partial(_gather, *where))


def all_to_all(
    rows: torch.Tensor, team: RankGroup, outgoing: list[int], incoming: list[int]
) -> torch.Tensor:
    there = partial(team.all_to_all, outgoing=outgoing, incoming=incoming)
    return _mirrored(
        rows, team, there, partial(team.all_to_all, outgoing=incoming, incoming=outgoing)
    )
