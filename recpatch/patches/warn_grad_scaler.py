"""Warn when a `GradScaler` scales a loss whose backward pass updates tables."""

from typing import Any
from weakref import WeakSet

from recpatch.patches._record import BAGS, SEQUENCES, Hook, Original, Patch, warn_once
from recpatch.patches._tables import frozen_names, holds_values, table_modules

# The sharded collections that update a table in the backward pass.
_collections: WeakSet[Any] = WeakSet()


def construct(original: Original, self: Any, module: Any, *args: Any, **kwargs: Any) -> None:
    original(self, module, *args, **kwargs)
    if not holds_values(self):
        return
    tables = table_modules(self)
    trained = [tables[name].weight for name in tables.keys() - frozen_names(module)]
    if any(hasattr(weight, "_in_backward_optimizers") for weight in trained):
        _collections.add(self)


def scale(original: Original, self: Any, outputs: Any) -> Any:
    if self.is_enabled() and _collections:
        warn_once(
            "a GradScaler cannot unscale the gradients of fused tables, which are updated in the "
            "backward pass: they step by the scaled gradient, and by an infinite one too; use "
            "bfloat16 autocast, which needs no scaler"
        )
    return original(self, outputs)


PATCH = Patch(
    fault=(
        "Under `torch.amp.GradScaler` a fused table steps by the scaled gradient, 65,536 times too "
        "far at first, and also in the steps that the scaler skips."
    ),
    fix="A warning says to use bfloat16, which needs no scaler.",
    example="a scaled loss in a process with a fused table",
    stock="silence",
    right="a warning",
    hooks=(
        # Outside data_parallel_optimizer, whose tables count too.
        Hook(f"{BAGS}.__init__", construct, layer=-2),
        Hook(f"{SEQUENCES}.__init__", construct, layer=-2),
        Hook("torch.amp.grad_scaler:GradScaler.scale", scale),
    ),
)
