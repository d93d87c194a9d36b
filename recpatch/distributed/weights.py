"""A sharded model's weights on disk. Each rank writes and reads its own shards."""

from pathlib import Path

import torch.distributed.checkpoint as dcp
from torch import nn

from recpatch.distributed.groups import Group


def save_weights(folder: Path, model: nn.Module, group: Group) -> None:
    dcp.save({"model": model.state_dict()}, checkpoint_id=folder, process_group=group)


def load_weights(folder: Path, model: nn.Module, group: Group) -> None:
    state = {"model": model.state_dict()}
    dcp.load(state, checkpoint_id=folder, process_group=group)
    # Reading in place is not enough: a ZCH table sorts its ids in a load hook.
    model.load_state_dict(state["model"])
