"""The state and the options of torch's optimizers, by the key of each parameter."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from recpatch.checkpoint.fqn import keyed_parameters
from recpatch.checkpoint.optimizer_state import OptimizerState
from recpatch.checkpoint.reader import TensorReader
from recpatch.checkpoint.serialization import pack, unpack
from recpatch.checkpoint.shards import ShardedView
from recpatch.errors import UserError
from recpatch.parallel.base import Layout, parallel_modules

_FAMILIES = {"adamw": "adam", "sparseadam": "adam", "rowwiseadagrad": "adagrad"}
# They say how to compute on this machine, not what.
_NOT_OPTIONS = ("params", "param_names", "foreach", "fused", "capturable", "differentiable")


def split_parameters(model: nn.Module) -> dict[int, tuple[Layout, int]]:
    """By the id of a parallel layer's parameter: how it is cut, and which part is here."""
    return {
        id(getattr(layer, name)): (layout, layer.team.rank)
        for _, layer in parallel_modules(model)
        for name, layout in layer.layouts.items()
    }


class OptimizerStates:
    """The given ones, and those that run in the backward pass of a parameter."""

    def __init__(self, model: nn.Module, given: Any) -> None:
        listed = given if isinstance(given, list | tuple) else [] if given is None else [given]
        for wrong in (o for o in listed if not isinstance(o, torch.optim.Optimizer)):
            raise UserError(f"optimizer must be an optimizer or a list of them, not {wrong!r:.60}")
        if any(hasattr(optimizer, "consolidate_state_dict") for optimizer in listed):
            raise UserError("a checkpoint cannot hold the state of a ZeroRedundancyOptimizer")
        self._given = [node for optimizer in listed for node in _tree(optimizer)]
        self._layouts = split_parameters(model)
        named = [pair for node in self._given[::-1] for pair in getattr(node, "params", {}).items()]
        self._keys = {id(p): key for key, p in (*named, *keyed_parameters(model))}
        self._in_backward = [
            o for p in model.parameters() for o in getattr(p, "_in_backward_optimizers", ())
        ]

    def memories(self) -> Iterator[tuple[str, OptimizerState]]:
        for node in (*self._in_backward, *self._given):
            grouped = [p for group in node.param_groups for p in group["params"]]
            if not hasattr(node, "params"):
                parameters = grouped
            elif _inner(node) and not hasattr(node, "optimizers"):
                # A schedule such as TorchRec's WarmupOptimizer keeps its count under a made-up one.
                inner = {id(p) for p in grouped}
                parameters = [p for p in node.params.values() if id(p) not in inner]
            else:
                continue  # A fused optimizer's state is read from its kernels.
            for parameter in parameters:
                yield self._key(parameter), self._memory(node, parameter)

    def describe_options(self, tensors: dict[str, ShardedView]) -> dict[str, Any]:
        return {
            key: [kind, pack(_options(group), f"options.{key}", tensors)]
            for keys, kind, group in self._groups()
            for key in keys
        }

    def restore_options(self, source: TensorReader) -> Iterator[tuple[str, str]]:
        """Yields a note, and the key that it is about, for what could not be restored."""
        for keys, kind, group in self._groups():
            saved = [source.metadata["options"].get(key, (None, None)) for key in keys]
            options = [unpack(packed, source) for saved_kind, packed in saved if saved_kind == kind]
            if len(set(map(repr, options))) > 1:
                yield (
                    "the group of {} was saved with several sets of options, and keeps its own",
                    keys[0],
                )
            elif options:
                group.update(options[0])
        for node in self._given:
            getattr(node, "post_load_state_dict", lambda: None)()
        for node in self._given:
            if hasattr(node, "params") and not _inner(node):
                node.step()  # All that a fused optimizer does here is to hand on its rate.

    def _groups(self) -> Iterator[tuple[list[str], str, dict[str, Any]]]:
        for node in (node for node in self._given if not _inner(node)):
            kind = "fused" if hasattr(node, "params") else type(node).__name__
            for group in node.param_groups:
                yield list(map(self._key, group["params"])), kind, group

    def _key(self, parameter: Any) -> str:
        if id(parameter) not in self._keys:
            shape = list(parameter.size())
            raise UserError(f"the optimizer has a parameter of shape {shape} that the model lacks")
        return self._keys[id(parameter)]

    def _memory(self, optimizer: Any, parameter: torch.Tensor) -> OptimizerState:
        entries = optimizer.state.get(parameter, {})
        layout = self._layouts.get(id(parameter))

        def spread(value: torch.Tensor) -> ShardedView:
            if layout is None or not value.dim():
                return ShardedView.of(value)
            whole, rank = layout
            if kind == "rowwiseadagrad" and whole.dim == 0:
                return ShardedView.cut(
                    value, replace(whole, shape=(whole.shape[0], *value.shape[1:])), rank
                )
            if value.shape != parameter.shape:
                problem = (
                    f"{type(optimizer).__name__} keeps a state that depends on how it is split"
                )
                raise UserError(f"cannot save {self._key(parameter)}: {problem}")
            return ShardedView.cut(value, whole, rank)

        def create(name: str, shape: tuple[int, ...] | None, dtype: torch.dtype) -> ShardedView:
            if shape is None:
                entries[name] = torch.zeros_like(parameter.data)
            else:
                on_device = name != "step" or any(
                    map(optimizer.defaults.get, ("fused", "capturable"))
                )
                dtype = torch.float32 if name == "step" and not dtype.is_floating_point else dtype
                device = parameter.device if on_device else "cpu"
                entries[name] = torch.zeros(shape, dtype=dtype, device=device)
            optimizer.state[parameter] = entries
            return spread(entries[name])

        kind = type(optimizer).__name__.lower()
        memory = OptimizerState(
            _FAMILIES.get(kind, kind), spread(parameter).shape, {}, {}, entries, create
        )
        for name, value in entries.items():
            if not torch.is_tensor(value):
                continue
            if kind == "rowwiseadagrad" and name == "sum" and parameter.dim() == 2:
                value, memory.bounds[name] = value.view(-1, 1), [0, parameter.shape[1]]
            memory.tensors[name] = spread(value)
        return memory


def _options(group: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in group.items() if name not in _NOT_OPTIONS}


def _inner(optimizer: Any) -> list[Any]:
    if hasattr(optimizer, "optimizers"):
        return [inner for _, inner in optimizer.optimizers]
    return [optimizer._optimizer] if hasattr(optimizer, "_optimizer") else []


def _tree(optimizer: Any) -> Iterator[Any]:
    yield optimizer
    for inner in _inner(optimizer):
        yield from _tree(inner)
