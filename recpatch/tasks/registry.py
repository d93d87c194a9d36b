"""From a config to its tasks."""

import torch

from recpatch.config.schema.root import Config
from recpatch.config.schema.tasks import BinaryTaskConfig, RetrievalTaskConfig
from recpatch.data.features.encoder import Encoder
from recpatch.distributed.rank_group import RankGroup
from recpatch.tasks.base import Task
from recpatch.tasks.binary import BinaryTask
from recpatch.tasks.regression import RegressionTask
from recpatch.tasks.retrieval import InBatchTask, NextItemTask


def build_task(config: Config, name: str, encoder: Encoder, team: RankGroup) -> Task:
    task = config.tasks[name]
    if isinstance(task, RetrievalTaskConfig):
        if config.model.type == "sasrec":
            return NextItemTask(name, task, team, *config.sequence_features)
        return InBatchTask(name, task, team, torch.tensor(encoder.fitted["item_counts"]))
    if isinstance(task, BinaryTaskConfig):
        return BinaryTask(config, name)
    return RegressionTask(config, name, encoder.label_moments(name)[1])
