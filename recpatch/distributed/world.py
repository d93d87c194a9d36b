"""Join the other ranks: the process group, the device and this rank's share of the cores."""

import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import timedelta

import torch
import torch.distributed as dist

from recpatch.distributed.failures import Failures
from recpatch.distributed.rendezvous import fresh_store
from recpatch.distributed.strings import broadcast_string
from recpatch.distributed.watchdog import Watchdog
from recpatch.errors import UserError

# Ranks wait on the control group while another reads a large file or writes a checkpoint.
_CONTROL_TIMEOUT = timedelta(hours=24)
# NCCL's, which must not end a run before the watchdog would.
_SHORTEST_OWN_TIMEOUT_S = 600
OWN_LAUNCHER = "recpatch"
_latest_groups: list[object] = []


@dataclass(frozen=True)
class World:
    rank: int
    size: int
    local_size: int
    device: torch.device
    # A gloo group of all ranks, for everything but the model's own traffic.
    control: dist.ProcessGroup
    failures: Failures
    watchdog: Watchdog

    def threads(self) -> int:
        """OMP_NUM_THREADS if the user set it, or else an equal share of the cores."""
        chosen = os.environ.get("OMP_NUM_THREADS", "")
        bare_torchrun = os.environ.get("TORCHELASTIC_RUN_ID", OWN_LAUNCHER) != OWN_LAUNCHER
        # torchrun sets it to 1 by itself, whatever the machine.
        if chosen.isdecimal() and not (bare_torchrun and chosen == "1" and self.local_size > 1):
            return max(1, int(chosen))
        return share_of_cores(self.local_size)

    @contextmanager
    def timeout(self, seconds: float, setting: str) -> Iterator[None]:
        """End the process if nothing ticks for so long."""
        if seconds + 60 > _SHORTEST_OWN_TIMEOUT_S:
            change = getattr(dist, "set_timeout", None) or dist.distributed_c10d._set_pg_timeout
            change(timedelta(seconds=seconds + 60))
        with self.watchdog.limit(seconds, setting):
            yield


def share_of_cores(ranks: int) -> int:
    return max(1, len(os.sched_getaffinity(0)) // ranks)


@contextmanager
def join_world() -> Iterator[World]:
    """Use the caller's process group, or torchrun's variables, or else be the only rank."""
    started_here = not dist.is_initialized()
    with batch_scheduling():
        if started_here:
            _start_process_group()
        control = dist.new_group(backend="gloo", timeout=_CONTROL_TIMEOUT)
    # Freeing a gloo group right after its last collective can deadlock on the GIL in older torch.
    _latest_groups[:] = [control, dist.group.WORLD]
    size, device = dist.get_world_size(), _own_device()
    local_size = int(os.environ.get("LOCAL_WORLD_SIZE", size))
    prefix = broadcast_string(f"recpatch/{uuid.uuid4().hex}", group=control)
    store = dist.PrefixStore(prefix, dist.distributed_c10d._get_default_store())
    rank, failures = dist.get_rank(), Failures(control, store)
    watchdog = Watchdog(failures, store, rank, size)
    try:
        yield World(rank, size, local_size, device, control, failures, watchdog)
    except BaseException as error:
        cause = failures.first_cause(error) if isinstance(error, Exception) else error
        if started_here and device.type == "cuda":
            # An orderly shutdown of NCCL would wait for collectives that will never finish.
            dist.distributed_c10d._abort_process_group()
        if cause is error:
            raise
        raise cause from error
    finally:
        watchdog.close()
        if dist.is_initialized():
            dist.destroy_process_group(None if started_here else control)


@contextmanager
def batch_scheduling() -> Iterator[None]:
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


def device_type_for(local_ranks: int) -> str:
    """NCCL cannot put two ranks on one GPU."""
    return (
        "cuda" if torch.cuda.is_available() and local_ranks <= torch.cuda.device_count() else "cpu"
    )


def _start_process_group() -> None:
    local_size = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    on_gpus = device_type_for(local_size) == "cuda"
    spans_machines = int(os.environ.get("WORLD_SIZE", 1)) > local_size
    if torch.cuda.is_available() and not on_gpus and spans_machines:
        raise UserError(f"this machine has {torch.cuda.device_count()} GPUs for {local_size} ranks")
    store, rank, size = fresh_store()
    dist.init_process_group("nccl" if on_gpus else "gloo", store=store, rank=rank, world_size=size)


def _own_device() -> torch.device:
    if "nccl" not in dist.get_backend_config():
        return torch.device("cpu")
    # A caller who has not chosen a GPU would have all ranks on the first.
    if torch.cuda.current_device() == 0:
        torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)) % torch.cuda.device_count())
    return torch.device("cuda", torch.cuda.current_device())
