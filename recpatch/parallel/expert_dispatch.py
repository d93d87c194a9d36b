"""Send tokens to the ranks that hold their experts."""

from dataclasses import dataclass, field
from typing import Any

import torch

from recpatch.distributed.groups import Group
from recpatch.distributed.rank_group import RankGroup
from recpatch.parallel.expert_reduce import add_in_sender_order
from recpatch.parallel.quantized_comms import Payload, check_payload, quantized_all_to_all
from recpatch.parallel.splitting import consecutive_spans, owner_ranks, split_sizes

_NO_EXPERT = -1


@dataclass(frozen=True)
class Route:
    """Where this rank's tokens go. Every rank must call its methods.

    Attributes:
        group: The ranks that hold the experts.
        token_count: The number of tokens that this rank dispatches.
        send_positions: The position of each token to send, sorted by destination. A token
            appears once for each rank that it goes to.
        send_counts: How many tokens go to each rank.
        receive_counts: How many tokens come from each rank.
    """

    group: RankGroup
    token_count: int
    send_positions: torch.Tensor
    send_counts: list[int]
    receive_counts: list[int]

    def send_to_experts(self, values: torch.Tensor, payload: Payload = None) -> torch.Tensor:
        """Take a row for each of this rank's tokens, and return one for each received token."""
        return quantized_all_to_all(
            values[self.send_positions], payload, self.group, self.send_counts, self.receive_counts
        )

    def sum_at_sources(self, values: torch.Tensor, payload: Payload = None) -> torch.Tensor:
        """Send a row for each received token back, and sum the rows of each token that left."""
        returned = quantized_all_to_all(
            values, payload, self.group, self.receive_counts, self.send_counts
        )
        return add_in_sender_order(
            returned, self.send_positions, self.send_counts, self.token_count
        )


@dataclass(frozen=True)
class Dispatched:
    """The tokens that `dispatch` brought to this rank, sorted by source rank and position.

    Attributes:
        tokens: [received, width].
        experts: [received, k], the index of each choice among this rank's experts. It is -1 for
            an unused choice, and for an expert of another rank.
        weights: [received, k], with 0 where `experts` is -1. It is None if none were passed.
        source_rank: [received], the rank within the group that each token came from.
        source_position: [received], each token's position among the tokens of that rank.
        tokens_per_rank: How many tokens came from each rank.
        tokens_per_expert: [local experts], how often each of this rank's experts was chosen.
        way_back: For `combine` only. It holds the route, and a scalar that links the backward
            pass of `combine` to that of `dispatch`.
    """

    tokens: torch.Tensor
    experts: torch.Tensor
    weights: torch.Tensor | None
    source_rank: torch.Tensor
    source_position: torch.Tensor
    tokens_per_rank: list[int]
    tokens_per_expert: torch.Tensor
    way_back: tuple[Route, torch.Tensor] = field(repr=False)


