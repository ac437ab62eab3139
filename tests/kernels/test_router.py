"""The router's product, its counts and losses, and how few launches a step takes."""

import math
from unittest import mock

import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st
from torch.testing import assert_close

import moe_core
from moe_torch import Router, SparseMLP, routing_stats, with_aux_loss
from moe_torch.ops.balance import measure_routing
from moe_torch.ops.triton_backend import launch
from moe_torch.ops.wide_linear import wide_linear
from tests.kernels.cases import DEVICE, dtypes, examples, interpreter_only, layouts, relaid
from tests.kernels.test_topk import EXTREMES, problems


@examples(20)
@example((600,), 72, 130, torch.bfloat16, torch.float32, "dense", True)  # Three pieces.
@given(
    st.sampled_from([(0,), (1,), (2, 3), (70,)]),
    *(st.sampled_from([1, 40, 200]), st.sampled_from([1, 8, 20])),
    *(dtypes, dtypes, layouts, st.booleans()),
)
def test_the_product_is_as_exact_as_fp32s(
    leading, hidden, experts, of_x, of_weight, layout, masked
):
    torch.manual_seed(0)
    x = torch.randn(*leading, hidden, device=DEVICE).to(of_x)
    weight = torch.randn(experts, hidden, device=DEVICE).to(of_weight)
    grad, mask = torch.randn(*leading, experts, device=DEVICE), None
    exact = [t.double().requires_grad_() for t in (x, weight)]
    if masked:
        mask = torch.rand(leading, device=DEVICE) < 0.7
        x[..., 0][~mask], exact[0].data[..., 0][~mask] = torch.nan, 0
    leaves = [relaid(t, layout if t.dim() > 1 else "dense").requires_grad_() for t in (x, weight)]
    with torch.autocast(DEVICE), mock.patch.object(launch, "run", wraps=launch.run) as run:
        logits = wide_linear(*leaves, None, mask, "triton")
        got = [logits, *torch.autograd.grad(logits, leaves, grad)]
    launches = [call.args[0].__name__ for call in run.call_args_list].count("router_product")
    assert launches == (0 if of_x == of_weight == torch.float32 else 3)
    product = exact[0] @ exact[1].T
    expected = [product, *torch.autograd.grad(product, exact, grad.double())]
    for ours, theirs, dtype in zip(got, expected, (torch.float32, of_x, of_weight), strict=True):
        assert ours.dtype == dtype
        assert (ours - theirs).norm() <= max(torch.finfo(dtype).eps / 2, 5e-7) * theirs.norm()


@examples(60)
@given(problems(EXTREMES), st.sampled_from([None, 0.0, 0.3]), st.sampled_from([None, 0.02]))
def test_counts_losses_and_their_gradient_equal_the_cores(problem, balance, z):
    logits, options = problem
    mask, score, experts = options["mask"], options["score"], logits.shape[-1]
    chosen = moe_core.route(logits, **options).indices
    kept = chosen.masked_fill(chosen % 3 == 0, -1) if options["scale"] == 1 else None
    exact, logits = logits.double().requires_grad_(), logits.detach().requires_grad_()
    loss, slots, values, _ = measure_routing(logits, mask, chosen, kept, score, balance, z)

    counts = [moe_core.expert_counts(chosen if i is None else i, experts) for i in (None, kept)]
    assert torch.equal(slots, torch.stack([counts[0]] * 3 + [counts[1]]))
    of_balance = moe_core.balance_loss(exact, chosen, score=score, mask=mask) * (
        balance is not None
    )
    of_z = moe_core.z_loss(exact, mask=mask) * (z is not None)
    total = of_balance * (balance or 0) + of_z * (z or 0)
    expected = [total, torch.stack([of_balance, of_z, of_z.new_ones(())])]
    expected += torch.autograd.grad(3 * total, exact)
    got = [loss, values, *torch.autograd.grad(3 * loss, logits)]
    assert_close(got, expected, rtol=3e-5, atol=2e-7, check_dtype=False)


def test_many_chunks_add_up():
    logits = torch.randn(100, 1000, device=DEVICE, generator=torch.Generator(DEVICE).manual_seed(0))
    chosen = moe_core.route(logits, 2).indices
    with mock.patch("moe_torch.ops.triton_backend.balance._MOST_CHUNKS", 7):
        loss, slots, *_ = measure_routing(logits, None, chosen, None, "softmax", 1.0, 1.0)
    assert torch.equal(slots[0], moe_core.expert_counts(chosen, 1000))
    assert_close(loss, moe_core.balance_loss(logits, chosen) + moe_core.z_loss(logits))


@pytest.mark.parametrize(
    "rules",
    [{}, {"capacity_factor_train": 0.5, "score": "sigmoid"}, {"balance_coef": 0, "z_coef": 0}],
    ids=str,
)
@pytest.mark.parametrize("twice", [False, True])
def test_a_router_trains_and_counts_as_on_the_torch_backend(rules, twice):
    results = []
    for backend in ("triton", "torch"):
        torch.manual_seed(0)
        gate = Router(24, 6, 2, backend=backend, init_std=0.5, device=DEVICE, **rules)
        x = torch.randn(2, 20, 24, device=DEVICE).half().requires_grad_()
        weights = gate(x, torch.arange(40, device=DEVICE).view(2, 20) % 7 > 0)[1].weights
        loss = with_aux_loss(weights.square().sum() / 100, gate)
        grads = torch.autograd.grad(loss, [x, gate.weight], create_graph=twice)
        if twice:
            grads = torch.autograd.grad(with_aux_loss(grads[1].square().sum(), gate), gate.weight)
        (stats,) = routing_stats(gate).values()
        results.append([weights, *grads, stats.counts, stats.dropped_share, stats.balance_loss])
    assert_close(*results)


def test_a_nan_reaches_the_loss():
    logits = torch.tensor([[0.0, math.nan], [-math.inf, math.nan]], device=DEVICE)
    chosen = torch.ones(1, 1, dtype=torch.int64, device=DEVICE)
    for row in logits[:, None]:
        assert measure_routing(row, None, chosen, None, "softmax", 1.0, 1.0)[2][:2].isnan().all()


@interpreter_only
def test_a_step_takes_at_most_35_launches_and_a_token_6():
    from benchmarks.launches import count_launches

    layer = SparseMLP(128, 128, 128, router_top_k=8, backend="triton", dtype=torch.bfloat16)
    torch.use_deterministic_algorithms(False)  # It fills all fresh memory.
    step = count_launches(layer, 8192, candidate=3)
    assert step.count("list_tiles") == 2
    assert 25 <= len(step) <= 35, step
    assert len(token := count_launches(layer.eval(), 1)) == 6, token
