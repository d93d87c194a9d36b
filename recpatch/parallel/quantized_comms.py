"""Send rows in fp32, bf16 or FP8."""

from typing import Literal

import torch
from torch.nn.functional import pad

from recpatch.distributed.rank_group import RankGroup

Payload = Literal["fp32", "bf16", "fp8"] | None
_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}
_FP8 = torch.float8_e4m3fn
_VALUES_PER_SCALE = 128


def check_payload(payload: Payload) -> None:
    if payload not in (None, "fp8", *_DTYPES):
        raise ValueError(f"payload must be fp32, bf16, fp8 or None, not {payload!r}")


def send(
    rows: torch.Tensor, payload: Payload, team: RankGroup, outgoing: list[int], incoming: list[int]
) -> torch.Tensor:
    """They arrive in their own type again, rounded even if they never left the rank."""
    if payload != "fp8":
        narrowed = rows.to(_DTYPES[payload]) if payload else rows
        return team.all_to_all(narrowed, outgoing, incoming).to(rows.dtype)
    width = rows.shape[1]
    blocks = pad(rows.float(), (0, -width % _VALUES_PER_SCALE)).unflatten(
        1, (-1, _VALUES_PER_SCALE)
    )
    scales = (blocks.abs().amax(dim=2, keepdim=True) / torch.finfo(_FP8).max).clamp(min=1e-30)
    # As bytes, since gloo does not know the type.
    codes = team.all_to_all((blocks / scales).to(_FP8).view(torch.uint8), outgoing, incoming)
    restored = codes.view(_FP8).float() * team.all_to_all(scales, outgoing, incoming)
    return restored.flatten(1)[:, :width].to(rows.dtype, copy=True)
