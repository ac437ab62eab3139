"""Settings change during training, as schedules do."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from examples.custom_routers import TopPRouter
from moe_torch import (
    MLPExperts,
    Router,
    SparseMLP,
    configure_routers,
    record_routing,
    routing_stats,
    update_bias,
    with_aux_loss,
)
from tests.layers.toys import MAIN_MODES, MODES, compiled, gradients, paired

START = {"top_k": 2, "bias_rate": 0.1, "balance_coef": 0.5, "z_coef": 0.1, "noise": "gaussian"}
START |= {"noise_std": 0.5, "sequence_balance_coef": 0.2}
COEFFICIENTS = [{name: 0.03} for name in START if name not in ("top_k", "noise")]
OTHERS = [{"top_k": 4}, {"z_coef": 0.0}, {"score": "sigmoid"}, {"scale": 2.0}]
OTHERS += [{"capacity_factor_train": 0.5}, {"noise_std": None, "noise": "jitter"}]
X = torch.randn(2, 16, 8, generator=torch.Generator().manual_seed(0), requires_grad=True)


def build(kind=Router, **changes):
    torch.manual_seed(0)
    return SparseMLP.from_parts(kind(8, 6, **START | changes), MLPExperts(6, 8, 4, init_std=0.5))


def step(layer, call=None, between=lambda: None):
    torch.manual_seed(1)
    y = (layer if call is None else call)(X)
    between()
    with_aux_loss(y.square().sum(), layer).backward()
    return y, gradients(layer), routing_stats(layer, reset=True).flat()


@pytest.mark.parametrize("assign", [False, True])
@pytest.mark.parametrize("change", COEFFICIENTS + OTHERS, ids=str)
def test_a_changed_router_equals_one_that_was_built_so(change, assign):
    layer, results = build(), []
    for name, value in change.items() if assign else ():
        setattr(layer.gate, name, value)
    configure_routers(layer, **{} if assign else change)
    assert {name: getattr(layer.gate, name) for name in change} == change
    for each in (layer, build(**change), build()):
        found = step(each)
        update_bias(each)
        results.append((*found, each.gate.e_score_correction_bias))
    assert_close(results[0], results[1], rtol=0, atol=0)
    with pytest.raises(AssertionError):
        assert_close(results[0], results[2])


@pytest.mark.sampled(2)
@pytest.mark.parametrize(("kind", "scope"), paired([Router, TopPRouter], ["microbatch", "global"]))
def test_a_compiled_layer_follows_new_coefficients_without_recompiling(kind, scope):
    layer, twin = (build(kind, balance_scope=scope) for _ in range(2))
    call = compiled(layer)
    for change in [{}, *COEFFICIENTS, {"balance_coef": 2}]:
        for each in (layer, twin):
            configure_routers(each, **change)
        with torch._dynamo.config.patch(error_on_recompile=True):
            assert_close(step(layer, call), step(twin))
    for each in (layer, twin):
        each.gate.top_k = 3
    assert_close(step(layer, call), step(twin))


@pytest.mark.sampled(2)
@pytest.mark.parametrize("mode", MAIN_MODES)
@pytest.mark.parametrize("kind", [Router, TopPRouter])
def test_a_forward_in_flight_keeps_its_coefficients(kind, mode):
    layer, expected = (
        build(kind, noise=None, noise_std=None),
        step(build(kind, noise=None, noise_std=None)),
    )
    found = step(
        layer, MODES[mode](layer), lambda: configure_routers(layer, balance_coef=9, z_coef=9)
    )
    assert_close(found, expected)


@pytest.mark.sampled(2)
@pytest.mark.parametrize(
    "mode",
    [
        "checkpoint",
        "reentrant",
        pytest.param("compiled-in-checkpoint", marks=pytest.mark.long),
        "compiled-in-reentrant",
    ],
)
@pytest.mark.parametrize(
    ("change", "kind"),
    paired([{"top_k": 3}, {"capacity_factor_train": 0.1, "min_capacity": 0}], [Router, TopPRouter]),
    ids=str,
)
def test_a_recomputation_has_its_forwards_other_settings_or_is_refused(kind, change, mode):
    layer = build(kind, capacity_factor_train=1.0)
    arguments = layer, MODES[mode](layer), lambda: configure_routers(layer, **change)
    if "compiled" in mode:
        with pytest.raises(RuntimeError, match="recomputed with other settings"):
            step(*arguments)
    else:
        assert_close(step(*arguments), step(build(kind, capacity_factor_train=1.0)))


@pytest.mark.parametrize(
    ("settings", "error", "message"),
    [
        ({"topk": 3}, TypeError, "Router has no setting 'topk'; use top_k, "),
        ({"num_experts": 3}, TypeError, "Router has no setting 'num_experts'"),
        ({"p": 0.1}, TypeError, "^Router has no setting 'p'"),
        ({"top_k": 5}, ValueError, "Router: top_k=5 is more than num_experts=4"),
        ({"z_coef": torch.tensor(1.0)}, TypeError, "TopPRouter: z_coef must be a number"),
        ({"bias_rate": None}, ValueError, "TopPRouter already has a balancing bias"),
        ({"bias_rate": 0.5}, ValueError, "^Router has no balancing bias; give it bias_rate=0.0"),
        ({"noise_std": 0.5}, ValueError, "^Router: noise_std=0.5 needs noise='gaussian'"),
    ],
)
def test_a_refused_setting_changes_no_router(settings, error, message):
    model = nn.Sequential(build(TopPRouter), SparseMLP(4, 8, 4))
    before = repr(model), model[0].gate.p
    with pytest.raises(error, match=message):
        configure_routers(model, **{"balance_coef": 7.0} | settings)
    assert (repr(model), model[0].gate.p) == before


def test_a_subclass_has_settings_of_its_own_and_may_reuse_our_names_for_tensors():
    class Learned(TopPRouter):
        def __init__(self, *args, **options):
            super().__init__(*args, **options)
            self.scale, self.noise = nn.Parameter(torch.ones(1)), nn.Linear(1, 1)
            self.register_buffer("groups", torch.zeros(1))

    layer = build(Learned)
    configure_routers(layer, p=0.9)
    layer.gate.groups = torch.ones(1)
    assert (layer.gate.p, layer.gate.groups, layer.gate.policy.rules.groups) == (0.9, 1, None)
    assert {"scale", "noise.weight", "groups"} < layer.gate.state_dict().keys()


def test_noise_std_reroutes_tokens_that_the_default_does_not():
    gate, x, moved = Router(64, 64, 1, init_std=0.1), torch.randn(1000, 64), []
    plain = gate(x)[1].indices
    for settings in ({"noise": "gaussian"}, {"noise_std": 0.5}, {"noise": None}):
        configure_routers(gate, **settings)
        moved.append((gate(x)[1].indices != plain).float().mean())
    assert moved[0] < 0.01 < 0.3 < moved[1]
    assert moved[2] == 0


def test_one_record_cannot_hold_two_top_ks():
    layer = build()
    with record_routing(layer):
        layer(X)
        layer.gate.top_k = 3
        with pytest.raises(ValueError, match="slots changed from 2 to 3"):
            layer(X)
