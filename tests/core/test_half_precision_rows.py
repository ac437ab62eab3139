"""Large half-precision rows are widened a band of columns at a time."""

import pytest
import torch

from moe_core import combine, permute, route, sort_by_expert
from moe_core.rows import _spread, gather_rows, sum_rows

TOKENS, HIDDEN = 4096, 1024


@pytest.fixture(scope="module")
def problem():
    torch.manual_seed(0)
    routing = route(torch.randn(TOKENS, 4), 2, mask=torch.rand(TOKENS) < 0.9)
    x = torch.randn(TOKENS, HIDDEN).bfloat16().requires_grad_()
    return x, routing.weights, sort_by_expert(routing.indices, 4)


def test_no_fp32_copy_of_the_rows_is_made(problem):
    x, weights, permutation = problem
    with torch.profiler.profile(profile_memory=True) as profile:
        y = combine(permute(x, permutation), permutation, weights)
        torch.autograd.grad(y, x, y)
    assert max(event.self_cpu_memory_usage for event in profile.events()) <= 2 * x.nbytes


def test_values_gradients_and_tangents_are_rounded_once(problem):
    x, weights, permutation = problem
    wide = x.detach().float().requires_grad_()
    rows, expected = permute(x, permutation), permute(wide, permutation)
    grad = torch.randn_like(rows)
    assert torch.equal(rows, expected.bfloat16())
    assert torch.equal(
        *torch.autograd.grad(rows, x, grad),
        torch.autograd.grad(expected, wide, grad.float())[0].bfloat16(),
    )
    assert torch.equal(
        combine(grad, permutation, weights), combine(grad.float(), permutation, weights).bfloat16()
    )
    assert torch.equal(torch.func.jvp(lambda x: permute(x, permutation), (x,), (x,))[1], rows)
    assert torch.equal(torch.vmap(lambda x: permute(x, permutation))(x[None])[0], rows)


def test_off_the_cpu_no_row_takes_the_additions_of_many_empty_slots():
    class Elsewhere(torch.Tensor):
        is_cpu = False

    target = torch.tensor([2, 0, 2] + [3] * 997)
    spread, spare = _spread(target.as_subclass(Elsewhere), 3)
    assert spread[:3].tolist() == [2, 0, 2]
    assert 3 <= spread[3:].min() <= spread.max() < 3 + spare
    assert spread.bincount().max() <= 32
    x = torch.randn(3, 2).as_subclass(Elsewhere).requires_grad_()
    rows = gather_rows(x, target.as_subclass(Elsewhere))
    assert not rows[3:].any()
    total = sum_rows(rows + 1, target.as_subclass(Elsewhere), 3)
    assert torch.equal(total, (x + 1) * torch.tensor([[1], [0], [2]]))
    assert torch.autograd.grad(rows.sum(), x)[0][:, 0].tolist() == [1, 0, 2]
