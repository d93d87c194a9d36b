from unittest import mock

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torchrec import JaggedTensor
from torchrec.fx import symbolic_trace
from torchrec.modules import mc_modules

from recpatch import patches
from tests.support.proofs import proves
from tests.support.ranks import on_ranks
from tests.support.tables import CPU, FREE


def look_up(id_map, ids):
    return id_map({"a": JaggedTensor(ids, lengths=torch.ones_like(ids))})["a"].values()


def longest_sort():
    lengths, argsort = [], np.argsort

    class Noting(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            lengths.extend([len(args[0])] if "sort." in str(func) else [])
            return func(*args, **(kwargs or {}))

    id_map = mc_modules.MCHManagedCollisionModule(100, CPU, mc_modules.LFU_EvictionPolicy(), 1)
    noting = lambda values, **options: (lengths.append(len(values)), argsort(values, **options))[1]  # noqa: E731
    with Noting(), mock.patch("numpy.argsort", noting):
        look_up(id_map, torch.tensor([7, 5, 6]))
    return max(lengths)


@proves("zch_sorting", ranks=1)
def test_free_rows_are_not_sorted():
    assert longest_sort() == 3


@pytest.mark.parametrize("policy", ["LFU", "LRU", "DistanceLFU"])
def test_every_id_gets_the_row_that_stock_gives_it(policy):
    def history(seed):
        draw = np.random.default_rng(seed)
        threshold = mc_modules.average_threshold_filter if seed % 3 == 0 else None
        rule = getattr(mc_modules, f"{policy}_EvictionPolicy")(threshold_filtering_func=threshold)
        size, interval = int(draw.integers(2, 200)), int(draw.integers(1, 4))
        id_map, seen = mc_modules.MCHManagedCollisionModule(size, CPU, rule, interval), []
        pool = np.append(draw.integers(-(2**63), FREE, draw.integers(1, 400)), [0, -1, FREE - 1])
        for step in range(15):
            ids = torch.from_numpy(pool[draw.zipf(1.2, draw.integers(1, 80)) % len(pool)])
            rows, recycled = look_up(id_map.train(step % 5 < 4), ids), id_map.evict()
            state = [value.tolist() for value in id_map.state_dict().values()]
            seen.append((rows.tolist(), recycled is not None and recycled.tolist(), state))
        return seen

    def histories(skip):
        patches.apply(skip=skip)
        return [history(seed) for seed in range(40)]

    assert on_ranks(0, histories, []) == on_ranks(0, histories, ["zch_sorting"])


def test_an_id_map_can_still_be_traced():
    def run():
        patches.apply()
        id_map = mc_modules.MCHManagedCollisionModule(9, CPU, mc_modules.LFU_EvictionPolicy(), 1)
        rows = look_up(id_map, torch.tensor([7, 5]))
        assert torch.equal(look_up(symbolic_trace(id_map.eval()), torch.tensor([7, 5])), rows)

    on_ranks(0, run)
