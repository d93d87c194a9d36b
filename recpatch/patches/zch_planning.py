"""Let TorchRec's planner place a ZCH table on CPUs, and on more than one rank."""

from typing import Any

from torchrec.modules.mc_modules import MCHManagedCollisionModule

from recpatch.patches._record import Hook, Original, Patch

_SHARDER = (
    "torchrec.distributed.mc_embedding_modules:BaseManagedCollisionEmbeddingCollectionSharder"
)


def sharding_types(original: Original, self: Any, compute_device_type: str) -> list[str]:
    offered = original(self, compute_device_type)
    if not offered and compute_device_type == "cpu":
        return ["row_wise"]
    return offered


def compute_kernels(
    original: Original, self: Any, sharding_type: str, compute_device_type: str
) -> list[str]:
    offered = original(self, sharding_type, compute_device_type)
    if compute_device_type == "cpu":
        return [kernel for kernel in offered if kernel == "fused"]
    return offered


def count_buckets(original: Original, self: Any, parameter: str, module: Any) -> int | None:
    id_maps = getattr(module, "_managed_collision_collection", None)
    if id_maps is not None:
        id_map = id_maps._managed_collision_modules[parameter]
        if isinstance(id_map, MCHManagedCollisionModule):
            return None  # Sharding gives this id map one bucket a rank, whatever it had before.
    return original(self, parameter, module)


PATCH = Patch(
    fault=(
        "The planner cannot place a ZCH table. On a CPU it is offered no sharding type, and "
        "kernels that need a GPU. From 1.8 on it also rejects more than one rank, because it "
        "counts the buckets of the unsharded module."
    ),
    fix="A CPU is offered row-wise sharding with the fused kernel, and the count is not checked.",
    example="the default planner on a ZCH table and 2 ranks",
    stock="a crash",
    right="no error",
    hooks=(
        Hook(f"{_SHARDER}.sharding_types", sharding_types),
        Hook(f"{_SHARDER}.compute_kernels", compute_kernels),
        Hook(
            "torchrec.distributed.planner.enumerators:EmbeddingEnumerator._get_num_buckets",
            count_buckets,
            since=(1, 8),
        ),
    ),
)
