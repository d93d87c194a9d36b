"""Give a quantized module every batch with its keys where they were in the first batch."""

from typing import Any

import torch
from torchrec import KeyedJaggedTensor

from recpatch.patches._features import key_positions
from recpatch.patches._serving import is_traced


def in_first_order(owner: Any, used: list[str], features: KeyedJaggedTensor) -> KeyedJaggedTensor:
    """Return `features` in the order that `owner` saw first. `used` are the keys that it needs."""
    if "_recpatch_first_keys" not in vars(owner):
        if is_traced(features):  # Such a trace works the order out at each call, or fails.
            return features
        keys = features.keys()
        # Some modules fail on unused keys that follow the last used one.
        owner._recpatch_first_keys = keys[: max(key_positions(keys, used)) + 1]
    return _reorder(features, list(owner._recpatch_first_keys), list(used))


@torch.fx.wrap
def _reorder(features: KeyedJaggedTensor, wanted: list[str], used: list[str]) -> KeyedJaggedTensor:
    keys = features.keys()
    if keys == wanted:
        return features
    for key in used:
        if key not in keys:
            raise ValueError(f"the batch has no feature '{key}'; it has {keys}")
    # Any key can take the place of an unused one that this batch lacks.
    order = [keys.index(key if key in keys else used[0]) for key in wanted]
    reordered = features.permute(order)
    reordered._inverse_indices = features.inverse_indices_or_none()  # Permuting drops them.
    return reordered
