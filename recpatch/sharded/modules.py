"""Find modules and parameters by their fully qualified names (FQNs), the keys of a state dict.

No wrapper for sharding, compiling or activation checkpointing is a part of a name.
"""

from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import nn

# What the wrappers call the module inside. DDP calls it "module", as any model may.
_WRAPPED = (
    "_dmp_wrapped_module",
    "_fsdp_wrapped_module",
    "_orig_mod",
    "_checkpoint_wrapped_module",
)


def is_sharded_collection(module: Any) -> bool:
    """Return whether `module` is a sharded EmbeddingBagCollection or EmbeddingCollection."""
    # A module that wraps one, as ZCH's does, has its lookups too, but not its configs.
    return hasattr(module, "_lookups") and (
        hasattr(module, "_embedding_bag_configs") or hasattr(module, "_embedding_configs")
    )


def layers_of(module: Any) -> list[Any]:
    """Return `module` and each one that it merely wraps, the innermost last."""
    names = ("module",) if isinstance(module, nn.parallel.DistributedDataParallel) else _WRAPPED
    inner = next((module._modules[name] for name in names if name in module._modules), None)
    return [module] if inner is None else [module, *layers_of(inner)]


def modules_by_fqn(module: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    """Yield each module under each of its names, down to the sharded collections."""
    for name, layers in layers_by_fqn(module, path):
        yield name, layers[-1]


def layers_by_fqn(module: Any, path: str = "") -> Iterator[tuple[str, list[Any]]]:
    """Like `modules_by_fqn`, with each module's wrappers before it."""
    layers = layers_of(module)
    yield path, layers
    if not is_sharded_collection(layers[-1]):
        for name, child in layers[-1]._modules.items():
            if child is not None:
                yield from layers_by_fqn(child, join(path, name))


@contextmanager
def without_wrappers(model: nn.Module) -> Iterator[Any]:
    """Within the block, take the wrappers out of the model, and with them their hooks."""
    with ExitStack() as stack:
        for _, module in list(modules_by_fqn(model)):
            children = module._modules
            for name, child in children.items():
                if child is not None and (inner := layers_of(child)[-1]) is not child:
                    stack.callback(children.__setitem__, name, child)
                    children[name] = inner
        yield layers_of(model)[-1]


def parameters_by_fqn(model: nn.Module) -> Iterator[tuple[str, Any]]:
    """Yield each parameter with its name, including the sharded tables of fused optimizers.

    A parameter may be yielded more than once. Its last name is its key in the state dict.
    """
    with without_wrappers(model) as bare:
        parameters = list(bare.named_parameters())
    for path, module in modules_by_fqn(model):
        fused = getattr(module, "fused_optimizer", None)
        for name, parameter in getattr(fused, "params", {}).items():
            yield join(path, name), parameter
    yield from parameters


def join(path: str, name: str) -> str:
    return f"{path}.{name}".lstrip(".")


class SavedNames:
    """Finds a key among names that may have wrappers in them, as stock TorchRec's do."""

    def __init__(self, names: Collection[str]) -> None:
        self._names = set(names)
        self._by_bare_name: dict[str, list[str]] = {}
        for name in names:
            self._by_bare_name.setdefault(_bare(name), []).append(name)

    def __contains__(self, key: str) -> bool:
        return key in self._names

    def find(self, key: str) -> str | None:
        """Return `key`, or else the one name that differs from it only by wrappers."""
        if key in self._names:
            return key
        candidates = self._by_bare_name.get(_bare(key), [])
        return candidates[0] if len(candidates) == 1 else None


def unwrapped_key(key: str) -> str:
    """Return a key without the wrappers' names that no other module has, which is all but DDP's."""
    return ".".join(part for part in key.split(".") if part not in _WRAPPED)


def _bare(name: str) -> str:
    return ".".join(part for part in unwrapped_key(name).split(".") if part != "module")
