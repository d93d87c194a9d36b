"""Where the engine's jobs start, on every rank of the world.

The rest of the engine is imported late, since TorchRec takes seconds to load and a mistake in the
config or the data should not wait for it.
"""

import json
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import torch

from recpatch import patches
from recpatch.config.loading import ConfigSource, load_config
from recpatch.config.schema import Config
from recpatch.data.cache import Dataset, data_key, prepare_dataset
from recpatch.data.reading.source import Source
from recpatch.distributed.strings import broadcast_string
from recpatch.distributed.world import World, join_world
from recpatch.engine.console import summarize
from recpatch.engine.preflight import check_setup
from recpatch.engine.quiet import quiet_libraries
from recpatch.engine.run_folder import finished_result
from recpatch.install.requiring import require
from recpatch.patches._registry import opted_in
from recpatch.text import printable, slow_progress

if TYPE_CHECKING:
    from recpatch.distributed.verification.report import Verification

_OPT_IN_PATCHES = (
    "data_parallel_optimizer",
    "id_range_check",
    "zch_even_routing",
    "zch_unknown_ids",
)


def train(
    config: ConfigSource,
    overrides: Iterable[str] = (),
    *,
    on_log: Callable[[dict[str, Any]], object] | None = None,
) -> dict[str, Any]:
    """Train, and return what `result.json` holds. Under torchrun, call it on every rank.

    `config` is a YAML file or a dict, and `overrides` look like "train.epochs=3"; the first rank's
    are used. On that rank `on_log` gets each record of `metrics.jsonl`. A mistake in the config or
    the data raises `recpatch.UserError` on every rank.
    """
    with join_world() as world:
        return train_in(world, config, overrides, on_log)


def train_in(
    world: World,
    source: ConfigSource,
    overrides: Iterable[str],
    on_log: Callable[[dict[str, Any]], object] | None = None,
) -> dict[str, Any]:
    config = _shared_config(world, source, overrides)
    earlier = _from_first_rank(world, lambda: json.dumps(finished_result(config, data_key(config))))
    result = json.loads(earlier)
    if result is None:
        dataset = _shared_dataset(world, config)
        with _torchrec_ready(world, config):
            from recpatch.engine.trainer import Trainer

            result = Trainer(config, dataset, world, on_log).run()
    elif world.rank == 0:
        print("This run has finished already. To train afresh, set a new output_dir.")
    if world.rank == 0:
        print(summarize(result, config.output_dir), flush=True)
    return result


def verify_in(
    world: World, source: ConfigSource, overrides: Iterable[str], steps: int, stock: bool
) -> "Verification":
    config = _shared_config(world, source, overrides)
    dataset = _shared_dataset(world, config)
    with _torchrec_ready(world, config):
        from recpatch.engine.verification import verify_config

        if stock:
            patches.revert()
        return verify_config(config, dataset, world, steps)


def _shared_config(world: World, source: ConfigSource, overrides: Iterable[str]) -> Config:
    """The first rank reads and validates it, so the others need not have the file."""

    def read() -> str:
        return Source(load_config(source, overrides)).completed_config().to_json()

    config = Config.from_json(_from_first_rank(world, read))
    with world.failures.shared():
        check_setup(config, world.device.type)
    return config


def _shared_dataset(world: World, config: Config) -> Dataset:
    show = slow_progress()

    def heartbeat(status: str) -> None:
        world.failures.check()
        if world.rank == 0:
            show(status)

    with world.failures.shared():
        for file in Source(config).first_files() if world.rank == 0 else ():
            print(printable(f"{file.name}: {file.describe()}"), flush=True)
        dataset = prepare_dataset(config, heartbeat)
    for line in dataset.report.lines() if world.rank == 0 else ():
        print(printable(line), flush=True)
    return dataset


def _from_first_rank(world: World, make: Callable[[], str]) -> str:
    with world.failures.shared():
        text = make() if world.rank == 0 else None
    return broadcast_string(text, group=world.control)


@contextmanager
def _torchrec_ready(world: World, config: Config) -> Iterator[None]:
    with world.failures.shared():
        require("torchrec")
    threads = torch.get_num_threads()
    torch.set_num_threads(config.train.threads or world.threads())
    try:
        own_generators = torch.random.fork_rng(
            [world.device] if world.device.type == "cuda" else []
        )
        with quiet_libraries(world.rank), opted_in(_OPT_IN_PATCHES), own_generators:
            yield
    finally:
        torch.set_num_threads(threads)
