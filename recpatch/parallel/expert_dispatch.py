"""Send tokens to the ranks that own their experts, and bring the results back."""

import os
from dataclasses import dataclass, field
from typing import Any, Literal

import torch

from recpatch.distributed.groups import Group
from recpatch.distributed.rank_group import RankGroup
from recpatch.parallel import expert_reduce
from recpatch.parallel.quantized_comms import Payload, check_payload, send
from recpatch.parallel.splitting import divide, owners, spans, split_sizes


@dataclass(frozen=True)
class _Route:
    team: RankGroup
    token_count: int
    # The positions of the tokens that leave, by destination.
    sent: torch.Tensor
    outgoing: list[int]
    incoming: list[int]

    def there(self, values: torch.Tensor, payload: Payload = None) -> torch.Tensor:
        return send(values[self.sent], payload, self.team, self.outgoing, self.incoming)

    def back(self, values: torch.Tensor, payload: Payload = None) -> torch.Tensor:
        returned = send(values, payload, self.team, self.incoming, self.outgoing)
        return expert_reduce.add_by_sender(returned, self.sent, self.outgoing, self.token_count)


@dataclass(frozen=True)
class Dispatched:
    """The tokens that came to this rank, ordered by their source rank and position."""

    tokens: torch.Tensor
    # [tokens, k]: each choice's number among this rank's experts, or -1.
    experts: torch.Tensor
    # [tokens, k], with zeros where `experts` is -1; None if none were sent.
    weights: torch.Tensor | None
    source_rank: torch.Tensor
    source_position: torch.Tensor
    tokens_per_rank: list[int]
    tokens_per_expert: torch.Tensor
    # For `combine`: the way back, and a tensor that ties its backward pass to that of `dispatch`.
    way_back: tuple[_Route, torch.Tensor] = field(repr=False)


def dispatch(
    tokens: torch.Tensor,
    experts: torch.Tensor,
    num_experts: int,
    weights: torch.Tensor | None = None,
    *,
    group: Group | RankGroup = None,
    payload: Payload = None,
) -> Dispatched:
    """Send each of [tokens, width] once to every rank that owns one of its [tokens, k] `experts`.

    Experts are dealt to the ranks by `split_sizes`, and -1 stands for none. Tokens travel as
    `payload` and arrive in their own type.
    """
    check_payload(payload)
    team, sizes = RankGroup.of(group), split_sizes(num_experts, RankGroup.of(group).size)
    route = _plan_route(team, tokens, experts, weights, sizes)
    positions = torch.arange(len(tokens), device=tokens.device)
    positions, choices = route.there(torch.column_stack([positions, experts.long()])).tensor_split(
        [1], 1
    )
    first, count = spans(sizes)[team.rank]
    local = torch.where((choices >= first) & (choices < first + count), choices - first, -1)

    anchor = tokens.new_zeros((), dtype=torch.float32, requires_grad=True)
    gates = tokens.new_zeros(len(tokens), 0) if weights is None else weights
    arrived, gates, link = _Dispatch.apply(tokens, gates, anchor, route, payload)
    counts = torch.tensor(route.incoming, device=tokens.device)
    return Dispatched(
        tokens=arrived,
        experts=local,
        weights=None if weights is None else gates.masked_fill(local < 0, 0),
        source_rank=torch.arange(team.size, device=tokens.device).repeat_interleave(counts),
        source_position=positions.flatten(),
        tokens_per_rank=route.incoming,
        tokens_per_expert=torch.bincount(local[local >= 0], minlength=count),
        way_back=(route, link),
    )


