"""From a config to its tasks."""

import torch

from recpatch.config.schema import Config
from recpatch.config.tasks import BinaryTaskConfig, RetrievalTaskConfig
from recpatch.data.encoder import Encoder
from recpatch.distributed.team import Team
from recpatch.tasks.binary import BinaryTask
from recpatch.tasks.regression import RegressionTask
from recpatch.tasks.retrieval import InBatchTask, NextItemTask
from recpatch.tasks.task import Task


def build_task(config: Config, name: str, encoder: Encoder, team: Team) -> Task:
    task = config.tasks[name]
    if isinstance(task, RetrievalTaskConfig):
        if config.model.type == "sasrec":
            return NextItemTask(name, task, team, *config.sequence_features)
        return InBatchTask(name, task, team, torch.tensor(encoder.fitted["item_counts"]))
    if isinstance(task, BinaryTaskConfig):
        return BinaryTask(config, name)
    return RegressionTask(config, name, encoder.label_moments(name)[1])
