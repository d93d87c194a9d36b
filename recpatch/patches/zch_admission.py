"""Grow a ZCH table's history buffer, so that every id of a batch can be admitted."""

from typing import Any

import torch
from torchrec import JaggedTensor

from recpatch.patches._record import ZCH_ID_MAP, Hook, Original, Patch

_NOT_YET_SIZED = -1


def profile(original: Original, self: Any, features: dict[str, JaggedTensor]) -> Any:
    if self.training and self._input_history_buffer_size != _NOT_YET_SIZED:
        id_count = sum(feature.values().numel() for feature in features.values())
        needed_size = self._current_history_buffer_offset + id_count
        if needed_size > self._input_history_buffer_size:
            _grow_history(self, 2 * needed_size)
    return original(self, features)


def _grow_history(id_map: Any, size: int) -> None:
    def padded(buffer: torch.Tensor) -> torch.Tensor:
        return torch.cat([buffer, buffer.new_zeros(size - len(buffer))])

    id_map._input_history_buffer_size = size
    id_map._history_accumulator = padded(id_map._history_accumulator)
    for name, buffer in id_map._history_metadata.items():
        # TorchRec holds each of these both in the dict and as an attribute.
        grown = padded(buffer)
        id_map._history_metadata[name] = grown
        setattr(id_map, f"_history_{name}", grown)


PATCH = Patch(
    fault=(
        "A ZCH table sizes its history buffer, which collects the ids to admit, by the first batch "
        "that a rank sees, and from then on drops what does not fit. Ids late in a larger batch "
        "never get a row."
    ),
    fix="The buffer grows when a batch needs more room.",
    example="ids that own a row, of 40 that follow a first batch of 4",
    stock="5",
    right="40",
    hooks=(Hook(f"{ZCH_ID_MAP}.profile", profile),),
)
