"""Find modules and parameters by their fully qualified names (FQNs), the keys of a state dict."""

from collections.abc import Iterator
from typing import Any

from torch import nn


def is_model_parallel(module: Any) -> bool:
    """Return whether `module` is a DistributedModelParallel, without importing TorchRec."""
    return hasattr(module, "_dmp_wrapped_module")


def is_sharded_collection(module: Any) -> bool:
    """Return whether `module` is a sharded EmbeddingBagCollection or EmbeddingCollection."""
    # A module that wraps one, as ZCH's does, has its lookups too, but not its configs.
    has_configs = hasattr(module, "_embedding_bag_configs") or hasattr(module, "_embedding_configs")
    return has_configs and hasattr(module, "_lookups")


def modules_by_fqn(module: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    """Yield each module with its name in the state dict, down to the sharded collections.

    `named_modules` would add the names of the wrappers inside a DistributedModelParallel.
    """
    yield path, module
    if is_model_parallel(module):
        yield from modules_by_fqn(module.module, path)
    elif not is_sharded_collection(module):
        for name, child in module.named_children():
            yield from modules_by_fqn(child, _join(path, name))


def parameters_by_fqn(model: nn.Module) -> Iterator[tuple[str, Any]]:
    """Yield each parameter with its name, including the sharded tables of fused optimizers.

    A parameter may be yielded more than once. Its last name is its key in the state dict.
    """
    yield from model.named_parameters()
    for path, module in modules_by_fqn(model):
        if not is_model_parallel(module):
            continue
        for name, parameter in module.fused_optimizer.params.items():
            yield _join(path, name), parameter
        for name, parameter in module.named_parameters():
            yield _join(path, name), parameter


def _join(path: str, name: str) -> str:
    return f"{path}.{name}".lstrip(".")
