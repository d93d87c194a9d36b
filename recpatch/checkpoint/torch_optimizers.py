"""The state and the options of torch's optimizers, by the state-dict key of each parameter.

An optimizer may be a tree: TorchRec's CombinedOptimizer, KeyedOptimizerWrapper and schedules wrap
other optimizers. The leaves are torch's own optimizers and TorchRec's fused ones.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn

from recpatch.checkpoint.fqn import parameters_by_fqn
from recpatch.checkpoint.optimizer_state import OptimizerState
from recpatch.checkpoint.reader import TensorReader
from recpatch.checkpoint.serialization import pack, unpack
from recpatch.checkpoint.shards import ShardedView
from recpatch.errors import UserError
from recpatch.parallel.base import Layout, parallel_modules

# By class name in lower case. Any other optimizer is a family of its own.
_FAMILIES = {"adamw": "adam", "sparseadam": "adam", "rowwiseadagrad": "adagrad"}
# These entries of a parameter group list its parameters, or choose an implementation.
_UNSAVED_OPTIONS = ("params", "param_names", "foreach", "fused", "capturable", "differentiable")


def parallel_layouts(model: nn.Module) -> dict[int, tuple[Layout, int]]:
    """Map the `id` of each parallel layer's sharded parameter to its layout and this rank in it."""
    return {
        id(getattr(layer, name)): (layout, layer.team.rank)
        for _, layer in parallel_modules(model)
        for name, layout in layer.layouts.items()
    }


class TorchOptimizers:
    """The optimizers that the user passed, and those that run in a parameter's backward pass."""

    def __init__(self, model: nn.Module, optimizer: Any) -> None:
        self._nodes = [node for root in _as_list(optimizer) for node in _walk(root)]
        self._layouts = parallel_layouts(model)

        # Later keys win: a wrapper's over those of the optimizer in it, and the model's over all.
        self._keys: dict[int, str] = {}
        for node in reversed(self._nodes):
            if _is_keyed(node):
                self._keys.update({id(parameter): key for key, parameter in node.params.items()})
        self._keys.update({id(parameter): key for key, parameter in parameters_by_fqn(model)})

        self._in_backward: list[Any] = []
        for parameter in model.parameters():
            self._in_backward.extend(getattr(parameter, "_in_backward_optimizers", ()))

    def parameter_states(self) -> Iterator[tuple[str, OptimizerState]]:
        """Yield each parameter's key and state. A fused optimizer's is in its kernels instead."""
        for optimizer in (*self._in_backward, *self._nodes):
            for parameter in _stateful_parameters(optimizer):
                key = self._key(parameter)
                layout = self._layouts.get(id(parameter))
                yield key, _StateAdapter(optimizer, parameter, key, layout).optimizer_state()

    def serialize_options(self, tensors: dict[str, ShardedView]) -> dict[str, Any]:
        """Return each parameter's kind of optimizer and its group's options, such as `lr`."""
        serialized = {}
        for keys, kind, group in self._param_groups():
            options = {name: value for name, value in group.items() if name not in _UNSAVED_OPTIONS}
            for key in keys:
                serialized[key] = [kind, pack(options, f"options.{key}", tensors)]
        return serialized

    def restore_options(self, reader: TensorReader) -> list[tuple[str, str]]:
        """Load each parameter group's options, and return notes for a `LoadReport`."""
        notes = []
        for keys, kind, group in self._param_groups():
            candidates = _saved_options(reader, keys, kind)
            if len({repr(options) for options in candidates}) > 1:
                note = "the group of {} was saved with several sets of options, and keeps its own"
                notes.append((note, keys[0]))
            elif candidates:
                group.update(candidates[0])

        for node in self._nodes:
            if hasattr(node, "post_load_state_dict"):
                node.post_load_state_dict()
        for node in self._nodes:
            if _is_fused(node):
                node.step()  # This only passes the learning rate on to the kernel.
        return notes

    def _param_groups(self) -> Iterator[tuple[list[str], str, dict[str, Any]]]:
        """Yield each leaf optimizer's groups: their keys, the optimizer's kind, and the group."""
        for node in self._nodes:
            if _children(node):
                continue
            kind = "fused" if _is_fused(node) else type(node).__name__
            for group in node.param_groups:
                yield [self._key(parameter) for parameter in group["params"]], kind, group

    def _key(self, parameter: Any) -> str:
        if id(parameter) not in self._keys:
            shape = list(parameter.size())
            raise UserError(f"the optimizer has a parameter of shape {shape} that the model lacks")
        return self._keys[id(parameter)]


