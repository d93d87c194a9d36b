"""Vocabulary-, tensor- and expert-parallel layers, on torch alone."""

from recpatch.parallel.embedding import VocabParallelEmbedding
from recpatch.parallel.experts import Experts
from recpatch.parallel.linear import ColumnParallelLinear, QKVParallelLinear, RowParallelLinear
from recpatch.parallel.ranking import vocab_parallel_topk
from recpatch.parallel.routing import Dispatched, combine, dispatch
from recpatch.parallel.softmax import vocab_parallel_cross_entropy
from recpatch.parallel.splitting import split_sizes
from recpatch.parallel.whole import clip_grad_norm_, full_state_dict

__all__ = [
    "ColumnParallelLinear",
    "Dispatched",
    "Experts",
    "QKVParallelLinear",
    "RowParallelLinear",
    "VocabParallelEmbedding",
    "clip_grad_norm_",
    "combine",
    "dispatch",
    "full_state_dict",
    "split_sizes",
    "vocab_parallel_cross_entropy",
    "vocab_parallel_topk",
]
