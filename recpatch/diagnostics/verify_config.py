"""`recpatch verify`: a config's first steps, sharded, against the unsharded model."""

import copy
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from recpatch.config.schema.root import Config
from recpatch.config.schema.training import FULL_PRECISION, Schedule
from recpatch.data.batch import rank_batch
from recpatch.data.prepare.dataset import Dataset
from recpatch.data.sampler import GlobalBatchSampler
from recpatch.distributed.rank_group import RankGroup
from recpatch.distributed.world import World
from recpatch.models.inputs import make_inputs
from recpatch.parallel import full_state_dict
from recpatch.sharding.network import Network
from recpatch.sharding.sharded_model import ShardedModel
from recpatch.tasks.objective import Objective
from recpatch.verification.checker import TableChecker
from recpatch.verification.report import Comparator, Differs, Verification, magnitude

_TOLERANCE = 1e-4
# Rounding can tip one row over a ReLU's edge, which moves a gradient by that row's whole share.
_DENSE_GRADIENT_TOLERANCE = 0.02


def verify_config(config: Config, dataset: Dataset, world: World, steps: int) -> Verification:
    config, judge = _comparable(config), Comparator(world.control)
    rows = dataset.training_rows()
    order = GlobalBatchSampler(len(rows), config.train.batch_size, config.seed)
    checkers: list[Any] = []

    def note(network: Network) -> None:
        twin = Objective(config, dataset.encoder, RankGroup(alone=True))
        dense = _DenseChecker(network.objective, twin, judge)
        checkers.extend([TableChecker(network, judge, _TOLERANCE), dense])

    model = ShardedModel(config, dataset.encoder, world, steps, before_sharding=note)
    model.write_pretrained(dataset.pretrained)
    (tables, dense), difference = checkers, None
    tables.watch(model.module.module)
    dense.whole_batch = lambda: rank_batch(config, rows, order.rows(judge.step - 1), 0, 1)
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
    plain = {"schedule": Schedule(), "clip_grad_norm": None, **FULL_PRECISION}
    return config.model_copy(update={"train": config.train.model_copy(update=plain)})


class _DenseChecker:
    """Runs an unsplit twin of the dense part on all ranks' rows together."""

    whole_batch: Any

    def __init__(self, objective: Objective, twin: Objective, judge: Comparator) -> None:
        self._objective, self._twin, self._judge = objective, twin, judge
        for module in (*objective.modules(), *twin.modules()):
            if isinstance(module, nn.Dropout):
                module.p = 0.0
        # Loading the twin's gradients into this cuts them as the parameters are cut.
        self._cutter = copy.deepcopy(objective)
        objective.register_forward_hook(self._check_outputs)

    def _check_outputs(self, objective: Objective, inputs: Any, returned: Any) -> None:
        result, whole = returned[1], self.whole_batch()
        own = {name: part.detach().cpu() for name, part in result.looked_up().items()}
        everyones = self._judge.from_all((result.batch.real_rows, own))
        looked_up = {
            name: torch.cat([parts[name] for rows, parts in everyones if rows]) for name in own
        }

        self._twin.load_state_dict(full_state_dict(objective))
        self._twin.zero_grad()
        loss_sum, expected = self._twin.score(make_inputs(self._twin.spec, whole, looked_up), whole)
        (loss_sum / whole.global_rows).backward()
        start = sum(rows for rows, _ in everyones[: torch.distributed.get_rank()])
        for task, outputs in result.outputs.items():
            allowed = _TOLERANCE * max(1.0, magnitude(expected[task]))
            note = f"It is that of task {task!r}. A row's output must depend on that row alone."
            self._compare(
                outputs, expected[task][start : start + len(outputs)], allowed, "output", note
            )
        self._judge.settle()

    def check_gradients(self) -> None:
        gradients = {name: _gradient(p) for name, p in self._twin.named_parameters()}
        self._cutter.load_state_dict(gradients, strict=False)
        allowed = _DENSE_GRADIENT_TOLERANCE * max(map(magnitude, gradients.values()), default=0)
        pairs = zip(self._objective.named_parameters(), self._cutter.parameters(), strict=True)
        for (name, parameter), wanted in pairs:
            self._compare(
                _gradient(parameter), wanted, allowed, "gradient", f"It is that of {name}."
            )

    def _compare(self, found: Any, wanted: Any, allowed: float, what: str, note: str) -> None:
        self._judge.compare(found, wanted, allowed, what=what, table=None, feature=None, note=note)


def _gradient(parameter: nn.Parameter) -> torch.Tensor:
    return torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
