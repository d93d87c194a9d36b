"""Draw small collections, plans and batches at random."""

import random
from dataclasses import dataclass

from tests.support.oracle import Sample
from tests.support.tables import Table, collection, zch_collection

FEATURES = list("abcd")
SHARDINGS = ["table_wise", "row_wise", "column_wise", "data_parallel"]


@dataclass
class Case:
    tables: list
    steps: list
    zch: bool
    weighted: bool
    variable: bool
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
    steps = [draw_step(rng, ranks, tables, zch, weighted, variable) for _ in range(2)]
    return Case(tables, steps, zch, weighted, variable, pipelined=rng.random() < 0.5)


def draw_step(rng, ranks, tables, zch, weighted, variable):
    """Return a Sample for each rank. All ranks but one may have no rows."""
    ids = {key: possible_ids(key, tables, zch) for key in FEATURES}
    sizes = [rng.randint(1, 4), *(rng.randint(0, 4) for _ in range(ranks - 1))]
    return [draw_sample(rng, size, ids, weighted, variable) for size in rng.sample(sizes, ranks)]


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
