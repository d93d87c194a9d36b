"""`train.schedule`: the learning rates as a function of the step."""

import math
from typing import Any

from recpatch.config.schema.training import Schedule


class LearningRateSchedule:
    """Scales the rates that the parameter groups have when it is constructed."""

    def __init__(
        self, schedule: Schedule, total_steps: int, param_groups: list[dict[str, Any]]
    ) -> None:
        self._schedule = schedule
        self._total_steps = total_steps
        self._base_rates = [(group, group["lr"]) for group in param_groups]

    def apply(self, step: int, plateau_cuts: int) -> None:
        """Set the rates for a step, which counts from 0."""
        factor = schedule_factor(self._schedule, step, self._total_steps)
        factor *= max((self._schedule.factor or 0.1) ** plateau_cuts, self._schedule.final_factor)
        for group, base_rate in self._base_rates:
            group["lr"] = base_rate * factor


def schedule_factor(schedule: Schedule, step: int, total_steps: int) -> float:
    """No step has a factor of 0, neither the first of the warm-up nor the last of the decay."""
    if step < schedule.warmup_steps:
        return (step + 1) / schedule.warmup_steps
    progress = (step - schedule.warmup_steps) / max(1, total_steps - schedule.warmup_steps)
    decays = {"linear": 1 - progress, "cosine": (1 + math.cos(math.pi * progress)) / 2}
    return schedule.final_factor + (1 - schedule.final_factor) * decays.get(schedule.decay, 1)
