"""Put the keys of every batch in the order that the first batch had."""

from typing import Any

from torchrec import KeyedJaggedTensor

from recpatch.patches._features import (
    as_jagged,
    copy_with,
    index_tensor,
    key_positions,
    select_keys,
)
from recpatch.patches._record import BAGS, SEQUENCES, ZCH_BAGS, ZCH_SEQUENCES, Hook, Original, Patch
from recpatch.patches._tables import table_configs


def input_dist(original: Original, self: Any, ctx: Any, features: Any) -> Any:
    features = as_jagged(features)
    # After resharding, TorchRec takes its permutation from the next batch again.
    is_uninitialized = getattr(self, "_has_uninitialized_input_dist", False)
    if is_uninitialized or "_recpatch_first_keys" not in vars(self):
        key_positions(features.keys(), _used_features(self))  # Raises if a feature is missing.
        self._recpatch_first_keys = list(features.keys())
        self._recpatch_inverse_keys = None

    # A variable batch has a second order of keys, for its inverse indices.
    inverse_keys = None
    if features.variable_stride_per_key() and features.inverse_indices_or_none():
        inverse_keys = list(features.inverse_indices()[0])
        if self._recpatch_inverse_keys is None:
            self._recpatch_inverse_keys = inverse_keys

    if features.keys() != self._recpatch_first_keys:
        wanted = _keys_like_first_batch(self, self._recpatch_first_keys, features.keys())
        features = select_keys(features, wanted)
    if inverse_keys is not None and inverse_keys != self._recpatch_inverse_keys:
        wanted = _keys_like_first_batch(self, self._recpatch_inverse_keys, inverse_keys)
        features = _select_inverse_keys(features, wanted)
    return original(self, ctx, features)


def _used_features(sharded: Any) -> list[str]:
    configs = table_configs(getattr(sharded, "_embedding_module", sharded))
    return [feature for config in configs for feature in config.feature_names]


def _keys_like_first_batch(sharded: Any, first_keys: list[str], keys: list[str]) -> list[str]:
    """Return `first_keys`, with a placeholder for each unused key that this batch lacks."""
    used = _used_features(sharded)
    needs_no_placeholder = {*used, *keys}
    return [key if key in needs_no_placeholder else used[0] for key in first_keys]


def _select_inverse_keys(features: KeyedJaggedTensor, wanted: list[str]) -> KeyedJaggedTensor:
    keys, indices = features.inverse_indices()
    rows = index_tensor(key_positions(keys, wanted), indices.device)
    return copy_with(features, inverse_indices=(wanted, indices.index_select(0, rows)))


PATCH = Patch(
    fault=(
        "A sharded collection works out how to permute its input from the first batch, and keeps "
        "that. When a later batch has its keys in another order, features read each other's tables."
    ),
    fix=(
        "Such a batch is put in the order of the first batch. Unused keys may come and go, and a "
        "missing feature raises an error that names it."
    ),
    example="the sum of rows 2 and 10, after its key changed places with that of row 1",
    stock="1",
    right="12",
    hooks=tuple(
        Hook(f"{collection}.input_dist", input_dist, layer=-3)
        for collection in (BAGS, SEQUENCES, ZCH_BAGS, ZCH_SEQUENCES)
    ),
)
