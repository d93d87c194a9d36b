"""Bring the experts' results back to the ranks that dispatched the tokens."""

import os
from typing import Any, Literal

import torch

from recpatch.parallel.expert_dispatch import Dispatched
from recpatch.parallel.expert_reduce import TokenSources, sum_at_source, sum_by_node, sum_choices
from recpatch.parallel.quantized_comms import Payload, check_payload
from recpatch.parallel.splitting import divide_exactly


def combine(
    results: torch.Tensor,
    dispatched: Dispatched,
    bias: torch.Tensor | None = None,
    *,
    reduce: Literal["source", "rank", "node"] = "rank",
    payload: Payload = None,
    ranks_per_node: int | None = None,
) -> torch.Tensor:
    """Send the experts' results back, and sum them for each token that this rank dispatched.

    Sums are in at least fp32 and in a fixed order. Every rank of the group must call this and
    run its backward pass, even a rank that sent or received nothing.

    Args:
        results: [received, k, width], the result for each choice of each received token, already
            multiplied by its weight. Entries where `dispatched.experts` is -1 are ignored. With
            "rank" and "node" it may also be [received, width], already summed over the choices.
        dispatched: What `dispatch` returned on this rank.
        bias: Is added to the sums. It must broadcast to [n, width].
        reduce: Where to sum. "source" sums only on the token's rank, which gives the same bits on
            any number of ranks. "rank" first sums on each expert rank, which then sends one row
            for a token. "node" also sums within each node, which sends one row across nodes.
        payload: The format in which the results travel: "fp32", "bf16", "fp8", or None for no
            rounding. Gradients are not rounded.
        ranks_per_node: For "node". The default is LOCAL_WORLD_SIZE, and at most the whole group.

    Returns:
        [n, width] sums for the n tokens that this rank passed to `dispatch`, in the dtype of
        `results`.

    Raises:
        ValueError: If `reduce` or `payload` is unknown, `results` has the wrong shape, or with
            "node" the number of ranks is not a multiple of `ranks_per_node`.
    """
    check_payload(payload)
    if reduce not in ("source", "rank", "node"):
        raise ValueError(f"reduce must be source, rank or node, not {reduce!r}")
    choices_shape = dispatched.experts.shape
    has_row_per_choice = results.shape[:-1] == choices_shape
    has_row_per_token = results.shape[:-1] == choices_shape[:1]
    if not (has_row_per_choice or (has_row_per_token and reduce != "source")):
        raise ValueError(
            f"results {list(results.shape)} do not fit the choices {list(choices_shape)}"
        )

    route, link = dispatched.way_back
    num_ranks = route.group.size
    if not ranks_per_node:
        ranks_per_node = min(num_ranks, int(os.environ.get("LOCAL_WORLD_SIZE", num_ranks)))
    if reduce == "node":
        divide_exactly("the number of ranks", num_ranks, "ranks_per_node", ranks_per_node)

    sums = _Combine.apply(results, link, dispatched, reduce, payload, ranks_per_node)
    if bias is not None:
        sums = sums + bias
    return sums.to(results.dtype)


class _Combine(torch.autograd.Function):
    """`link` is an input only so that this backward pass leads on to that of `dispatch`."""

    @staticmethod
    def forward(
        ctx: Any,
        results: torch.Tensor,
        link: torch.Tensor,
        dispatched: Dispatched,
        reduce: str,
        payload: Payload,
        ranks_per_node: int,
    ) -> torch.Tensor:
        route, _ = dispatched.way_back
        is_local = dispatched.experts >= 0
        has_row_per_choice = results.dim() == 3
        ctx.route = route
        ctx.is_local = is_local if has_row_per_choice else None

        sources = TokenSources(dispatched.source_rank, dispatched.source_position)
        if reduce == "source":
            return sum_at_source(
                results, is_local, sources, route.token_count, route.group, payload
            )

        rank_sums = results.to(torch.promote_types(results.dtype, torch.float32))
        if has_row_per_choice:
            rank_sums = sum_choices(rank_sums.masked_fill(~is_local[:, :, None], 0))
        if reduce == "rank":
            return route.sum_at_sources(rank_sums, payload)
        return sum_by_node(
            rank_sums, sources, route.token_count, route.group, payload, ranks_per_node
        )

    @staticmethod
    def backward(ctx: Any, grad_sums: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        grad_results = ctx.route.send_to_experts(grad_sums)
        if ctx.is_local is not None:
            # Every local choice of a token gets the token's gradient.
            grad_results = grad_results[:, None] * ctx.is_local[:, :, None]
        grad_link = grad_sums.new_zeros(())
        return grad_results, grad_link, None, None, None, None
