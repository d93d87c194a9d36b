"""A process that calls the functions again and again keeps nothing of them."""

import gc
import multiprocessing
import os
import sys
import time
import weakref
from collections import Counter

import pytest
import torch
import torch.distributed as dist

import recpatch
from tests.support import seams
from tests.support.fast_forks import collect_garbage_as_outside_the_tests
from tests.support.ranks import on_new_ranks
from tests.support.recommenders import ITEMS, make_log, recommender


class Stop(Exception):
    pass


def stop(record):
    raise Stop


def count_tensors():
    time.sleep(0.02)
    by_type = Counter(map(type, gc.get_objects()))
    return sum(count for kind, count in by_type.items() if issubclass(kind, torch.Tensor))


def leftovers():
    # Gloo's thread lets go of the last collective's tensors only after the call has returned.
    tensors = min(count_tensors() for _ in range(5))
    threads, files = (len(os.listdir(f"/proc/self/{kind}")) for kind in ("task", "fd"))
    return {"tensors": tensors, "threads": threads, "files": files, "hook": id(sys.excepthook)}


@pytest.mark.parametrize(("kind", "ranks"), [("ranking", 0), ("ranking", 2), ("retrieval", 0)])
def test_nothing_piles_up(shop, shop_data, tmp_path, ranks, kind):
    config, rows = shop, shop_data / "events.csv"
    settings = ["train.max_steps=2", "features.user.zch=500", "sharding.tags=data_parallel"]
    if kind == "retrieval":
        config, rows = recommender(tmp_path, make_log(200, range(20), ITEMS)), tmp_path / "log.csv"
        settings = ["tasks.next.negatives=8"]

    def session():
        gc.disable()  # Python's own collections come too seldom to count on.
        hook, found = id(sys.excepthook), []
        for number in range(3):
            run = tmp_path / f"run-{number}"
            with pytest.raises(seams.RankFailed if ranks and dist.get_rank() else Stop):
                recpatch.train(config, [*settings, f"output_dir={run}"], on_log=stop)
            recpatch.train(config, [*settings, f"output_dir={run}"])
            found.append(leftovers())
            recpatch.predict(run, rows)
        return hook, found, leftovers()

    for hook, (_, second, third), after_predict in on_new_ranks(ranks, session, deadline_s=200):
        assert second == third == after_predict
        assert third["tensors"] < 10  # A model has dozens.
        assert third["hook"] == hook


class Cycle:
    def __init__(self):
        self.itself = self


def test_cycles_are_freed_in_a_program_that_has_frozen_nothing(shop, tmp_path):
    def session():
        collect_garbage_as_outside_the_tests()
        gc.unfreeze()
        gc.disable()
        made, alive = weakref.WeakSet(), []
        for number in range(3):
            settings = ["train.max_steps=1", f"output_dir={tmp_path / str(number)}"]
            recpatch.train(shop, settings, on_log=lambda record: made.add(Cycle()))
            alive.append((len(made), leftovers()))
        return alive, gc.get_freeze_count()

    ((alive, frozen),) = on_new_ranks(0, session, deadline_s=120)
    assert [count for count, _ in alive] == [0, 0, 0]
    assert alive[1] == alive[2]
    assert frozen == 0


def test_what_a_program_has_frozen_stays_so(shop):
    def session():
        collect_garbage_as_outside_the_tests()
        for _ in range(2):  # Of two calls, at most one is due for a full search.
            recpatch.train(shop, "train.max_steps=1")
        return gc.get_freeze_count()

    assert on_new_ranks(0, session, deadline_s=120)[0] > 100_000


def test_a_fork_trains_after_its_parent_has(shop, tmp_path):
    def session():
        recpatch.train(shop, "train.max_steps=1")
        settings = ["train.max_steps=1", f"output_dir={tmp_path / 'child'}"]
        fork = multiprocessing.get_context("fork")
        child = fork.Process(target=recpatch.train, args=(shop, settings))
        child.start()
        child.join(40)
        child.kill()
        return child.exitcode

    assert on_new_ranks(0, session, deadline_s=120) == [0]
