import copy

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.utils.flop_counter import FlopCounterMode

from moe_core import Routing, route
from moe_torch import (
    GroupedLinear,
    MLPExperts,
    MoEBlock,
    Router,
    SharedExpert,
    SparseMLP,
    add_lora,
    with_aux_loss,
)
from tests import reference
from tests.layers.toys import compiled, gradients, router_gradient, tokens, toy
from tests.ops.cases import assert_near

pytestmark = pytest.mark.filterwarnings("ignore:a router's auxiliary")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_equals_transformers_mixtral_block(device, dtype):
    mixtral = pytest.importorskip("transformers.models.mixtral.modeling_mixtral")
    config = mixtral.MixtralConfig(hidden_size=64, intermediate_size=128, num_local_experts=8)
    config._experts_implementation = "eager"
    block = mixtral.MixtralSparseMoeBlock(config)
    torch.manual_seed(0)
    for parameter in block.parameters():
        parameter.data = (torch.randn(parameter.shape) / 8).to(dtype).float()
    layer = SparseMLP(
        num_experts=8,
        hidden_size=64,
        intermediate_size=128,
        router_top_k=2,
        router_norm=True,
        router_loss=False,
        mlp_activation="silu",
        mlp_gated=True,
        return_gate_logits=True,
    )
    layer = layer.to(dtype).to(device)
    layer.load_state_dict(block.state_dict())
    x = torch.randn(2, 9, 64).to(dtype)
    theirs, ours = x.float().clone().requires_grad_(), x.to(device).requires_grad_()
    expected, (y, logits) = block(theirs), layer(ours)
    expected.sum().backward()
    y.sum().backward()
    got = {"y": y, "x": ours.grad} | gradients(layer)
    assert_near(got, {"y": expected, "x": theirs.grad} | gradients(block), dtype)
    torch.testing.assert_close(logits.cpu(), block.gate(theirs)[0])


def test_top_1_leaves_the_router_a_gradient():
    layer = toy(balance_coef=0)
    y = layer(tokens(1))
    y.sum().backward()
    assert y.item() == pytest.approx(0.75)
    assert router_gradient(layer) == pytest.approx([0.1875, -0.1875])


