"""Let a caller hear that a long piece of a patch's work is going on."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_listener: ContextVar[Callable[[], None] | None] = ContextVar("listener", default=None)


@contextmanager
def reporting_progress(listener: Callable[[], None]) -> Iterator[None]:
    """Within the block, call `listener` whenever a part of a table has got its initial values."""
    token = _listener.set(listener)
    try:
        yield
    finally:
        _listener.reset(token)


def report_progress() -> None:
    if listener := _listener.get():
        listener()
