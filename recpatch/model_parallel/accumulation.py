"""`recpatch.no_sync`: accumulate gradients over micro-batches, for fused tables too."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import Any
from weakref import WeakSet

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torchrec.optim.keyed import KeyedOptimizer

from recpatch.errors import UserError
from recpatch.model_parallel.local_gradients import keeping_gradients_local
from recpatch.patches.internal import is_in_force
from recpatch.patches.internal.accumulation import (
    Accumulation,
    accumulation_of,
    gate_pipelines,
    warn_once,
)


@contextmanager
def no_sync(model: nn.Module) -> Iterator[None]:
    """Accumulate gradients: a backward pass in this block updates no table and averages nothing.

    The first backward pass after the block makes one update, equal to that of all the
    micro-batches taken as one batch. The forward passes may be inside the block or outside it.
    A train pipeline of the model neither steps nor zeroes its optimizer in between. Every rank
    must enter the block for the same micro-batches.

    Args:
        model: The sharded model, usually a `DistributedModelParallel`.

    Raises:
        UserError: If the patch `gradient_accumulation` is not in force.
    """
    if not is_in_force("gradient_accumulation"):
        raise UserError(
            "no_sync needs the patch gradient_accumulation, which is off; call "
            "recpatch.patches.apply() before you build the model"
        )
    modules = list(_all_modules(model))
    accumulation = _attach_accumulation(modules)
    _watched_models().add(model)
    with ExitStack() as stack:
        if not accumulation.depth:
            for module in modules:
                if isinstance(module, DistributedDataParallel):
                    stack.enter_context(keeping_gradients_local(module))
        accumulation.depth += 1
        try:
            gate_pipelines()
            yield
        finally:
            accumulation.depth -= 1


def _all_modules(module: nn.Module) -> Iterator[nn.Module]:
    """Unlike `modules()` of TorchRec's classes, this includes DDP wrappers, lookups and kernels."""
    yield module
    for child in (*module._modules.values(), *vars(module).get("_lookups", ())):
        if child is not None:
            yield from _all_modules(child)


def _attach_accumulation(modules: list[nn.Module]) -> Accumulation:
    """Give the model's parts one shared state. Resharding makes new parts, which lack it."""
    accumulation = next(filter(None, map(accumulation_of, modules)), None) or Accumulation()
    collections: list[Any] = [module for module in modules if "_lookups" in vars(module)]
    lookups = {lookup for collection in collections for lookup in collection._lookups}
    kernels = {kernel for module in modules for kernel in getattr(module, "_emb_modules", ())}
    # A pipeline finds it on the model, whose `modules()` may start inside its wrapper.
    for module in (next(modules[0].modules()), *collections, *lookups, *kernels):
        if accumulation_of(module) is None:
            if module in lookups:
                module.register_forward_hook(_finish_with_backward_pass)
            if getattr(module, "_recpatch_is_compiled", False):
                warn_once(
                    "with torch.compile, the first no_sync block must hold the forward pass too; "
                    "otherwise that micro-batch updates the tables at once"
                )
        accumulation.attach(module)
    return accumulation


def _finish_with_backward_pass(lookup: nn.Module, inputs: Any, output: torch.Tensor) -> Any:
    """Every rank has the lookup, also one on which this backward pass reaches no kernel."""
    accumulation = accumulation_of(lookup)
    if accumulation is None or not accumulation.waiting or not output.requires_grad:
        return None
    output = output.view_as(output)  # A rank without tables returns the same tensor each time.
    output.register_hook(accumulation.finish_with_this_pass)
    return output


@cache
def _watched_models() -> WeakSet[nn.Module]:
    """Return the models that have entered `no_sync`. The first call starts to watch optimizers."""
    register_optimizer_step_pre_hook(_warn_of_early_step)
    return WeakSet()


def _warn_of_early_step(optimizer: Any, *_: Any) -> None:
    if isinstance(optimizer, KeyedOptimizer):  # It only sets rates, or steps one of torch's.
        return
    for model in _watched_models():
        accumulation = accumulation_of(next(model.modules()))
        if accumulation is None or not accumulation.waiting:
            continue
        stepped = {id(weight) for group in optimizer.param_groups for weight in group["params"]}
        if any(id(weight) in stepped for weight in model.parameters()):
            warn_once(
                "an optimizer steps while gradients accumulate, so it uses this rank's gradients "
                "alone, and fused tables are not updated; run each step's last micro-batch outside "
                "recpatch.no_sync, also at the end of an epoch"
            )
