from functools import partial
from typing import Any

import torch
from torch.autograd import Variable
from torchrec.optim.keyed import CombinedOptimizer

from recpatch.patches._kernel_options import asks_for_optimizer, ignored_options
from recpatch.patches._record import Hook, Original, Patch
from recpatch.patches._replica_optimizer import ReplicaOptimizer
from recpatch.patches._tables import local_shards, table_modules
from recpatch.patches._targets import BAGS, SEQUENCES


def construct(original: Original, self: Any, *args: Any, **kwargs: Any) -> None:
    original(self, *args, **kwargs)
    keys = {id(weight): key for key, weight in self.named_parameters()}
    by_kernel: dict[Any, list[tuple[torch.Tensor, ReplicaOptimizer]]] = {}
    for name, (shard, *_) in local_shards(self).items():
        if self.module_sharding_plan[name].sharding_type != "data_parallel":
            continue
        weight, options = table_modules(self)[name].weight, shard.table.fused_params or {}
        if asks_for_optimizer(shard.table):
            ignored = ignored_options(shard.table, weight.device.type)
            options = {key: value for key, value in options.items() if key not in ignored}
            optimizer = ReplicaOptimizer(name, keys[id(weight)], weight, options)
            # This mark is what keeps a parameter out of the user's dense optimizer.
            weight._in_backward_optimizers = [optimizer]
            by_kernel.setdefault(shard.kernel, []).append((weight, optimizer))
    for kernel, tables in by_kernel.items():
        kernel.emb_module.weights.register_post_accumulate_grad_hook(partial(_schedule, tables))
        added = [("", optimizer) for _, optimizer in tables]
        self._optim = CombinedOptimizer([*self._optim.optimizers, *added])


def _schedule(tables: list[tuple[Any, ReplicaOptimizer]], weights: torch.Tensor) -> None:
    def update() -> None:
        for weight, optimizer in tables:
            if (gradient := weight.grad) is not None:  # A frozen table has none.
                optimizer.update(gradient)
                gradient.zero_()

    # DDP finishes averaging in a callback of its own. Queueing twice puts ours behind it.
    queue = Variable._execution_engine.queue_callback
    queue(lambda: queue(update))


PATCH = Patch(
    fault=(
        "A data-parallel table ignores the optimizer in `fused_params` or "
        "`apply_optimizer_in_backward` and falls to the dense one, so the plan decides how a "
        "table learns."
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