def dispatch(
    tokens: torch.Tensor,
    experts: torch.Tensor,
    num_experts: int,
    weights: torch.Tensor | None = None,
    *,
    group: Group | RankGroup = None,
    payload: Payload = None,
) -> Dispatched:
    """Send each token once to every rank that holds at least one of its experts.

    The ranks hold consecutive experts, as `split_sizes` divides them. Every rank of `group` must
    call this and run its backward pass, even a rank that sends or receives nothing.

    Args:
        tokens: [n, width], this rank's tokens.
        experts: [n, k], the indices of each token's experts. -1 marks an unused choice.
        num_experts: The number of experts on all ranks together.
        weights: [n, k], the weight of each choice. They are sent along, but not applied.
        group: The ranks that hold the experts. The default is all ranks.
        payload: The format in which the tokens travel: "fp32", "bf16", "fp8", or None for their
            own dtype. They arrive in their own dtype, and gradients are not rounded.

    Returns:
        The tokens that this rank received, with their choices and where they came from.

    Raises:
        IndexError: On every rank, if any rank chose an expert that does not exist.
        ValueError: If `payload` is unknown. On every rank, if any rank's tensors do not have the
            shapes above, or its `experts` are not integers.
    """
    check_payload(payload)
    group = RankGroup.of(group)
    experts_per_rank = split_sizes(num_experts, group.size)
    route = _plan_route(group, tokens, experts, weights, experts_per_rank)
    device = tokens.device

    # The positions and the choices share one all-to-all.
    positions = torch.arange(len(tokens), device=device)
    metadata = route.send_to_experts(torch.column_stack([positions, experts.long()]))
    first_expert, num_local_experts = consecutive_spans(experts_per_rank)[group.rank]
    local_experts = metadata[:, 1:] - first_expert
    is_local = (local_experts >= 0) & (local_experts < num_local_experts)
    local_experts = local_experts.masked_fill(~is_local, _NO_EXPERT)

    # Through this scalar, autograd reaches the backward collective of `_Dispatch` even on a rank
    # whose results do not depend on the tokens that it received.
    link = tokens.new_zeros((), dtype=torch.float32, requires_grad=True)
    sent_weights = tokens.new_zeros(len(tokens), 0) if weights is None else weights
    received, received_weights, link = _Dispatch.apply(tokens, sent_weights, link, route, payload)

    receive_counts = torch.tensor(route.receive_counts, device=device)
    return Dispatched(
        tokens=received,
        experts=local_experts,
        weights=None if weights is None else received_weights.masked_fill(~is_local, 0),
        source_rank=torch.arange(group.size, device=device).repeat_interleave(receive_counts),
        source_position=metadata[:, 0],
        tokens_per_rank=route.receive_counts,
        tokens_per_expert=torch.bincount(local_experts[is_local], minlength=num_local_experts),
        way_back=(route, link),
    )


def _plan_route(
    group: RankGroup,
    tokens: torch.Tensor,
    experts: torch.Tensor,
    weights: torch.Tensor | None,
    experts_per_rank: list[int],
) -> Route:
    """Exchange the numbers of tokens to send. Every rank must call this.

    One rank's bad input raises on all ranks, so that none is left waiting.
    """
    num_experts = sum(experts_per_rank)
    is_well_formed = (
        tokens.dim() == 2
        and experts.dim() == 2
        and len(tokens) == len(experts)
        and not experts.is_floating_point()
        and (weights is None or weights.shape == experts.shape)
    )
    # A rank with malformed input takes part in the exchange as if it had no tokens.
    experts = experts.long() if is_well_formed else tokens.new_zeros(0, 0, dtype=torch.int64)
    bad_experts = experts[(experts < _NO_EXPERT) | (experts >= num_experts)]
    first_bad_expert = int(bad_experts[0]) if len(bad_experts) > 0 else _NO_EXPERT

    destinations = owner_ranks(experts, experts_per_rank).masked_fill(experts < 0, -1)
    # [ranks, tokens]: whether the token goes to the rank.
    is_sent = torch.stack([(destinations == rank).any(dim=1) for rank in range(group.size)])
    send_counts = is_sent.sum(dim=1).tolist()
    receive_counts, input_checks = group.exchange_counts(
        send_counts, is_well_formed, first_bad_expert
    )

    for rank, rank_is_well_formed, bad_expert in zip(group.members, *input_checks, strict=True):
        if not rank_is_well_formed:
            raise ValueError(
                f"on rank {rank}, dispatch needs tokens of shape [n, width], integer experts of "
                "shape [n, k], and weights, if any, of shape [n, k]"
            )
        if bad_expert != _NO_EXPERT:
            raise IndexError(
                f"rank {rank} chose the expert {bad_expert}, which is out of range for "
                f"{num_experts} experts"
            )
    send_positions = is_sent.nonzero()[:, 1]
    return Route(group, len(tokens), send_positions, send_counts, receive_counts)


class _Dispatch(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        tokens: torch.Tensor,
        weights: torch.Tensor,
        link: torch.Tensor,
        route: Route,
        payload: Payload,
    ) -> tuple[torch.Tensor, ...]:
        ctx.route = route
        received_tokens = route.send_to_experts(tokens, payload)
        received_weights = route.send_to_experts(weights)
        return received_tokens, received_weights, link.clone()

    @staticmethod
    def backward(ctx: Any, *grad_outputs: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        grad_received_tokens, grad_received_weights, _ = grad_outputs
        grad_tokens = ctx.route.sum_at_sources(grad_received_tokens)
        grad_weights = ctx.route.sum_at_sources(grad_received_weights)
        return grad_tokens, grad_weights, None, None, None
