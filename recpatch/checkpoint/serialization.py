"""Nested plain values and tensors as JSON, with the tensors set apart. No pickle."""

from typing import Any

import numpy as np
import torch

from recpatch.checkpoint.reader import TensorReader
from recpatch.checkpoint.shards import ShardedView
from recpatch.errors import UserError


def pack(value: Any, key: str, tensors: dict[str, ShardedView]) -> Any:
    """Anything but a number, a text or None becomes a pair of its kind and its contents."""
    if isinstance(value, np.number | np.bool_):
        return pack(value.item(), key, tensors)
    if value is None or isinstance(value, int | float | str):
        return value
    is_array = isinstance(value, np.ndarray) and value.dtype.kind in "biufc"
    if is_array or type(value) in (torch.Tensor, torch.nn.Parameter):
        name = key if key not in tensors else f"{key}#{len(tensors)}"
        tensors[name] = ShardedView.of(
            torch.from_numpy(np.require(value, None, ["C", "W"])) if is_array else value
        )
        return ["array" if is_array else "tensor", name]
    if isinstance(value, dict):
        pairs = [[pack(k, key, tensors), pack(v, f"{key}.{k}", tensors)] for k, v in value.items()]
        return ["dict", pairs]
    if isinstance(value, list | tuple):
        items = [pack(item, f"{key}.{index}", tensors) for index, item in enumerate(value)]
        return ["list" if isinstance(value, list) else "tuple", items]
    problem = "it takes unsharded tensors, arrays of numbers, numbers, text, lists and dicts"
    raise UserError(f"cannot save {key}, a {type(value).__name__}: {problem}")


def unpack(packed: Any, source: TensorReader) -> Any:
    if not isinstance(packed, list):
        return packed
    kind, contents = packed
    if kind in ("tensor", "array"):
        return source.whole(contents) if kind == "tensor" else source.whole(contents).numpy()
    if kind == "dict":
        return {unpack(key, source): unpack(item, source) for key, item in contents}
    return (list if kind == "list" else tuple)(unpack(item, source) for item in contents)
