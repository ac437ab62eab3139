import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

import moe_core
import moe_torch
from moe_torch import MLPExperts, MoEBlock, Router, SharedExpert, SparseMLP
from tests import reference
from tests.layers.toys import MAIN_MODES, MODES, gradients, paired

KINDS = [{"zero_experts": 3}, {"latent_size": 5}, {"zero_experts": 3, "latent_size": 5}]


def by_hand(layer, x, mask):
    weights, indices = moe_core.route(x @ layer.gate.weight.T, 3, mask=mask)
    into, out_of = (getattr(layer, f"fc{n}_latent_proj", nn.Identity()) for n in (1, 2))
    real = weights * (indices < 4), indices.where(indices < 4, -1)
    y = reference.expert_mlp(into(x), real, layer.experts.gate_up_proj, layer.experts.down_proj)
    return (
        out_of(y) + x * (weights * (indices >= 4)).sum(-1, keepdim=True) + layer.shared_experts(x)
    )


@pytest.mark.parametrize(("kind", "mode"), paired(KINDS, MAIN_MODES), ids=str)
def test_output_and_gradients_equal_the_formula(kind, mode):
    layer = SparseMLP(4, 8, 6, 3, router_loss=False, shared_intermediate_size=7, **kind).double()
    x, mask = torch.randn(2, 9, 8).double().requires_grad_(), torch.rand(2, 9) < 0.8
    results = []
    for call in (MODES[mode](layer), lambda *args: by_hand(layer, *args)):
        (y := call(x, mask)).square().sum().backward()
        results.append((y, x.grad, gradients(layer)))
        x.grad = None
    assert_close(*results)
    counts = moe_torch.routing_stats(layer)[""].counts
    assert (len(counts), counts.sum()) == (4 + kind.get("zero_experts", 0), 3 * mask.sum())


def test_a_zero_expert_costs_no_product():
    layer, x = SparseMLP(4, 8, 16, 2, zero_experts=4), torch.randn(50, 8)
    with FlopCounterMode(display=False) as counter, moe_torch.record_routing(layer) as record:
        layer(x)
    real = int((record.indices[""] < 4).sum())
    assert 0 < real < 100
    assert counter.get_total_flops() == 2 * 50 * 8 * 8 + real * 6 * 8 * 16


@pytest.mark.parametrize("kind", KINDS, ids=str)
def test_nan_in_padding_reaches_no_gradient(kind):
    block, x = MoEBlock(SparseMLP(4, 8, 6, router_loss=False, **kind)), torch.randn(3, 8)
    x[2] = torch.nan
    for module in (block, block.layer):
        module(x, torch.tensor([True, True, False])).sum().backward()
        assert all(grad.isfinite().all() for grad in gradients(module).values())


def test_the_keys_are_nemotrons_and_a_reset_gives_the_first_weights():
    torch.manual_seed(0)
    direct = SparseMLP(4, 8, 6, latent_size=5, shared_intermediate_size=3)
    late = SparseMLP(4, 8, 6, latent_size=5, shared_intermediate_size=3, device="meta")
    torch.manual_seed(0)
    late.to_empty(device="cpu").reset_parameters()
    assert_close(late.state_dict(), direct.state_dict(), rtol=0, atol=0)
    names = ("fc1_latent_proj.weight", "fc2_latent_proj.weight", "experts.down_proj")
    assert [direct.state_dict()[name].shape for name in names] == [(5, 8), (8, 5), (4, 5, 6)]


def test_packed_and_adapted_latent_experts_equal_their_twin_under_autocast():
    layer = SparseMLP(4, 24, 64, latent_size=64, zero_experts=2, router_loss=False)
    moe_torch.add_lora(moe_torch.quantize_experts(layer, "int4"), 2, 4)
    twin, x, results = moe_torch.dequantize_experts(copy.deepcopy(layer)), torch.randn(70, 24), []
    for each in (layer, twin):
        with torch.autocast("cpu"):
            y = each(x)
        y.sum().backward()
        results.append((y, gradients(each)))
    assert results[0][0].dtype == torch.bfloat16
    assert_close(*results)


def test_parts_that_do_not_fit_are_refused():
    gate, experts, linears = (
        Router(8, 6, 2),
        MLPExperts(4, 5, 3),
        (nn.Linear(8, 5), nn.Linear(5, 8)),
    )
    layer = SparseMLP.from_parts(gate, experts, SharedExpert(8, 3), latent=linears, zero_experts=2)
    assert MoEBlock(layer)(torch.randn(3, 8)).shape == (3, 8)
    for options, message in [
        ({"latent": linears}, "agree on num_experts"),
        ({"zero_experts": 2}, "agree on hidden_size"),
        ({"zero_experts": 2, "latent": linears[::-1]}, "agree on hidden_size"),
        ({"zero_experts": 2, "latent": (nn.Linear(8, 4), linears[1])}, "agree on the latent size"),
        ({"zero_experts": -1}, "zero_experts=-1"),
    ]:
        with pytest.raises(ValueError, match=message):
            SparseMLP.from_parts(gate, experts, **options)
    with pytest.raises(TypeError, match="latent must be a pair"):
        SparseMLP.from_parts(gate, experts, latent=linears[0])
    with pytest.raises(ValueError, match="latent_size=0"):
        SparseMLP(4, 8, 6, latent_size=0)
