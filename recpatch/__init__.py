"""Train recommenders on TorchRec: the same answer on any number of ranks, under any plan.

Names load on first use, so importing this package loads no torch and patches nothing.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from recpatch import patches
    from recpatch.distributed.metrics import gather_metrics
    from recpatch.distributed.model_parallel import DistributedModelParallel
    from recpatch.distributed.strings import broadcast_string, gather_strings
    from recpatch.engine.entry import train
    from recpatch.errors import UserError

__version__ = "0.1.0"
__all__ = [
    "DistributedModelParallel",
    "UserError",
    "broadcast_string",
    "gather_metrics",
    "gather_strings",
    "patches",
    "train",
]

_HOMES = {
    "DistributedModelParallel": "distributed.model_parallel",
    "UserError": "errors",
    "broadcast_string": "distributed.strings",
    "gather_metrics": "distributed.metrics",
    "gather_strings": "distributed.strings",
    "train": "engine.entry",
}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'recpatch' has no attribute {name!r}")
    if name not in _HOMES:
        return import_module(f"recpatch.{name}")
    value = getattr(import_module(f"recpatch.{_HOMES[name]}"), name)
    if name == "DistributedModelParallel":
        # Pipelines plan before they wrap, so the constructor would be too late.
        import_module("recpatch.patches._registry").apply_unless_reverted()
    return value


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
