"""Run a function on real gloo ranks.

They are forked, so that torch is imported only once. A new fork still costs more than most tests
do, so tests share their ranks; `conftest.py` says which tests get new ones.
"""

import faulthandler
import io
import multiprocessing
import os
import pickle
import re
import signal
import sys
import tempfile
import time
import traceback
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from multiprocessing.connection import wait
from multiprocessing.reduction import recv_handle, send_handle
from pathlib import Path
from unittest import mock

import cloudpickle
import pytest
import torch
import torch.distributed as dist

from tests.support import fast_forks, seams

# What gloo raises on a healthy rank when another one dies.
_LOST_PEER = re.compile(r"Connection (closed|reset) by peer|Broken pipe")
_SECONDS_TO_FIND_THE_LOST_PEER = 5
_SECONDS_TO_FAIL_TOO = 0.5
# The idle ranks, by their number and how they were started. None while no ranks are shared.
_shared = None
_ranks_by_owner = {}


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
    # How many collectives the rank has started.
    collectives: int | None = None
    # Whether it is as it was before the call. It is not after a SystemExit, for example.
    is_restored: bool = False


def on_ranks(count, function, *args, deadline_s=60, local_size=None):
    """Call `function(*args)` on `count` ranks, and return each rank's result.

    With a count of 0 it runs in one fork that has no process group. The first rank that fails
    ends all of them with a RankError.
    """
    call = None if _shared is None else _pickled(partial(function, *args))
    if call is None:
        return on_new_ranks(count, function, *args, deadline_s=deadline_s, local_size=local_size)
    return _on_shared_ranks(call, deadline_s, count, local_size or count)


def on_spawned_ranks(count, function, *args, backend="gloo", deadline_s=60):
    """Like `on_ranks`, on new Pythons that see the GPUs. CUDA does not survive a fork."""
    with mock.patch.dict(os.environ, environment_with_gpus(), clear=True):
        call = cloudpickle.dumps(partial(function, *args))
        return _on_shared_ranks(call, deadline_s, count, count, "spawn", backend)


def environment_with_gpus():
    """Return the variables for a new process that sees the GPUs that the user has chosen."""
    variables = dict(os.environ)
    del variables["CUDA_VISIBLE_DEVICES"]
    if "RECPATCH_TEST_GPUS" in variables:
        variables["CUDA_VISIBLE_DEVICES"] = variables["RECPATCH_TEST_GPUS"]
    return variables


def _on_shared_ranks(call, deadline_s, count, local_size, *how):
    key = count, local_size, *how
    ranks = (_shared or {}).pop(key, None) or _Ranks(count, local_size, _call_pickled, *how)
    is_reusable = False
    try:
        results = ranks.call([call], deadline_s)
        is_reusable = True
        return results
    except RankError:
        is_reusable = _shared is not None and ranks.can_go_on()
        raise
    finally:
        if is_reusable and _shared is not None:
            _shared[key] = ranks
        else:
            ranks.close()


def on_new_ranks(count, function, *args, deadline_s=60, local_size=None):
    """Like `on_ranks`, on ranks that run nothing else."""
    with closing(_Ranks(count, local_size or count, partial(function, *args))) as ranks:
        return ranks.call([], deadline_s)


@contextmanager
def sharing_ranks(owner):
    """Within the block, let `on_ranks` use the ranks of earlier blocks with the same `owner`.

    With None, each call gets new ones.
    """
    global _shared
    previous, _shared = _shared, None if owner is None else _ranks_by_owner.setdefault(owner, {})
    try:
        yield
    finally:
        _shared = previous


def close_shared_ranks():
    for idle in _ranks_by_owner.values():
        while idle:
            idle.popitem()[1].close()


def _pickled(function):
    """Return None for a function that holds a lock or the like, which only a fork can pass on."""
    # A fork has the submodules that the function uses. The search would go through thousands.
    search = mock.patch("cloudpickle.cloudpickle._find_imported_submodules", return_value=[])
    with search, suppress(pickle.PicklingError, TypeError):
        return cloudpickle.dumps(function)


def _call_pickled(function):
    with fast_forks.restoring_process():
        try:
            return pickle.loads(function)()
        except Exception as error:
            failure = error  # The ranks may go on, so they must be restored.
            traceback.clear_frames(error.__traceback__)
    raise failure


