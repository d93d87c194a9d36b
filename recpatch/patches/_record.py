"""What a patch file declares: one `PATCH`, named after the file."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from recpatch.install.matched_sets import MATCHED_SETS, Release, release

OLDEST = release(MATCHED_SETS[0].torchrec)
NEWEST = release(MATCHED_SETS[-1].torchrec)

Original = Callable[..., Any]


class PatchWarning(UserWarning):
    """A patch is not in force, or TorchRec is about to do something that you may not expect."""


@dataclass(frozen=True)
class Hook:
    """Calls of `target` ("module:function" or "module:Class.method") go to `wrapper`.

    The wrapper takes the original and then the target's own arguments, under their own names:
    that is how a changed target is noticed. Of several hooks on one target, the lowest `layer`
    is the outermost.
    """

    target: str
    wrapper: Callable[..., Any]
    layer: int = 0
    since: Release = OLDEST


@dataclass(frozen=True)
class Patch:
    fault: str
    fix: str
    example: str
    stock: str
    right: str
    hooks: tuple[Hook, ...]
    since: Release = OLDEST
    fixed_in: Release | None = None
    requires: str | None = None
    # Why the patch is off until asked for.
    opt_in: str | None = None


_warned: set[str] = set()


def warn_once(message: str) -> None:
    if message not in _warned:
        _warned.add(message)
        warnings.warn(message, PatchWarning, stacklevel=2)
