"""A few tokens without gradients have a schedule of their own, which must agree with training."""

import pytest
import torch

from moe_core import route
from moe_torch import ClampedSwiGLU, MLPExperts, add_lora

GPT_OSS = {"transposed": True, "interleaved": True, "activation": ClampedSwiGLU(limit=1.0)}


@pytest.mark.parametrize(
    "options", [{}, {"bias": True}, {"gated": False}, {**GPT_OSS, "bias": True}]
)
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("tokens", "real"), [(0, 0), (1, 0), (1, 1), (16, 13), (7, 7), (30, 30), (90, 85)]
)
@pytest.mark.parametrize("rank", [0, 2])
def test_decoding_agrees_with_training(options, dtype, tokens, real, rank):
    torch.manual_seed(0)
    experts = MLPExperts(6, 8, 5, dtype=dtype, **options)
    if rank:
        add_lora(experts, rank, 3)
    for parameter in experts.parameters():
        torch.nn.init.normal_(parameter, std=0.3)
    x = torch.randn(tokens, 8, dtype=dtype)
    routing = route(torch.randn(tokens, 6), 3, mask=torch.arange(tokens) < real)
    with torch.no_grad():
        actual = experts(x, routing)
    tolerance = {"rtol": 0.02, "atol": 0.02} if dtype == torch.bfloat16 else {}
    torch.testing.assert_close(actual, experts(x, routing), **tolerance)


def operations(function):
    with torch.profiler.profile() as profile:
        function()
    return sum(event.name.startswith("aten::") for event in profile.events())


def test_one_token_takes_far_fewer_operations_than_a_training_forward():
    experts, x = MLPExperts(32, 64, 32), torch.randn(1, 64)
    routing = route(torch.arange(32.0)[None], 8)
    training = operations(lambda: experts(x, routing))
    assert operations(torch.no_grad()(lambda: experts(x, routing))) < 0.6 * training


@pytest.mark.parametrize("k", [2, 8])
@torch.no_grad()
def test_an_adapter_at_most_doubles_the_operations_for_one_token(k):
    experts, x = MLPExperts(32, 64, 32), torch.randn(1, 64)
    routing = route((torch.arange(32.0) % 4)[None], k)  # No two neighbours.
    plain = operations(lambda: experts(x, routing))
    add_lora(experts, 8, 16)
    assert operations(lambda: experts(x, routing)) <= 2 * plain
