"""Undo what a fused kernel does to some tables in a backward pass, whatever its optimizer."""

from collections.abc import Iterable
from functools import partial
from itertools import accumulate
from typing import Any

import torch
from torch.autograd import Variable
from torchrec import KeyedJaggedTensor

# Other kernels keep the newest rows in a cache, where they cannot be put back.
UNDOABLE_KERNELS = ("fused", "fused_uvm")


def undo_update(kernel: Any, table_indices: Iterable[int], features: KeyedJaggedTensor) -> None:
    """Copy the rows that the kernel is about to update, and put them back after the backward pass.

    Call this in the backward pass, before the kernel's own step.
    """
    backups = vars(kernel).setdefault("_recpatch_backups", [])
    weights = kernel.split_embedding_weights()
    states = kernel.emb_module.split_optimizer_states()
    feature_offsets = [0, *accumulate(features.length_per_key())]
    for index in table_indices:
        table = kernel._config.embedding_tables[index]
        if table.local_rows == 0:
            continue
        # A table's features are next to each other in the kernel's input.
        first_feature = kernel._feature_table_map.index(index)
        end_feature = first_feature + len(table.feature_names)
        ids = features.values()[feature_offsets[first_feature] : feature_offsets[end_feature]]
        # An id that is out of range updates row 0.
        rows = torch.where((ids >= 0) & (ids < table.local_rows), ids, 0).long()

        tensors = [weights[index]]
        if states:  # Plain SGD keeps no state, and lists no tables.
            tensors.extend(states[index])
        for tensor in tensors:
            backups.append((tensor.data, rows, tensor.data[rows]))
    Variable._execution_engine.queue_callback(partial(restore_rows, kernel))


def restore_rows(kernel: Any) -> None:
    backups = vars(kernel).get("_recpatch_backups")
    while backups:  # Newest first, in case one backward pass ran the kernel twice.
        tensor, rows, values = backups.pop()
        tensor[rows] = values