@dataclass
class _StateAdapter:
    """Presents what a torch optimizer keeps for one parameter as an `OptimizerState`."""

    optimizer: Any
    parameter: torch.Tensor
    key: str
    # Set if the parameter is a parallel layer's shard.
    layout_and_rank: tuple[Layout, int] | None

    def __post_init__(self) -> None:
        self._kind = type(self.optimizer).__name__.lower()
        self._is_row_wise = self._kind == "rowwiseadagrad"
        self._torch_state = self.optimizer.state.get(self.parameter, {})

    def optimizer_state(self) -> OptimizerState:
        state = OptimizerState(
            family=_FAMILIES.get(self._kind, self._kind),
            shape=self._view(self.parameter).shape,
            torch_state=self._torch_state,
            create_tensor=self._create_tensor,
        )
        for name, value in self._torch_state.items():
            if not torch.is_tensor(value):
                continue
            if self._is_row_wise and name == "sum" and self.parameter.dim() == 2:
                value = value.view(-1, 1)
                state.column_bounds[name] = [0, self.parameter.shape[1]]
            state.tensors[name] = self._view(value)
        return state

    def _view(self, tensor: torch.Tensor) -> ShardedView:
        """View a tensor of the state as sharded in the same way as the parameter."""
        if self.layout_and_rank is None or tensor.dim() == 0:
            return ShardedView.of(tensor)
        layout, rank = self.layout_and_rank
        if self._is_row_wise and layout.dim == 0:
            layout = replace(layout, shape=(layout.shape[0], *tensor.shape[1:]))
        elif tensor.shape != self.parameter.shape:
            raise UserError(
                f"cannot save {self.key}: {type(self.optimizer).__name__} keeps a state that "
                "depends on how it is split"
            )
        return ShardedView.from_layout(tensor, layout, rank)

    def _create_tensor(
        self, name: str, shape: tuple[int, ...] | None, dtype: torch.dtype
    ) -> ShardedView:
        if shape is None:
            tensor = torch.zeros_like(self.parameter.data)
        elif name == "step":
            tensor = self._new_step_count(shape, dtype)
        else:
            tensor = torch.zeros(shape, dtype=dtype, device=self.parameter.device)
        self._torch_state[name] = tensor
        self.optimizer.state[self.parameter] = self._torch_state
        return self._view(tensor)

    def _new_step_count(self, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        """Torch counts steps in a float, on the CPU unless the optimizer is fused or capturable."""
        defaults = self.optimizer.defaults
        on_device = defaults.get("fused") or defaults.get("capturable")
        return torch.zeros(
            shape,
            dtype=dtype if dtype.is_floating_point else torch.float32,
            device=self.parameter.device if on_device else "cpu",
        )


def _as_list(optimizer: Any) -> list[Any]:
    """Return the user's `optimizer` argument as a list, and check that it can be saved."""
    if optimizer is None:
        return []
    optimizers = list(optimizer) if isinstance(optimizer, list | tuple) else [optimizer]
    for item in optimizers:
        if not isinstance(item, torch.optim.Optimizer):
            raise UserError(f"optimizer must be an optimizer or a list of them, not {item!r:.60}")
    if any(hasattr(item, "consolidate_state_dict") for item in optimizers):
        raise UserError("a checkpoint cannot hold the state of a ZeroRedundancyOptimizer")
    return optimizers


def _saved_options(reader: TensorReader, keys: list[str], kind: str) -> list[dict[str, Any]]:
    """Return the options of each parameter that was saved with the same kind of optimizer."""
    options = []
    for key in keys:
        saved_kind, packed = reader.metadata["options"].get(key, (None, None))
        if saved_kind == kind:
            options.append(unpack(packed, reader))
    return options


def _stateful_parameters(optimizer: Any) -> list[Any]:
    """Return the parameters whose state `optimizer` keeps itself."""
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    if not _is_keyed(optimizer):
        return parameters
    if _is_fused(optimizer) or _is_combined(optimizer):
        return []
    # A schedule, such as TorchRec's WarmupOptimizer, keeps its step count under a dummy parameter.
    real_ids = {id(parameter) for parameter in parameters}
    return [parameter for parameter in optimizer.params.values() if id(parameter) not in real_ids]


def _is_keyed(optimizer: Any) -> bool:
    """Return whether this is one of TorchRec's optimizers, which hold their parameters by key."""
    return hasattr(optimizer, "params")


def _is_combined(optimizer: Any) -> bool:
    return hasattr(optimizer, "optimizers")


def _is_fused(optimizer: Any) -> bool:
    return _is_keyed(optimizer) and not _children(optimizer)


def _children(optimizer: Any) -> list[Any]:
    if _is_combined(optimizer):
        return [child for _, child in optimizer.optimizers]
    if hasattr(optimizer, "_optimizer"):
        return [optimizer._optimizer]
    return []


def _walk(optimizer: Any) -> Iterator[Any]:
    yield optimizer
    for child in _children(optimizer):
        yield from _walk(child)
