"""A replayed token that is ``UNRECORDED`` routes as it would without a record."""

import pytest
import torch

from moe_core import Routing
from moe_torch import Router
from moe_torch.layers.router.replay import Replay
from moe_torch.layers.router.rules import UNRECORDED


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"score": "sigmoid", "bias_rate": 0.1, "groups": (3, 2)},
        {"noise": "gaussian"},
        {"policy": "sinkhorn"},
        {"policy": "expert_choice", "min_capacity": 0},
    ],
)
@pytest.mark.parametrize("has_native", [False, True])
def test_each_token_gets_the_routing_and_gradient_of_its_own_case(options, has_native):
    router = Router(4, 6, 2, balance_coef=0.0, z_coef=0.0, **options)
    logits = torch.randn(2, 5, 6, requires_grad=True)
    mask = torch.arange(5) < torch.tensor([[5], [4]])
    unrecorded = (torch.arange(5) >= torch.tensor([[2], [3]]))[..., None]

    def route(replayed):
        torch.manual_seed(0)
        replay = None if replayed is None else Replay("", replayed, None, (), set())
        router.policy.recorder.replaying = replay
        # The worst experts, which no formula would choose.
        native = Routing(*logits.sigmoid().topk(2, largest=False)) if has_native else None
        return router.policy(logits, router, mask, native)

    free = route(None)
    recorded = torch.rand(2, 5, 6).topk(free.indices.shape[-1]).indices
    pairs = zip(free, route(recorded), strict=True)
    expected = Routing(*(torch.where(unrecorded, *pair) for pair in pairs))
    actual = route(recorded.masked_fill(unrecorded, UNRECORDED))
    torch.testing.assert_close(actual, expected)
    slope = torch.randn_like(actual.weights)
    grads = [torch.autograd.grad(r.weights, logits, slope) for r in (actual, expected)]
    torch.testing.assert_close(*grads)
