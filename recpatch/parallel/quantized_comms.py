"""An all-to-all whose rows travel as fp32, bf16 or FP8."""

from typing import Literal

import torch
from torch.nn.functional import pad

from recpatch.distributed.rank_group import RankGroup

# The format in which rows travel. None stands for their own dtype.
Payload = Literal["fp32", "bf16", "fp8"] | None

_PLAIN_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}
_FP8 = torch.float8_e4m3fn
_VALUES_PER_SCALE = 128
# Keeps a block of zeros from being divided by zero.
_MIN_SCALE = 1e-30


def check_payload(payload: Payload) -> None:
    if payload not in (None, "fp8", *_PLAIN_DTYPES):
        raise ValueError(f"payload must be fp32, bf16, fp8 or None, not {payload!r}")


def quantized_all_to_all(
    rows: torch.Tensor,
    payload: Payload,
    group: RankGroup,
    send_counts: list[int],
    receive_counts: list[int],
) -> torch.Tensor:
    """Run `group.all_to_all` in the format `payload`, and return rows of the original dtype.

    Every rank must call this. Rows that stay on their rank are rounded too, so that the rounding
    does not depend on the number of ranks.
    """
    if payload is None:
        return group.all_to_all(rows, send_counts, receive_counts)
    if payload != "fp8":
        rounded = rows.to(_PLAIN_DTYPES[payload])
        return group.all_to_all(rounded, send_counts, receive_counts).to(rows.dtype)

    width = rows.shape[1]
    padded = pad(rows.float(), (0, -width % _VALUES_PER_SCALE))
    blocks = padded.unflatten(1, (-1, _VALUES_PER_SCALE))
    largest = blocks.abs().amax(dim=2, keepdim=True)
    scales = (largest / torch.finfo(_FP8).max).clamp(min=_MIN_SCALE)
    # The values travel as bytes, because gloo does not support FP8.
    quantized = (blocks / scales).to(_FP8).view(torch.uint8)

    received = group.all_to_all(quantized, send_counts, receive_counts)
    received_scales = group.all_to_all(scales, send_counts, receive_counts)
    restored = received.view(_FP8).float() * received_scales
    return restored.flatten(1)[:, :width].to(rows.dtype, copy=True)
