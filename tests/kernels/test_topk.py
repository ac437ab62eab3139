"""The fused top-k, against moe_core.route."""

import contextlib
import math
from functools import partial
from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from moe_core import route
from moe_torch import Router
from moe_torch.ops import topk
from moe_torch.ops.topk import route_logits
from moe_torch.ops.triton_backend import launch
from tests.kernels.cases import DEVICE, examples, layouts, relaid, seeds

fused = partial(route_logits, backend="triton")
SCORES = ["softmax", "sigmoid", "sqrt_softplus"]
EXTREMES = [-math.inf] * 4 + [-200.0, -60.0, -41.0, -17.0, -0.0, 0.0, 1e-42, -1e-42, 30.0, 90.0]


@st.composite
def problems(draw, specials):
    num_groups, size = draw(st.sampled_from([(1, 1), (2, 2), (3, 5), (5, 1), (8, 16), (1, 130)]))
    top_groups = draw(st.integers(1, num_groups))
    leading = draw(st.sampled_from([(9,), (2, 3), (1,), (0,), (40,)]))
    generator = torch.Generator().manual_seed(draw(seeds))
    shape = (*leading, num_groups * size)
    logits = torch.randn(shape, generator=generator)
    if draw(st.booleans()):
        logits = logits.round()
    odd = torch.tensor(specials)[torch.randint(len(specials), shape, generator=generator)]
    share = draw(st.sampled_from([0, 0.1, 1]))
    logits = torch.where(torch.rand(shape, generator=generator) < share, odd, logits)
    bias = (torch.randn(shape[-1], generator=generator) * 2).round() / 4
    mask = torch.rand(leading, generator=generator) < 0.7
    options = {
        "k": draw(st.integers(1, min(top_groups * size, 9))),
        "score": draw(st.sampled_from(SCORES)),
        "normalize": draw(st.sampled_from([None, True, False])),
        "scale": draw(st.sampled_from([1.0, 2.5])),
        "bias": bias.to(DEVICE) if draw(st.booleans()) else None,
        "groups": draw(st.sampled_from([None, (num_groups, top_groups)])),
        "group_score": draw(st.sampled_from(["top2_sum", "max"])),
        "mask": mask.to(DEVICE) if draw(st.booleans()) else None,
    }
    return relaid(logits.to(DEVICE), draw(layouts)), options


@pytest.mark.filterwarnings("ignore:All-NaN slice")
@examples(150)
@given(problems([*EXTREMES, math.nan, -math.nan, math.inf]))
def test_choices_are_bit_equal_to_the_cores(problem):
    logits, options = problem
    got, expected = fused(logits, **options), route(logits, **options)
    assert torch.equal(got.indices, expected.indices)
    torch.testing.assert_close(got.weights, expected.weights, rtol=2e-5, atol=1e-30, equal_nan=True)


@examples(80)
@given(problems(EXTREMES))
def test_first_and_second_derivatives_equal_the_cores(problem):
    logits, options = problem
    indices = route(logits, **options).indices
    upstream = torch.arange(indices.numel(), device=DEVICE).cos().view(indices.shape)
    results = []
    for function, dtype in [
        (fused, torch.float32),
        (partial(route, indices=indices), torch.float64),
    ]:
        leaf = logits.to(dtype).requires_grad_()
        loss = (function(leaf, **options).weights * upstream).sum()
        (first,) = torch.autograd.grad(loss, leaf, create_graph=True)
        results.append(
            [first.double(), torch.autograd.grad(first.square().sum(), leaf)[0].double()]
        )
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("score", SCORES)
@pytest.mark.parametrize("normalize", [False, True])
def test_padding_and_empty_slots_spread_no_nan(score, normalize):
    logits = torch.tensor([[0.0, -math.inf, -math.inf], [math.nan] * 3], device=DEVICE)
    mask = torch.tensor([1, 0], device=DEVICE)
    weights, indices = fused(
        logits.requires_grad_(), 2, score=score, normalize=normalize, mask=mask
    )
    weights.backward(torch.ones_like(weights).masked_fill(indices < 0, math.nan))
    assert indices.tolist() == [[0, -1], [-1, -1]]
    assert logits.grad[0, 0].isfinite()
    assert not logits.grad.flatten()[1:].any()


def test_routing_is_one_launch_and_the_torch_backend_takes_none():
    logits = torch.randn(5, 8, device=DEVICE, dtype=torch.bfloat16)
    with mock.patch.object(launch, "run", wraps=launch.run) as run:
        expected = route_logits(logits, 2, backend="torch")
        assert run.call_count == 0
        torch.testing.assert_close(fused(logits, 2), expected)
        assert run.call_count == 1


def test_fp64_takes_the_cores_path():
    logits = torch.randn(5, 8, device=DEVICE)
    exactly = partial(torch.testing.assert_close, rtol=0, atol=0)
    exactly(fused(logits.double(), 2), route(logits.double(), 2))


@pytest.mark.parametrize("supported", [True, False])
def test_the_operator_keeps_torchs_rules(supported):
    logits = torch.randn(6, 3, 2, device=DEVICE).permute(2, 1, 0).requires_grad_()
    rest = (torch.zeros(6, device=DEVICE), None, 2, "sigmoid", True, 2, 1, "max", "triton")
    missing = {"router_kernels": lambda *_: None, "runs_triton": lambda *_: False}
    with contextlib.nullcontext() if supported else mock.patch.multiple(topk, **missing):
        torch.library.opcheck(torch.ops.moe_torch.top_k, (logits, *rest))


def test_one_compiled_graph_serves_every_token_count():
    options = {"k": 2, "score": "sigmoid", "groups": (2, 1), "scale": 2.0}
    compiled = torch.compile(
        lambda logits: fused(logits, **options), fullgraph=True, dynamic=True, backend="aot_eager"
    )
    for tokens, stance in [(5, "default"), (11, "fail_on_recompile")]:
        logits = torch.randn(tokens, 8, device=DEVICE, requires_grad=True)
        with torch.compiler.set_stance(stance):
            routings = compiled(logits), route(logits, **options)
        torch.testing.assert_close(*routings)
        torch.testing.assert_close(
            *(torch.autograd.grad(r[0][:, 0].sum(), logits) for r in routings)
        )


@pytest.mark.parametrize(
    "options",
    [
        {"k": 9},
        {"k": 2, "score": "tanh"},
        {"k": 2, "groups": (3, 1)},
        {"k": 2, "bias": torch.zeros(7, device=DEVICE)},
        {"k": 2, "mask": torch.ones(4, device=DEVICE)},
    ],
)
def test_bad_options_raise_the_cores_errors(options):
    def by_router(logits, k, bias=None, mask=None, **settings):
        router = Router(1, 8, 2, bias_rate=0.0, backend="triton", device=DEVICE)
        for name, value in {"top_k": k, **settings}.items():
            setattr(router, name, value)
        router.e_score_correction_bias = bias
        return router.choose(logits, mask)

    messages = []
    for function in (by_router, route):
        with pytest.raises(ValueError, match=list(options)[-1]) as caught:
            function(torch.zeros(5, 8, device=DEVICE), **options)
        messages.append(str(caught.value))
    assert messages[0].endswith(messages[1]) or "top_k=9 is more than" in messages[0]
