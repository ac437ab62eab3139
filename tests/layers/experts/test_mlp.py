import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from moe_core import Routing
from moe_torch import MLPExperts, SharedExpert, SparseMLP, with_aux_loss
from moe_torch.layers.experts.recompute import Recompute
from tests import reference
from tests.conftest import ON_HARDWARE, TARGETS
from tests.layers.toys import MODES, gradients, only, paired
from tests.ops.cases import assert_near


@pytest.mark.parametrize("counted", [False, True])
@pytest.mark.parametrize("chosen", [slice(None), slice(1, 4, 2)], ids=str)
def test_padded_layout_equals_each_expert_on_its_rows(target, counted, chosen):
    torch.manual_seed(0)
    experts = MLPExperts(4, 6, 5, bias=True, init_std=0.5, backend=target.backend)
    experts.down_proj_bias.data.normal_()
    ids = torch.arange(4)[chosen]
    x = torch.randn(2, len(ids), 3, 6)
    x[..., 0] = 0  # Which must not be taken for padding.
    counts = torch.randint(4, (2, len(ids))) if counted else torch.full((2, len(ids)), 3)
    indices = torch.where(torch.arange(3) < counts[..., None], ids[:, None], -1)[..., None]
    weights = (experts.gate_up_proj, experts.down_proj)
    biases = (experts.gate_up_proj_bias, experts.down_proj_bias)
    expected = reference.expert_mlp(x, (torch.ones(indices.shape), indices), *weights, *biases)
    expected.square().sum().backward()
    expected = {"y": expected} | gradients(experts)

    x = x.masked_fill(indices < 0, torch.nan).to(target.device)
    counts = counts.to(target.device) if counted else None
    y = experts.to(target.device).forward_padded(x, counts=counts, experts=chosen)
    y.square().sum().backward()
    assert_near({"y": y} | gradients(experts), expected, torch.float32)


def test_bad_padded_layouts_are_named():
    experts = MLPExperts(4, 6, 5)
    with pytest.raises(ValueError, match="x has shape"):
        experts.forward_padded(torch.ones(1, 4, 3, 6), experts=slice(2))
    with pytest.raises(ValueError, match="counts holds 4"):
        experts.forward_padded(torch.ones(1, 4, 3, 6), torch.full((1, 4), 4))


def test_dropout_acts_in_training_only():
    layer = SparseMLP(4, 8, 16, mlp_dropout=0.5, shared_intermediate_size=8)
    x = torch.ones(5, 8)
    assert not torch.equal(layer(x), layer(x))
    assert torch.equal(layer.eval()(x), layer(x))


@pytest.mark.parametrize(
    ("mode", "activation"), paired(["eager", "checkpoint", "reentrant"], ["silu", torch.tanh])
)
@pytest.mark.parametrize("target", only(TARGETS, *ON_HARDWARE), ids="-".join)
def test_recompute_modes_give_the_same_gradients_with_noise_and_dropout(target, mode, activation):
    results = []
    for recompute, threshold in [(None, 2), ("full", 2), ("adaptive", 1), ("adaptive", 9)]:
        torch.manual_seed(0)
        layer = SparseMLP(
            *(4, 8, 6),
            router_noisy_policy="gaussian",
            mlp_activation=activation,
            mlp_dropout=0.3,
            shared_intermediate_size=5,
            recompute=recompute,
            recompute_threshold=threshold,
            backend=target.backend,
            device=target.device,
        )
        x = torch.randn(13, 8, device=target.device, requires_grad=True)
        call = MODES[mode](layer) if recompute else layer
        for _ in range(2):
            with_aux_loss(call(x).square().sum(), layer).backward()
        results.append({"x": x.grad} | gradients(layer))
    for result in results[1:]:
        torch.testing.assert_close(result, results[0], rtol=1e-5, atol=1e-8)


def test_adaptive_recomputes_only_while_an_expert_is_hot():
    experts, x = MLPExperts(4, 16, 64, recompute="adaptive"), torch.randn(32, 16)

    def saved(used):
        routing = Routing(torch.ones(32, 1), torch.arange(32)[:, None] % used)
        return reference.saved_bytes(lambda: experts(x, routing), list(experts.parameters()))[1]

    h = 32 * 128 * 4
    assert [saved(used) > h for used in (4, 1, 2, 1)] == [True, False, True, False]


def test_without_counts_adaptive_follows_the_previous_step():
    recompute = Recompute("adaptive", 2.0)
    assert recompute.wanted()
    for indices, verdict in (([0, 1, 2, 3], False), ([0, 0, 0, 1], True)):
        y = torch.ones(1, requires_grad=True) * 2
        recompute.watch(y, torch.tensor(indices)[:, None], 4)
        assert recompute.wanted() != verdict
        y.backward()
        assert recompute.wanted() == verdict


@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize("bias", [False, True])
def test_shared_expert_equals_the_formula(gated, bias):
    shared = SharedExpert(6, 5, sigmoid_gate=True, gated=gated, bias=bias, dtype=torch.float64)
    for parameter in shared.parameters():
        parameter.data.normal_()
    x = torch.randn(7, 6, dtype=torch.float64, requires_grad=True)
    a = reference.ACTIVATIONS["silu"]((shared.gate_proj or shared.up_proj)(x))
    plain = (
        shared.down_proj(a * shared.up_proj(x) if gated else a) * shared.output_gate(x).sigmoid()
    )
    leaves = [x, *shared.parameters()]
    results = ((y, torch.autograd.grad(y.sin().sum(), leaves)) for y in (shared(x), plain))
    torch.testing.assert_close(*results)


def test_shared_expert_saves_only_its_first_projections_and_repeats_no_product():
    shared, x = SharedExpert(32, 64), torch.randn(50, 32, requires_grad=True)
    with FlopCounterMode(display=False) as counter:
        y, saved = reference.saved_bytes(lambda: shared(x), list(shared.parameters()))
        y.sum().backward()
    assert saved <= 4 * 50 * (32 + 2 * 64)
    assert counter.get_total_flops() <= 3 * 2 * 50 * 3 * 32 * 64


def test_full_recomputation_covers_the_shared_expert():
    layer = SparseMLP(4, 256, 64, shared_intermediate_size=256, recompute="full")
    x = torch.randn(50, 256, requires_grad=True)
    assert reference.saved_bytes(lambda: layer(x), list(layer.parameters()))[1] < 1.3 * x.nbytes
