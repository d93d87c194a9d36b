"""A bank of experts, dealt out over the ranks."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from recpatch.distributed.groups import Group
from recpatch.distributed.rank_group import RankGroup
from recpatch.parallel.base import ParallelModule
from recpatch.parallel.expert_dispatch import combine, dispatch
from recpatch.parallel.quantized_comms import Payload
from recpatch.parallel.splitting import spans, split_sizes


class Experts(ParallelModule):
    """Holds this rank's experts under their global numbers, as a `nn.ModuleList` of all would.

    Each maps [tokens, width] to [tokens, output width]. Each rank passes its own tokens.
    """

    def __init__(
        self,
        make_expert: Callable[[], nn.Module],
        num_experts: int,
        *,
        group: Group | RankGroup = None,
        payload: Payload = None,
    ) -> None:
        super().__init__(group, sums_losses=True)
        if num_experts < self.team.size:
            raise ValueError(f"num_experts ({num_experts}) is under the {self.team.size} ranks")
        self.num_experts, self.payload = num_experts, payload
        first, count = spans(split_sizes(num_experts, self.team.size))[self.team.rank]
        expert = nn.Module()
        for number in range(num_experts):
            # All are made, one at a time, so that each draws the same values on any ranks.
            previous, expert = expert, make_expert()
            if set(previous.parameters()) & set(expert.parameters()):
                raise ValueError("experts must not share parameters; keep shared layers outside")
            if first <= number < first + count:
                self.add_module(str(number), expert)

    def distinct_parameters(self) -> Iterator[nn.Parameter]:
        return self.parameters()

    def forward(
        self, tokens: torch.Tensor, experts: torch.Tensor, weights: torch.Tensor
    ) -> torch.Tensor:
        """The weighted sum of each token's chosen experts.

        `experts` and `weights` are [tokens, k], or [tokens, gates, k] for a sum for each gate.
        """
        arrived = dispatch(
            tokens,
            experts.flatten(1),
            self.num_experts,
            weights.flatten(1),
            group=self.team,
            payload=self.payload,
        )
        assert arrived.weights is not None
        by_gate = experts.shape[1:-1].numel(), experts.shape[-1]
        positions, results = [], []
        # Idle experts run too: DDP's static graph needs every parameter to get a gradient.
        for number, expert in enumerate(self.children()):
            is_chosen = arrived.experts == number
            (rows,) = torch.where(is_chosen.any(dim=1))
            shares = (arrived.weights * is_chosen)[rows].unflatten(1, by_gate).sum(dim=2)
            results.append((shares[:, :, None] * expert(arrived.tokens[rows])[:, None]).flatten(1))
            positions.append(rows)
        dtype = torch.promote_types(results[0].dtype, torch.float32)
        sums = results[0].new_zeros(len(arrived.tokens), results[0].shape[1], dtype=dtype)
        for rows, result in zip(positions, results, strict=True):
            sums = sums.index_add(0, rows, result.to(dtype))
        output = combine(sums, arrived, payload=self.payload).to(results[0].dtype)
        return output.view(*experts.shape[:-1], output.shape[1] // by_gate[0])

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any
    ) -> None:
        own = dict(self.named_children())
        others = tuple(f"{prefix}{n}." for n in range(self.num_experts) if str(n) not in own)
        ours = {key: value for key, value in state_dict.items() if not key.startswith(others)}
        super()._load_from_state_dict(ours, prefix, *args, **kwargs)
