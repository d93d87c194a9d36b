"""`recpatch.train`: from a config to a finished run, on every rank of the world."""

import json
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from recpatch.config.loading import ConfigSource, load_config
from recpatch.config.schema import Config
from recpatch.distributed.strings import broadcast_string
from recpatch.distributed.world import World, join_world
from recpatch.engine.quiet import quiet_libraries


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
    config = shared_config(world, source, overrides)
    with quiet_libraries(world.rank), _threads(config.train.threads or world.threads()):
        # Only now, since TorchRec takes seconds to import and a mistake should not wait for it.
        from recpatch.data.cache import prepare_dataset
        from recpatch.engine.console import summarize
        from recpatch.engine.run_folder import finished_result

        result = json.loads(_from_first_rank(world, lambda: json.dumps(finished_result(config))))
        if result is None:
            with world.failures.shared():
                dataset = prepare_dataset(config, world.failures.check)

            from recpatch.engine.sharded import OPT_IN_PATCHES
            from recpatch.engine.trainer import Trainer
            from recpatch.patches._registry import opted_in

            with opted_in(OPT_IN_PATCHES):
                result = Trainer(config, dataset, world, on_log).run()
        elif world.rank == 0:
            print("This run has finished already. To train afresh, set a new output_dir.")
    if world.rank == 0:
        print(summarize(result, config.output_dir), flush=True)
    return result


def shared_config(world: World, source: ConfigSource, overrides: Iterable[str]) -> Config:
    """The first rank reads and validates it, so the others need not have the file."""

    def read() -> str:
        return load_config(source, overrides).model_dump_json(exclude_none=True)

    return Config.model_validate(json.loads(_from_first_rank(world, read)))


def _from_first_rank(world: World, make: Callable[[], str]) -> str:
    with world.failures.shared():
        text = make() if world.rank == 0 else None
    return broadcast_string(text, group=world.control)


@contextmanager
def _threads(count: int) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)
