"""The processes that prepare one dataset together."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field

# Takes a line about the progress. It is called often, and may raise to stop the work.
Heartbeat = Callable[[str], None]


@dataclass(frozen=True)
class Workers:
    """The default is one process by itself."""

    heartbeat: Heartbeat = lambda status: None
    # This process's part of what each machine must do for itself, since a disk may be local.
    share: slice = field(default_factory=lambda: slice(None))
    # Wraps a phase of the work: all processes leave it together, or all raise.
    phase: Callable[[], AbstractContextManager[None]] = nullcontext
