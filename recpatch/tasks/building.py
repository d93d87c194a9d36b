"""From a task's config to the task."""

from recpatch.config.features import BinaryTaskConfig, TaskConfig
from recpatch.tasks.binary import BinaryTask
from recpatch.tasks.regression import RegressionTask
from recpatch.tasks.task import Task


def build_task(name: str, config: TaskConfig, label_std: float) -> Task:
    if isinstance(config, BinaryTaskConfig):
        return BinaryTask(name, config)
    return RegressionTask(name, config, label_std)