class _Ranks:
    """Processes that wait to call `function`."""

    def __init__(self, count, local_size, function, start="fork", backend="gloo"):
        fast_forks.prepare_parent()
        self._folder = tempfile.TemporaryDirectory()
        folder = Path(self._folder.name)
        self._ranks = [
            _Rank(n, count, local_size, folder, function, start, backend)
            for n in range(max(1, count))
        ]

    def call(self, args, deadline_s):
        for rank in self._ranks:
            rank.send(args, deadline_s)
        return _collect_results(self._ranks, time.monotonic() + deadline_s)

    def can_go_on(self):
        """After a failed call, whether all have come back in step, and their group still works."""
        deadline = time.monotonic() + _SECONDS_TO_FAIL_TOO
        for rank in sorted(self._ranks, key=lambda rank: rank.outcome is None):
            if rank.outcome is None and not wait([rank], max(0, deadline - time.monotonic())):
                return False
            if not (rank.outcome or rank.receive()).is_restored:
                return False
        counts = {rank.outcome.collectives for rank in self._ranks}
        if len(self._ranks) == 1:
            return True
        if len(counts) > 1 or None in counts:
            return False
        try:
            self.call([cloudpickle.dumps(lambda: dist.barrier())], _SECONDS_TO_FIND_THE_LOST_PEER)
        except RankError:
            return False
        return True

    def close(self):
        for rank in self._ranks:
            rank.process.kill()
        for rank in self._ranks:
            rank.process.join()
            rank.pipe.close()
        self._folder.cleanup()


class _Rank:
    def __init__(self, number, world_size, local_size, folder, function, start, backend):
        self.backend = backend
        self.number = number
        self.world_size = world_size
        self.local_size = local_size
        self.store_path = folder / "store"
        self.stack_path = folder / f"stack-{number}"
        self.stack_path.touch()
        context = multiprocessing.get_context(start)
        self.pipe, other_end = context.Pipe()
        self.process = context.Process(target=self._serve, args=(function, other_end))
        self.process.start()
        other_end.close()

    def send(self, args, deadline_s):
        """Start a call, which prints to wherever pytest now captures the output."""
        for descriptor in (1, 2):
            send_handle(self.pipe, descriptor, self.process.pid)
        self.pipe.send((args, deadline_s))
        self.outcome = None

    def fileno(self):
        """Lets `wait` watch this rank."""
        return self.pipe.fileno()

    def receive(self):
        self.outcome = self._next_outcome()
        return self.outcome

    def _next_outcome(self):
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

    def _serve(self, function, pipe):
        """Wait after each call. Leaving would free a peer that hangs, and hide that it does."""
        self.pipe.close()
        fast_forks.prepare_child()
        # The stack of a crash or a hang goes into the RankError, so an expected one prints nothing.
        with open(self.stack_path, "w") as stack_file, suppress(EOFError):
            faulthandler.enable(stack_file)
            while True:
                sys.stdout = _receive_stream(pipe, 1)
                sys.stderr = _receive_stream(pipe, 2)
                args, deadline_s = pipe.recv()
                faulthandler.dump_traceback_later(deadline_s, file=stack_file)
                outcome = self._pickled_outcome(function, args)
                faulthandler.cancel_dump_traceback_later()
                pipe.send_bytes(outcome)

    def _pickled_outcome(self, function, args):
        try:
            if self.world_size and not dist.is_initialized():
                self._join_process_group()
            return pickle.dumps(
                _Outcome(function(*args), collectives=_collectives(), is_restored=True)
            )
        except pytest.skip.Exception as skipped:
            return pickle.dumps(_Outcome(skip_reason=skipped.msg))
        except BaseException as error:
            failure = f"{type(error).__name__}: {error}"
            stack = traceback.format_exc()
            return pickle.dumps(
                _Outcome(
                    None,
                    None,
                    failure,
                    stack,
                    _collectives(),
                    is_restored=isinstance(error, Exception),
                )
            )

    def _join_process_group(self):
        os.environ["LOCAL_WORLD_SIZE"] = str(self.local_size)
        os.environ["LOCAL_RANK"] = str(self.number % self.local_size)
        if self.backend == "nccl":
            torch.cuda.set_device(self.number)
        with seams.batch_scheduling():
            store = dist.FileStore(str(self.store_path), self.world_size)
            dist.init_process_group(
                self.backend, store=store, rank=self.number, world_size=self.world_size
            )


def _collectives():
    is_counted = dist.is_initialized() and dist.get_backend() == "gloo"
    return dist.group.WORLD._get_sequence_number_for_group() if is_counted else None


def _receive_stream(pipe, descriptor):
    received = recv_handle(pipe)
    try:
        return redirected(descriptor, received)
    finally:
        os.close(received)


def redirected(descriptor, target):
    """Point stdout's or stderr's descriptor to `target`, and return a stream for it."""
    os.dup2(target, descriptor)
    return io.TextIOWrapper(io.FileIO(descriptor, "w", closefd=False), "utf-8", write_through=True)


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
