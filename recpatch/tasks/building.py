"""From a task's config to the task."""

from recpatch.config.features import BinaryTaskConfig
from recpatch.config.schema import Config
from recpatch.tasks.binary import BinaryTask
from recpatch.tasks.regression import RegressionTask
from recpatch.tasks.task import Task


def build_task(config: Config, name: str, label_std: float) -> Task:
    task = config.tasks[name]
    if isinstance(task, BinaryTaskConfig):
        return BinaryTask(config, name, grouped=task.group_by is not None)
    return RegressionTask(config, name, label_std)
