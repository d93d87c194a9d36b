"""SIGTERM and Ctrl-C as a wish to stop, which all ranks learn of at the same step."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist

from recpatch.distributed.groups import Group, group_size


class StopSignal:
    def __init__(self, group: Group) -> None:
        self._group, self._signal = group, 0
        self._pending: tuple[Any, torch.Tensor] | None = None

    @contextmanager
    def listening(self) -> Iterator[None]:
        is_main = threading.current_thread() is threading.main_thread()
        numbers = (signal.SIGTERM, signal.SIGINT) if is_main else ()
        before = {number: signal.signal(number, self._note) for number in numbers}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def exchange(self, other: int = 0) -> tuple[int, int]:
        """Collective: the highest signal and the highest `other` among the ranks.

        They are those of the call before, so that no rank waits for the exchange.
        """
        if group_size(self._group) == 1:
            return self._signal, other
        own = torch.tensor([self._signal, other], device="cpu")
        work = dist.all_reduce(own, dist.ReduceOp.MAX, self._group, async_op=True)
        earlier, self._pending = self._pending, (work, own)
        if earlier is None:
            return 0, 0
        earlier[0].wait()
        number, other = earlier[1].tolist()
        return number, other

    def _note(self, number: int, frame: object) -> None:
        # SIGTERM often comes twice, from the scheduler and from torchrun.
        if number == self._signal == signal.SIGINT:
            raise KeyboardInterrupt
        self._signal = number


def stopped_by(number: int) -> BaseException:
    return KeyboardInterrupt() if number == signal.SIGINT else SystemExit(128 + number)
