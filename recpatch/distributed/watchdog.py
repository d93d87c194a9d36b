"""End a rank that cannot end by itself, because it is stuck or waits for one that is gone."""

import json
import os
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import torch.distributed as dist

from recpatch.distributed.failures import Failures, RankFailed
from recpatch.utils.exit_codes import FAILED, exit_code, print_error

_LOOK_EVERY_S = 0.5
# For this rank to notice a failure by itself, and leave in good order.
GRACE_S = 15.0
_ROLL_CALL_S = 2.0


class Watchdog:
    """One thread watches the clock and one the store, since a dead host can block the second."""

    def __init__(self, failures: Failures, store: dist.Store, rank: int, ranks: int) -> None:
        self._failures, self._store, self._rank, self._ranks = failures, store, rank, ranks
        self._worker, self._done = threading.get_ident(), threading.Event()
        self._limit: tuple[float, str] | None = None
        self._ticks, self._last_tick = 0, time.monotonic()
        self._threads = [threading.Thread(target=self._watch_clock, daemon=True)]
        if ranks > 1:
            self._threads.append(threading.Thread(target=self._watch_store, daemon=True))
        for thread in self._threads:
            thread.start()

    def tick(self) -> None:
        """All ranks tick at the same places, so the one with the fewest is the one behind."""
        self._ticks, self._last_tick = self._ticks + 1, time.monotonic()

    @contextmanager
    def limit(self, seconds: float, setting: str) -> Iterator[None]:
        """The longest wait for a tick. `setting` is what the user would change."""
        self._ticks, self._last_tick = 0, time.monotonic()
        outer, self._limit = self._limit, (seconds, setting)
        try:
            yield
        finally:
            self._limit = outer

    def close(self) -> None:
        self._done.set()
        for thread in self._threads:
            thread.join(1)

    def _watch_clock(self) -> None:
        looked = time.monotonic()
        while not self._done.wait(_LOOK_EVERY_S):
            before, looked, limit = looked, time.monotonic(), self._limit
            if looked - before > 10 * _LOOK_EVERY_S:  # This very process was suspended.
                self._last_tick = looked
            if limit and looked - self._last_tick > limit[0]:
                problem = f"no progress for {limit[0]:g} s ({limit[1]})"
                last_resort = threading.Timer(GRACE_S, _leave, [RankFailed(problem)])
                last_resort.start()
                self._end(RankFailed(f"{problem}: {self._who_is_behind()}"))

    def _watch_store(self) -> None:
        cause: Exception = RankFailed(f"rank {self._rank} has lost the store of the first machine")
        with suppress(RuntimeError):
            while not self._store.check(["cause"]):
                if self._store.check(["roll_call"]):
                    self._answer()
                if self._done.wait(_LOOK_EVERY_S):
                    return
            if self._store.check(["roll_call"]):
                self._end(cause)
        if not self._done.wait(GRACE_S):
            self._end(cause)

    def _answer(self) -> None:
        stack = traceback.extract_stack(sys._current_frames()[self._worker])
        place = f"{stack[-1].filename}, line {stack[-1].lineno}, in {stack[-1].name}"
        self._store.set(f"answer/{self._rank}", json.dumps([self._ticks, place]))

    def _who_is_behind(self) -> str:
        try:
            self._store.set("roll_call", "")
            self._answer()
            time.sleep(_ROLL_CALL_S * (self._ranks > 1))
            keys = {rank: f"answer/{rank}" for rank in range(self._ranks)}
            for silent in (rank for rank, key in keys.items() if not self._store.check([key])):
                return f"rank {silent} does not answer"
            answers = {rank: json.loads(self._store.get(key)) for rank, key in keys.items()}
        except RuntimeError:
            return "the store of the first machine is gone"
        # Among equals, it is not one that merely waits for the others inside torch.
        rank = min(answers, key=lambda rank: (answers[rank][0], "/torch" in answers[rank][1]))
        return f"rank {rank} is stuck at {answers[rank][1]}"

    def _end(self, error: Exception) -> None:
        os._exit(exit_code(self._failures.tell_once(error)))


def _leave(error: Exception) -> None:
    print_error(error)
    os._exit(FAILED)