def _plan_route(
    team: RankGroup,
    tokens: torch.Tensor,
    experts: torch.Tensor,
    weights: torch.Tensor | None,
    sizes: list[int],
) -> _Route:
    """Collective. One rank's bad input raises on all, so that none is left waiting."""
    fits = tokens.dim() == experts.dim() == 2 and len(tokens) == len(experts)
    fits = (
        fits
        and not experts.is_floating_point()
        and (weights is None or weights.shape == experts.shape)
    )
    experts = experts.long() if fits else tokens.new_zeros(0, 0, dtype=torch.int64)
    bad = experts[(experts < -1) | (experts >= sum(sizes))]
    ranks = owners(experts, sizes).masked_fill(experts < 0, -1)
    wanted = torch.stack([(ranks == rank).any(dim=1) for rank in range(team.size)])
    outgoing = wanted.sum(dim=1).tolist()
    incoming, (fit, bad_experts) = team.counts(outgoing, fits, int(bad[0]) if len(bad) else -1)
    for rank, rank_fits, expert in zip(team.members, fit, bad_experts, strict=True):
        if not rank_fits:
            raise ValueError(
                f"on rank {rank}, dispatch needs tokens [n, width], integer experts [n, k], and "
                "weights like those"
            )
        if expert != -1:
            raise IndexError(f"rank {rank} chose the expert {expert}, of {sum(sizes)}")
    return _Route(team, len(tokens), wanted.nonzero()[:, 1], outgoing, incoming)


class _Dispatch(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        tokens: torch.Tensor,
        gates: torch.Tensor,
        anchor: torch.Tensor,
        route: _Route,
        payload: Payload,
    ) -> tuple[torch.Tensor, ...]:
        ctx.route = route
        return route.there(tokens, payload), route.there(gates), anchor.clone()

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        return ctx.route.back(gradients[0]), ctx.route.back(gradients[1]), None, None, None


def combine(
    results: torch.Tensor,
    dispatched: Dispatched,
    bias: torch.Tensor | None = None,
    *,
    reduce: Literal["source", "rank", "node"] = "rank",
    payload: Payload = None,
    ranks_per_node: int | None = None,
) -> torch.Tensor:
    """Each of this rank's own tokens' sum of results, plus `bias`. Weigh the results beforehand.

    `results` is [arrived tokens, k, width], of which other ranks' choices are ignored. Sums are in
    fp32 and in a fixed order: at the "source" only, within each "rank" first, or within each rank
    and then each "node" first. The last two also take [arrived tokens, width], already summed.
    """
    check_payload(payload)
    (route, link), chosen = dispatched.way_back, dispatched.experts
    if reduce not in ("source", "rank", "node"):
        raise ValueError(f"reduce must be source, rank or node, not {reduce!r}")
    if results.shape[:-1] != chosen.shape and (
        reduce == "source" or results.shape[:-1] != chosen.shape[:1]
    ):
        raise ValueError(
            f"results {list(results.shape)} do not fit the choices {list(chosen.shape)}"
        )
    size = route.team.size
    per_node = ranks_per_node or min(size, int(os.environ.get("LOCAL_WORLD_SIZE", size)))
    if reduce == "node":
        divide("the number of ranks", size, "ranks_per_node", per_node)
    total = _Combine.apply(results, link, dispatched, reduce, payload, per_node)
    return (total if bias is None else total + bias).to(results.dtype)


class _Combine(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        results: torch.Tensor,
        link: torch.Tensor,
        arrived: Dispatched,
        reduce: str,
        payload: Payload,
        per_node: int,
    ) -> torch.Tensor:
        route, is_local = arrived.way_back[0], arrived.experts >= 0
        ctx.route, ctx.is_local = route, is_local if results.dim() == 3 else None
        sources = torch.stack([arrived.source_rank, arrived.source_position], dim=1)
        if reduce == "source":
            return expert_reduce.at_source(
                results, is_local, sources, route.token_count, route.team, payload
            )
        results = results.to(torch.promote_types(results.dtype, torch.float32))
        if results.dim() == 3:
            results = expert_reduce.add_choices(results.masked_fill(~is_local[:, :, None], 0))
        if reduce == "rank":
            return route.back(results, payload)
        return expert_reduce.by_node(
            results, sources, route.token_count, route.team, payload, per_node
        )

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        of_results = ctx.route.there(gradient)
        if ctx.is_local is not None:
            of_results = of_results[:, None] * ctx.is_local[:, :, None]
        return of_results, gradient.new_zeros(()), None, None, None, None
