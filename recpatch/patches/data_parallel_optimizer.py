"""Update a data-parallel table with the optimizer in its `fused_params`."""

from typing import Any

from torchrec.optim.keyed import CombinedOptimizer

from recpatch.patches._kernel_options import asks_for_optimizer, ignored_options
from recpatch.patches._record import BAGS, SEQUENCES, Hook, Original, Patch
from recpatch.patches._replica_optimizer import ReplicaOptimizer, ReplicatedLookup
from recpatch.patches._tables import (
    data_parallel_lookups,
    holds_values,
    local_shards,
    table_modules,
)


def construct(original: Original, self: Any, *args: Any, **kwargs: Any) -> None:
    original(self, *args, **kwargs)
    if not holds_values(self):
        return
    keys = {id(weight): key for key, weight in self.named_parameters()}
    optimizers = []
    for name, shards in local_shards(self).items():
        table = shards[0].table  # A data-parallel table has only one shard.
        is_data_parallel = self.module_sharding_plan[name].sharding_type == "data_parallel"
        if is_data_parallel and asks_for_optimizer(table):
            weight = table_modules(self)[name].weight
            options = _effective_options(table, weight.device.type)
            optimizers.append(ReplicaOptimizer(name, keys[id(weight)], weight, options))
            # This attribute is what keeps a parameter out of the user's dense optimizer.
            weight._in_backward_optimizers = [optimizers[-1]]

    if optimizers:
        (lookup,) = data_parallel_lookups(self)
        lookup.__class__ = ReplicatedLookup
        lookup.optimizers = optimizers
        self._optim = CombinedOptimizer([*self._optim.optimizers, *optimizers])


def _effective_options(table: Any, device_type: str) -> dict[str, Any]:
    """Leave out what FBGEMM would ignore, so that the table learns as a sharded one would."""
    ignored = ignored_options(table, device_type)
    return {name: value for name, value in table.fused_params.items() if name not in ignored}


PATCH = Patch(
    fault=(
        "A data-parallel table ignores the optimizer in `fused_params` or "
        "`apply_optimizer_in_backward` and is left to the dense optimizer, so the plan decides how "
        "a table learns."
    ),
    fix=(
        "The table is updated in the backward pass by the same rule as a sharded one (SGD, "
        "Adagrad, row-wise Adagrad or Adam), and its state joins `fused_optimizer`. Build the "
        "dense optimizer from `in_backward_optimizer_filter(model.named_parameters())`."
    ),
    example="a row that holds 3, after a backward pass with fused SGD at 0.1",
    stock="3",
    right="2.9",
    opt_in="the table leaves the dense optimizer, whose checkpoints then no longer fit",
    hooks=(
        Hook(f"{BAGS}.__init__", construct, layer=-1),
        Hook(f"{SEQUENCES}.__init__", construct, layer=-1),
    ),
)
