"""Send tensors, strings and JSON between ranks, of any length and without pickle.

All of it also works without a process group.
"""

import json
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist

from recpatch.distributed.groups import (
    Group,
    RankGroup,
    check_member,
    collective_device,
    global_rank,
    group_size,
    members,
)

# Up to so many bytes from all ranks, one round of an all-to-all beats the steps around a ring.
_ONE_ROUND_BYTES = 2**14


def sum_over_ranks(values: torch.Tensor, group: Group) -> torch.Tensor:
    """Return the sum of all ranks' `values` as a new CPU tensor. Every rank must call this."""
    total, size = values.detach().to("cpu", copy=True), group_size(group)
    if size == 1:
        return total
    if not total.is_sparse and total.nbytes * size <= _ONE_ROUND_BYTES:
        return stack_over_ranks(total, group).sum(dim=0, dtype=total.dtype)
    dist.all_reduce(total, group=group)
    return total


def stack_over_ranks(values: torch.Tensor, group: Group) -> torch.Tensor:
    """Stack all ranks' small `values` along a new first dimension. Every rank must call this."""
    ranks = RankGroup(group)
    counts = [1] * ranks.size
    return ranks.all_to_all(torch.stack([values] * ranks.size), counts, counts)


def route_to(destinations: torch.Tensor, group: Group) -> Callable[[torch.Tensor], torch.Tensor]:
    """Return a `send_rows` for several columns of the same rows. Every rank must call this."""
    if group_size(group) == 1:
        return lambda rows: rows
    send_counts = torch.bincount(destinations, minlength=group_size(group))
    receive_counts = torch.empty_like(send_counts)
    dist.all_to_all_single(receive_counts, send_counts, group=group)
    order = destinations.argsort(stable=True)
    counts = send_counts.tolist(), receive_counts.tolist()
    return lambda rows: RankGroup(group).all_to_all(rows[order], *counts)


def send_rows(rows: torch.Tensor, destinations: torch.Tensor, group: Group) -> torch.Tensor:
    """Send each row to its destination rank within `group`, and return the rows received.

    They come by sender, each one's in order. Every rank must call this.
    """
    return route_to(destinations, group)(rows)


def gather_bytes(
    payload: torch.Tensor, lengths: Sequence[int], receivers: Sequence[int], group: Group
) -> list[torch.Tensor]:
    """Return every rank's `payload` on the global ranks `receivers`, and [] on the others.

    Every rank must call this, with a vector of uint8 and the `lengths` of all ranks' vectors.
    """
    ranks = members(group)
    is_receiver = global_rank() in receivers
    received = payload
    if len(ranks) > 1 and any(lengths):
        # An all-to-all takes one round, and a gather would pad every payload to the longest.
        send_counts = [len(payload) if rank in receivers else 0 for rank in ranks]
        receive_counts = list(lengths) if is_receiver else [0] * len(ranks)
        copies = payload.to(collective_device(group)).repeat(len(receivers))
        received = copies.new_empty(sum(receive_counts))
        dist.all_to_all_single(received, copies, receive_counts, send_counts, group)
    return list(received.cpu().split(list(lengths))) if is_receiver else []


# Sent in place of a length, so that every rank raises and none is left waiting.
_NOT_A_STRING = -1


def broadcast_string(s: str | None, src: int = 0, group: Group = None) -> str:
    """Send a string of any length from one rank to all ranks.

    Every rank of `group` must call this. It also works without a process group.

    Args:
        s: The string to send. It is ignored on ranks other than `src`, which may pass None.
        src: The global rank that sends.
        group: The process group. The default is all ranks.

    Returns:
        The string of `src`, on every rank.

    Raises:
        TypeError: On every rank, if `s` is not a str on `src`.
        ValueError: If `src` or this rank is not in `group`.
    """
    check_member("src", src, group)
    is_sender = global_rank() == src
    payload, length = _encode(s if is_sender else "")
    if group_size(group) > 1:
        device = collective_device(group)
        header = torch.tensor([length], device=device)
        dist.broadcast(header, src, group)
        length = int(header)
        if length > 0:
            payload = payload.to(device) if is_sender else payload.new_empty(length, device=device)
            dist.broadcast(payload, src, group)
    if length == _NOT_A_STRING:
        raise TypeError(f"broadcast_string needs a str on rank {src}")
    return _decode(payload)


