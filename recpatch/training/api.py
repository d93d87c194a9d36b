"""Where training and verifying a config start, on every rank of the world.

The rest of the engine is imported late, since TorchRec takes seconds to load and a mistake in the
config or the data should not wait for it.
"""

import json
import os
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from recpatch import patches
from recpatch.config.loader import ConfigSource, load_config
from recpatch.config.schema.root import Config
from recpatch.data.features.encoder_warm_start import EncoderWarmStart
from recpatch.data.io.source import DataSource
from recpatch.data.prepare.dataset import Dataset, data_key, prepare_dataset
from recpatch.diagnostics.preflight import check_setup
from recpatch.distributed.strings import all_gather_json, broadcast_string
from recpatch.distributed.world import World, join_world
from recpatch.reporting.console import summarize
from recpatch.runs.checkpoint_manager import CheckpointManager
from recpatch.runs.run_folder import locked, result_of_the_same_run
from recpatch.sharding.torchrec_setup import torchrec_session
from recpatch.training.resume import check_resumable, existing_result
from recpatch.training.warm_start import WarmStart
from recpatch.utils.formatting import printable, slow_progress

if TYPE_CHECKING:
    from recpatch.verification.report import Verification

# Importing TorchRec and building the tables take longer than any step.
_LEAST_START_UP_TIMEOUT_S = 300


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
    patience = max(config.train.timeout_s, _LEAST_START_UP_TIMEOUT_S)
    with locked(config, world), world.timeout(patience, "train.timeout_s"):
        result = _train_or_resume(world, config, on_log)
    if world.rank == 0:
        print(summarize(result, config.output_dir), flush=True)
    return result


def _train_or_resume(
    world: World, config: Config, on_log: Callable[[dict[str, Any]], object] | None
) -> dict[str, Any]:
    key = _from_rank(0, world, lambda: data_key(config))
    result = _from_rank(0, world, lambda: result_of_the_same_run(config, key))
    if result is None:
        saved = CheckpointManager(Path(config.output_dir), world).newest()
        _from_rank(0, world, lambda: check_resumable(config, saved))
        start = saved or (WarmStart(config, world) if config.train.warm_start else None)
        dataset = _shared_dataset(world, config, key, start.inheritance if start else None)
        result = saved and _from_rank(0, world, lambda: existing_result(config, dataset, saved))
    if result is None:
        with torchrec_session(world, config):
            from recpatch.training.trainer import Trainer

            return Trainer(config, dataset, world, start, on_log).run()
    if world.rank == 0:
        print("This run has finished already. Ask for more steps, or set a new output_dir.")
    return result


def verify_in(
    world: World, source: ConfigSource, overrides: Iterable[str], steps: int, stock: bool
) -> "Verification":
    config = _shared_config(world, source, overrides)
    dataset = _shared_dataset(world, config, _from_rank(0, world, lambda: data_key(config)))
    with torchrec_session(world, config):
        from recpatch.diagnostics.verify_config import verify_config

        if stock:
            patches.revert()
        return verify_config(config, dataset, world, steps)


def _shared_config(world: World, source: ConfigSource, overrides: Iterable[str]) -> Config:
    """The first rank that has the file reads it. torchrun may give rank 0 to any machine."""

    def read() -> str:
        return DataSource(load_config(source, overrides)).completed_config().to_json()

    has_it = all_gather_json(isinstance(source, Mapping) or os.path.exists(source), world.control)
    config = Config.from_json(_from_rank(has_it.index(any(has_it)), world, read))
    with world.failures.fail_together():
        check_setup(config, world.device.type)
    return config


def _shared_dataset(
    world: World, config: Config, key: str, inheritance: EncoderWarmStart | None = None
) -> Dataset:
    show = slow_progress()

    def heartbeat(status: str) -> None:
        world.failures.check()
        world.watchdog.tick()
        if world.rank == 0:
            show(status)

    with world.failures.fail_together():
        for file in DataSource(config).first_files() if world.rank == 0 else ():
            print(printable(f"{file.name}: {file.describe()}"), flush=True)
        dataset = prepare_dataset(config, heartbeat, inheritance, key)
    for line in dataset.report.lines() if world.rank == 0 else ():
        print(printable(line), flush=True)
    return dataset


def _from_rank(rank: int, world: World, make: Callable[[], Any]) -> Any:
    with world.failures.fail_together():
        text = json.dumps(make()) if world.rank == rank else None
    return json.loads(broadcast_string(text, rank, world.control))
