"""Running totals of training, which cost a step no collective and no wait for the device."""

import resource
import socket
import time
from typing import Any

import torch

from recpatch.distributed.collectives import sum_over_ranks
from recpatch.distributed.strings import all_gather_json
from recpatch.distributed.world import World
from recpatch.tasks.objective import StepResult


class Meter:
    def __init__(self, world: World) -> None:
        self._world = world
        self._loss_sum = torch.zeros((), dtype=torch.float64, device=world.device)
        self._recent_rows, self._recent_seconds = 0, 0.0
        self._own_rows, self._seconds, self._data_wait_s = 0, 0.0, 0.0
        self.resume()

    def state(self) -> dict[str, Any]:
        """Collective."""
        own = [float(self._loss_sum), self._own_rows, self._seconds, self._data_wait_s]
        everyones = all_gather_json(own, self._world.control)
        return {"ranks": everyones, "recent": [self._recent_rows, self._recent_seconds]}

    def restore(self, state: dict[str, Any]) -> None:
        """On another number of ranks, each one's totals start again."""
        self._recent_rows, self._recent_seconds = state["recent"]
        if len(state["ranks"]) == self._world.size:
            loss, self._own_rows, self._seconds, self._data_wait_s = state["ranks"][
                self._world.rank
            ]
        else:
            loss = sum(of_rank[0] for of_rank in state["ranks"]) * (self._world.rank == 0)
        self._loss_sum.fill_(loss)

    def resume(self) -> None:
        """Leave out the time since the last step, as when it went into an evaluation."""
        self._clock = time.perf_counter()

    def add(self, result: StepResult, data_wait_s: float) -> None:
        self._data_wait_s += data_wait_s
        before, self._clock = self._clock, time.perf_counter()
        self._seconds += self._clock - before
        self._recent_seconds += self._clock - before
        self._loss_sum += result.loss_sum
        self._recent_rows += result.batch.global_rows
        self._own_rows += result.batch.real_rows

    def take(self) -> dict[str, float]:
        """Collective: the mean loss and the speed over all ranks since the last call."""
        loss = float(sum_over_ranks(self._loss_sum, self._world.control)) / self._recent_rows
        speed = self._recent_rows / self._recent_seconds
        self._loss_sum.zero_()
        self._recent_rows, self._recent_seconds = 0, 0.0
        return {"loss": loss, "rows_per_s": round(speed, 1)}

    def ranks(self) -> list[dict[str, Any]]:
        """Collective: what each rank did."""
        report = {
            "rank": self._world.rank,
            "host": socket.gethostname(),
            "rows": self._own_rows,
            "rows_per_s": round(self._own_rows / (self._seconds or 1), 1),
            "data_wait_s": round(self._data_wait_s, 3),
            "peak_memory_mb": round(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024),
        }
        if self._world.device.type == "cuda":
            report["peak_gpu_memory_mb"] = round(torch.cuda.max_memory_allocated() / 2**20)
        return all_gather_json(report, self._world.control)
