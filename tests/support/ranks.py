"""Run a function on real gloo ranks. They are forked, so that torch is imported only once."""

import faulthandler
import multiprocessing
import os
import pickle
import re
import signal
import tempfile
import time
import traceback
from dataclasses import dataclass
from multiprocessing.connection import wait
from pathlib import Path

import pytest
import torch.distributed as dist

from recpatch.distributed.world import batch_scheduling
from tests.support import fast_forks

# What gloo raises on a healthy rank when another one dies.
_LOST_PEER = re.compile(r"Connection (closed|reset) by peer|Broken pipe")
_SECONDS_TO_FIND_THE_LOST_PEER = 5


class RankError(AssertionError):
    """A rank raised, died or hung.

    `failure` holds only the final error, such as "KeyError: 'a'", "it died of SIGABRT" or
    "it hangs". The message adds the rank and its traceback.
    """

    def __init__(self, rank, failure, stack):
        super().__init__(f"rank {rank}: {failure}\n\n{stack}")
        self.failure = failure


@dataclass
class _Outcome:
    result: object = None
    skip_reason: str | None = None
    failure: str | None = None
    stack: str = ""


def on_ranks(count, function, *args, deadline_s=60, local_size=None):
    """Call `function(*args)` on `count` ranks, and return each rank's result.

    With a count of 0 it runs in one fork that has no process group. The first rank that fails
    ends all of them with a RankError.
    """
    fast_forks.prepare_parent()
    with tempfile.TemporaryDirectory() as folder:
        ranks = []
        try:
            for number in range(max(1, count)):
                rank = _Rank(number, count, local_size or count, Path(folder), deadline_s)
                rank.start(function, args)
                ranks.append(rank)
            return _collect_results(ranks, time.monotonic() + deadline_s)
        finally:
            for rank in ranks:
                rank.process.kill()
            for rank in ranks:
                rank.process.join()


class _Rank:
    def __init__(self, number, world_size, local_size, folder, deadline_s):
        self.number = number
        self.world_size = world_size
        self.local_size = local_size
        self.deadline_s = deadline_s
        self.store_path = folder / "store"
        self.stack_path = folder / f"stack-{number}"

    def start(self, function, args):
        context = multiprocessing.get_context("fork")
        self.stack_path.touch()
        self.pipe, sender = context.Pipe(duplex=False)
        self.process = context.Process(target=self._run, args=(function, args, sender))
        self.process.start()
        sender.close()

    def fileno(self):
        """Lets `wait` watch this rank."""
        return self.pipe.fileno()

    def receive(self):
        try:
            return pickle.loads(self.pipe.recv_bytes())
        except EOFError:
            self.process.join()
        code = self.process.exitcode
        cause = f"of {signal.Signals(-code).name}" if code < 0 else f"with exit code {code}"
        return _Outcome(failure=f"it died {cause}", stack=self.stack_path.read_text())

    def stack_of_hang(self):
        """Wait for the stack that the rank dumps once it has run for `deadline_s`."""
        for _ in range(50):
            has_begun = self.stack_path.stat().st_size > 0
            time.sleep(0.1)
            if has_begun:
                break
        return f"Rank {self.number}: {self.stack_path.read_text()}"

    def _run(self, function, args, sender):
        fast_forks.prepare_child()
        # The stack of a crash or a hang goes into the RankError, so an expected one prints nothing.
        with open(self.stack_path, "w") as stack_file:
            faulthandler.enable(stack_file)
            faulthandler.dump_traceback_later(self.deadline_s, file=stack_file)
            sender.send_bytes(self._pickled_outcome(function, args))
            # Leaving now would free a peer that hangs, and hide that it does.
            time.sleep(2 * self.deadline_s)

    def _pickled_outcome(self, function, args):
        try:
            if self.world_size:
                self._join_process_group()
            return pickle.dumps(_Outcome(result=function(*args)))
        except pytest.skip.Exception as skipped:
            return pickle.dumps(_Outcome(skip_reason=skipped.msg))
        except BaseException as error:
            failure = f"{type(error).__name__}: {error}"
            return pickle.dumps(_Outcome(failure=failure, stack=traceback.format_exc()))

    def _join_process_group(self):
        os.environ["LOCAL_WORLD_SIZE"] = str(self.local_size)
        os.environ["LOCAL_RANK"] = str(self.number % self.local_size)
        with batch_scheduling():
            store = dist.FileStore(str(self.store_path), self.world_size)
            dist.init_process_group(
                "gloo", store=store, rank=self.number, world_size=self.world_size
            )


def _collect_results(ranks, deadline):
    results = {}
    waiting = list(ranks)
    lost_peer = None
    while waiting and (ready := wait(waiting, deadline - time.monotonic())):
        for rank in ready:
            waiting.remove(rank)
            outcome = rank.receive()
            if outcome.skip_reason is not None:
                pytest.skip(outcome.skip_reason)
            if outcome.failure is None:
                results[rank.number] = outcome.result
                continue
            error = RankError(rank.number, outcome.failure, outcome.stack)
            if not _LOST_PEER.search(outcome.failure):
                raise error
            # This is only the symptom, so the rank with the cause gets time to be heard.
            lost_peer = error
            deadline = min(deadline, time.monotonic() + _SECONDS_TO_FIND_THE_LOST_PEER)
    if lost_peer:
        raise lost_peer
    if waiting:
        stacks = [rank.stack_of_hang() for rank in waiting]
        raise RankError(waiting[0].number, "it hangs", "\n".join(stacks))
    return [results[rank.number] for rank in ranks]
