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


def draw_case(seed, ranks):
    rng = random.Random(seed * 10 + ranks)
    zch = rng.random() < 0.25
    pooled = rng.random() < 0.75
    weighted = pooled and rng.random() < 0.5
    variable = pooled and not zch and rng.random() < 0.2
    tables = draw_tables(rng, zch, pooled, variable)
    ids = {key: possible_ids(key, tables, zch) for key in FEATURES}

    def draw_step():
        sizes = [rng.randint(1, 4), *(rng.randint(0, 4) for _ in range(ranks - 1))]
        shuffled = rng.sample(sizes, ranks)
        return [draw_sample(rng, size, ids, weighted, variable) for size in shuffled]

    return Case(tables, [draw_step(), draw_step()], zch, weighted, pipelined=rng.random() < 0.5)


def draw_tables(rng, zch, pooled, variable):
    poolings = ["sum", "mean"] if pooled else [None]
    if variable:  # A CPU has no kernels for data-parallel tables here, nor for mixed poolings.
        shardings = SHARDINGS[:3]
        poolings = [rng.choice(poolings)]
    elif zch:
        shardings = ["row_wise"]
    elif pooled:
        shardings = [*SHARDINGS, "table_row_wise", "grid"]
    else:
        shardings = SHARDINGS
    return [
        Table(
            f"t{number}",
            rng.sample(FEATURES, rng.randint(1, 2)),
            rng.choice(shardings),
            rng.choice(poolings),
            rows=48 if zch else rng.choice([4, 5, 13]),
            dim=rng.choice([8, 16]) if pooled else 8,
        )
        for number in range(rng.randint(1, 4))
    ]


def possible_ids(key, tables, zch):
    if zch:
        return [-3, 0, 5, 2**62, 2**63 - 9]
    return range(min((table.rows for table in tables if key in table.features), default=99))


def draw_sample(rng, size, ids, weighted, variable):
    sizes = {
        key: rng.randint(1, 3) if variable and size else size for key in rng.sample(FEATURES, 4)
    }
    bags = {
        key: [rng.choices(ids[key], k=rng.randint(0, 3)) for _ in range(count)]
        for key, count in sizes.items()
    }
    weights = {
        key: [[rng.choice([0.0, 0.25, 3.0]) for _ in bag] for bag in bags[key]] for key in bags
    }
    inverse = {key: rng.choices(range(sizes[key]), k=size) for key in rng.sample(FEATURES, 4)}
    return Sample(bags, weights if weighted else None, inverse if variable else None)


def check(case):
    check_steps(
        shard(case.module(), case.tables), case.tables, case.steps, pipelined=case.pipelined
    )


@pytest.mark.parametrize("ranks", [1, 2, 3])
@pytest.mark.parametrize("seed", range(30))
def test_outputs_and_steps_equal_plain_pytorchs(seed, ranks):
    on_ranks(ranks, check, draw_case(seed, ranks), deadline_s=30)


@pytest.mark.parametrize("seed", range(100, 112))
def test_verify_raises_no_false_alarm(seed):
    def verify(case):
        recpatch.patches.apply(enable=["data_parallel_optimizer"])
        module = case.module()
        batches = [step[get_rank()].features() for step in case.steps]
        return recpatch.verify(Lookup(module), batches, **plan_for(module, case.tables))

    case = draw_case(seed, 2)
    for report in on_ranks(2, verify, case):
        assert report, str(report)
        assert (report.steps, report.tables) == (2, [table.name for table in case.tables])
