"""The ways to sum the experts' results. Each works in at least fp32, and in a fixed order."""

from typing import NamedTuple

import torch

from recpatch.distributed.rank_group import RankGroup
from recpatch.parallel.quantized_comms import Payload, quantized_all_to_all


class TokenSources(NamedTuple):
    """For each received token, the rank that it came from and its position on that rank."""

    ranks: torch.Tensor
    positions: torch.Tensor


def sum_choices(results: torch.Tensor) -> torch.Tensor:
    """Sum [tokens, k, width] results over the k choices, from the first to the last."""
    total = _accumulator(results, len(results), results.shape[2])
    for choice in results.unbind(dim=1):
        total += choice
    return total


def add_in_sender_order(
    rows: torch.Tensor, slots: torch.Tensor, rows_per_sender: list[int], num_slots: int
) -> torch.Tensor:
    """Add each row to its slot of a [num_slots, width] tensor, one sender after another.

    No sender may name a slot twice. The order of the additions is then fixed, even on a GPU.
    """
    total = _accumulator(rows, num_slots, rows.shape[1])
    by_sender = zip(rows.split(rows_per_sender), slots.split(rows_per_sender), strict=True)
    for sender_rows, sender_slots in by_sender:
        total[sender_slots] += sender_rows
    return total


def sum_at_source(
    results: torch.Tensor,
    is_local: torch.Tensor,
    sources: TokenSources,
    token_count: int,
    group: RankGroup,
    payload: Payload,
) -> torch.Tensor:
    """Send every result to its token's rank, and sum there. Every rank must call this.

    No partial sums are formed, so the result has the same bits on any number of ranks.

    Args:
        results: [received, k, width].
        is_local: [received, k], whether a choice is one of this rank's experts.
        sources: Where the received tokens came from.
        token_count: The number of tokens that this rank dispatched.
        group: The ranks that hold the experts.
        payload: The format in which the results travel.
    """
    tokens, choices = torch.where(is_local)
    tags = torch.stack([sources.positions[tokens], choices], dim=1)
    returned, returned_tags, _ = _send_tagged_rows(
        results[tokens, choices], tags, sources.ranks[tokens], group, payload
    )
    by_choice = returned.new_zeros(token_count, *results.shape[1:])
    by_choice[returned_tags.unbind(dim=1)] = returned
    return sum_choices(by_choice)


def sum_by_node(
    rank_sums: torch.Tensor,
    sources: TokenSources,
    token_count: int,
    group: RankGroup,
    payload: Payload,
    ranks_per_node: int,
) -> torch.Tensor:
    """Sum each token's results within each node, and then on the token's rank.

    Every rank must call this. `rank_sums` is [received, width], already summed over this rank's
    experts. The other arguments are those of `sum_at_source`.
    """
    # Within this node, a token's rows meet on the rank with the same local rank as its source.
    first_rank_of_node = group.rank - group.rank % ranks_per_node
    relay_ranks = first_rank_of_node + sources.ranks % ranks_per_node
    token_ids = sources.positions * group.size + sources.ranks
    relayed, relayed_ids, rows_per_sender = _send_tagged_rows(
        rank_sums, token_ids, relay_ranks, group, payload
    )
    unique_ids, slots = relayed_ids.unique(return_inverse=True)
    node_sums = add_in_sender_order(relayed, slots, rows_per_sender, len(unique_ids))

    # From there, one row for each token crosses to the source's node.
    source_positions = unique_ids // group.size
    source_ranks = unique_ids % group.size
    returned, positions, rows_per_sender = _send_tagged_rows(
        node_sums.to(rank_sums.dtype), source_positions, source_ranks, group, payload
    )
    return add_in_sender_order(returned, positions, rows_per_sender, token_count)


def _send_tagged_rows(
    rows: torch.Tensor,
    tags: torch.Tensor,
    destinations: torch.Tensor,
    group: RankGroup,
    payload: Payload,
) -> tuple[torch.Tensor, torch.Tensor, list[int]]:
    """Send each row and its integer tag to its destination rank.

    Returns:
        The rows and the tags that this rank received, and how many came from each rank.
    """
    order = destinations.argsort(stable=True)
    send_counts = torch.bincount(destinations, minlength=group.size).tolist()
    receive_counts, _ = group.exchange_counts(send_counts)
    received_rows = quantized_all_to_all(rows[order], payload, group, send_counts, receive_counts)
    received_tags = group.all_to_all(tags[order], send_counts, receive_counts)
    return received_rows, received_tags, receive_counts


def _accumulator(like: torch.Tensor, *shape: int) -> torch.Tensor:
    return like.new_zeros(shape, dtype=torch.promote_types(like.dtype, torch.float32))
