"""The softmax of each query's target against negatives that all queries share."""

from typing import Any

import torch

from recpatch.data.batch import Negatives

# Smaller probabilities only produce denormals, which slow a CPU's matrix products tenfold.
_MIN_LOG_PROBABILITY = -60


def sampled_softmax_losses(
    queries: torch.Tensor, items: torch.Tensor, targets: torch.Tensor, negatives: Negatives
) -> torch.Tensor:
    """Return each query's loss. `targets` and the negatives' places are indices into `items`.

    Each logit is lowered by the log of its item's expected draws (Bengio and Senécal, 2008), and a
    negative that is the query's own target is left out.
    """
    target_logits = (queries * items.index_select(0, targets)).sum(dim=1)
    target_logits = target_logits - negatives.log_expected[targets]
    bias = negatives.log_repeats - negatives.log_expected[negatives.places]
    columns = torch.searchsorted(negatives.places, targets).clamp(max=len(bias) - 1)
    is_hit = negatives.places[columns] == targets
    vectors = items.index_select(0, negatives.places)
    return _Losses.apply(queries, vectors, target_logits, bias, columns[:, None], is_hit[:, None])


class _Losses(torch.autograd.Function):
    """Keeps one matrix of [queries, negatives], which the backward pass only multiplies with."""

    @staticmethod
    def forward(
        ctx: Any,
        queries: torch.Tensor,
        vectors: torch.Tensor,
        target_logits: torch.Tensor,
        bias: torch.Tensor,
        columns: torch.Tensor,
        is_hit: torch.Tensor,
    ) -> torch.Tensor:
        logits = torch.addmm(bias, queries, vectors.T)
        logits.scatter_(1, columns, logits.gather(1, columns).masked_fill_(is_hit, -torch.inf))
        largest = logits.amax(dim=1).maximum(target_logits)
        odds = logits.sub_(largest[:, None]).clamp_(min=_MIN_LOG_PROBABILITY).exp_()
        of_negatives = odds.sum(dim=1)
        total = of_negatives + (target_logits - largest).exp()
        ctx.save_for_backward(queries, vectors, odds, of_negatives, total)
        return total.log() + largest - target_logits

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad_losses: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        queries, vectors, odds, of_negatives, total = ctx.saved_tensors
        scale = grad_losses / total
        grad_queries = (odds @ vectors) * scale[:, None]
        grad_vectors = odds.T @ (queries * scale[:, None])
        return grad_queries, grad_vectors, -scale * of_negatives, None, None, None
