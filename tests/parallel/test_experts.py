import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.testing import assert_close

from recpatch.parallel import Experts, combine, dispatch, full_state_dict, split_sizes
from tests.support.parallel_layers import RANKS, compare, own_rows, twins
from tests.support.ranks import on_ranks

# Of three ranks the last sends nothing, and with 5 experts receives nothing.
CHOICES = torch.tensor([[0, 1, 3], [2, -1, 0], [-1, -1, -1], [3, 3, 2], [1, 0, -1]])


def own_experts(count=5):
    sizes, rank = split_sizes(count, dist.get_world_size()), dist.get_rank()
    return range(sum(sizes[:rank]), sum(sizes[: rank + 1]))


@RANKS
def test_what_arrives(ranks):
    def check():
        tokens, weights, mine = (
            torch.arange(10.0).view(5, 2),
            torch.arange(1.0, 16).view(5, 3),
            own_experts(),
        )
        found = dispatch(own_rows(tokens), own_rows(CHOICES), 5, own_rows(weights))
        homes = {1: [0] * 5, 2: [0, 1, 1, 1, 1], 3: [0, 0, 0, 1, 1]}[ranks]
        wanted = [n for n, chosen in enumerate(CHOICES.tolist()) if set(chosen) & set(mine)]
        local = [[e - mine.start if e in mine else -1 for e in CHOICES[n].tolist()] for n in wanted]
        assert_close(found.tokens, tokens[wanted])
        assert found.experts.tolist() == local
        assert_close(found.weights, weights[wanted] * (found.experts >= 0))
        assert found.source_rank.tolist() == [homes[n] for n in wanted]
        assert found.source_position.tolist() == [n - homes.index(homes[n]) for n in wanted]
        assert found.tokens_per_rank == [
            sum(homes[n] == rank for n in wanted) for rank in range(ranks)
        ]
        assert found.tokens_per_expert.tolist() == [int((e == CHOICES).sum()) for e in mine]
        assert dispatch(own_rows(tokens), own_rows(CHOICES), 5).weights is None

    on_ranks(ranks, check)


@pytest.mark.parametrize(("ranks", "per_node"), [(1, 1), (2, 2), (3, 1), (3, 3), (4, 2)])
def test_outputs_and_gradients_in_each_way_of_summing(ranks, per_node):
    def check(reduce):
        torch.manual_seed(0)
        whole = [
            torch.randn(shape, requires_grad=True) for shape in ((5, 4), (5, 3), (5, 6), (5, 4, 6))
        ]
        tokens, weights, bias, matrices = whole
        each = (
            torch.einsum("nd,nkde->nke", tokens, matrices[CHOICES])
            * (weights * (CHOICES >= 0))[:, :, None]
        )
        expected, probe = each.sum(dim=1) + bias, torch.randn(5, 6)
        expected.backward(probe)

        parts = [own_rows(t.data).clone().requires_grad_() for t in whole[:3]]
        mine = matrices.data[own_experts()].clone().requires_grad_()
        arrived = dispatch(parts[0], own_rows(CHOICES), 5, parts[1])
        # An idle rank's results have no tie to its tokens, and other ranks' choices hold rubbish.
        results = torch.full((len(arrived.tokens), 3, 6), torch.nan)
        for token, choice in (arrived.experts >= 0).nonzero().tolist():
            result = arrived.tokens[token] @ mine[arrived.experts[token, choice]]
            results[token, choice] = arrived.weights[token, choice].clone() * result
        found = combine(results, arrived, parts[2], reduce=reduce, ranks_per_node=per_node)
        found.backward(own_rows(probe))
        assert_close(found, own_rows(expected))
        assert_close([part.grad for part in parts], [own_rows(t.grad) for t in whole[:3]])
        assert_close(
            torch.zeros_like(mine) if mine.grad is None else mine.grad, matrices.grad[own_experts()]
        )

    on_ranks(ranks, lambda: [check(reduce) for reduce in ("source", "rank", "node")])


@pytest.mark.parametrize(("reduce", "total"), [("source", 3), ("rank", 1), ("node", 0)])
def test_each_way_sums_in_its_own_order(reduce, total):
    """fp32 loses a small value beside 2^25. Ranks have two experts, and nodes two ranks."""
    big = 2.0**25
    value_of = {0: big, 4: -big, 1: 2.0, 2: 0.0, 6: 0.5, 7: 0.5}

    def run():
        arrived = dispatch(torch.zeros(1, 1), torch.tensor([list(value_of)]), 8)
        results = torch.tensor(list(value_of.values())).expand(len(arrived.tokens), 6)[:, :, None]
        return combine(results, arrived, reduce=reduce).item()

    assert on_ranks(4, run, local_size=2) == [total] * 4


