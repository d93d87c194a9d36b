from typing import Any

from torchrec import KeyedJaggedTensor

from recpatch.patches._features import as_jagged, index_tensor, positions, replaced, select_keys
from recpatch.patches._record import Hook, Original, Patch
from recpatch.patches._tables import table_configs
from recpatch.patches._targets import BAGS, SEQUENCES, ZCH_BAGS, ZCH_SEQUENCES


def input_dist(original: Original, self: Any, ctx: Any, features: Any) -> Any:
    features = as_jagged(features)
    inverse = features.inverse_indices_or_none() if features.variable_stride_per_key() else None
    # Resharding has the module learn its permutation anew.
    if "_recpatch_first_keys" not in vars(self) or getattr(
        self, "_has_uninitialized_input_dist", False
    ):
        positions(features.keys(), _used_features(self))
        vars(self).update(_recpatch_first_keys=list(features.keys()), _recpatch_inverse_keys=None)
    if inverse and self._recpatch_inverse_keys is None:
        self._recpatch_inverse_keys = list(inverse[0])

    if features.keys() != self._recpatch_first_keys:
        features = select_keys(features, _like(self._recpatch_first_keys, features.keys(), self))
    if inverse and list(inverse[0]) != self._recpatch_inverse_keys:
        features = _with_inverse_keys(
            features, _like(self._recpatch_inverse_keys, inverse[0], self)
        )
    return original(self, ctx, features)


def _used_features(sharded: Any) -> list[str]:
    configs = table_configs(getattr(sharded, "_embedding_module", sharded))
    return [feature for config in configs for feature in config.feature_names]


def _like(first: list[str], present: list[str], sharded: Any) -> list[str]:
    """The first batch's keys. Any key may stand in for one that is gone and was never used."""
    used = _used_features(sharded)
    kept = {*used, *present}
    return [key if key in kept else used[0] for key in first]


def _with_inverse_keys(features: KeyedJaggedTensor, wanted: list[str]) -> KeyedJaggedTensor:
    keys, indices = features.inverse_indices()
    rows = index_tensor(positions(keys, wanted), indices.device)
    return replaced(features, inverse_indices=(wanted, indices.index_select(0, rows)))


PATCH = Patch(
    fault=(
        "A sharded collection works out how to permute its input from the first batch, and keeps "
        "that. When a later batch has its keys in another order, features read each other's tables."
    ),
    fix=(
        "Such a batch is first put in the first one's order. Unused keys may come and go, and a "
        "missing feature raises with its name."
    ),
    example="the sum of rows 2 and 10, after its key changed places with that of row 1",
    stock="1",
    right="12",
    hooks=tuple(
        Hook(f"{collection}.input_dist", input_dist, layer=-3)
        for collection in (BAGS, SEQUENCES, ZCH_BAGS, ZCH_SEQUENCES)
    ),
)
