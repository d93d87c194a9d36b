"""Update a data-parallel table with the optimizer in its `fused_params`."""

from functools import partial
from typing import Any

import torch
from torch.autograd import Variable
from torchrec.optim.keyed import CombinedOptimizer

from recpatch.patches._kernel_options import asks_for_optimizer, ignored_options
from recpatch.patches._record import BAGS, SEQUENCES, Hook, Original, Patch
from recpatch.patches._replica_optimizer import ReplicaOptimizer
from recpatch.patches._tables import local_shards, table_modules

_WeightsAndOptimizers = list[tuple[torch.Tensor, ReplicaOptimizer]]


def construct(original: Original, self: Any, *args: Any, **kwargs: Any) -> None:
    original(self, *args, **kwargs)
    keys = {id(weight): key for key, weight in self.named_parameters()}
    tables_by_kernel: dict[Any, _WeightsAndOptimizers] = {}
    for name, shards in local_shards(self).items():
        shard = shards[0]  # A data-parallel table has only one.
        is_data_parallel = self.module_sharding_plan[name].sharding_type == "data_parallel"
        if not is_data_parallel or not asks_for_optimizer(shard.table):
            continue
        weight = table_modules(self)[name].weight
        options = _effective_options(shard.table, weight.device.type)
        optimizer = ReplicaOptimizer(name, keys[id(weight)], weight, options)
        # This attribute is what keeps a parameter out of the user's dense optimizer.
        weight._in_backward_optimizers = [optimizer]
        tables_by_kernel.setdefault(shard.kernel, []).append((weight, optimizer))

    for kernel, tables in tables_by_kernel.items():
        hook = partial(_queue_update, tables)
        kernel.emb_module.weights.register_post_accumulate_grad_hook(hook)
        added = [("", optimizer) for _, optimizer in tables]
        self._optim = CombinedOptimizer([*self._optim.optimizers, *added])


def _effective_options(table: Any, device_type: str) -> dict[str, Any]:
    """Leave out what FBGEMM would ignore, so that the table learns as a sharded one would."""
    ignored = ignored_options(table, device_type)
    return {name: value for name, value in table.fused_params.items() if name not in ignored}


def _queue_update(tables: _WeightsAndOptimizers, kernel_weights: torch.Tensor) -> None:
    """Update the tables at the end of the backward pass."""

    def update() -> None:
        for weight, optimizer in tables:
            gradient = weight.grad
            if gradient is not None:  # A frozen table has none.
                optimizer.update(gradient)
                gradient.zero_()

    # DDP finishes averaging in a callback of its own. Queueing twice puts this one behind it.
    queue = Variable._execution_engine.queue_callback
    queue(lambda: queue(update))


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