@pytest.mark.parametrize("ranks", [1, 2])
def test_payloads(ranks):
    def check():
        torch.manual_seed(0)
        # Each block of 128 is far smaller than the one before, so one scale would wipe it out.
        tokens = (torch.randn(3, 300) * 1e-6 ** (torch.arange(300) // 128)).requires_grad_()
        everyone = torch.arange(ranks).expand(3, ranks)
        blocks = tokens.data.split(128, dim=1)
        scales = [block.abs().amax(dim=1, keepdim=True) / 448 for block in blocks]
        fp8 = torch.cat(
            [(b / s).to(torch.float8_e4m3fn).float() * s for b, s in zip(blocks, scales)], dim=1
        )
        for payload, expected in (
            ("fp32", tokens.data),
            ("bf16", tokens.data.bfloat16().float()),
            ("fp8", fp8),
        ):
            arrived = dispatch(tokens, everyone, ranks, payload=payload)
            assert_close(arrived.tokens, expected.repeat(ranks, 1), rtol=0, atol=0)
            back = combine(arrived.tokens, arrived, payload=payload)
            assert_close(back, ranks * expected, rtol=1e-6, atol=0)
            assert_close(
                torch.autograd.grad(back.sum(), tokens)[0], torch.full((3, 300), float(ranks))
            )
        halves = dispatch(tokens.bfloat16(), everyone, ranks)
        assert combine(halves.tokens, halves).dtype == torch.bfloat16
        nothing = dispatch(tokens[:0], everyone[:0], ranks, payload="fp8")
        assert combine(nothing.tokens, nothing, payload="fp8").shape == (0, 300)

    on_ranks(ranks, check)


def test_one_ranks_bad_input_raises_on_all():
    def check():
        for bad in (-2, 4):
            with pytest.raises(
                IndexError,
                match=f"rank 1 chose the expert {bad}, which is out of range for 4 experts",
            ):
                dispatch(torch.ones(1, 2), torch.tensor([[bad * dist.get_rank()]]), 4)
        with pytest.raises(ValueError, match="on rank 1, dispatch needs"):
            dispatch(torch.ones(1 + dist.get_rank(), 2), torch.tensor([[0]]), 4)
        arrived = dispatch(torch.ones(1, 2), torch.tensor([[0]]), 4)
        with pytest.raises(
            ValueError, match=r"ranks \(2\) must be a multiple of ranks_per_node \(3\)"
        ):
            combine(arrived.tokens, arrived, reduce="node", ranks_per_node=3)

    on_ranks(2, check)


@RANKS
def test_a_bank_of_experts_equals_a_list_of_them(ranks):
    def check():
        def expert():
            return nn.Sequential(nn.Linear(4, 3), nn.Tanh())

        plain, bank = twins(
            lambda: nn.ModuleList(expert() for _ in range(5)), lambda: Experts(expert, 5)
        )
        choices = torch.stack([CHOICES, CHOICES.roll(1, 0)], dim=1)
        weights = torch.randn(5, 2, 3)

        def densely(tokens):
            each = torch.stack([expert(tokens) for expert in plain], dim=1)[
                torch.arange(5)[:, None, None], choices
            ]
            return (each * (weights * (choices >= 0))[..., None]).sum(dim=2)

        plain.forward = densely
        compare(
            plain,
            bank,
            torch.randn(5, 4),
            own_rows,
            call=lambda x: bank(x, own_rows(choices), own_rows(weights)),
        )

        other = nn.Sequential(Experts(expert, 5))
        for state in (nn.Sequential(plain).state_dict(), nn.Sequential(bank).state_dict()):
            other.load_state_dict(state)
            assert_close(full_state_dict(other[0]), dict(plain.state_dict()))

    on_ranks(ranks, check)


@pytest.mark.parametrize("reduce", ["source", "rank", "node"])
def test_bf16_results_are_summed_in_fp32(reduce):
    def run():
        arrived = dispatch(torch.zeros(1, 1), torch.tensor([[0, 1, 2]]), 4)
        results = torch.tensor([256, 1, -256]).bfloat16().expand(len(arrived.tokens), 3)[:, :, None]
        return combine(results, arrived, reduce=reduce).item()

    assert on_ranks(2, run) == [1, 1]
