"""`train.profile`: a PyTorch profiler trace of a few steps, for each rank."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from torch import profiler

from recpatch.config.root import Config
from recpatch.distributed.world import World
from recpatch.utils.atomic_io import writing_to

_WARMUP_STEPS = 5
_TRACED_STEPS = 10


@contextmanager
def profiled(config: Config, world: World, steps_left: int) -> Iterator[Callable[[], None]]:
    """Yield a function to call after each step."""
    if not (config.train.profile and steps_left):
        yield lambda: None
        return
    folder = Path(config.output_dir, "profile")

    def save(finished: Any) -> None:
        with writing_to(folder):
            folder.mkdir(exist_ok=True)
            finished.export_chrome_trace(str(folder / f"rank-{world.rank}.json"))

    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # It would announce each of its stages.
    warmup = min(_WARMUP_STEPS, steps_left - 1)
    traced = min(_TRACED_STEPS, steps_left - warmup)
    schedule = profiler.schedule(wait=0, warmup=warmup, active=traced, repeat=1)
    with profiler.profile(schedule=schedule, on_trace_ready=save) as running:
        yield running.step
