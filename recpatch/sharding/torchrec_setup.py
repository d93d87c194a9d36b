"""Set this process up for a sharded model, and afterwards put it back."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
import torch.utils.deterministic

from recpatch.config.root import Config
from recpatch.distributed.world import World
from recpatch.install.require import require
from recpatch.patches.internal import opted_in
from recpatch.sharding.library_logs import quiet_libraries

# Not id_range_check, which costs a collective a step: the encoder has checked every id.
_OPT_IN_PATCHES = ("data_parallel_optimizer",)


@contextmanager
def torchrec_session(world: World, config: Config) -> Iterator[None]:
    """Within the block, set the threads, quiet the libraries and apply the trainer's patches.

    The caller's random state is restored afterwards. Every rank must enter the block.
    """
    with world.failures.fail_together():
        require("torchrec")
    gpus = [world.device] if world.device.type == "cuda" else []
    previous_threads = torch.get_num_threads()
    torch.set_num_threads(config.train.threads or world.threads())
    try:
        with (
            quiet_libraries(world.rank),
            opted_in(_OPT_IN_PATCHES),
            torch.random.fork_rng(gpus),
            _deterministic_kernels() if config.train.deterministic else nullcontext(),
        ):
            yield
    finally:
        torch.set_num_threads(previous_threads)


@contextmanager
def _deterministic_kernels() -> Iterator[None]:
    """FBGEMM reads torch's switch too.

    Without it, FBGEMM's CUDA kernels sum the gradients of an id that a batch has over 1,024 times
    with atomics, in any order. With `warn_only`, torch's attention would keep its own atomics.
    """
    was_on = torch.are_deterministic_algorithms_enabled()
    warned_only = torch.is_deterministic_algorithms_warn_only_enabled()
    options: Any = torch.utils.deterministic
    filled = options.fill_uninitialized_memory
    torch.use_deterministic_algorithms(True)
    options.fill_uninitialized_memory = False  # It would cost a pass over every new tensor.
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(was_on, warn_only=warned_only)
        options.fill_uninitialized_memory = filled
