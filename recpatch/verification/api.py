"""`recpatch.verify`, for a user's own module and batches."""

import copy
from collections.abc import Iterable
from contextlib import nullcontext
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from recpatch.distributed.groups import collective_device, on_cpu
from recpatch.distributed.world import join_world
from recpatch.model_parallel.even_batches import even_batches
from recpatch.model_parallel.wrapper import DistributedModelParallel
from recpatch.verification.checker import TableChecker
from recpatch.verification.report import Comparator, Differs, Verification


def verify(
    module: nn.Module, batches: Iterable[Any], *, tolerance: float = 1e-4, **sharding: Any
) -> Verification:
    """Shard a copy of `module`, and hold its tables' outputs and updates against plain PyTorch.

    Call it on every rank, with a few of that rank's batches; each is given to `module` as its one
    argument. `sharding` goes to DistributedModelParallel: `plan`, `sharders`, `device` and so on.
    `tolerance` is relative to the largest value compared. All ranks get the same result.
    """
    joined = nullcontext() if dist.is_initialized() else join_world()
    with joined, torch.random.fork_rng(devices=[]), torch.enable_grad():
        group = sharding["env"].process_group if sharding.get("env") else None
        judge, module = Comparator(on_cpu(group)), _copy(module)
        checker = TableChecker(module, judge, tolerance)
        # Gradients go straight to the tables, so DDP would wait for the dense part's in vain.
        options = {"device": collective_device(group), **sharding, "init_data_parallel": False}
        model = DistributedModelParallel(module, **options).train()
        checker.watch(model.module)
        generator = torch.Generator().manual_seed(dist.get_rank())
        try:
            for batch in even_batches(batches, judge.group):
                movable = hasattr(batch, "to") and model.device.type != "cpu"
                model(batch.to(model.device, non_blocking=False) if movable else batch)
                outputs = [sharded for sharded, _ in checker.outputs]
                probes = [torch.randn(o.shape, generator=generator).to(o) for o in outputs]
                torch.autograd.backward(outputs, probes)
                checker.check_updates()
                judge.step += 1
        except Differs as differs:
            return Verification(judge.step, checker.tables, differs.difference)
    if not checker.tables:
        cause = "; ".join(judge.not_compared) or "no batch reached a sharded table"
        raise ValueError(f"nothing was compared: {cause}")
    return Verification(judge.step - 1, checker.tables, None, tuple(judge.not_compared))


def _copy(module: nn.Module) -> nn.Module:
    """Copying a parameter drops its attributes, and with them `apply_optimizer_in_backward`."""
    copied = copy.deepcopy(module)
    for original, duplicate in zip(module.parameters(), copied.parameters(), strict=True):
        vars(duplicate).update(vars(original))
        if hasattr(original, "_optimizer_kwargs"):  # Sharding rewrites these in place.
            vars(duplicate)["_optimizer_kwargs"] = copy.deepcopy(original._optimizer_kwargs)
    return copied
