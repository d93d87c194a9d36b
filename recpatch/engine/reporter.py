"""Send each record of a run to its folder, the console and the user's function."""

import copy
import time
from collections.abc import Callable
from typing import Any

from recpatch.config.schema import Config
from recpatch.data.cache import data_key
from recpatch.distributed.world import World
from recpatch.engine.console import Console
from recpatch.engine.run_folder import RunFolder

OnLog = Callable[[dict[str, Any]], object]


class Reporter:
    """Every rank calls it and the first one writes. If that fails, all ranks raise."""

    def __init__(
        self, config: Config, world: World, total_steps: int, on_log: OnLog | None
    ) -> None:
        self._world, self._on_log, self._started = world, on_log, time.perf_counter()
        self._outputs: tuple[RunFolder, Console] | None = None
        with world.failures.shared():
            if world.rank == 0:
                self._outputs = RunFolder(config, data_key(config)), Console(total_steps)

    def say(self, text: str) -> None:
        if self._outputs:
            self._outputs[1].say(text)

    def advance(self) -> None:
        if self._outputs:
            self._outputs[1].advance()

    def log(self, step: int, split: str, values: dict[str, Any]) -> dict[str, Any]:
        elapsed = round(time.perf_counter() - self._started, 4)
        record = {"step": step, "split": split, "elapsed_s": elapsed, **values}
        with self._world.failures.shared():
            if self._outputs:
                self._outputs[0].log(record)
                self._outputs[1].show(record)
                if self._on_log:
                    self._on_log(copy.deepcopy(record))
        return record

    def finish(self, result: dict[str, Any]) -> None:
        with self._world.failures.shared():
            if self._outputs:
                self._outputs[0].finish(result)

    def close(self) -> None:
        for output in self._outputs or ():
            output.close()
