"""Shard tables that were made under `with torch.device("meta")`."""

from typing import Any

import torch

from recpatch.patches._record import BAGS, SEQUENCES, Hook, Original, Patch
from recpatch.patches._tables import overridden


def construct(original: Original, self: Any, module: Any, *args: Any, **kwargs: Any) -> None:
    device_types = {weight.device.type for weight in module.parameters()}
    if device_types == {"meta"} and hasattr(module, "_device"):
        with overridden(module, "_device", torch.device("meta")):
            original(self, module, *args, **kwargs)
    else:
        original(self, module, *args, **kwargs)


PATCH = Patch(
    fault=(
        'An EmbeddingCollection that is made under `with torch.device("meta")`, or moved there, '
        "still says that it is on the CPU. Sharding then tries to copy its values."
    ),
    fix='A collection whose weights are all on the meta device is sharded as with `device="meta"`.',
    example='sharding sequence tables that were made under `torch.device("meta")`',
    stock="a crash",
    right="no error",
    hooks=tuple(
        Hook(f"{collection}.__init__", construct, layer=-1) for collection in (BAGS, SEQUENCES)
    ),
)
