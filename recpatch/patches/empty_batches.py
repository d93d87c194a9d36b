from typing import Any

from torchrec import JaggedTensor, KeyedJaggedTensor, KeyedTensor

from recpatch.patches._features import as_jagged
from recpatch.patches._record import Hook, Original, Patch
from recpatch.patches._targets import BAGS, SEQUENCES, ZCH_BAGS, ZCH_SEQUENCES


def input_dist(original: Original, self: Any, ctx: Any, features: Any) -> Any:
    features = as_jagged(features)
    if features.lengths().numel():
        return original(self, ctx, features)
    ctx._recpatch_has_no_rows = True
    return original(self, ctx, _one_empty_row(features))


def _one_empty_row(features: KeyedJaggedTensor) -> KeyedJaggedTensor:
    keys, variable = features.keys(), {}
    if features.variable_stride_per_key():
        inverse = features.inverse_indices_or_none()
        variable = {
            "stride_per_key_per_rank": [[1]] * len(keys),
            "inverse_indices": inverse and (inverse[0], inverse[1].new_zeros(len(inverse[0]), 1)),
        }
    lengths = features.lengths().new_zeros(len(keys))
    return KeyedJaggedTensor(
        keys, features.values(), features.weights_or_none(), lengths, **variable
    )


def output_dist(original: Original, self: Any, ctx: Any, *args: Any, **kwargs: Any) -> Any:
    # Taken first, since these methods call each other and only the outermost is to cut.
    has_no_rows = vars(ctx).pop("_recpatch_has_no_rows", False)
    pending = original(self, ctx, *args, **kwargs)
    if has_no_rows:
        for awaitable in pending if isinstance(pending, tuple) else (pending,):
            awaitable.callbacks.append(_without_the_row)
    return pending


def _without_the_row(found: Any) -> Any:
    if isinstance(found, KeyedTensor):
        return KeyedTensor(found.keys(), found.length_per_key(), found.values()[:0])
    if isinstance(found, dict):
        return {key: _without_the_row(jagged) for key, jagged in found.items()}
    if found is None:
        return None
    parts = found.values(), found.weights_or_none(), found.lengths()[:0]
    return (
        JaggedTensor(*parts)
        if isinstance(found, JaggedTensor)
        else KeyedJaggedTensor(found.keys(), *parts)
    )


PATCH = Patch(
    fault=(
        "A batch without rows on one rank crashes a sequence collection, and any collection if "
        "the batches are variable. In 1.1 it crashes table-wise and column-wise bags as well."
    ),
    fix="That rank looks up one row without ids, which is taken off the output again.",
    example="a sequence lookup while one rank's batch has no rows",
    stock="a crash",
    right="no error",
    hooks=tuple(
        Hook(f"{collection}.{method}", wrapper, layer=-4)
        for collection in (BAGS, SEQUENCES, ZCH_BAGS, ZCH_SEQUENCES)
        for method, wrapper in (
            ("input_dist", input_dist),
            ("output_dist", output_dist),
            ("compute_and_output_dist", output_dist),
        )
    ),
)
