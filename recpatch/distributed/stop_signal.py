"""Turn SIGTERM and Ctrl-C into a request to stop, which all ranks see at the same step."""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from recpatch.distributed.groups import Group, group_size


class _PendingAllReduce(NamedTuple):
    work: Any
    result: torch.Tensor


class StopSignal:
    """Records a signal that this rank receives, and shares it with the other ranks of `group`."""

    def __init__(self, group: Group) -> None:
        self._group = group
        self._signal_number = 0
        self._pending: _PendingAllReduce | None = None
        self._launcher_id = os.getppid() if "TORCHELASTIC_RUN_ID" in os.environ else None

    @contextmanager
    def listening(self) -> Iterator[None]:
        """Record SIGTERM and SIGINT within the block. A second Ctrl-C interrupts it at once."""
        previous_handlers = {}
        # Python lets only the main thread install signal handlers.
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGTERM, signal.SIGINT):
                previous_handlers[number] = signal.signal(number, self._record_signal)
        try:
            yield
        finally:
            for number, handler in previous_handlers.items():
                signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def exchange(self, flag: int = 0) -> tuple[int, int]:
        """Return the highest signal number (0 for none) and the highest `flag` of all ranks.

        Every rank must call this. With several ranks the result is that of the previous call,
        so that the all-reduce runs in the background and no rank waits for it.
        """
        if group_size(self._group) == 1:
            return self._signal_number, flag
        previous = self._pending
        values = torch.tensor([self._signal_number, flag], device="cpu")
        work = dist.all_reduce(values, dist.ReduceOp.MAX, self._group, async_op=True)
        self._pending = _PendingAllReduce(work, values)
        if previous is None:
            return 0, 0
        previous.work.wait()
        highest_signal, highest_flag = previous.result.tolist()
        return highest_signal, highest_flag

    def _record_signal(self, number: int, frame: object) -> None:
        # A second SIGTERM is not urgent: the scheduler and torchrun often both send one.
        # But torchrun passes a second Ctrl-C on as SIGTERM, which otherwise tells of its death.
        is_ctrl_c = number == signal.SIGINT or os.getppid() == self._launcher_id
        if is_ctrl_c and self._signal_number == signal.SIGINT:
            raise KeyboardInterrupt
        self._signal_number = number


def stopped_by(signal_number: int) -> BaseException:
    """Return the exception that ends the process with the usual exit code for this signal."""
    if signal_number == signal.SIGINT:
        return KeyboardInterrupt()
    return SystemExit(128 + signal_number)
