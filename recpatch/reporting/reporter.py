"""Send each record of a run to its folder, the console and the user's function."""

import copy
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from recpatch.config.schema.root import Config
from recpatch.data.prepare.dataset import Dataset
from recpatch.distributed.world import World
from recpatch.reporting.console import Console
from recpatch.reporting.html_report import write_report
from recpatch.runs import run_folder
from recpatch.runs.metrics_log import MetricsLog, Record
from recpatch.runs.progress import Progress
from recpatch.utils.atomic_io import writing_to

OnLog = Callable[[Record], object]


class Reporter:
    """Every rank calls it and the first one writes. If that fails, all ranks raise."""

    def __init__(
        self,
        config: Config,
        dataset: Dataset,
        world: World,
        start: Progress,
        total_steps: int,
        on_log: OnLog | None,
    ) -> None:
        self._world, self._on_log, self._folder = world, on_log, Path(config.output_dir)
        self._started = time.perf_counter() - start.elapsed_s
        self._outputs: tuple[MetricsLog, Console] | None = None
        with world.failures.fail_together(), writing_to(self._folder):
            if world.rank == 0:
                run_folder.begin(config, dataset)
                self._outputs = (
                    MetricsLog(self._folder, start.includes),
                    Console(start.step, total_steps),
                )

    @property
    def elapsed_s(self) -> float:
        return round(time.perf_counter() - self._started, 4)

    def say(self, text: str) -> None:
        if self._outputs:
            self._outputs[1].say(text)

    def advance(self) -> None:
        if self._outputs:
            self._outputs[1].advance()

    def log(self, step: int, split: str, values: dict[str, Any]) -> Record:
        record = {"step": step, "split": split, "elapsed_s": self.elapsed_s, **values}
        with self._world.failures.fail_together():
            if self._outputs:
                with writing_to(self._folder):
                    self._outputs[0].add(record)
                self._outputs[1].show(record)
                if self._on_log:
                    self._on_log(copy.deepcopy(record))
        return record

    def fsync(self) -> None:
        with self._world.failures.fail_together(), writing_to(self._folder):
            if self._outputs:
                self._outputs[0].fsync()

    def finish(self, result: dict[str, Any]) -> None:
        with self._world.failures.fail_together(), writing_to(self._folder):
            if self._outputs:
                write_report(self._folder, run_folder.finite(result))
                run_folder.finish(self._folder, result)

    def close(self) -> None:
        for output in self._outputs or ():
            output.close()
