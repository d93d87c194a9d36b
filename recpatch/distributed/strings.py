"""Exact exchange of text between ranks, as UTF-8 bytes with their length. No pickle."""

import json
from typing import Any

import torch
import torch.distributed as dist

from recpatch.distributed.groups import (
    Group,
    check_member,
    collective_device,
    global_rank,
    group_size,
    members,
)

# Sent in place of a length, so that every rank raises and none is left waiting.
_NOT_TEXT = -1


def broadcast_string(s: str | None, src: int = 0, group: Group = None) -> str:
    """Return, on every rank of `group`, the string of global rank `src`. Others may pass None."""
    check_member("src", src, group)
    sending = global_rank() == src
    payload, size = _encode(s if sending else "")
    if group_size(group) > 1:
        device = collective_device(group)
        header = torch.tensor([size], device=device)
        dist.broadcast(header, src, group)
        size = int(header)
        if size > 0:
            payload = payload.to(device) if sending else payload.new_empty(size, device=device)
            dist.broadcast(payload, src, group)
    if size == _NOT_TEXT:
        raise TypeError(f"broadcast_string needs a str on rank {src}")
    return _decode(payload)


def gather_strings(s: str, dst: int = 0, group: Group = None) -> list[str]:
    """Return each rank's string, in the group's order, on global rank `dst`; [] elsewhere."""
    check_member("dst", dst, group)
    return _send_to([dst], s, group)


def all_gather_strings(s: str, group: Group = None) -> list[str]:
    return _send_to(members(group), s, group)


def all_gather_json(value: Any, group: Group = None) -> list[Any]:
    return list(map(json.loads, all_gather_strings(json.dumps(value), group)))


def _send_to(receivers: list[int], s: str, group: Group) -> list[str]:
    ranks = members(group)
    payload, size = _encode(s)
    sizes = [size]
    if len(ranks) > 1:
        payload = payload.to(collective_device(group))
        headers = [torch.tensor([size], device=payload.device) for _ in ranks]
        dist.all_gather(headers, torch.tensor([size], device=payload.device), group)
        sizes = torch.cat(headers).tolist()
    if _NOT_TEXT in sizes:
        raise TypeError(f"gather_strings needs a str on rank {ranks[sizes.index(_NOT_TEXT)]}")

    receiving = global_rank() in receivers
    if len(ranks) > 1 and any(sizes):
        # All-to-all, since gather would pad every string to the longest.
        incoming = sizes if receiving else [0] * len(ranks)
        outgoing = [size if rank in receivers else 0 for rank in ranks]
        received = payload.new_empty(sum(incoming))
        dist.all_to_all_single(received, payload.repeat(len(receivers)), incoming, outgoing, group)
        payload = received
    return [_decode(part) for part in payload.split(sizes)] if receiving else []


def _encode(s: object) -> tuple[torch.Tensor, int]:
    nothing = torch.empty(0, dtype=torch.uint8, device="cpu")
    if not isinstance(s, str):
        return nothing, _NOT_TEXT
    # Python strings may hold lone surrogates, as file names do.
    data = bytearray(s.encode("utf-8", "surrogatepass"))
    return (torch.frombuffer(data, dtype=torch.uint8) if data else nothing), len(data)


def _decode(payload: torch.Tensor) -> str:
    return payload.cpu().numpy().tobytes().decode("utf-8", "surrogatepass")
