"""PLE (Tang et al., 2020): levels of experts, of which some are shared and some one task's own."""

from collections.abc import Callable
from functools import partial
from urllib.parse import quote

import torch
from torch import nn

from recpatch.models.interface import ModelInputs, ModelSpec
from recpatch.models.layers import MLP, TaskOutputs, concatenate_features
from recpatch.models.weight_labels import (
    Labels,
    feature_labels,
    label_linear,
    output_labels,
    vector_labels,
)

_SHARED = "shared"


class PLE(nn.Module):
    """Each task, and the shared part, is a branch with a vector of its own between the levels."""

    def __init__(
        self,
        spec: ModelSpec,
        hidden: list[int],
        dropout: float,
        levels: int,
        task_experts: int,
        shared_experts: int,
        tower_hidden: list[int],
        batch_norm: bool = False,
    ) -> None:
        super().__init__()
        make_mlp = partial(MLP, dropout=dropout, batch_norm=batch_norm)
        make_expert = partial(make_mlp, hidden=hidden)
        branches = [_branch_of(task) for task in spec.tasks]
        expert_counts = dict.fromkeys(branches, task_experts) | {_SHARED: shared_experts}

        self.levels = nn.ModuleList()
        labels: Labels = feature_labels(spec)
        for level in range(1, levels + 1):
            self.levels.append(_Level(labels, make_expert, expert_counts, is_last=level == levels))
            labels = vector_labels(MLP, hidden[-1])

        self.towers = nn.ModuleDict()
        for branch, (name, task) in zip(branches, spec.tasks.items(), strict=True):
            body = make_mlp(hidden[-1], tower_hidden)
            head = nn.Linear(body.width, task.width)
            label_linear(head, None, output_labels({name: task}))
            self.towers[branch] = nn.Sequential(body, head)
        self.outputs = TaskOutputs(spec.tasks)

    def forward(self, inputs: ModelInputs) -> dict[str, torch.Tensor]:
        vectors = dict.fromkeys([*self.towers, _SHARED], concatenate_features(inputs))
        for level in self.levels:
            vectors = level(vectors)
        scores = [tower(vectors[branch]) for branch, tower in self.towers.items()]
        return self.outputs(torch.cat(scores, dim=1))


class _Level(nn.Module):
    """The paper's extraction network.

    A task's gate mixes its own experts with the shared ones, and the shared gate mixes all.
    """

    def __init__(
        self,
        inputs: Labels,
        make_expert: Callable[[int], MLP],
        expert_counts: dict[str, int],
        is_last: bool,
    ) -> None:
        super().__init__()
        self.experts = nn.ModuleDict()
        for branch, count in expert_counts.items():
            experts = [make_expert(len(inputs)) for _ in range(count)]
            for expert in experts:
                expert.label_inputs(inputs)
            self.experts[branch] = nn.ModuleList(experts)

        # For each gate, the branches whose experts it mixes.
        self.sources = {branch: [branch, _SHARED] for branch in expert_counts if branch != _SHARED}
        if not is_last:  # Only a next level reads the shared vector.
            self.sources[_SHARED] = list(expert_counts)
        self.gates = nn.ModuleDict()
        for branch, sources in self.sources.items():
            choices = [(source, n) for source in sources for n in range(expert_counts[source])]
            self.gates[branch] = nn.Linear(len(inputs), len(choices), bias=False)
            label_linear(self.gates[branch], inputs, choices)

    def forward(self, vectors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        outputs = {
            branch: [expert(vectors[branch]) for expert in experts.children()]
            for branch, experts in self.experts.items()
        }
        mixtures = {}
        for branch, gate in self.gates.items():
            weights = gate(vectors[branch]).float().softmax(dim=1)
            choices = [output for source in self.sources[branch] for output in outputs[source]]
            mixtures[branch] = (weights[:, :, None] * torch.stack(choices, dim=1)).sum(dim=1)
        return mixtures


def _branch_of(task: str) -> str:
    """Name a task's modules after it, so that a warm start finds them wherever the task now is."""
    return "task_" + quote(task, safe="").replace(".", "%2E")
