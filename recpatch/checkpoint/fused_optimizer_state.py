"""The optimizer state inside FBGEMM's kernels, under the names that torch's optimizers use."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from recpatch.checkpoint.fqn import is_sharded_collection, keyed_modules
from recpatch.checkpoint.optimizer_state import OptimizerState
from recpatch.checkpoint.shards import Shard, ShardedView
from recpatch.patches.internal.tables import LocalShard, local_shards, table_modules, weight_key

_ADAGRAD, _ADAM = ("adagrad", ["sum"]), ("adam", ["exp_avg", "exp_avg_sq"])
_FAMILIES = {
    "EXACT_ADAGRAD": _ADAGRAD,
    "EXACT_ROWWISE_ADAGRAD": _ADAGRAD,
    "ADAM": _ADAM,
    "PARTIAL_ROWWISE_ADAM": _ADAM,
    "EXACT_SGD": ("sgd", []),
}


def table_memories(model: nn.Module) -> Iterator[tuple[str, OptimizerState]]:
    """Of the tables that this rank holds some of, by the key of their weight."""
    for path, module in keyed_modules(model):
        if not is_sharded_collection(module):
            continue
        by_kernel: dict[Any, list[Any]] = {}
        for name, shards in local_shards(module).items():
            kernel, weight = shards[0].kernel.emb_module, table_modules(module)[name].weight
            replica: Any = next(iter(getattr(weight, "_in_backward_optimizers", ())), None)
            if hasattr(replica, "moments"):
                kind, steps, states = replica.kind, replica.steps, [replica.moments]
            elif hasattr(kernel, "optimizer") and kernel.optimizer.name != "NONE":
                kernels = [shard.kernel.emb_module for shard in shards]
                by_kernel |= {k: k.split_optimizer_states() for k in kernels if k not in by_kernel}
                # Plain SGD keeps no state, and lists no tables.
                states = [
                    by_kernel[k][shard.index] if by_kernel[k] else []
                    for k, shard in zip(kernels, shards, strict=True)
                ]
                kind, steps = kernel.optimizer, kernel.iter
            else:
                continue
            yield weight_key(path, module, name), _memory(kind.name, shards, states, steps)


def count_steps_anew(model: nn.Module) -> None:
    """A kernel counts in a copy, which it takes again from the loaded count once that is 0."""
    for module in filter(is_sharded_collection, model.modules()):
        for shard in (shard for shards in local_shards(module).values() for shard in shards):
            getattr(shard.kernel.emb_module, "iter_cpu", torch.zeros(1)).zero_()


def _memory(
    kind: str, shards: list[LocalShard], states: list[Any], steps: torch.Tensor
) -> OptimizerState:
    table = shards[0].table
    family, names = _FAMILIES.get(kind, (kind.lower(), []))
    names = [*names, *(f"state{n}" for n in range(len(names), len(states[0])))]
    placed = table.global_metadata.shards_metadata if table.global_metadata else []
    bounds = sorted({0, table.embedding_dim, *(shard.shard_offsets[1] for shard in placed)})
    memory = OptimizerState(family, (table.num_embeddings, table.embedding_dim), {})
    for name, parts in zip(names, zip(*states, strict=True), strict=False):
        pairs = list(zip(shards, parts, strict=True))
        if parts[0].dim() == 2:
            pieces = [Shard((s.rows.start, s.columns.start), part.data) for s, part in pairs]
            memory.tensors[name] = ShardedView(memory.shape, pieces)
        elif len(parts[0]) == table.local_rows:
            pieces = [
                Shard((s.rows.start, bounds.index(s.columns.start)), part.data[:, None])
                for s, part in pairs
            ]
            memory.tensors[name] = ShardedView((table.num_embeddings, len(bounds) - 1), pieces)
            memory.bounds[name] = bounds
    if family not in ("adagrad", "sgd"):
        memory.tensors["step"] = ShardedView.of(steps.view(()))
    return memory
