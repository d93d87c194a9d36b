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
    module: nn.Module,
    batches: Iterable[Any],
    *,
    tolerance: float = 1e-4,
    quantized: bool = False,
    **sharding: Any,
) -> Verification:
    """Shard a copy of `module`, and compare its tables' outputs and updates with plain PyTorch.

    Every rank must call this. For each batch it runs the forward pass, sends random gradients
    back into the tables, and compares the rows that were looked up. The dense part is not compared.

    Args:
        module: The unsharded model, which is left unchanged.
        batches: A few of this rank's batches. Each is passed to `module` as its only argument,
            on a GPU after its `to`, if it has one. The ranks may have different numbers of them.
        tolerance: The difference allowed, relative to the largest value compared. A table whose
            weights or outputs are not fp32 is allowed at least 0.02.
        quantized: Whether also to quantize the rows that were looked up, to int8 with TorchRec's
            `quantize_inference_model`, and to compare the outputs within the quantization error.
        **sharding: Arguments for DistributedModelParallel, such as `plan`, `sharders` or `device`.

    Returns:
        The same `Verification` on every rank. It is true if nothing differed, and otherwise holds
        the first difference.

    Raises:
        ValueError: If no table could be compared, or a collection is called twice in one step.
        IndexError: If a batch has an id that is outside its table.
    """
    process_group = nullcontext() if dist.is_initialized() else join_world()
    with process_group, torch.random.fork_rng(devices=[]), torch.enable_grad():
        group = sharding["env"].process_group if sharding.get("env") else None
        comparator = Comparator(on_cpu(group))
        module = _copy_module(module)
        checker = TableChecker(module, comparator, tolerance, keep_lookups=quantized)
        # Gradients go straight to the tables, so DDP would wait for the dense part's forever.
        options = {"device": collective_device(group), **sharding, "init_data_parallel": False}
        model = DistributedModelParallel(module, **options).train()
        # TorchRec moves the dense part only when it wraps it in DDP.
        model.module.to(model.device)
        checker.watch(model.module)
        generator = torch.Generator().manual_seed(dist.get_rank())
        try:
            for batch in even_batches(batches, comparator.group):
                _take_step(model, batch, checker, generator)
                comparator.step += 1
            steps = comparator.step - 1
            if quantized:
                checker.check_quantized()
        except Differs as error:
            return Verification(error.difference.step, checker.tables, error.difference)

    if not checker.tables:
        cause = "; ".join(comparator.not_compared) or "no batch reached a sharded table"
        raise ValueError(f"nothing was compared: {cause}")
    return Verification(steps, checker.tables, None, tuple(comparator.not_compared))


def _take_step(model: Any, batch: Any, checker: TableChecker, generator: torch.Generator) -> None:
    if hasattr(batch, "to") and model.device != torch.device("cpu"):
        batch = batch.to(model.device, non_blocking=False)
    model(batch)  # The checker's hooks compare the tables' outputs.
    outputs = [sharded for sharded, _ in checker.outputs]
    gradients = [torch.randn(output.shape, generator=generator).to(output) for output in outputs]
    torch.autograd.backward(outputs, gradients)
    checker.check_updates()
    model.fused_optimizer.step()  # Or the next pass would be warned of as accumulation.


def _copy_module(module: nn.Module) -> nn.Module:
    copied = copy.deepcopy(module)
    # Copying a parameter drops its attributes, where `apply_optimizer_in_backward` keeps its own.
    for original, duplicate in zip(module.parameters(), copied.parameters(), strict=True):
        vars(duplicate).update(vars(original))
        if hasattr(original, "_optimizer_kwargs"):  # Sharding rewrites these in place.
            vars(duplicate)["_optimizer_kwargs"] = copy.deepcopy(original._optimizer_kwargs)
    return copied
