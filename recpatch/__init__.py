"""Train recommenders on TorchRec: the same answer on any number of ranks, under any plan.

Names load on first use, so importing this package loads no torch and patches nothing.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from recpatch import parallel, patches
    from recpatch.bundle.loading import load
    from recpatch.distributed.checkpoint.entry import load_checkpoint, save_checkpoint
    from recpatch.distributed.even_batches import even_batches
    from recpatch.distributed.metrics import gather_metrics
    from recpatch.distributed.model_parallel import DistributedModelParallel
    from recpatch.distributed.strings import broadcast_string, gather_strings
    from recpatch.distributed.verification.entry import verify
    from recpatch.engine.entry import train
    from recpatch.errors import UserError

__version__ = "0.1.0"
__all__ = [
    "DistributedModelParallel",
    "UserError",
    "broadcast_string",
    "even_batches",
    "gather_metrics",
    "gather_strings",
    "load",
    "load_checkpoint",
    "parallel",
    "patches",
    "save_checkpoint",
    "train",
    "verify",
]

_HOMES = {
    "DistributedModelParallel": "distributed.model_parallel",
    "UserError": "errors",
    "broadcast_string": "distributed.strings",
    "even_batches": "distributed.even_batches",
    "gather_metrics": "distributed.metrics",
    "gather_strings": "distributed.strings",
    "load": "bundle.loading",
    "load_checkpoint": "distributed.checkpoint.entry",
    "save_checkpoint": "distributed.checkpoint.entry",
    "train": "engine.entry",
    "verify": "distributed.verification.entry",
}
_NEED_TORCHREC = ("DistributedModelParallel", "even_batches", "verify")


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'recpatch' has no attribute {name!r}")
    if name not in _HOMES:
        return import_module(f"recpatch.{name}")
    if name in _NEED_TORCHREC:
        import_module("recpatch.install.requiring").require("torchrec")
    value = getattr(import_module(f"recpatch.{_HOMES[name]}"), name)
    if name == "DistributedModelParallel":
        # Pipelines plan before they wrap, so the constructor would be too late.
        import_module("recpatch.patches._registry").apply_unless_reverted()
    return value


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
