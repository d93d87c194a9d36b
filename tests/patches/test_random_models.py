"""Seeded draws of tables, plans and batches, held against plain PyTorch."""

import random
from dataclasses import dataclass

import pytest
from torch.distributed import get_rank

import recpatch
from tests.support.oracle import Sample, check_steps
from tests.support.ranks import on_ranks
from tests.support.tables import Lookup, Table, collection, plan_for, shard, zch_collection

FEATURES = list("abcd")
SHARDINGS = ["table_wise", "row_wise", "column_wise", "data_parallel"]


@dataclass
class Case:
    tables: list
    steps: list
    zch: bool
    weighted: bool
    pipelined: bool

    def module(self):
        return (zch_collection if self.zch else collection)(self.tables, self.weighted)


def draw(seed, ranks):
    dice = random.Random(seed * 10 + ranks)
    zch, pooled = dice.random() < 0.25, dice.random() < 0.75
    weighted, variable = pooled and dice.random() < 0.5, pooled and not zch and dice.random() < 0.2
    shardings = ["row_wise"] if zch else SHARDINGS + ["table_row_wise", "grid"] * pooled
    poolings = ["sum", "mean"] if pooled else [None]
    if variable:  # A CPU has no kernels for data-parallel tables here, nor for mixed poolings.
        shardings, poolings = SHARDINGS[:3], [dice.choice(poolings)]
    tables = [
        Table(
            f"t{number}",
            dice.sample(FEATURES, dice.randint(1, 2)),
            dice.choice(shardings),
            dice.choice(poolings),
            rows=48 if zch else dice.choice([4, 5, 13]),
            dim=dice.choice([8, 16]) if pooled else 8,
        )
        for number in range(dice.randint(1, 4))
    ]
    rows = {key: min((t.rows for t in tables if key in t.features), default=99) for key in FEATURES}
    ids = {key: [-3, 0, 5, 2**62, 2**63 - 9] if zch else range(rows[key]) for key in FEATURES}

    def sample(size):
        sizes = {
            key: dice.randint(1, 3) if variable and size else size
            for key in dice.sample(FEATURES, 4)
        }
        bags = {
            k: [dice.choices(ids[k], k=dice.randint(0, 3)) for _ in range(n)]
            for k, n in sizes.items()
        }
        weights = {
            k: [[dice.choice([0.0, 0.25, 3.0]) for _ in bag] for bag in bags[k]] for k in bags
        }
        inverse = {k: dice.choices(range(sizes[k]), k=size) for k in dice.sample(FEATURES, 4)}
        return Sample(bags, weights if weighted else None, inverse if variable else None)

    def step():
        sizes = [dice.randint(1, 4), *(dice.randint(0, 4) for _ in range(ranks - 1))]
        return [sample(size) for size in dice.sample(sizes, ranks)]

    return Case(tables, [step(), step()], zch, weighted, pipelined=dice.random() < 0.5)


def check(case):
    check_steps(
        shard(case.module(), case.tables), case.tables, case.steps, pipelined=case.pipelined
    )


@pytest.mark.parametrize("ranks", [1, 2, 3])
@pytest.mark.parametrize("seed", range(30))
def test_outputs_and_steps_equal_plain_pytorchs(seed, ranks):
    on_ranks(ranks, check, draw(seed, ranks), deadline_s=30)


@pytest.mark.parametrize("seed", range(100, 112))
def test_verify_raises_no_false_alarm(seed):
    def verify(case):
        recpatch.patches.apply(enable=["data_parallel_optimizer"])
        module, batches = case.module(), [step[get_rank()].features() for step in case.steps]
        return recpatch.verify(Lookup(module), batches, **plan_for(module, case.tables))

    case = draw(seed, 2)
    for found in on_ranks(2, verify, case):
        assert found, str(found)
        assert (found.steps, found.tables) == (2, [table.name for table in case.tables])
