"""When one rank fails, all end, and the first cause is the one that is told."""

import json
import re
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

import torch
import torch.distributed as dist

from recpatch.distributed.collectives import sum_over_ranks
from recpatch.distributed.groups import Group, global_rank
from recpatch.distributed.strings import all_gather_json
from recpatch.errors import UserError
from recpatch.utils.exit_codes import print_error

_LOST_PEER = re.compile(r"gloo.*(Connection (closed|reset) by peer|Broken pipe)")


class RankFailed(RuntimeError):
    """Another rank raised something other than a UserError, or stalled, or died."""


@contextmanager
def sync_errors(group: Group, *kinds: type[UserError]) -> Iterator[None]:
    """Collective. If the block raises on any rank, all raise the error of the first such rank.

    Unlike with `Failures.fail_together`, the ranks may go on afterwards. `kinds` keep their type.
    """
    own: Exception | None = None
    try:
        yield
    except Exception as error:
        own = error
    if not sum_over_ranks(torch.tensor([own is not None], dtype=torch.int32), group):
        return
    everyones = all_gather_json(own and [type(own).__name__, *_described(own)], group)
    name, is_mistake, text = next(filter(None, everyones))
    if own and not is_mistake:
        raise own
    kind = next((kind for kind in kinds if kind.__name__ == name), UserError)
    raise kind(text) if is_mistake else RankFailed(text)


class Failures:
    def __init__(self, control: dist.ProcessGroup, store: dist.Store) -> None:
        self._control, self._store = control, store
        self._last_look = 0.0

    @contextmanager
    def fail_together(self) -> Iterator[None]:
        """Collective. If the block raises on any rank, it raises on all. It holds no collective."""
        own: Exception | None = None
        try:
            yield
        except Exception as error:
            own = error
            self.first_cause(error)
        if sum_over_ranks(torch.tensor([own is not None], dtype=torch.int32), self._control):
            raise own or self._published()

    def check(self) -> None:
        """Raise if another rank has failed. Cheap enough for any long loop."""
        if time.monotonic() - self._last_look > 0.2:
            self._last_look = time.monotonic()
            if self._store.check(["cause"]):
                raise self._published()

    def first_cause(self, error: Exception) -> Exception:
        """Publish `error`. It comes back unless another rank has published something else."""
        own = json.dumps(_described(error))
        try:
            is_first = self._store.compare_set("cause", "", own).decode() == own
            return error if is_first else self._published()
        except RuntimeError:  # The store went with its host.
            return error

    def tell_once(self, error: Exception) -> Exception:
        """Return the first cause among all ranks, once exactly one rank has told it.

        The others mostly see a closed connection, which would only bury the cause.
        """
        cause, told = _rebuilt(*_described(self.first_cause(error))), False
        try:
            if told := self._store.add("tellers", 1) == 1:
                print_error(cause)
                self._store.set("told", "")
            # Or torchrun might end the teller, on seeing this rank exit.
            self._store.wait(["told"], timedelta(seconds=10))
        except RuntimeError:
            if not told:
                print_error(cause)
        return cause

    def _published(self) -> Exception:
        return _rebuilt(*json.loads(self._store.get("cause")))


def _described(error: Exception) -> tuple[bool, str]:
    if isinstance(error, UserError | RankFailed):
        return isinstance(error, UserError), str(error)
    if _LOST_PEER.search(str(error)):
        return False, f"rank {global_rank()} lost its connection; another rank or machine has died"
    return False, f"rank {global_rank()} failed:\n{''.join(traceback.format_exception(error))}"


def _rebuilt(is_mistake: bool, text: str) -> Exception:
    return UserError(text) if is_mistake else RankFailed(text)
