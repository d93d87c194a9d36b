"""`recpatch verify`: a config's first steps, sharded, against the unsharded model."""

import copy
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from recpatch.config.schema import Config
from recpatch.config.training import Schedule
from recpatch.data.cache import Dataset
from recpatch.data.order import BatchOrder
from recpatch.distributed.verification.checker import TableChecker
from recpatch.distributed.verification.report import Differs, Judge, Verification, magnitude
from recpatch.distributed.world import World
from recpatch.engine.network import Network
from recpatch.engine.sharded import ShardedModel

_TOLERANCE = 1e-4
# Rounding can tip one row over a ReLU's edge, which moves a gradient by that row's whole share.
_DENSE_GRADIENT_TOLERANCE = 0.02


def verify_config(config: Config, dataset: Dataset, world: World, steps: int) -> Verification:
    config = _comparable(config)
    judge = Judge(world.control)
    checkers: list[Any] = []

    def note(network: Network) -> None:
        checkers.extend([TableChecker(network, judge, _TOLERANCE), _DenseChecker(network, judge)])

    model = ShardedModel(config, dataset.encoder, world, steps, before_sharding=note)
    tables, dense = checkers
    tables.watch(model.module.module)
    rows = dataset.sets["train"]
    order = BatchOrder(len(rows), config.train.batch_size, config.seed)
    difference = None
    try:
        for _ in model.train(rows, order, range(steps)):
            dense.check_gradients()
            tables.check_updates()
            judge.step += 1
    except Differs as differs:
        difference = differs.difference
    names = {table.name: table.feature for table in model.tables}
    if difference and difference.table:
        difference = replace(difference, table=names[difference.table])
    compared = [*(names[name] for name in tables.tables), "the dense part"]
    return Verification(min(steps, judge.step), compared, difference, tuple(judge.not_compared))


def _comparable(config: Config) -> Config:
    """Without what would rightly differ, or would hide a difference."""
    plain = {"schedule": Schedule(), "clip_grad_norm": None, "precision": "fp32"}
    return config.model_copy(update={"train": config.train.model_copy(update=plain)})


class _DenseChecker:
    """Runs an unsharded copy of the dense part on all ranks' rows together."""

    def __init__(self, network: Network, judge: Judge) -> None:
        self._objective, self._judge = network.objective, judge
        for module in self._objective.modules():
            if isinstance(module, nn.Dropout):
                module.p = 0.0
        self._twin = copy.deepcopy(self._objective)
        self._objective.register_forward_hook(self._check_outputs)

    def _check_outputs(self, objective: Any, inputs: Any, returned: Any) -> None:
        result, real = returned[1], slice(returned[1].batch.real_rows)
        embeddings = {name: part.detach()[real].cpu() for name, part in result.embeddings.items()}
        own = embeddings, result.batch.numbers[real].cpu(), result.batch.labels[real].cpu()
        embeddings_of, numbers_of, labels_of = zip(*self._judge.from_all(own), strict=True)
        numbers = torch.cat(numbers_of)
        whole = replace(
            result.batch, numbers=numbers, labels=torch.cat(labels_of), real_rows=len(numbers)
        )

        self._twin.load_state_dict(objective.state_dict())
        self._twin.zero_grad()
        together = {name: torch.cat([part[name] for part in embeddings_of]) for name in embeddings}
        expected = self._twin.score(together, whole)
        (expected.loss_sum / len(numbers)).backward()
        start = sum(map(len, numbers_of[: torch.distributed.get_rank()]))
        for task, outputs in result.outputs.items():
            allowed = _TOLERANCE * max(1.0, magnitude(expected.outputs[task]))
            note = f"It is that of task {task!r}. A row's output must depend on that row alone."
            wanted = expected.outputs[task][start : start + len(outputs)]
            self._judge.compare(
                outputs, wanted, allowed, what="output", table=None, feature=None, note=note
            )
        self._judge.settle()

    def check_gradients(self) -> None:
        twins = dict(self._twin.named_parameters())
        scale = max((magnitude(p.grad) for p in twins.values() if p.grad is not None), default=0)
        for name, parameter in self._objective.named_parameters():
            if (wanted := twins[name].grad) is not None:
                found = torch.zeros_like(wanted) if parameter.grad is None else parameter.grad
                allowed = _DENSE_GRADIENT_TOLERANCE * scale
                note = f"It is that of {name}."
                self._judge.compare(
                    found, wanted, allowed, what="gradient", table=None, feature=None, note=note
                )
