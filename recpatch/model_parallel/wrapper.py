"""TorchRec's DistributedModelParallel, with the patches in place."""

from functools import wraps
from typing import Any

from torchrec.distributed import DistributedModelParallel as StockDistributedModelParallel

from recpatch.model_parallel.parallel_parameters import (
    average_gradients_like_ddp,
    hidden_from_ddp,
    mark_as_sharded,
    with_own_parts,
)
from recpatch.parallel.base import parallel_modules
from recpatch.patches.internal import apply_unless_reverted


class DistributedModelParallel(StockDistributedModelParallel):
    """Takes every argument of TorchRec's class, and gives one answer under any plan.

    Input distributions are built from the keys of the first batch, so the batches may hold their
    features in any order, along with others that the model does not use.
    """

    @wraps(StockDistributedModelParallel.__init__)  # type: ignore[misc]
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        # Again here, since classes defined after the import may hide a patch.
        apply_unless_reverted()
        super().__init__(*args, **kwargs)

    def init_data_parallel(self) -> None:
        """Parallel layers stay out of DDP, and their gradients are scaled as its average is."""
        if self._ddp_wrapped or not any(parallel_modules(self.module)):
            return super().init_data_parallel()
        if self.init_parameters:
            self._init_parameters(self.module)
        with hidden_from_ddp(self.module, self.device):
            super().init_data_parallel()
        average_gradients_like_ddp(self.module, self._env.process_group)

    def load_state_dict(self, state_dict: Any, prefix: str = "", strict: bool = True) -> Any:
        return super().load_state_dict(
            with_own_parts(self.module, state_dict, prefix), prefix, strict
        )

    def state_dict(self, destination: Any = None, prefix: str = "", keep_vars: bool = False) -> Any:
        state = super().state_dict(destination, prefix, keep_vars)
        mark_as_sharded(self.module, state, prefix)
        return state
