"""Parallel layers inside the patched DistributedModelParallel."""

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.testing import assert_close

from recpatch import parallel
from tests.support.ranks import on_ranks
from tests.support.tables import CPU, DistributedModelParallel


class Model(nn.Module):
    def __init__(self, group=None, per_rank=True):
        super().__init__()
        options = {"group": group, "per_rank_batch": per_rank}
        mode = "per_rank" if per_rank else "shared"
        self.words = parallel.VocabParallelEmbedding(7, 4, group=group, mode=mode)
        self.column = parallel.QKVParallelLinear(4, 2, gather_output=True, **options)
        self.row = parallel.RowParallelLinear(12, 4, **options)
        self.gate, self.options = nn.Linear(4, 5), options
        self.tied = nn.Module()
        self.tied.weight = self.words.weight
        self.experts = parallel.Experts(lambda: nn.Linear(4, 4), 5, group=group)

    def forward(self, ids):
        hidden = self.row(self.column(self.words(ids)).tanh())
        weights, chosen = self.gate(hidden).softmax(dim=1).topk(1)
        hidden = hidden + self.experts(hidden, chosen, weights)
        return parallel.vocab_parallel_cross_entropy(
            hidden, self.words.weight, (ids + 1) % 7, **self.options
        )


def train(model, batch_of_step):
    optimizer, norms = torch.optim.SGD(model.parameters(), lr=0.5), []
    for step in range(4):
        optimizer.zero_grad()
        model(batch_of_step(step)).backward()
        norms.append(parallel.clip_grad_norm_(model, 1.0))
        optimizer.step()
    return norms


def ids_of(step):
    return torch.randint(7, (12,), generator=torch.Generator().manual_seed(step))


def plain_training():
    torch.manual_seed(0)
    model = Model()
    optimizer, norms = torch.optim.SGD(model.parameters(), lr=0.5), []
    for step in range(4):
        optimizer.zero_grad()
        model(ids_of(step)).backward()
        norms.append(nn.utils.clip_grad_norm_(model.parameters(), 1.0))
        optimizer.step()
    assert min(norms) < 1.0 < max(norms)
    return norms, dict(model.state_dict())


@pytest.mark.parametrize(
    ("ranks", "team", "per_rank"),
    [(2, 2, True), (3, 3, True), (2, 2, False), (4, 2, True), (4, 2, False)],
)
def test_training_and_clipping_equal_one_process(ranks, team, per_rank):
    def run():
        group, rank = dist.new_subgroups(team)[0] if team < ranks else None, dist.get_rank()
        torch.manual_seed(0)
        model = DistributedModelParallel(Model(group, per_rank), device=CPU)
        parts, part = (ranks, rank) if per_rank else (ranks // team, rank // team)
        return train(model, lambda step: ids_of(step).chunk(parts)[part]), parallel.full_state_dict(
            model.module
        )

    expected = plain_training()
    for found in on_ranks(ranks, run):
        assert_close(found, expected)


def test_a_checkpoint_holds_every_ranks_part_and_loads_on_other_ranks(tmp_path):
    def save():
        model = DistributedModelParallel(Model(), device=CPU)
        dcp.save(model.state_dict(), checkpoint_id=tmp_path)
        return parallel.full_state_dict(model.module)

    def load():
        model = DistributedModelParallel(Model(), device=CPU)
        dcp.load(state := model.state_dict(), checkpoint_id=tmp_path)
        assert not any(model.load_state_dict(state))
        return parallel.full_state_dict(model.module)

    saved = on_ranks(2, save)[0]
    assert saved["words.weight"].std() > 0.5
    for ranks in (1, 3):
        assert_close(on_ranks(ranks, load)[0], saved)
