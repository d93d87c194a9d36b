"""Hold a sharded collection's outputs and its SGD steps against plain PyTorch."""

import zlib
from collections import Counter
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch.testing import assert_close
from torchrec.distributed.train_pipeline import TrainPipelineSparseDist
from torchrec.optim.optimizers import in_backward_optimizer_filter

from tests.support.tables import CPU, RATE, jagged, overwrite, whole, zch_rows


@dataclass
class Sample:
    """One rank's batch, as lists."""

    bags: dict
    weights: dict | None = None
    inverse: dict | None = None

    def features(self):
        return jagged(self.bags, self.weights, self.inverse)


def plain_lookup(tables, weights, sample, id_rows=None):
    uses = Counter(feature for table in tables for feature in table.features)
    outputs = {}
    for table in tables:
        for feature in table.features:
            bags = sample.bags[feature]
            factors = sample.weights[feature] if sample.weights else [[1.0] * len(b) for b in bags]
            rows = [weights[table.name][:0]]
            for index in sample.inverse[feature] if sample.inverse else range(len(bags)):
                ids = [id_rows[table.name][i] for i in bags[index]] if id_rows else bags[index]
                rows.append(
                    _pool(weights[table.name][ids], torch.tensor(factors[index]), table.pooling)
                )
            outputs[f"{feature}@{table.name}" if uses[feature] > 1 else feature] = torch.cat(rows)
    return outputs


def _pool(vectors, factors, pooling):
    if pooling is None:
        return vectors
    total = (factors[:, None] * vectors).sum(dim=0, keepdim=True)
    if pooling == "sum":
        return total
    return total / factors.sum() if factors.sum() else total * 0


def probe_loss(outputs, rank):
    """Every element of every rank counts differently, so that no misplaced gradient cancels."""
    total = 0
    for key, output in outputs.items():
        generator = torch.Generator().manual_seed(zlib.crc32(f"{rank}{key}".encode()))
        total = total + (output * torch.randn(output.shape, generator=generator)).sum()
    return total


def check_steps(model, tables, steps, *, pipelined=False, tolerance=1e-5, frozen=()):
    """`steps` holds, for each step, a Sample for each rank or one for all."""
    rank, ranks = dist.get_rank(), dist.get_world_size()
    steps = [[step] * ranks if isinstance(step, Sample) else step for step in steps]
    id_rows = _admit(model, tables, steps)
    generator = torch.Generator().manual_seed(0)
    weights = {t.name: torch.randn(t.rows, t.dim, generator=generator) for t in tables}
    for table in tables:
        overwrite(model, table, weights[table.name])
        weights[table.name].requires_grad_(table.name not in frozen)

    batches = [samples[rank].features() for samples in steps]
    lengths = [batch.lengths().clone() for batch in batches]
    found = _train(model, batches, pipelined)
    assert_close([batch.lengths() for batch in batches], lengths)

    for samples, outputs in zip(steps, found, strict=True):
        wanted = [plain_lookup(tables, weights, sample, id_rows) for sample in samples]
        assert_close(outputs, wanted[rank], rtol=tolerance, atol=tolerance, check_dtype=False)
        loss = sum(probe_loss(outputs, source) for source, outputs in enumerate(wanted)) / ranks
        if loss.requires_grad:
            loss.backward()
        for weight in weights.values():
            if weight.grad is not None:
                weight.data -= RATE * weight.grad
                weight.grad = None
    trained = {table.name: whole(model, f"{table.name}.weight") for table in tables}
    assert_close(trained, weights, rtol=tolerance, atol=tolerance)
    return found


def _admit(model, tables, steps):
    if not hasattr(model.module.tables, "_managed_collision_collection"):
        return None
    with torch.no_grad():
        for samples in steps:
            model(samples[dist.get_rank()].features())
    return {table.name: zch_rows(model, table) for table in tables}


def _train(model, batches, pipelined):
    dense = [p for _, p in in_backward_optimizer_filter(model.named_parameters())]
    optimizer = torch.optim.SGD([{"params": dense}], lr=RATE)

    def forward(batch):
        outputs = model(batch)
        detached = {key: output.detach().clone() for key, output in outputs.items()}
        return probe_loss(outputs, dist.get_rank()), detached

    if pipelined:
        pipeline = TrainPipelineSparseDist(model, optimizer, CPU, custom_model_fwd=forward)
        remaining = iter(batches)
        found = [pipeline.progress(remaining) for _ in batches]
        assert pipeline._pipelined_modules
        return found
    found = []
    for batch in batches:
        optimizer.zero_grad()
        loss, outputs = forward(batch)
        loss.backward()
        optimizer.step()
        found.append(outputs)
    return found
