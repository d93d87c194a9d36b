"""Facts about a process group that also hold where there is none."""

from functools import cache

import torch
import torch.distributed as dist

Group = dist.ProcessGroup | None


def is_distributed() -> bool:
    return dist.is_available() and dist.is_initialized()


def global_rank() -> int:
    return dist.get_rank() if is_distributed() else 0


def members(group: Group) -> list[int]:
    """The global ranks of `group`, in the group's own order."""
    if not is_distributed():
        return [0]
    if dist.get_rank(group) < 0:
        raise ValueError(f"rank {dist.get_rank()} is not a member of this process group")
    return dist.get_process_group_ranks(group or dist.group.WORLD)


def group_size(group: Group) -> int:
    return dist.get_world_size(group) if is_distributed() else 1


def check_member(name: str, rank: int, group: Group) -> None:
    ranks = members(group)
    if rank not in ranks:
        raise ValueError(f"{name}={rank!r} is not among the group's global ranks {ranks}")


def collective_device(group: Group) -> torch.device:
    """Where a tensor must live for `group` to carry it. The CPU, wherever that will do."""
    backends = dist.get_backend_config(group)
    return (
        torch.device("cpu")
        if "cpu:" in backends
        else torch.device("cuda", torch.cuda.current_device())
    )


def on_cpu(group: Group) -> Group:
    """Collective: the same ranks over gloo, where nothing waits for a GPU."""
    is_cpu = not is_distributed() or collective_device(group).type == "cpu"
    return group if is_cpu else _gloo_twin(group or dist.group.WORLD)


@cache
def _gloo_twin(group: dist.ProcessGroup) -> dist.ProcessGroup:
    return dist.new_group(members(group), backend="gloo", use_local_synchronization=True)
