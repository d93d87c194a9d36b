"""TorchRec's DistributedModelParallel, with the patches in place."""

from functools import wraps
from typing import Any

from torchrec.distributed import DistributedModelParallel as StockDistributedModelParallel

from recpatch.patches._registry import apply_unless_reverted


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
