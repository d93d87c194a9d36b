"""When one rank fails, all end, and the first cause is the one that is told."""

import json
import os
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from itertools import count

import torch
import torch.distributed as dist

from recpatch.distributed.exchange import sum_over_ranks
from recpatch.errors import UserError

_uses_in_this_process = count()


def fresh_prefix() -> str:
    """The same on all ranks, and new even after torchrun has restarted them."""
    attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
    return f"recpatch/{attempt}/{next(_uses_in_this_process)}"


class RankFailed(RuntimeError):
    """Another rank raised something other than a UserError. The message has its traceback."""


class Failures:
    def __init__(self, control: dist.ProcessGroup) -> None:
        self._control = control
        self._store = dist.PrefixStore(fresh_prefix(), dist.distributed_c10d._get_default_store())
        self._last_look = 0.0

    @contextmanager
    def shared(self) -> Iterator[None]:
        """Collective. If the block raises on any rank, it raises on all. It holds no collective."""
        own: Exception | None = None
        try:
            yield
        except Exception as error:
            own = error
            self._publish(error)
        if sum_over_ranks(torch.tensor([own is not None], dtype=torch.int32), self._control):
            raise own or self._first_cause()

    def check(self) -> None:
        """Raise if another rank has failed. Cheap enough for any long loop."""
        if time.monotonic() - self._last_look > 0.2:
            self._last_look = time.monotonic()
            if self._store.check(["cause"]):
                raise self._first_cause()

    def tell_once(self, error: Exception, tell: Callable[[Exception], None]) -> Exception:
        """Return the first cause among all ranks, once exactly one rank has told it.

        The others mostly see a closed connection, which would only bury the cause.
        """
        try:
            self._publish(error)
            cause = self._first_cause()
            if self._store.add("tellers", 1) == 1:
                tell(cause)
                self._store.set("told", "")
            # Or torchrun might end the teller, on seeing this rank exit.
            self._store.wait(["told"], timedelta(seconds=10))
        except RuntimeError:  # The store went with its host.
            tell(cause := error)
        return cause

    def _publish(self, error: Exception) -> None:
        is_mistake = isinstance(error, UserError)
        text = str(error)
        if not isinstance(error, UserError | RankFailed):
            text = f"rank {dist.get_rank()} failed:\n{''.join(traceback.format_exception(error))}"
        self._store.compare_set("cause", "", json.dumps([is_mistake, text]))

    def _first_cause(self) -> Exception:
        is_mistake, text = json.loads(self._store.get("cause"))
        return UserError(text) if is_mistake else RankFailed(text)
