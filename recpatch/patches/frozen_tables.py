from contextvars import ContextVar
from dataclasses import replace
from itertools import groupby
from typing import Any

from torch import nn

from recpatch.patches._record import Hook, Original, Patch
from recpatch.patches._tables import frozen_names, local_shards, table_modules
from recpatch.patches._targets import BAGS, SEQUENCES

_frozen: ContextVar[frozenset[str]] = ContextVar("frozen_tables", default=frozenset())


def construct(original: Original, self: Any, module: Any, *args: Any, **kwargs: Any) -> None:
    frozen = frozen_names(module)
    token = _frozen.set(frozen)
    try:
        original(self, module, *args, **kwargs)
    finally:
        _frozen.reset(token)
    if frozen:
        shards = local_shards(self)
        for name in frozen:
            for shard in shards.get(name, ()):
                _stop_learning(shard.kernel.emb_module)
            _hide_gradient(table_modules(self)[name])


def group_tables(original: Original, tables_per_rank: Any) -> Any:
    groups_per_rank, frozen = original(tables_per_rank), _frozen.get()
    if not frozen:
        return groups_per_rank
    # Cutting groups into runs, and not sorting them, keeps the order of the output's columns.
    return [
        [
            replace(group, embedding_tables=list(run), fused_params=dict(group.fused_params or {}))
            for group in groups
            for _, run in groupby(group.embedding_tables, lambda table: table.name in frozen)
        ]
        for groups in groups_per_rank
    ]


def _stop_learning(kernel: Any) -> None:
    """The backward pass still runs: other ranks wait in it, and ids' weights may need it."""
    if hasattr(kernel, "set_learning_rate"):
        kernel.set_learning_rate(0.0)
        kernel.set_learning_rate = _ignore_schedule


def _ignore_schedule(lr: float) -> None:
    pass


def _hide_gradient(table: Any) -> None:
    """The same memory, as a parameter that no dense optimizer will move."""
    weight = table.weight
    table.weight = nn.Parameter(weight.data, requires_grad=False)
    if hasattr(weight, "_in_backward_optimizers"):
        table.weight._in_backward_optimizers = weight._in_backward_optimizers


PATCH = Patch(
    fault="A table whose weight has `requires_grad=False` is trained all the same.",
    fix=(
        "A table that is frozen when it is sharded gets a kernel of its own, whose learning rate "
        "stays 0 under any schedule. Freezing a table after sharding is still not possible."
    ),
    example="a frozen row that holds 3, after a backward pass with fused SGD at 0.1",
    stock="2.9",
    right="3",
    hooks=(
        *(Hook(f"{kind}.__init__", construct) for kind in (BAGS, SEQUENCES)),
        Hook("torchrec.distributed.embedding_sharding:group_tables", group_tables),
    ),
)