@pytest.mark.parametrize("shape", [(8,), (0, 8), (2, 0, 8), (2, 3, 4, 8)])
def test_any_leading_dimensions(shape):
    layer = SparseMLP(4, 8, 6, shared_intermediate_size=4, return_gate_logits=True)
    x = torch.randn(shape, requires_grad=True)
    y, logits = layer(x)
    y.sum().backward()
    assert (y.shape, logits.shape) == (x.shape, (x.numel() // 8, 4))
    assert all(p.grad.isfinite().all() for p in layer.parameters())


def test_padding_changes_no_output_and_no_drop():
    torch.manual_seed(0)
    layer = SparseMLP(4, 8, 6, router_capacity_factor_train=0.5, router_min_capacity=0)
    x, mask = torch.randn(40, 8), torch.rand(40) < 0.5
    y = layer(x, mask)
    torch.testing.assert_close(y[mask], layer(x[mask]))
    assert not y[~mask].any()


@pytest.mark.sampled(2)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("kind", ["layer", "shared", "block", "compiled"])
def test_nan_in_padding_acts_as_zero(dtype, kind):
    layer = SparseMLP(
        4, 8, 6, shared_intermediate_size=4 if kind == "shared" else None, dtype=dtype
    )
    model = MoEBlock(layer, pre_norm=True) if kind == "block" else layer
    call = compiled(model) if kind == "compiled" else model
    x, mask, results = torch.randn(5, 8, dtype=dtype), torch.arange(5) < 3, []
    for padding in ([0.0, 0.0], [torch.nan, torch.inf]):
        x[3:] = torch.tensor(padding)[:, None]
        y = call(x, mask)
        with_aux_loss(y[mask].square().sum(), model).backward()
        results.append((y, gradients(model)))
    torch.testing.assert_close(*results, rtol=0, atol=0)


@pytest.mark.parametrize("fused", [True, False])
@pytest.mark.parametrize("shape", [(5, 8), (2, 5, 8)])
def test_the_output_is_no_view_and_can_be_changed_in_place(fused, shape):
    layer, x = SparseMLP(4, 8, 6), torch.randn(shape, requires_grad=True)
    layer.experts.fused = fused
    y = layer(x)
    assert y._base is None  # FSDP would lose its hook.
    y += x
    grads = (torch.autograd.grad(t.square().sum(), x) for t in (y, layer(x) + x))
    torch.testing.assert_close(*grads)


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("lora", [False, True])
def test_forward_mode_is_right_on_the_composed_path_and_else_refused(training, lora):
    torch.manual_seed(0)
    layer = SparseMLP(4, 8, 6, mlp_bias=True, shared_intermediate_size=4, dtype=torch.float64)
    for parameter in (add_lora(layer, 2, 4) if lora else layer).train(training).parameters():
        parameter.data.normal_(0, 0.4)
    x, tangent = torch.randn(2, 5, 8, dtype=torch.float64)
    expected = (layer(x + 1e-6 * tangent) - layer(x - 1e-6 * tangent)) / 2e-6

    def with_duals():
        with forward_ad.dual_level():
            return forward_ad.unpack_dual(layer(forward_ad.make_dual(x, tangent))).tangent

    def with_jvp():
        return torch.func.jvp(layer, (x,), (tangent,))[1]

    for function in (with_jvp, with_duals, torch.no_grad()(with_jvp), torch.no_grad()(with_duals)):
        layer.experts.fused = True
        with pytest.raises(RuntimeError, match=r"forward-mode.*fused=False"):
            function()
        layer.experts.fused = False
        torch.testing.assert_close(function(), expected, rtol=1e-6, atol=1e-8)


def flops(function):
    with FlopCounterMode(display=False) as counter:
        function()
    return counter.get_total_flops()


@pytest.mark.parametrize("fused", [True, False])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_flops_are_those_of_the_products_that_are_asked_for(fused, dtype):
    layer, x = SparseMLP(4, 8, 6, dtype=dtype), torch.randn(10, 8, dtype=dtype, requires_grad=True)
    layer.experts.fused = fused
    router, experts = 2 * 10 * 8 * 4, 6 * 10 * 2 * 8 * 6
    assert flops(torch.no_grad()(lambda: layer(x.detach()))) == router + experts
    assert flops(lambda: layer(x).sum().backward()) == 3 * (router + experts)
    loss = layer(x).sum()
    assert flops(lambda: torch.autograd.grad(loss, x, retain_graph=True)) == router + experts
    assert flops(lambda: loss.backward(inputs=[layer.experts.down_proj])) == experts // 3


def test_autocast_keeps_the_router_and_the_gradients_in_fp32(target):
    layer = SparseMLP(4, 16, 8, return_gate_logits=True, backend=target.backend).to(target.device)
    x = torch.randn(9, 16, device=target.device)
    with torch.autocast(target.device, torch.bfloat16):
        y, logits = layer(x)
    y.sum().backward()
    assert y.dtype == torch.bfloat16
    assert torch.equal(logits, layer(x)[1])
    assert {p.grad.dtype for p in layer.parameters()} == {torch.float32}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("recompute", "bound"), [(None, 1.15), ("full", 1.3)])
def test_saved_bytes_on_the_granite_shape(dtype, recompute, bound):
    count, hidden, width, k = 64, 1024, 512, 8
    layer = SparseMLP(32, hidden, width, k, recompute=recompute, device="meta", dtype=dtype)
    layer.to_empty(device="cpu").gate.reset_parameters()
    x = torch.randn(count, hidden, dtype=dtype, requires_grad=True)
    _, saved = reference.saved_bytes(lambda: layer(x), list(layer.parameters()))
    least = count * (hidden + (0 if recompute else 2 * k * width)) * dtype.itemsize
    assert least <= saved <= bound * least


@pytest.mark.sampled(2)
@pytest.mark.parametrize("policy", ["top_k", "expert_choice"])
def test_dropping_saves_memory_for_the_filled_slots_only(policy):
    gate = Router(64, 8, 4, policy=policy, capacity_factor_train=0.25, balance_coef=0, z_coef=0)
    layer = SparseMLP.from_parts(gate, MLPExperts(8, 64, 256))
    x = torch.randn(128, 64, requires_grad=True)
    for call in (layer, compiled(layer)):
        _, saved = reference.saved_bytes(lambda c=call: c(x), list(layer.parameters()))
        assert saved <= 1.15 * 4 * (128 * 64 + 2 * 128 * 256)


@pytest.mark.sampled(3)
@pytest.mark.parametrize(
    ("dynamic", "batches"),
    [(False, [[1, 1, 1, 1], [1, -1, -1, -1]]), (True, [[1] * 5, [1, -1, 2] * 3, [-1] * 100])],
)
def test_one_graph_serves_every_load(target, dynamic, batches):
    layer = toy(outputs=(2.0, 3.0), backend=target.backend).to(target.device)
    layer.experts.backend = target.backend
    call = compiled(layer, dynamic=dynamic)
    for values in batches:
        x, results = tokens(*values).to(target.device), []
        for function in (call, layer):
            with torch._dynamo.config.patch(error_on_recompile=True):
                y = function(x)
            with_aux_loss(y.sum(), layer).backward()
            results.append((y, gradients(layer)))
        torch.testing.assert_close(*results)


def test_from_parts_takes_any_module_with_the_same_call():
    class Gate(nn.Module):
        def forward(self, x, mask):
            return x, route(x, 1, normalize=True)

    class Experts(nn.Module):
        def forward(self, x, routing):
            return x * routing.indices

    layer = SparseMLP.from_parts(Gate(), Experts(), nn.Identity())
    assert layer(torch.tensor([[[1.0, 2.0, 3.0]]])).tolist() == [[[3, 6, 9]]]


def everything(**factory):
    gate = Router(8, 4, 2, bias=True, bias_rate=0.1, **factory)
    experts = MLPExperts(4, 8, 6, bias=True, **factory)
    shared = SharedExpert(8, 6, sigmoid_gate=True, bias=True, **factory)
    return MoEBlock(SparseMLP.from_parts(gate, experts, shared))


def test_meta_set_up_equals_direct_construction():
    torch.manual_seed(0)
    direct = everything()
    torch.manual_seed(0)
    block = everything(device="meta")
    assert block(torch.ones(3, 8, device="meta")).shape == (3, 8)
    block.to_empty(device="cpu")
    for tensor in block.state_dict().values():
        tensor.fill_(torch.nan)
    block.layer.gate.policy.ledger.counts.fill_(7)
    block.reset_parameters()
    torch.testing.assert_close(block.state_dict(), direct.state_dict(), rtol=0, atol=0)
    assert not block.layer.gate.e_score_correction_bias.any()
    assert not block.layer.gate.policy.ledger.counts.any()


@pytest.mark.parametrize("kind", [SparseMLP, Router, MLPExperts, GroupedLinear])
def test_skip_init_draws_nothing(kind):
    state = torch.get_rng_state()
    module = nn.utils.skip_init(kind, 4, 4, 2)
    assert torch.equal(torch.get_rng_state(), state)
    assert all(p.is_cpu for p in module.parameters())


def test_layers_and_experts_start_different_with_the_stated_spread():
    first, second = (SparseMLP(4, 256, 64).experts for _ in range(2))
    assert len(torch.cat([first.down_proj, second.down_proj])[:, 0].unique(dim=0)) == 8
    assert first.gate_up_proj.std().item() == pytest.approx((0.1 / 256) ** 0.5, rel=0.03)
    assert first.down_proj.std().item() == pytest.approx((0.1 / 64) ** 0.5, rel=0.03)


@pytest.mark.parametrize("pre_norm", [False, True])
def test_block_is_norm_residual_and_bias(pre_norm):
    block = MoEBlock(SparseMLP(4, 8, 6, dtype=torch.float64), pre_norm=pre_norm)
    nn.init.normal_(block.bias)
    x, mask = torch.randn(5, 8).double(), torch.tensor([1, 1, 0, 1, 1])

    def norm(v):
        return nn.functional.layer_norm(v, (8,))

    expected = x + block.layer(norm(x), mask) if pre_norm else norm(x + block.layer(x, mask))
    torch.testing.assert_close(block(x, mask), expected + block.bias)
    apart = copy.deepcopy(block)
    apart.return_bias = True
    torch.testing.assert_close(apart(x, mask), (expected, block.bias))


@pytest.mark.parametrize(
    "options",
    [
        {"router_top_k": 5},
        {"router_top_k": 2.0},
        {"hidden_size": 0},
        {"intermediate_size": 0},
        {"router_norm": "yes"},
        {"router_loss": "yes"},
        {"router_noisy_policy": "uniform"},
        {"router_noisy_policy": 1},
        {"router_capacity_factor_eval": 0},
        {"router_capacity_factor_train": "1"},
        {"router_min_capacity": -1},
        {"mlp_activation": "swiglu", "mlp_gated": False},
        {"mlp_activation": nn.ReLU},
        {"mlp_gated": "yes"},
        {"mlp_bias": "yes"},
        {"mlp_dropout": 2.0},
        {"shared_intermediate_size": 0},
        {"shared_sigmoid_gate": True},
        {"recompute": True},
        {"recompute_threshold": 0},
        {"backend": "cuda"},
        {"dtype": torch.int8},
    ],
    ids=str,
)
def test_an_error_starts_with_the_argument_as_it_was_written(options):
    with pytest.raises((TypeError, ValueError), match=rf"^{next(iter(options))}\b"):
        SparseMLP(**{"num_experts": 4, "hidden_size": 8, "intermediate_size": 6} | options)


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ((torch.ones(3, 7),), r"x has shape \(3, 7\)"),
        ((torch.ones(3, 8).long(),), "x has dtype"),
        ((torch.ones(3, 8).half(),), "x has dtype torch.float16 but gate_up_proj"),
        (([1.0] * 8,), "x must be"),
        ((torch.ones(3, 8), torch.ones(4).bool()), "mask has shape"),
    ],
)
def test_bad_input_is_named(inputs, message):
    with pytest.raises((TypeError, ValueError), match=message):
        SparseMLP(4, 8, 6)(*inputs)


def test_parts_must_agree():
    with pytest.raises(ValueError, match="num_experts"):
        SparseMLP.from_parts(Router(8, 4, 2), MLPExperts(5, 8, 6))
    with pytest.raises(ValueError, match="indices"):
        MLPExperts(2, 8, 6)(torch.ones(1, 8), Routing(torch.ones(1, 1), torch.tensor([[2]])))
