import pytest
import torch

import moe_core
from moe_torch import Router, routing_stats
from tests import reference
from tests.layers.toys import compiled

pytestmark = pytest.mark.filterwarnings("ignore:a router's auxiliary")


@pytest.fixture
def x():
    torch.manual_seed(0)
    return torch.randn(2, 24, 8)


def test_options_reach_route(x):
    options = {"score": "sigmoid", "scale": 2.5, "groups": (4, 2), "group_score": "max"}
    router = Router(8, 8, 2, bias=True, bias_rate=0.1, **options)
    router.bias.data.normal_()
    bias = router.e_score_correction_bias.normal_()
    logits, routing = router(x)
    torch.testing.assert_close(logits, x @ router.weight.T + router.bias)
    torch.testing.assert_close(routing, moe_core.route(logits, 2, bias=bias, **options))


@pytest.mark.parametrize("noise", ["jitter", "Gaussian"])
def test_noise_acts_in_training_only_and_not_on_the_returned_logits(x, noise):
    router = Router(8, 4, 2, noise=noise, noise_eps=0.5)
    logits, noisy = router(x)
    clean_logits, clean = router.eval()(x)
    assert torch.equal(logits, clean_logits)
    assert not torch.equal(noisy.indices, clean.indices)
    torch.testing.assert_close(clean, moe_core.route(logits, 2))


def test_sinkhorn_balances_in_training_only(x):
    router = Router(8, 4, 1, policy="sinkhorn")
    logits, routing = router(x + 3)
    torch.testing.assert_close(routing, moe_core.sinkhorn_route(logits, 1))
    torch.testing.assert_close(router.eval()(x + 3)[1], moe_core.route(logits, 1))


def test_expert_choice_fills_every_expert(x):
    _, routing = Router(8, 4, 2, policy="expert_choice")(x + 3)
    assert moe_core.expert_counts(routing.indices, 4).tolist() == [24] * 4


@pytest.mark.parametrize("priority", ["position", "weight", "random"])
def test_capacity_differs_between_training_and_evaluation(x, priority):
    factors = {"capacity_factor_train": 0.25, "capacity_factor_eval": 0.01, "min_capacity": 2}
    router = Router(8, 4, 2, drop_priority=priority, **factors)
    for capacity in (6, 2):
        torch.manual_seed(1)
        logits, routing = router(x)
        torch.manual_seed(1)
        rule = "position" if priority == "random" and not router.training else priority
        expected = moe_core.apply_capacity(moe_core.route(logits, 2), 4, capacity, priority=rule)
        torch.testing.assert_close(routing, expected)
        router.eval()


def test_losses_are_those_before_dropping(x):
    router = Router(8, 4, 2, capacity_factor_train=0.25)
    logits, routing = router(x)
    routing.weights.sum().backward()
    expected = moe_core.balance_loss(logits, moe_core.route(logits, 2).indices)
    torch.testing.assert_close(routing_stats(router)[""].balance_loss, expected)


def test_half_precision_computes_in_fp32_and_saves_x_as_it_is():
    router = Router(256, 4, 2, balance_coef=0, z_coef=0).bfloat16()
    x = torch.randn(512, 256).bfloat16().requires_grad_()
    (logits, _), saved = reference.saved_bytes(lambda: router(x))
    assert saved < 1.2 * x.nbytes
    plain = x.float() @ router.weight.float().T
    torch.testing.assert_close(logits, plain)
    grads = (torch.autograd.grad(y.sin().sum(), (x, router.weight)) for y in (logits, plain))
    torch.testing.assert_close(*grads)


def test_a_compiled_backward_stays_in_fp32_under_autocast(x):
    router = Router(8, 4, 2)
    with torch.autocast("cpu", torch.bfloat16):
        logits, _ = compiled(router)(x)
    grads = (torch.autograd.grad(y.sin().sum(), router.weight) for y in (logits, router(x)[0]))
    torch.testing.assert_close(*grads)


def test_keep_fp32_survives_casts_unrounded():
    router = Router(8, 4, 2, bias=True, keep_fp32=True, dtype=torch.bfloat16)
    weight = router.weight.clone()
    assert torch.equal(router.half().to(torch.bfloat16).weight, weight)
    assert router.weight.dtype == router.bias.dtype == torch.float32
    assert router.double().weight.dtype == torch.float64


@pytest.mark.parametrize(
    "options",
    [
        {"policy": "hash"},
        {"policy": "sinkhorn", "bias_rate": 0.1},
        {"groups": (3, 1)},
        {"score": "tanh"},
        {"noise_eps": -1, "noise": "jitter"},
        {"drop_priority": "oldest"},
        {"balance_scope": "batch"},
        {"balance_coef": -1},
        {"bias_rate": float("nan")},
    ],
    ids=str,
)
def test_bad_options_are_named(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        Router(8, 4, 2, **options)


def test_too_few_experts_in_the_kept_groups_names_top_k():
    with pytest.raises(ValueError, match=r"^top_k=3 is more than the 2"):
        Router(8, 4, 3, groups=(2, 1))
