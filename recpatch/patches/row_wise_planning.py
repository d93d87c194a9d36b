"""Let the planner shard bags row-wise on CPUs, if a table's constraints ask for it."""

from typing import Any

from recpatch.patches._record import Hook, Original, Patch

_ROW_WISE = ("row_wise", "table_row_wise")
_ENUMERATOR = "torchrec.distributed.planner.enumerators:EmbeddingEnumerator"


def filter_sharding_types(
    original: Original,
    self: Any,
    name: str,
    allowed_sharding_types: list[str],
    *args: Any,
    **kwargs: Any,
) -> list[str]:
    constraints = (self._constraints or {}).get(name)
    if self._compute_device == "cpu" and constraints and constraints.sharding_types:
        withheld = _offered_only_on_gpus(self, allowed_sharding_types)
        asked = [kind for kind in withheld if kind in constraints.sharding_types]
        allowed_sharding_types = [*allowed_sharding_types, *asked]
    return original(self, name, allowed_sharding_types, *args, **kwargs)


def _offered_only_on_gpus(enumerator: Any, allowed: list[str]) -> list[str]:
    """Return the row-wise types that the table's sharder supports, but does not offer a CPU."""
    # The table's sharder is not passed, so it is known only by what it offers.
    sharders = enumerator._sharder_map.values()
    on_gpus = [s.sharding_types("cuda") for s in sharders if s.sharding_types("cpu") == allowed]
    return [
        kind
        for kind in _ROW_WISE
        if kind not in allowed and any(kind in offered for offered in on_gpus)
    ]


PATCH = Patch(
    fault="On CPUs the planner finds no plan for bags that are constrained to row-wise sharding.",
    fix=(
        "`row_wise` and `table_row_wise` are offered for a table whose `ParameterConstraints` name "
        "them. Other tables get the same choices as before."
    ),
    example="planning bags that are constrained to `row_wise`, on CPUs",
    stock="a crash",
    right="no error",
    hooks=(Hook(f"{_ENUMERATOR}._filter_sharding_types", filter_sharding_types),),
)
