"""The state of gradient accumulation, which `recpatch.no_sync` and the patches share."""

from typing import Any, Protocol

import torch
from torch.autograd import Variable

_ATTRIBUTE = "_recpatch_accumulation"


class Deferred(Protocol):
    """Gradients whose update has been put off."""

    def apply_gradients(self) -> None: ...


class Accumulation:
    """One model's. Its lookups and kernels get it when the model first enters `no_sync`.

    Attributes:
        depth: How many `no_sync` blocks are open.
        waiting: What the first backward pass outside them applies, in the order of arrival.
    """

    def __init__(self) -> None:
        self.depth = 0
        self.waiting: list[Deferred] = []

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "depth": 0}  # No block would ever close for a copy.

    @property
    def is_active(self) -> bool:
        return bool(self.depth or self.waiting)

    def attach(self, module: Any) -> None:
        vars(module)[_ATTRIBUTE] = self

    def defer(self, gradients: Deferred) -> None:
        """Call this in a backward pass."""
        if gradients not in self.waiting:
            self.waiting.append(gradients)
        self.finish_with_this_pass()

    def finish_with_this_pass(self, gradient: torch.Tensor | None = None) -> None:
        """Outside `no_sync`, apply all that waits once the running backward pass has ended."""
        if self.waiting and not self.depth:
            Variable._execution_engine.queue_callback(self._apply)

    def _apply(self) -> None:
        waiting, self.waiting = self.waiting, []
        for gradients in waiting:
            gradients.apply_gradients()


def accumulation_of(module: Any) -> Accumulation | None:
    return getattr(module, _ATTRIBUTE, None)


def is_accumulating(module: Any) -> bool:
    accumulation = accumulation_of(module)
    return accumulation is not None and accumulation.is_active
