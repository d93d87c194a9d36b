"""Small operations on a batch of features that add no device synchronisation."""

import copy
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import torch
from torchrec import KeyedJaggedTensor


def as_jagged(features: Any) -> KeyedJaggedTensor:
    if isinstance(features, KeyedJaggedTensor):
        return features
    # TorchRec 1.1 has no such module, and takes no TensorDict.
    from torchrec.sparse.tensor_dict import maybe_td_to_kjt

    return maybe_td_to_kjt(features, None)


@lru_cache(maxsize=1024)
def index_tensor(indices: tuple[int, ...], device: torch.device) -> torch.Tensor:
    """Cached, since copying a list to a GPU waits for the GPU."""
    with torch.inference_mode(False):
        return torch.tensor(indices, dtype=torch.int32, device=device)


def positions(keys: Sequence[str], wanted: Sequence[str]) -> tuple[int, ...]:
    position = {key: index for index, key in enumerate(keys)}
    try:
        return tuple(position[key] for key in wanted)
    except KeyError as missing:
        raise ValueError(f"the batch has no feature {missing}; it has {list(keys)}") from None


def select_keys(features: KeyedJaggedTensor, wanted: list[str]) -> KeyedJaggedTensor:
    if features.keys() == wanted:
        return features
    order = positions(features.keys(), wanted)
    with torch.no_grad():
        permuted = features.permute(list(order), index_tensor(order, features.device()))
    permuted._inverse_indices = features.inverse_indices_or_none()  # Permuting drops them.
    return permuted


def replaced(features: KeyedJaggedTensor, **parts: Any) -> KeyedJaggedTensor:
    """A copy with other `values`, `weights` or `inverse_indices`, and the same cached lengths."""
    changed = copy.copy(features)
    changed._jt_dict = None
    for name, part in parts.items():
        setattr(changed, f"_{name}", part)
    return changed


def sample_weights(features: KeyedJaggedTensor) -> torch.Tensor | None:
    """The weights that a pooled kernel multiplies by. It ignores any other kind."""
    weights = features.weights_or_none()
    usable = weights is not None and weights.dim() == 1 and weights.is_floating_point()
    return weights if usable else None
