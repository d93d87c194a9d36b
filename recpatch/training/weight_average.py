"""`train.average_weights`: an exponential moving average of the dense weights."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

# In the dense optimizer's state, so that checkpoints save and reshard it like any other.
_KEY = "other_weights"


class WeightAverage:
    """Evaluations and checkpoints see the average as the model, and so all that reads a run does.

    The weights that are not in the model at the time, averaged or trained, wait under `_KEY`.
    """

    def __init__(self, optimizer: torch.optim.Optimizer, decay: float | None) -> None:
        self._optimizer = optimizer
        self._decay = decay
        self._is_in_model = False

    @torch.no_grad()
    def update(self, steps_taken: int) -> None:
        if self._decay is None:
            return
        # Like Adam's correction, this gives the first steps no more than their due weight.
        weight = (1 - self._decay) / (1 - self._decay**steps_taken)
        for parameter in self._optimizer.param_groups[0]["params"]:
            if parameter.grad is None:  # Adam takes any state as a sign that it has made its own.
                continue
            state = self._optimizer.state[parameter]
            if _KEY in state:
                state[_KEY].lerp_(parameter, weight)
            else:
                state[_KEY] = parameter.detach().clone()

    @contextmanager
    def in_model(self) -> Iterator[None]:
        """Put the average into the model for the time of the block, which may be nested."""
        if self._is_in_model:
            yield
            return
        self.swap()
        self._is_in_model = True
        try:
            yield
        finally:
            self._is_in_model = False
            self.swap()

    @torch.no_grad()
    def swap(self) -> None:
        for parameter, state in self._optimizer.state.items():
            if _KEY in state:
                other = parameter.detach().clone()
                parameter.copy_(state[_KEY])
                state[_KEY].copy_(other)

    def discard(self) -> None:
        """Drop what a warm start has loaded beside the old run's average."""
        for state in self._optimizer.state.values():
            state.pop(_KEY, None)
