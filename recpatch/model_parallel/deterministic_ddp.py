"""Make DDP round its first step like any other, so that a resumed run is bit-identical."""

from typing import Any

import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel


def freeze_ddp_buckets(model: nn.Module) -> None:
    """Fix how DDP sums and averages gradients. Every rank must call this before the first step."""
    dense: Any = getattr(model, "_dmp_wrapped_module", None)
    if isinstance(dense, DistributedDataParallel):
        # DDP rebuilds its buckets once, after the first step, which changes the order of the sums.
        dense.reducer._push_all_rebuilt_params()
        dense.reducer._rebuild_buckets()

    lookups = {lookup for module in model.modules() for lookup in getattr(module, "_lookups", ())}
    for lookup in lookups:
        if isinstance(lookup, DistributedDataParallel):
            # Without a hook, DDP multiplies a data-parallel table's first gradient by
            # 1 / world_size, but divides the later ones by world_size.
            lookup._register_builtin_comm_hook(dist.BuiltinCommHookType.ALLREDUCE)
