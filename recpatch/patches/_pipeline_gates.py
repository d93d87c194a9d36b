"""Keep train pipelines from stepping and zeroing their optimizer while gradients accumulate."""

from typing import Any
from weakref import WeakSet

from recpatch.patches._accumulation import Accumulation, accumulation_of

# `no_sync` is given only the model, which does not know its pipelines.
_live_pipelines: WeakSet[Any] = WeakSet()


def track_pipeline(pipeline: Any) -> None:
    _live_pipelines.add(pipeline)
    gate_pipelines()


def gate_pipelines() -> None:
    """Gate the optimizer of each pipeline whose model is under `no_sync`."""
    for pipeline in _live_pipelines:
        accumulations = filter(None, map(accumulation_of, pipeline._model.modules()))
        accumulation = next((found for found in accumulations if found.depth), None)
        if accumulation and not isinstance(pipeline._optimizer, _GatedOptimizer):
            pipeline._optimizer = _GatedOptimizer(pipeline, accumulation)


class _GatedOptimizer:
    """Stands in for a pipeline's optimizer until the accumulated step has been taken."""

    def __init__(self, pipeline: Any, accumulation: Accumulation) -> None:
        self._pipeline = pipeline
        self._optimizer = pipeline._optimizer
        self._accumulation = accumulation
        self._has_gradients = False

    def zero_grad(self, *args: Any, **kwargs: Any) -> None:
        if not self._has_gradients:
            self._optimizer.zero_grad(*args, **kwargs)

    def step(self, *args: Any, **kwargs: Any) -> Any:
        if self._accumulation.depth:
            self._has_gradients = True
            return None
        self._pipeline._optimizer = self._optimizer
        return self._optimizer.step(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._optimizer, name)
