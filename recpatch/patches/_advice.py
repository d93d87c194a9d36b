"""Patches that only warn, because a fix would change what a working pipeline does."""

from collections.abc import Callable
from typing import Any

from recpatch.patches._record import Hook, Original, warn_once
from recpatch.patches._tables import frozen_names, placed_tables, shardings
from recpatch.patches._targets import BAGS, SEQUENCES

# Takes a sharded collection and one of its tables, and says what is amiss with it, if anything.
Inspection = Callable[[Any, Any], str | None]


def warn_about_tables(inspect: Inspection) -> tuple[Hook, ...]:
    """One warning for each kind of finding, however many tables it concerns."""

    def construct(original: Original, self: Any, module: Any, *args: Any, **kwargs: Any) -> None:
        original(self, module, *args, **kwargs)
        frozen = frozen_names(module)
        findings: dict[str, dict[str, None]] = {}
        for table in (table for sharding in shardings(self) for table in placed_tables(sharding)):
            if table.name not in frozen and (finding := inspect(self, table)):
                findings.setdefault(finding, {})[repr(table.name)] = None
        for finding, names in findings.items():
            warn_once(f"table{'s' * (len(names) > 1)} {', '.join(names)}: {finding}")

    return tuple(Hook(f"{kind}.__init__", construct) for kind in (BAGS, SEQUENCES))
