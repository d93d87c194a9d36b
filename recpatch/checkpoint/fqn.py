"""Modules and parameters under the names that the state dict has for them."""

from collections.abc import Iterator
from typing import Any

from torch import nn


def is_sharded_collection(module: Any) -> bool:
    """Modules around one, such as ZCH's, borrow its lookups but not its configs."""
    has_configs = hasattr(module, "_embedding_bag_configs") or hasattr(module, "_embedding_configs")
    return has_configs and hasattr(module, "_lookups")


def keyed_modules(module: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    """`named_modules` would name the wrappers of a DistributedModelParallel too."""
    yield path, module
    if hasattr(module, "_dmp_wrapped_module"):
        yield from keyed_modules(module.module, path)
    elif not is_sharded_collection(module):
        for name, child in module.named_children():
            yield from keyed_modules(child, f"{path}.{name}".lstrip("."))


def keyed_parameters(model: nn.Module) -> Iterator[tuple[str, Any]]:
    """With those that stand for sharded tables in a fused optimizer. A later name is the better."""
    yield from model.named_parameters()
    for path, module in keyed_modules(model):
        if hasattr(module, "_dmp_wrapped_module"):
            for key, parameter in (
                *module.fused_optimizer.params.items(),
                *module.named_parameters(),
            ):
                yield f"{path}.{key}".lstrip("."), parameter
