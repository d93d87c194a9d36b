from typing import Any

import torch
from torchrec import JaggedTensor

from recpatch.patches._record import Hook, Original, Patch
from recpatch.patches._targets import ZCH_ID_MAP

_NOT_YET_SIZED = -1


def profile(original: Original, self: Any, features: dict[str, JaggedTensor]) -> Any:
    if self.training and self._input_history_buffer_size != _NOT_YET_SIZED:
        incoming = sum(feature.values().numel() for feature in features.values())
        needed = self._current_history_buffer_offset + incoming
        if needed > self._input_history_buffer_size:
            _grow_history(self, 2 * needed)
    return original(self, features)


def _grow_history(id_map: Any, size: int) -> None:
    def grown(buffer: torch.Tensor) -> torch.Tensor:
        return torch.cat([buffer, buffer.new_zeros(size - len(buffer))])

    id_map._input_history_buffer_size = size
    id_map._history_accumulator = grown(id_map._history_accumulator)
    for name, buffer in id_map._history_metadata.items():
        id_map._history_metadata[name] = grown(buffer)
        setattr(id_map, f"_history_{name}", id_map._history_metadata[name])


PATCH = Patch(
    fault=(
        "A ZCH table sizes its history of ids by the first batch that a rank sees, and from then "
        "on drops what does not fit. Ids late in a larger batch never get a row."
    ),
    fix="The history grows when a batch needs more room.",
    example="ids that own a row, of 40 that follow a first batch of 4",
    stock="5",
    right="40",
    hooks=(Hook(f"{ZCH_ID_MAP}.profile", profile),),
)