def gather_strings(s: str, dst: int = 0, group: Group = None) -> list[str]:
    """Gather a string of any length from each rank on one rank.

    Every rank of `group` must call this. It also works without a process group.

    Args:
        s: This rank's string.
        dst: The global rank that receives.
        group: The process group. The default is all ranks.

    Returns:
        On `dst`, the strings of all ranks in the group's order. Elsewhere, an empty list.

    Raises:
        TypeError: On every rank, if `s` is not a str on any rank.
        ValueError: If `dst` or this rank is not in `group`.
    """
    check_member("dst", dst, group)
    return _gather_on([dst], s, group)


def all_gather_strings(s: str, group: Group = None) -> list[str]:
    """Return the strings of all ranks, in the group's order. Every rank must call this."""
    return _gather_on(members(group), s, group)


def all_gather_json(value: Any, group: Group = None) -> list[Any]:
    """Return the values of all ranks, sent as JSON. Every rank must call this."""
    return [json.loads(text) for text in all_gather_strings(json.dumps(value), group)]


def _gather_on(receivers: list[int], s: str, group: Group) -> list[str]:
    ranks = members(group)
    payload, length = _encode(s)
    (lengths,) = RankGroup(group).all_gather_ints(length)
    if _NOT_A_STRING in lengths:
        bad_rank = ranks[lengths.index(_NOT_A_STRING)]
        raise TypeError(f"gather_strings needs a str on rank {bad_rank}")
    return [_decode(part) for part in gather_bytes(payload, lengths, receivers, group)]


def _encode(s: object) -> tuple[torch.Tensor, int]:
    """Return the UTF-8 bytes of `s`, and the length to announce to the other ranks."""
    no_bytes = torch.empty(0, dtype=torch.uint8, device="cpu")
    if not isinstance(s, str):
        return no_bytes, _NOT_A_STRING
    # Python strings may hold lone surrogates, as file names do.
    data = bytearray(s.encode("utf-8", "surrogatepass"))
    if not data:  # torch.frombuffer rejects an empty buffer.
        return no_bytes, 0
    return torch.frombuffer(data, dtype=torch.uint8), len(data)


def _decode(payload: torch.Tensor) -> str:
    return payload.cpu().numpy().tobytes().decode("utf-8", "surrogatepass")


def gather_tensors(
    tensor: torch.Tensor, dst: int | None = 0, group: Group = None
) -> list[torch.Tensor]:
    """Gather a tensor of any shape and dtype from each rank.

    Every rank of `group` must call this. It also works without a process group.

    Args:
        tensor: This rank's tensor, which may be empty.
        dst: The global rank that receives, or None for every rank.
        group: The process group. The default is all ranks.

    Returns:
        On `dst`, copies of all ranks' tensors in the group's order, on the device of its own and
        without gradients. Elsewhere, an empty list.

    Raises:
        ValueError: On every rank, if any passes something other than a dense tensor, or a `dst`
            that is not in `group` or not that of the others. Also if this rank is not in `group`.
    """
    ranks = members(group)
    try:
        header = _header(tensor, dst, group)
    except ValueError as error:
        header = {"error": str(error)}
    headers = all_gather_json(header, group)
    for rank, header in zip(ranks, headers, strict=True):
        if "error" in header:
            raise ValueError(f"gather_tensors on rank {rank}: {header['error']}")
    if any(header["dst"] != dst for header in headers):
        raise ValueError("gather_tensors got different values of dst on different ranks")

    lengths = [math.prod(h["shape"]) * getattr(torch, h["dtype"]).itemsize for h in headers]
    payload = _view(tensor.detach().flatten(), torch.uint8)
    parts = gather_bytes(payload, lengths, ranks if dst is None else [dst], group)
    return [
        _view(part, getattr(torch, header["dtype"])).view(header["shape"]).to(tensor.device)
        for part, header in zip(parts, headers, strict=False)
    ]


def _header(tensor: Any, dst: int | None, group: Group) -> dict[str, Any]:
    if dst is not None:
        check_member("dst", dst, group)
    if not isinstance(tensor, torch.Tensor):
        raise ValueError(f"it needs a tensor, not a {type(tensor).__name__}")
    if tensor.layout != torch.strided or tensor.is_meta or tensor.is_nested or tensor.is_quantized:
        raise ValueError("it needs a dense tensor with values")
    return {
        "dst": None if dst is None else int(dst),
        "shape": list(tensor.shape),
        "dtype": str(tensor.dtype).removeprefix("torch."),
    }


def _view(vector: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Read a vector's bytes as another type. That needs a copy with no gaps and no offset."""
    return vector.new_empty(len(vector)).copy_(vector).view(dtype)
