"""Errors that are the user's to mend."""

from collections.abc import Iterable
from difflib import get_close_matches


class UserError(ValueError):
    """A mistake in a config, a data file or the installation. The message is the whole story."""


class BrokenInstallation(UserError, ImportError):
    """torch or TorchRec cannot be imported."""


def suggest(name: str, known: Iterable[str]) -> str:
    """The end of a message about an unknown name: the nearest known one, or else a list."""
    by_lower_case = {candidate.lower(): candidate for candidate in known}
    for nearest in get_close_matches(name.lower(), by_lower_case, n=1, cutoff=0.5):
        return f"did you mean {by_lower_case[nearest]!r}?"
    names = [name if name.isprintable() else "(not text)" for name in by_lower_case.values()]
    names = [name[:60] for name in dict.fromkeys(names)]
    if not names:
        return "there are none to choose from"
    return f"choose from {', '.join(names[:20])}{', ...' if len(names) > 20 else ''}"
