"""Set this process up for a sharded model, and afterwards put it back."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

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
        with quiet_libraries(world.rank), opted_in(_OPT_IN_PATCHES), torch.random.fork_rng(gpus):
            yield
    finally:
        torch.set_num_threads(previous_threads)
