"""Make DDP round in its first step as in any other, which a resumed run needs to be identical."""

from typing import Any

import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel


def freeze_ddp_buckets(model: nn.Module) -> None:
    """Collective, before the first step."""
    dense: Any = getattr(model, "_dmp_wrapped_module", None)
    if isinstance(dense, DistributedDataParallel):
        # It would lay the gradients out anew after a step, and so add them up in another order.
        dense.reducer._push_all_rebuilt_params()
        dense.reducer._rebuild_buckets()
    lookups = {lookup for module in model.modules() for lookup in getattr(module, "_lookups", ())}
    for lookup in lookups:
        if isinstance(lookup, DistributedDataParallel):
            # Without a hook it multiplies a table's first gradient by 1 / ranks, and later divides.
            lookup._register_builtin_comm_hook(dist.BuiltinCommHookType.ALLREDUCE)
