"""What each rank has around it, which all tell each other before there is a process group."""

import json
import os
import socket
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import NamedTuple

import torch
import torch.distributed as dist

from recpatch.distributed.launchers import slurm_task
from recpatch.distributed.network import first_line, gloo_problem
from recpatch.errors import UserError
from recpatch.install.builds import fbgemm_build
from recpatch.install.gpu_problems import gpu_problems
from recpatch.install.machine import this_machine

_LEAVING_TIMEOUT = timedelta(seconds=30)


class Seat(NamedTuple):
    """One rank's surroundings.

    Attributes:
        host: The machine's name.
        gpus: The ids of the GPUs that the rank sees and can train on.
        cores: A bit for each core that it may run on.
        local_rank: LOCAL_RANK, if the launcher has set it.
        local_size: LOCAL_WORLD_SIZE, likewise.
        command: Its command line, if srun has started it.
        problem: Why it cannot take part, if it cannot.
    """

    host: str
    gpus: list[str]
    cores: int = 1
    local_rank: int | None = None
    local_size: int | None = None
    command: list[str] | None = None
    problem: str | None = None


@contextmanager
def exchanging_seats(
    store: dist.Store, rank: int, size: int, timeout: timedelta
) -> Iterator[list[Seat]]:
    """Wait for all ranks, and yield their seats. The block must raise on all of them or on none."""
    keys = [str(other) for other in range(size)]
    store.set(keys[rank], json.dumps(_own_seat(size)))
    store.wait(keys, timeout)
    seats = [Seat(*json.loads(text)) for text in store.multi_get(keys)]
    try:
        for seat in seats:
            if seat.problem:
                raise UserError(seat.problem)
        yield seats
    except UserError:
        # Rank 0 may host the store, so it stays until the others have read what is wrong.
        with suppress(RuntimeError):
            store.set(f"left/{rank}", "")
            store.wait([f"left/{key}" for key in keys], _LEAVING_TIMEOUT)
        raise


def usable_gpus() -> int:
    """Return the number of GPUs that both torch and FBGEMM can use."""
    if not torch.cuda.is_available() or fbgemm_build() == "cpu":
        return 0
    return torch.cuda.device_count()


def why_gpus_go_unused() -> str | None:
    """Explain why ranks run on the CPU, or return None if this process sees no GPU."""
    # torch cannot tell: its CPU build sees no GPU, and neither does one too new for the driver.
    if problems := gpu_problems(this_machine()):
        return f"{problems[0]}; run `recpatch doctor`"
    if gpus := torch.cuda.device_count():
        return f"they need NCCL, and each rank needs its own of the {gpus}"
    return None


def _own_seat(size: int) -> Seat:
    host, gpus = socket.gethostname(), []
    problem = _network_problem() if size > 1 else None
    try:
        gpus = [str(torch.cuda.get_device_properties(gpu).uuid) for gpu in range(usable_gpus())]
    except RuntimeError as error:
        problem = f"CUDA fails on {host} ({first_line(error)}); run `recpatch doctor`"
    return Seat(
        host,
        gpus,
        sum(1 << core for core in os.sched_getaffinity(0)),
        _number("LOCAL_RANK"),
        _number("LOCAL_WORLD_SIZE"),
        sys.argv if slurm_task() else None,
        problem,
    )


def _number(variable: str) -> int | None:
    return int(os.environ[variable]) if os.environ.get(variable) else None


def _network_problem() -> str | None:
    """Try gloo alone. In a group, the others would wait for the address of a rank that fails."""
    if "GLOO_SOCKET_IFNAME" not in os.environ:  # Gloo then always finds an address.
        return None
    try:
        dist.ProcessGroupGloo(dist.HashStore(), 0, 1, _LEAVING_TIMEOUT)
    except RuntimeError as error:
        return gloo_problem(error)
    return None
