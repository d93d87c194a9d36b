"""Cross-entropy over a vocabulary that is split over the ranks."""

from typing import Any, Literal

import torch
import torch.distributed as dist

from recpatch.distributed.groups import Group
from recpatch.distributed.rank_group import RankGroup
from recpatch.parallel.collectives import keep_own_part
from recpatch.parallel.logits import CHUNK_SIZE, Shares, chunks, target_logits, working_dtype


def vocab_parallel_cross_entropy(
    hidden: torch.Tensor,
    weight: torch.Tensor,
    target: torch.Tensor,
    bias: torch.Tensor | None = None,
    *,
    ignore_index: int = -100,
    reduction: Literal["mean", "sum", "none"] = "mean",
    group: Group | RankGroup = None,
    per_rank_batch: bool = False,
    chunk_size: int = CHUNK_SIZE,
) -> torch.Tensor:
    """`cross_entropy(linear(hidden, whole_weight, whole_bias), target)`, without those logits.

    `weight` and `bias` are this rank's rows, in the order of the ranks. No more than `chunk_size`
    logits exist at a time. With `per_rank_batch` each rank passes its own rows and gets their loss.
    """
    if reduction not in ("mean", "sum", "none"):
        raise ValueError(f"reduction must be mean, sum or none, not {reduction!r}")
    if target.is_floating_point():
        raise TypeError(f"target must hold class numbers, not {target.dtype}")
    if hidden.shape[:-1] != target.shape:
        raise ValueError(f"hidden {list(hidden.shape)} does not fit target {list(target.shape)}")
    shares = Shares.agree(RankGroup.of(group), weight, target.numel(), per_rank_batch)
    targets = shares.all_rows(target.flatten().long())
    (counted,) = torch.where(targets != ignore_index)
    words = targets[counted]
    for bad in words[(words < 0) | (words >= sum(shares.words))][:1].tolist():
        raise IndexError(f"the target {bad} is out of range for {sum(shares.words)} classes")

    rows = shares.all_rows(hidden.reshape(target.numel(), hidden.shape[-1]))[counted]
    found = _CrossEntropy.apply(
        rows, weight, bias, words - shares.first_word, shares.team, chunk_size
    )
    losses = found.new_zeros(len(targets)).index_copy(0, counted, found)
    if shares.rows is not None:
        losses = keep_own_part(losses, shares.team, shares.rows)
    if reduction == "none":
        return losses.view(target.shape)
    return losses.sum() / ((target != ignore_index).sum() if reduction == "mean" else 1)


class _CrossEntropy(torch.autograd.Function):
    """Keeps each row's log-sum-exp, and computes the logits again in the backward pass."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: torch.Tensor,
        weight: torch.Tensor,
        bias: torch.Tensor | None,
        words: torch.Tensor,
        team: RankGroup,
        chunk_size: int,
    ) -> torch.Tensor:
        own = hidden.new_full((len(hidden),), -torch.inf, dtype=working_dtype(weight))
        for rows, _, logits in chunks(hidden, weight, bias, chunk_size):
            own[rows] = torch.logaddexp(own[rows], logits.logsumexp(dim=1))
        largest = team.reduce(own.clone(), dist.ReduceOp.MAX)
        parts = [(own - largest).exp(), target_logits(hidden, weight, bias, words)]
        total, wanted = team.reduce(torch.stack(parts))
        log_total = largest + total.log()
        ctx.save_for_backward(hidden, weight, bias, words, log_total)
        ctx.chunk_size = chunk_size
        return log_total - wanted

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        hidden, weight, bias, words, log_total = ctx.saved_tensors
        dtype = working_dtype(weight)
        scaled = hidden.to(dtype) * gradient[:, None]
        of_hidden, of_weight = torch.zeros_like(scaled), torch.zeros_like(weight, dtype=dtype)
        of_bias = of_weight.new_zeros(len(weight))
        for rows, part, logits in chunks(hidden, weight, bias, ctx.chunk_size):
            # Below this a probability only makes denormals, which slow a CPU's products tenfold.
            probabilities = logits.sub_(log_total[rows, None]).clamp_(min=-60).exp_()
            of_hidden[rows].addmm_(probabilities, weight[part].to(dtype))
            of_weight[part].addmm_(probabilities.T, scaled[rows])
            if bias is not None:
                of_bias[part].addmv_(probabilities.T, gradient[rows])
        (owned,) = torch.where((words >= 0) & (words < len(weight)))
        of_hidden[owned] -= weight[words[owned]]
        of_weight.index_add_(0, words[owned], scaled[owned], alpha=-1)
        of_bias.index_add_(0, words[owned], gradient[owned], alpha=-1)
        of_hidden *= gradient[:, None]
        return of_hidden, of_weight, None if bias is None else of_bias, None, None, None
