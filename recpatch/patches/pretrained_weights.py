"""Keep the values that a collection's tables had before sharding."""

from typing import Any

import torch

from recpatch.patches._record import BAGS, SEQUENCES, Hook, Original, Patch
from recpatch.patches._tables import broadcast_from_first_rank, holds_values, table_modules


def construct(original: Original, self: Any, module: Any, *args: Any, **kwargs: Any) -> None:
    original(self, module, *args, **kwargs)
    device_type = torch.device(module.device).type
    if device_type == "meta" or not holds_values(self):
        return
    # TorchRec loads the values itself, except those of bags on the CPU.
    if device_type == "cpu" and hasattr(module, "embedding_bags"):
        values = {key: value for key, value in module.state_dict().items() if not value.is_meta}
        self.load_state_dict(values, strict=False)
    # Each rank has loaded its own module's values, but a table's replicas must agree.
    for name, placement in self.module_sharding_plan.items():
        if placement.sharding_type == "data_parallel":
            broadcast_from_first_rank(table_modules(self)[name].weight.data, self)


PATCH = Patch(
    fault=(
        "Sharding throws away the weights of bags that were built on the CPU. Where it does keep "
        "weights, the copies of a data-parallel table start from each rank's own."
    ),
    fix=(
        "Each shard takes its values from the module on its rank, and a data-parallel table from "
        "the first rank's, so seed the ranks alike if you build on the CPU with random values. A "
        "collection that was built on the meta device is still initialised."
    ),
    example="a row of a table that was filled with 7",
    stock="random",
    right="7",
    hooks=tuple(Hook(f"{collection}.__init__", construct) for collection in (BAGS, SEQUENCES)),
)
