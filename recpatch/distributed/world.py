"""Join the other ranks: the process group, the device and this rank's share of the cores."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import timedelta

import torch
import torch.distributed as dist

from recpatch.distributed.failures import Failures
from recpatch.errors import UserError

# Ranks wait on the control group while another reads a large file or writes a checkpoint.
_CONTROL_TIMEOUT = timedelta(hours=24)
OWN_LAUNCHER = "recpatch"


@dataclass(frozen=True)
class World:
    rank: int
    size: int
    local_size: int
    device: torch.device
    # A gloo group of all ranks, for everything but the model's own traffic.
    control: dist.ProcessGroup
    failures: Failures

    def threads(self) -> int:
        """OMP_NUM_THREADS if the user set it, or else an equal share of the cores."""
        chosen = os.environ.get("OMP_NUM_THREADS", "")
        bare_torchrun = os.environ.get("TORCHELASTIC_RUN_ID", OWN_LAUNCHER) != OWN_LAUNCHER
        # torchrun sets it to 1 by itself, whatever the machine.
        if chosen.isdecimal() and not (bare_torchrun and chosen == "1" and self.local_size > 1):
            return max(1, int(chosen))
        return share_of_cores(self.local_size)


def share_of_cores(ranks: int) -> int:
    return max(1, len(os.sched_getaffinity(0)) // ranks)


@contextmanager
def join_world() -> Iterator[World]:
    """Use the caller's process group, or torchrun's variables, or else be the only rank."""
    started_here = not dist.is_initialized()
    with patient_threads():
        if started_here:
            _start_process_group()
        control = dist.new_group(backend="gloo", timeout=_CONTROL_TIMEOUT)
    on_gpu = "nccl" in dist.get_backend_config()
    size = dist.get_world_size()
    try:
        yield World(
            rank=dist.get_rank(),
            size=size,
            local_size=int(os.environ.get("LOCAL_WORLD_SIZE", size)),
            device=torch.device("cuda", torch.cuda.current_device())
            if on_gpu
            else torch.device("cpu"),
            control=control,
            failures=Failures(control),
        )
    finally:
        dist.destroy_process_group(None if started_here else control)


@contextmanager
def patient_threads() -> Iterator[None]:
    """Threads started here wait for a core when they wake, instead of taking one.

    Gloo's network thread otherwise interrupts the very thread whose lock it then spins on, which
    costs a collective a whole time slice when every core has a rank.
    """
    changed = False
    with suppress(OSError):  # Some sandboxes forbid it, and it is only for speed.
        if os.sched_getscheduler(0) == os.SCHED_OTHER:
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
            changed = True
    try:
        yield
    finally:
        if changed:
            os.sched_setscheduler(0, os.SCHED_OTHER, os.sched_param(0))


def _start_process_group() -> None:
    gpus, local_size = torch.cuda.device_count(), int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    # NCCL cannot put two ranks on one GPU.
    use_gpus = torch.cuda.is_available() and local_size <= gpus
    if (
        torch.cuda.is_available()
        and not use_gpus
        and int(os.environ.get("WORLD_SIZE", 1)) > local_size
    ):
        raise UserError(f"this machine has {gpus} GPUs for {local_size} ranks")
    if use_gpus:
        torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)))
    backend = "nccl" if use_gpus else "gloo"
    if "RANK" in os.environ and "MASTER_ADDR" in os.environ:
        dist.init_process_group(backend)
    else:
        dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
