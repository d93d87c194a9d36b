"""Questions about a process group. Without one, the answers are those for a single rank."""

from functools import cache

import torch
import torch.distributed as dist

# None stands for all ranks, as it does in torch.distributed.
Group = dist.ProcessGroup | None


def is_distributed() -> bool:
    return dist.is_available() and dist.is_initialized()


def global_rank() -> int:
    return dist.get_rank() if is_distributed() else 0


def members(group: Group) -> list[int]:
    """Return the global ranks of `group`, in the group's order.

    Raises:
        ValueError: If this rank is not one of them.
    """
    if not is_distributed():
        return [0]
    if dist.get_rank(group) < 0:
        raise ValueError(f"rank {dist.get_rank()} is not a member of this process group")
    return dist.get_process_group_ranks(group or dist.group.WORLD)


def group_size(group: Group) -> int:
    return dist.get_world_size(group) if is_distributed() else 1


def check_member(argument_name: str, rank: int, group: Group) -> None:
    """Raise a ValueError that names the argument, unless the global `rank` is in `group`."""
    ranks = members(group)
    if rank not in ranks:
        raise ValueError(f"{argument_name}={rank!r} is not among the group's global ranks {ranks}")


def collective_device(group: Group) -> torch.device:
    """Return the device for the tensors of a collective: the CPU, if the backend supports it."""
    if "cpu:" in dist.get_backend_config(group):
        return torch.device("cpu")
    return torch.device("cuda", torch.cuda.current_device())


def on_cpu(group: Group) -> Group:
    """Return a group of the same ranks that takes CPU tensors, and so never waits for a GPU.

    Every rank of `group` must call this, since it may create a gloo group.
    """
    if not is_distributed() or collective_device(group).type == "cpu":
        return group
    return _gloo_group_for(group or dist.group.WORLD)


@cache
def _gloo_group_for(group: dist.ProcessGroup) -> dist.ProcessGroup:
    return dist.new_group(members(group), backend="gloo", use_local_synchronization=True)
