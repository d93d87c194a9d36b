"""Set up this process as a rank: its process groups, its device and its share of the cores."""

import atexit
import os
import time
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

# The value of TORCHELASTIC_RUN_ID in ranks that recpatch's own launcher has started.
OWN_LAUNCHER = "recpatch"

# Ranks wait on the control group while another reads a large file or writes a checkpoint.
_CONTROL_TIMEOUT = timedelta(hours=24)
# NCCL's default timeout, which is the shortest among the backends.
_BACKEND_TIMEOUT_S = 600
# The watchdog must time out before the backend does, because it names the rank that is stuck.
_BACKEND_TIMEOUT_MARGIN_S = 60

# In older torch, freeing a gloo group right after its last collective can deadlock on the GIL.
_groups_kept_alive: list[object] = []
# Gloo's threads need the GIL to let go of the last collective's tensors. If one asks for it while
# Python shuts down, the process aborts.
_PAUSE_AT_EXIT_S = 0.2


@dataclass(frozen=True)
class World:
    """All ranks of a run, as this rank sees them.

    Attributes:
        rank: This process's global rank.
        size: The number of ranks.
        local_size: The number of ranks on this machine.
        device: The device that this rank computes on.
        control: A gloo group of all ranks, for all traffic except the model's.
        failures: Shares errors between the ranks.
        watchdog: Ends this process if it is stuck.
    """

    rank: int
    size: int
    local_size: int
    device: torch.device
    control: dist.ProcessGroup
    failures: Failures
    watchdog: Watchdog

    def threads(self) -> int:
        """Return OMP_NUM_THREADS if the user set it, or else an equal share of the cores."""
        requested = os.environ.get("OMP_NUM_THREADS", "")
        under_torchrun = os.environ.get("TORCHELASTIC_RUN_ID", OWN_LAUNCHER) != OWN_LAUNCHER
        # torchrun sets the variable to 1 whenever it starts several ranks on a machine.
        is_torchrun_default = under_torchrun and requested == "1" and self.local_size > 1
        if requested.isdecimal() and not is_torchrun_default:
            return max(1, int(requested))
        return share_of_cores(self.local_size)

    @contextmanager
    def timeout(self, seconds: float, config_key: str) -> Iterator[None]:
        """Within the block, end the process if `seconds` pass without a `watchdog.tick()`.

        The error message names `config_key` as the setting that changes the limit.
        """
        backend_timeout_s = seconds + _BACKEND_TIMEOUT_MARGIN_S
        if backend_timeout_s > _BACKEND_TIMEOUT_S:
            _set_backend_timeout(timedelta(seconds=backend_timeout_s))
        with self.watchdog.limit(seconds, config_key):
            yield


@contextmanager
def join_world() -> Iterator[World]:
    """Join the other ranks for the duration of the block. Every rank must call this.

    The caller's process group is used if there is one. Otherwise one is created from torchrun's
    environment variables, or for this process alone, and destroyed afterwards. If the block
    raises after another rank has failed, that rank's error is raised instead.

    Raises:
        UserError: If the run spans machines, and this one has fewer GPUs than ranks.
    """
    owns_process_group = not dist.is_initialized()
    with batch_scheduling():
        if owns_process_group:
            _init_process_group()
        control = dist.new_group(backend="gloo", timeout=_CONTROL_TIMEOUT)
    _groups_kept_alive[:] = [control, dist.group.WORLD]
    atexit.unregister(_pause_for_gloo_threads)
    atexit.register(_pause_for_gloo_threads)
    world = _create_world(control)
    try:
        yield world
    except BaseException as error:
        cause = world.failures.first_cause(error) if isinstance(error, Exception) else error
        if owns_process_group and world.device.type == "cuda":
            # An orderly shutdown of NCCL would wait for collectives that will never finish.
            dist.distributed_c10d._abort_process_group()
        if cause is error:
            raise
        raise cause from error
    finally:
        world.watchdog.close()
        if dist.is_initialized():
            dist.destroy_process_group(None if owns_process_group else control)


def _pause_for_gloo_threads() -> None:
    time.sleep(_PAUSE_AT_EXIT_S)


@contextmanager
def batch_scheduling() -> Iterator[None]:
    """Start threads under SCHED_BATCH, so that they do not preempt others when they wake.

    Gloo's network thread otherwise preempts the thread whose lock it then spins on. When every
    core runs a rank, that costs each collective a whole time slice.
    """
    policy_changed = False
    with suppress(OSError):  # Some sandboxes forbid the call, and it is only for speed.
        if os.sched_getscheduler(0) == os.SCHED_OTHER:
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
            policy_changed = True
    try:
        yield
    finally:
        if policy_changed:
            os.sched_setscheduler(0, os.SCHED_OTHER, os.sched_param(0))


def share_of_cores(local_ranks: int) -> int:
    """Return the number of cores for each of `local_ranks` ranks on this machine."""
    return max(1, len(os.sched_getaffinity(0)) // local_ranks)


def device_type_for(local_ranks: int) -> str:
    """Return "cuda" if each rank on this machine can have its own GPU, as NCCL requires."""
    if torch.cuda.is_available() and local_ranks <= torch.cuda.device_count():
        return "cuda"
    return "cpu"


def _init_process_group() -> None:
    local_size = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    use_gpus = device_type_for(local_size) == "cuda"
    spans_machines = int(os.environ.get("WORLD_SIZE", 1)) > local_size
    # This machine cannot fall back to gloo, since the others may have chosen NCCL.
    if torch.cuda.is_available() and not use_gpus and spans_machines:
        raise UserError(
            f"this machine has {torch.cuda.device_count()} GPUs for {local_size} ranks; "
            "start at most one rank for each GPU"
        )
    store, rank, world_size = fresh_store()
    backend = "nccl" if use_gpus else "gloo"
    dist.init_process_group(backend, store=store, rank=rank, world_size=world_size)


def _create_world(control: dist.ProcessGroup) -> World:
    rank = dist.get_rank()
    size = dist.get_world_size()
    local_size = int(os.environ.get("LOCAL_WORLD_SIZE", size))
    device = _select_device()
    # The caller's store may outlive this run, so the run's keys get a prefix of their own.
    prefix = broadcast_string(f"recpatch/{uuid.uuid4().hex}", group=control)
    store = dist.PrefixStore(prefix, dist.distributed_c10d._get_default_store())
    failures = Failures(control, store)
    watchdog = Watchdog(failures, store, rank, size)
    return World(rank, size, local_size, device, control, failures, watchdog)


def _select_device() -> torch.device:
    if "nccl" not in dist.get_backend_config():
        return torch.device("cpu")
    # If the caller has not chosen a GPU, all ranks would share the first.
    if torch.cuda.current_device() == 0:
        local_rank = int(os.environ.get("LOCAL_RANK", 0))
        torch.cuda.set_device(local_rank % torch.cuda.device_count())
    return torch.device("cuda", torch.cuda.current_device())


def _set_backend_timeout(timeout: timedelta) -> None:
    # Older releases of torch have only the private function.
    set_timeout = getattr(dist, "set_timeout", None) or dist.distributed_c10d._set_pg_timeout
    set_timeout(timeout)
