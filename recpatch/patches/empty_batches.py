"""Let a rank take part in a step with a batch that has no rows."""

from typing import Any

from torchrec import JaggedTensor, KeyedJaggedTensor, KeyedTensor

from recpatch.patches._features import as_jagged
from recpatch.patches._record import BAGS, SEQUENCES, ZCH_BAGS, ZCH_SEQUENCES, Hook, Original, Patch


def input_dist(original: Original, self: Any, ctx: Any, features: Any) -> Any:
    features = as_jagged(features)
    if features.lengths().numel() > 0:
        return original(self, ctx, features)
    ctx._recpatch_is_padded = True
    return original(self, ctx, _with_padding_row(features))


def _with_padding_row(features: KeyedJaggedTensor) -> KeyedJaggedTensor:
    """Turn a batch without rows into a batch of one row without ids."""
    keys = features.keys()
    variable_batch: dict[str, Any] = {}
    if features.variable_stride_per_key():
        variable_batch["stride_per_key_per_rank"] = [[1]] * len(keys)
        if features.inverse_indices_or_none():
            inverse_keys, indices = features.inverse_indices()
            first_bags = indices.new_zeros(len(inverse_keys), 1)
            variable_batch["inverse_indices"] = (inverse_keys, first_bags)
    lengths = features.lengths().new_zeros(len(keys))
    return KeyedJaggedTensor(
        keys, features.values(), features.weights_or_none(), lengths, **variable_batch
    )


def output_dist(original: Original, self: Any, ctx: Any, *args: Any, **kwargs: Any) -> Any:
    # The hooked methods call each other. Popping the flag lets only the outermost remove the row.
    is_padded = vars(ctx).pop("_recpatch_is_padded", False)
    result = original(self, ctx, *args, **kwargs)
    if is_padded:
        # A ZCH collection returns its remapped ids as well.
        awaitables = result if isinstance(result, tuple) else (result,)
        for awaitable in awaitables:
            awaitable.callbacks.append(_without_padding_row)
    return result


def _without_padding_row(output: Any) -> Any:
    if output is None:
        return None
    if isinstance(output, KeyedTensor):
        return KeyedTensor(output.keys(), output.length_per_key(), output.values()[:0])
    if isinstance(output, dict):
        return {key: _without_padding_row(jagged) for key, jagged in output.items()}
    # The row has no ids, so only the lengths change.
    lengths = output.lengths()[:0]
    if isinstance(output, JaggedTensor):
        return JaggedTensor(output.values(), output.weights_or_none(), lengths)
    return KeyedJaggedTensor(output.keys(), output.values(), output.weights_or_none(), lengths)


PATCH = Patch(
    fault=(
        "A batch without rows on one rank crashes a sequence collection, and any collection if "
        "the batches are variable. In 1.1 it crashes table-wise and column-wise bags as well."
    ),
    fix="That rank looks up one padding row without ids, which is removed from the output.",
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
