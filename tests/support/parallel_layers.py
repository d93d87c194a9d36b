"""Compare a parallel layer with its single-process counterpart."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch.testing import assert_close

from recpatch.parallel import full_state_dict

RANKS = pytest.mark.parametrize("ranks", [1, 2, 3])


def twins(plain, parallel):
    """Build both layers from one seed, and assert equal weights and equal generator states."""
    torch.manual_seed(0)
    plain = plain()
    next_draw = torch.rand(1)
    torch.manual_seed(0)
    parallel = parallel()
    assert torch.rand(1) == next_draw
    assert_close(full_state_dict(parallel), dict(plain.state_dict()), rtol=0, atol=0)
    return plain, parallel


def gradients(module):
    holder = copy.deepcopy(module)
    for target, source in zip(holder.parameters(), module.parameters()):
        target.data = source.grad.to_dense()
    return full_state_dict(holder)


def own_rows(values, dim=0):
    """Return this rank's share of `values`. Shares are uneven, and empty on some ranks."""
    count = values.shape[dim]
    sizes = {1: [count], 2: [1, count - 1], 3: [count - 2, 2, 0], 4: [1, 0, count - 1, 0]}
    return values.split(sizes[dist.get_world_size()], dim)[dist.get_rank()]


def compare(plain, parallel, inputs, share=lambda full: full, share_output=None, call=None):
    """Assert equal outputs and gradients. `share` picks this rank's part of a full tensor."""
    share_output = share_output or share
    needs_grad = inputs.is_floating_point()
    full_input = inputs.clone().requires_grad_(needs_grad)
    local_input = share(inputs).clone().requires_grad_(needs_grad)
    expected = plain(full_input)
    output = (call or parallel)(local_input)
    assert_close(output, share_output(expected))
    probe = torch.randn_like(expected)
    expected.backward(probe)
    output.backward(share_output(probe))
    assert_close(gradients(parallel), gradients(plain))
    assert_close(full_state_dict(parallel), dict(plain.state_dict()))
    if needs_grad:
        assert_close(local_input.grad, share(full_input.grad))
