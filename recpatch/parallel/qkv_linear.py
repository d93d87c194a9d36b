"""The projection to an attention layer's queries, keys and values, sharded by heads."""

from typing import Any

import torch

from recpatch.parallel.linear import ColumnParallelLinear
from recpatch.parallel.splitting import Span, consecutive_spans, divide_exactly, split_sizes


class QKVParallelLinear(ColumnParallelLinear):
    """One projection to queries, keys and values, in that order. Each rank holds whole heads.

    A key and value head is on the same rank as the query heads that share it, so each rank can
    compute attention for its heads without communication.

    Args:
        in_features: The number of input features.
        num_heads: The number of query heads on all ranks together.
        head_dim: The width of a head. The default is `in_features / num_heads`.
        num_kv_heads: The number of key and value heads, for grouped-query attention. The default
            is `num_heads`.
        bias: Whether to add a bias.
        gather_output: Whether to return the heads of all ranks, or only this rank's.
        **options: `group`, `per_rank_batch`, `device` and `dtype`, as for `ColumnParallelLinear`.

    Raises:
        ValueError: If `num_heads` is not a multiple of `num_kv_heads`, or `head_dim` is not given
            and `in_features` is not a multiple of `num_heads`.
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
        # These come before the base constructor, which needs them in `_output_spans`.
        self.head_dim = head_dim or divide_exactly(
            "in_features", in_features, "num_heads", num_heads
        )
        self.num_heads = num_heads
        self.num_kv_heads = num_kv_heads or num_heads
        self._queries_per_kv_head = divide_exactly(
            "num_heads", num_heads, "num_kv_heads", self.num_kv_heads
        )
        out_features = (num_heads + 2 * self.num_kv_heads) * self.head_dim
        super().__init__(in_features, out_features, bias, gather_output=gather_output, **options)

    @property
    def query_multiple(self) -> int:
        """The `multiple` that shards a RowParallelLinear's input as the queries are sharded."""
        return self._queries_per_kv_head * self.head_dim

    def split(self, output: torch.Tensor) -> tuple[torch.Tensor, ...]:
        """Split an output of this layer along its last dimension.

        Args:
            output: What the layer returned, with or without `gather_output`.

        Returns:
            The queries, the keys and the values, each with its heads side by side.
        """
        kv_width = output.shape[-1] // (self._queries_per_kv_head + 2)
        query_width = self._queries_per_kv_head * kv_width
        return output.split([query_width, kv_width, kv_width], dim=-1)

    def _output_spans(self, out_features: int, multiple: int) -> list[list[Span]]:
        """Give each rank three slices of the output: its queries, its keys and its values."""
        kv_sizes = split_sizes(self.num_kv_heads * self.head_dim, self.team.size, self.head_dim)
        query_sizes = [size * self._queries_per_kv_head for size in kv_sizes]
        queries = consecutive_spans(query_sizes)
        keys = consecutive_spans(kv_sizes, start=sum(query_sizes))
        values = consecutive_spans(kv_sizes, start=sum(query_sizes) + sum(kv_sizes))
        return [list(rank_spans) for rank_spans in zip(queries, keys, values, strict=True)]
