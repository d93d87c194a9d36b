"""Linear layers whose weights are split over the ranks.

By default all ranks pass the same batch. With `per_rank_batch` each passes its own rows, as under
TorchRec, and the layers work on all ranks' rows between them.
"""

import math
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.functional import linear

from recpatch.distributed.groups import Group
from recpatch.distributed.rank_group import RankGroup
from recpatch.parallel import collectives
from recpatch.parallel.base import Layout, ParallelModule
from recpatch.parallel.initialization import draw_part
from recpatch.parallel.splitting import divide, spans, split_sizes


class _ParallelLinear(ParallelModule):
    weight: nn.Parameter
    bias: nn.Parameter | None

    def _create(self, weight: Layout, bias: Layout | None, has_bias: bool, **factory: Any) -> None:
        self.out_features, self.in_features = weight.shape
        self.layouts["weight"] = weight
        self.weight = nn.Parameter(torch.empty(weight.local_shape(self.team.rank), **factory))
        if has_bias and bias:
            self.layouts["bias"] = bias
        size = bias.local_shape(self.team.rank) if bias else (self.out_features,)
        self.register_parameter(
            "bias", nn.Parameter(torch.empty(size, **factory)) if has_bias else None
        )
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """The values that `nn.Linear` would start from."""
        kaiming = partial(nn.init.kaiming_uniform_, a=math.sqrt(5))
        draw_part(self.weight, self.layouts["weight"], self.team.rank, kaiming)
        if self.bias is not None:
            bound = 1 / math.sqrt(self.in_features) if self.in_features else 0
            whole = Layout((self.out_features,), 0, [[(0, self.out_features)]] * self.team.size)
            draw = partial(nn.init.uniform_, a=-bound, b=bound)
            draw_part(self.bias, self.layouts.get("bias", whole), self.team.rank, draw)

    def extra_repr(self) -> str:
        return f"in_features={self.in_features}, out_features={self.out_features}"


class ColumnParallelLinear(_ParallelLinear):
    """Each rank computes some of the outputs. Without `gather_output` it returns just those."""

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: Any = None,
        dtype: torch.dtype | None = None,
        *,
        group: Group | RankGroup = None,
        gather_output: bool = True,
        per_rank_batch: bool = False,
        multiple: int = 1,
    ) -> None:
        super().__init__(group, sums_losses=per_rank_batch)
        self.gather_output = gather_output
        parts = self._output_spans(out_features, multiple)
        weight = Layout((out_features, in_features), 0, parts)
        self._create(weight, Layout((out_features,), 0, parts), bias, device=device, dtype=dtype)

    def _output_spans(self, out_features: int, multiple: int) -> list[list[tuple[int, int]]]:
        return [[span] for span in spans(split_sizes(out_features, self.team.size, multiple))]

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        if self.sums_losses:
            input, rows = collectives.agree_on_rows(input, self.team)
            input = collectives.gather_rows(input, self.team, rows)
        else:
            input = collectives.copy_to_ranks(input, self.team)
        output = linear(input, self.weight, self.bias)
        if not self.gather_output or self.team.size == 1:
            return output
        layout = self.layouts["weight"]
        output = collectives.join_parts(output, self.team, layout.sizes(), -1)
        if len(layout.spans[0]) > 1:
            by_rank = list(output.split(layout.sizes(), -1))
            output = Layout(output.shape, -1, layout.spans).join(by_rank)
        return collectives.keep_own_part(output, self.team, rows) if self.sums_losses else output


class QKVParallelLinear(ColumnParallelLinear):
    """One projection to queries, keys and values, in that order, split along whole heads.

    `split` cuts an output into the three. Key and value heads stay with the query heads that
    share them.
    """

    def __init__(
        self,
        in_features: int,
        num_heads: int,
        head_dim: int | None = None,
        num_kv_heads: int | None = None,
        bias: bool = True,
        *,
        gather_output: bool = False,
        **options: Any,
    ) -> None:
        self.head_dim = head_dim or divide("in_features", in_features, "num_heads", num_heads)
        self.num_heads, self.num_kv_heads = num_heads, num_kv_heads or num_heads
        self._sharing = divide("num_heads", num_heads, "num_kv_heads", self.num_kv_heads)
        out_features = (num_heads + 2 * self.num_kv_heads) * self.head_dim
        super().__init__(in_features, out_features, bias, gather_output=gather_output, **options)

    @property
    def query_multiple(self) -> int:
        """The `multiple` that splits a RowParallelLinear's input as the queries are split here."""
        return self._sharing * self.head_dim

    def _output_spans(self, out_features: int, multiple: int) -> list[list[tuple[int, int]]]:
        keys = split_sizes(self.num_kv_heads * self.head_dim, self.team.size, self.head_dim)
        queries = [size * self._sharing for size in keys]
        sections = spans(queries), spans(keys, sum(queries)), spans(keys, sum(queries) + sum(keys))
        return [list(of_rank) for of_rank in zip(*sections, strict=True)]

    def split(self, output: torch.Tensor) -> tuple[torch.Tensor, ...]:
        keys = output.shape[-1] // (self._sharing + 2)
        return output.split([self._sharing * keys, keys, keys], dim=-1)


class RowParallelLinear(_ParallelLinear):
    """Each rank multiplies some of the inputs. With `input_is_parallel` it is given just those."""

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: Any = None,
        dtype: torch.dtype | None = None,
        *,
        group: Group | RankGroup = None,
        input_is_parallel: bool = False,
        per_rank_batch: bool = False,
        multiple: int = 1,
    ) -> None:
        super().__init__(group, sums_losses=per_rank_batch)
        self.input_is_parallel, self._bias_is_shared = input_is_parallel, False
        parts = [[span] for span in spans(split_sizes(in_features, self.team.size, multiple))]
        self._create(
            Layout((out_features, in_features), 1, parts), None, bias, device=device, dtype=dtype
        )

    def forward(self, input: torch.Tensor, own_rows: int | None = None) -> torch.Tensor:
        """With `per_rank_batch`, a parallel input has all ranks' rows, so say how many are ours."""
        team, bias = self.team, self._shared_bias()
        if self.sums_losses and not self.input_is_parallel:
            input, rows = collectives.agree_on_rows(input, team)
        elif self.sums_losses:
            if own_rows is None:
                raise ValueError("a parallel input with per_rank_batch needs own_rows")
            (rows,) = team.all_gather_ints(own_rows)
        if not self.input_is_parallel:
            input = collectives.join_parts(input, team, rows) if self.sums_losses else input
            input = collectives.keep_own_part(input, team, self.layouts["weight"].sizes(), -1)
        partial_sum = linear(input, self.weight)
        if self.sums_losses:
            output = collectives.reduce_scatter(partial_sum, team, rows)
            bias = None if bias is None else collectives.copy_to_ranks(bias, team)
        else:
            output = collectives.sum_over_ranks(partial_sum, team)
        return output if bias is None else output + bias.to(output.dtype)

    def _shared_bias(self) -> torch.Tensor | None:
        """Every rank has the whole bias, so ranks that were seeded apart must first agree on it."""
        if self.bias is not None and self.team.size > 1 and not self._bias_is_shared:
            dist.broadcast(self.bias.data, self.team.members[0], self.team.group)
            self._bias_is_shared = True
        return self.bias
