"""Hooks for patches that only warn, because a fix would change what a working pipeline does."""

from collections.abc import Callable
from typing import Any

from recpatch.patches._record import BAGS, SEQUENCES, Hook, Original, warn_once
from recpatch.patches._tables import frozen_names, placed_tables, shardings

# Takes a sharded collection and the config of one of its shards. Returns a warning's text, or None.
TableCheck = Callable[[Any, Any], str | None]


def warn_about_tables(find_problem: TableCheck) -> tuple[Hook, ...]:
    """Return hooks that check each trainable table as its collection is sharded.

    Tables with the same problem share one warning.
    """

    def construct(original: Original, self: Any, module: Any, *args: Any, **kwargs: Any) -> None:
        original(self, module, *args, **kwargs)
        frozen = frozen_names(module)
        tables_by_problem: dict[str, list[str]] = {}
        for sharding in shardings(self):
            for table in placed_tables(sharding):
                if table.name not in frozen and (problem := find_problem(self, table)):
                    tables_by_problem.setdefault(problem, []).append(table.name)

        for problem, names in tables_by_problem.items():
            distinct_names = dict.fromkeys(names)  # A table is listed once for each shard.
            noun = "table" if len(distinct_names) == 1 else "tables"
            warn_once(f"{noun} {', '.join(map(repr, distinct_names))}: {problem}")

    return tuple(Hook(f"{collection}.__init__", construct) for collection in (BAGS, SEQUENCES))
