"""MMoE (Ma et al., 2018): shared experts, of which each task's gate chooses a few for each row."""

from functools import partial
from typing import cast

import torch
from torch import nn

from recpatch.distributed.rank_group import RankGroup
from recpatch.errors import UserError
from recpatch.models import weight_labels
from recpatch.models.interface import ModelInputs, ModelSpec
from recpatch.models.layers import MLP, TaskOutputs, all_features
from recpatch.parallel import Experts


class MMoE(nn.Module):
    def __init__(
        self,
        spec: ModelSpec,
        hidden: list[int],
        dropout: float,
        experts: int,
        top_k: int,
        tower_hidden: list[int],
        balance_weight: float,
        expert_parallel: bool,
    ) -> None:
        super().__init__()
        if expert_parallel and experts < spec.group.size:
            raise UserError(f"model.experts: {experts} are too few for {spec.group.size} ranks")
        width = sum(spec.embedding_dims.values()) + len(spec.numbers)
        self.team, self.top_k, self.balance_weight = spec.group, top_k, balance_weight
        group = spec.group if expert_parallel else RankGroup(alone=True)
        # oneDNN would set up a kernel for each number of rows that an expert happens to get.
        make_expert = partial(MLP, width, hidden, dropout, linear=nn.Linear)
        self.experts = Experts(make_expert, experts, group=group)
        self.gates = nn.Linear(width, len(spec.tasks) * experts)
        towers = [MLP([width, *hidden][-1], tower_hidden, dropout) for _ in spec.tasks]
        self.towers = nn.ModuleList(nn.Sequential(t, nn.Linear(t.width, 1)) for t in towers)
        self.outputs = TaskOutputs(spec.tasks)
        self.choices = nn.Buffer(torch.zeros(experts, dtype=torch.int64))
        features, tasks = weight_labels.feature_columns(spec), weight_labels.task_rows(spec.tasks)
        for expert in self.experts.children():
            cast(MLP, expert).label(features)
        weight_labels.label_linear(
            self.gates, features, [c for t in tasks for c in weight_labels.columns(t, experts)]
        )
        for task, tower in zip(tasks, self.towers, strict=True):
            for layer in (m for m in tower.modules() if isinstance(m, nn.Linear)):
                weight_labels.label_linear(
                    layer, None, weight_labels.columns(task, layer.out_features)
                )

    def forward(self, inputs: ModelInputs) -> dict[str, torch.Tensor]:
        features = all_features(inputs)
        shares = self.gates(features).float().unflatten(1, (len(self.towers), -1)).softmax(dim=2)
        weights, chosen = shares.topk(self.top_k, dim=2)
        if self.top_k > 1:  # A lone weight of 1 would leave the gate without a gradient.
            weights = weights / weights.sum(dim=2, keepdim=True)
        mix = self._mix_all if torch.onnx.is_in_onnx_export() else self.experts
        mixed = mix(features, chosen, weights).unbind(dim=1)
        scores = [tower(mix) for tower, mix in zip(self.towers, mixed, strict=True)]
        outputs = self.outputs(torch.cat(scores, dim=1))
        if self.training:
            outputs["loss"] = self._balance_loss(shares, chosen[: 0 if inputs.is_filler else None])
        return outputs

    def take_statistics(self) -> dict[str, list[float]]:
        """Each expert's share of all ranks' choices since the last call."""
        load = (self.choices / self.choices.sum()).tolist()
        self.choices.zero_()
        return {"expert_load": [round(share, 6) for share in load]}

    def _mix_all(
        self, features: torch.Tensor, chosen: torch.Tensor, weights: torch.Tensor
    ) -> torch.Tensor:
        """Every expert sees every row, since an exported graph cannot route them."""
        outputs = torch.stack([expert(features) for expert in self.experts.children()], dim=1)
        is_chosen = chosen[..., None] == torch.arange(outputs.shape[1])
        return (weights[..., None] * is_chosen).sum(dim=2) @ outputs

    def _balance_loss(self, shares: torch.Tensor, chosen: torch.Tensor) -> torch.Tensor:
        """For each row. Its mean is the Switch Transformer's, and `balance_weight` when even."""
        experts = len(self.choices)
        # Over all ranks' rows, or the loss would depend on how they are dealt out.
        counts = self.team.reduce(nn.functional.one_hot(chosen, experts).sum(dim=(0, 2)))
        self.choices.add_(counts.sum(dim=0))
        load = counts / counts.sum(dim=1, keepdim=True)
        return self.balance_weight * experts * (shares * load).sum(dim=2).mean(dim=1)
