"""Run a function on real gloo ranks. They are forked, so that torch is imported only once."""

import faulthandler
import multiprocessing
import os
import pickle
import sys
import tempfile
import time
import traceback
from multiprocessing.connection import wait

import pytest
import torch._dynamo  # noqa: F401  (optimizers load it, and each fork would pay for that)
import torch.distributed as dist

from recpatch.distributed.world import batch_scheduling

_SKIPPED = "skipped"


class RankError(AssertionError):
    """A rank raised, died or hung."""


def on_ranks(count, function, *args, deadline_s=60, local_size=None):
    """Each rank's result. With a count of 0 it runs in one fork that has no process group."""
    context = multiprocessing.get_context("fork")
    with tempfile.TemporaryDirectory() as folder:
        ranks = {}
        try:
            for rank in range(max(1, count)):
                results, sender = context.Pipe(duplex=False)
                setting = (rank, count, local_size or count, folder, sender, deadline_s)
                ranks[results] = context.Process(target=_be_rank, args=(*setting, function, args))
                ranks[results].start()
                sender.close()
            return _collect(list(ranks), time.monotonic() + deadline_s)
        finally:
            for process in ranks.values():
                process.kill()
                process.join()


def _be_rank(rank, count, local_size, folder, sender, deadline_s, function, args):
    faulthandler.dump_traceback_later(deadline_s - 1, file=sys.__stderr__)  # Shows where it hangs.
    try:
        if count:
            os.environ.update(LOCAL_WORLD_SIZE=str(local_size), LOCAL_RANK=str(rank % local_size))
            with batch_scheduling():
                store = dist.FileStore(f"{folder}/store", count)
                dist.init_process_group("gloo", store=store, rank=rank, world_size=count)
        message = pickle.dumps((None, function(*args)))
    except pytest.skip.Exception as skipped:
        message = pickle.dumps((_SKIPPED, skipped.msg))
    except BaseException:
        message = pickle.dumps((traceback.format_exc(), None))
    sender.send_bytes(message)
    # Leaving now would free a peer that hangs, and hide that it does.
    time.sleep(deadline_s)


def _collect(pipes, deadline):
    results = {}
    while waiting := [pipe for pipe in pipes if pipe not in results]:
        ready = wait(waiting, deadline - time.monotonic())
        if not ready:
            raise RankError(f"ranks {[pipes.index(pipe) for pipe in waiting]} hang")
        for pipe in ready:
            try:
                failure, results[pipe] = pickle.loads(pipe.recv_bytes())
            except EOFError:
                failure = "it died"
            if failure == _SKIPPED:
                pytest.skip(results[pipe])
            if failure:
                raise RankError(f"rank {pipes.index(pipe)}: {failure}")
    return [results[pipe] for pipe in pipes]
