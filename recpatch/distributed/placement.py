"""From the seats of all ranks: which share a machine, and whether they train on GPUs.

Every rank works this out from the same list, so all decide alike, and all raise or none does.
"""

import shlex
from collections import defaultdict
from typing import NamedTuple

from recpatch.distributed.seats import Seat
from recpatch.errors import UserError


class Place(NamedTuple):
    """A rank's position on its machine. `World` has attributes of the same names."""

    local_rank: int
    local_size: int
    ranks_on_cores: int


def places(seats: list[Seat]) -> list[Place]:
    """Follow the launcher if it gives LOCAL_WORLD_SIZE, and else count the ranks of each host."""
    ranks_by_host = _ranks_by_host(seats)
    is_given = _launcher_places(seats)
    result = []
    for rank, seat in enumerate(seats):
        neighbours = ranks_by_host[seat.host]
        local_rank, local_size = neighbours.index(rank), len(neighbours)
        if is_given and seat.local_size:
            local_size = seat.local_size
            local_rank = (rank if seat.local_rank is None else seat.local_rank) % local_size
        on_cores = sum(bool(seats[other].cores & seat.cores) for other in neighbours)
        result.append(Place(local_rank, local_size, min(on_cores, local_size)))
    return result


def machine_by_machine(seats: list[Seat]) -> list[int]:
    """Return the launcher's ranks in the order that TorchRec assumes. Rank 0 stays first."""
    if _launcher_places(seats):
        return list(range(len(seats)))
    return [rank for ranks in _ranks_by_host(seats).values() for rank in ranks]


def choose_backend(seats: list[Seat]) -> str:
    """Return "nccl" if every rank has a GPU of its own, and "gloo" if all can do without."""
    if not any(seat.gpus for seat in seats):
        return "gloo"
    for seat, place in zip(seats, places(seats), strict=True):
        if len(seat.gpus) >= place.local_size:
            continue
        on_host = {gpu for other in seats if other.host == seat.host for gpu in other.gpus}
        if len(on_host) >= place.local_size:
            raise UserError(
                f"a rank on {seat.host} sees {len(seat.gpus)} of the {len(on_host)} GPUs there, "
                "and TorchRec needs it to see all; under Slurm, use --gpus-per-node, and neither "
                "--gpus-per-task nor --gpu-bind"
            )
        if place.local_size == len(seats):
            return "gloo"
        remedy = (
            "start at most one rank for each GPU" if seat.gpus else "run `recpatch doctor` there"
        )
        raise UserError(
            f"{seat.host} has {len(seat.gpus)} usable GPUs for {place.local_size} ranks; {remedy}"
        )
    check_gpu_order(seats)
    return "nccl"


def check_gpu_order(seats: list[Seat]) -> None:
    """TorchRec puts rank r's shards on GPU r modulo the number of ranks on the first machine."""
    all_places = places(seats)
    per_machine = all_places[0].local_size
    for rank, place in enumerate(all_places):
        if place.local_rank != rank % per_machine:
            raise UserError(
                f"rank {rank} has GPU {place.local_rank} of {seats[rank].host}, where TorchRec "
                f"expects GPU {rank % per_machine}; start the same number of ranks on each "
                "machine, and number them machine by machine"
            )


def check_one_command(seats: list[Seat]) -> None:
    """Tasks of srun that were meant as separate runs must not all train the first one's config."""
    first = seats[0].command or []
    for rank, seat in enumerate(seats):
        if (seat.command or []) != first:
            raise UserError(
                f"srun's tasks are the ranks of one run, but task 0 runs `{shlex.join(first)}` and "
                f"task {rank} `{shlex.join(seat.command or [])}`; for separate runs, give each "
                "--nproc, or unset SLURM_STEP_NUM_TASKS"
            )


def _launcher_places(seats: list[Seat]) -> bool:
    return all(seat.local_size for seat in seats)


def _ranks_by_host(seats: list[Seat]) -> dict[str, list[int]]:
    ranks = defaultdict(list)
    for rank, seat in enumerate(seats):
        ranks[seat.host].append(rank)
    return ranks
