"""Features drawn at random, against a layer composed of the core's functions and a token loop."""

import copy
import gc

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import moe_core
from moe_torch import (
    MLPExperts,
    Router,
    SharedExpert,
    SparseMLP,
    add_lora,
    merge_lora,
    record_routing,
    replay_routing,
    routing_stats,
    update_bias,
    with_aux_loss,
)
from tests import reference
from tests.layers.toys import MODES, gradients
from tests.ops.cases import assert_near

E, K, H = 6, 2, 8

FEATURES = st.fixed_dictionaries(
    {
        "policy": st.sampled_from(["top_k", "top_k", "sinkhorn", "expert_choice"]),
        "score": st.sampled_from(["softmax", "sigmoid", "sqrt_softplus"]),
        "capacity": st.sampled_from([None, 0.7]),
        "scope": st.sampled_from(["microbatch", "sequence", "global"]),
        "recompute": st.sampled_from([None, "full", "adaptive"]),
        "activation": st.sampled_from(["silu", "gelu", torch.tanh]),
    }
    | {
        name: st.booleans()
        for name in ("mask", "shared", "bias", "bias_rate", "lora", "autocast", "dropout", "stored")
    }
)


def build(f, dropout=0.0):
    torch.manual_seed(0)
    gate = Router(
        *(H, E, K),
        policy=f["policy"],
        score=f["score"],
        capacity_factor_train=f["capacity"],
        min_capacity=0,
        bias_rate=0.1 if f["bias_rate"] and f["policy"] == "top_k" else None,
        balance_coef=0.5,
        z_coef=0.1,
        balance_scope=f["scope"],
    )
    layout = {"transposed": f["stored"], "interleaved": f["stored"]}
    mlp = {"activation": f["activation"], "bias": f["bias"], "dropout": dropout}
    experts = MLPExperts(E, H, 5, recompute=f["recompute"], **layout, **mlp)
    layer = SparseMLP.from_parts(gate, experts, SharedExpert(H, 4, **mlp) if f["shared"] else None)
    if f["lora"]:
        add_lora(layer, 2, 4)
        gate.requires_grad_()
    for tensor in layer.state_dict().values():
        tensor.copy_(tensor.normal_(0, 0.4).bfloat16())  # Values that autocast leaves exact.
    return layer


def by_hand(f, layer, x, mask):
    """The output and the auxiliary loss of a layer without adapters."""
    logits = x @ layer.gate.weight.T
    options = {"score": f["score"], "mask": mask}
    real = x.shape[:-1].numel() if mask is None else int(mask.sum())
    capacity = moe_core.expert_capacity(real, E, K, f["capacity"] or 1)
    if f["policy"] == "top_k":
        routing = moe_core.route(logits, K, bias=layer.gate.e_score_correction_bias, **options)
    elif f["policy"] == "sinkhorn":
        routing = moe_core.sinkhorn_route(logits, K, **options)
    else:
        routing = moe_core.expert_choice_route(logits, capacity, **options)
    by_sequence = f["scope"] == "sequence"
    balance = moe_core.balance_loss(logits, routing.indices, per_sequence=by_sequence, **options)
    if f["capacity"]:
        routing = moe_core.apply_capacity(routing, E, capacity)
    e = layer.experts
    weights = [w.mT if f["stored"] else w for w in (e.gate_up_proj, e.down_proj)]
    biases = (e.gate_up_proj_bias, e.down_proj_bias)
    y = reference.expert_mlp(x, routing, *weights, *biases, f["activation"], True, f["stored"])
    if shared := layer.shared_experts:
        gate = reference.ACTIVATIONS.get(f["activation"], f["activation"])(shared.gate_proj(x))
        y = y + shared.down_proj(gate * shared.up_proj(x))
    return y, 0.5 * balance + 0.1 * moe_core.z_loss(logits, mask=mask)


def inputs(f):
    generator = torch.Generator().manual_seed(1)
    x, dy = torch.randn(2, 2, 7, H, generator=generator).bfloat16().float()
    return x, dy, torch.arange(7) < torch.tensor([[7], [4]]) if f["mask"] else None


def step(f, layer, mode):
    x, dy, mask = inputs(f)
    torch.manual_seed(2)
    with torch.autocast("cpu", torch.bfloat16, enabled=f["autocast"]):
        y = MODES[mode](layer)(x.requires_grad_(), mask)
    with_aux_loss((y * dy).sum(), layer).backward()
    return {"y": y.detach(), "x": x.grad} | gradients(layer)


def check(f, mode):
    layer = build(f)
    plain = copy.deepcopy(layer).double()
    got = step(f, layer, mode)
    if f["lora"]:
        # The adapters' gradients by the chain rule, as merging is linear in each of them.
        adapters = {n: p.detach().clone() for n, p in plain.named_parameters() if "adapter" in n}
        adapted = copy.deepcopy(plain)
        merge_lora(plain)
        plain.experts.requires_grad_()
    x, dy, mask = inputs(f)
    x = x.double().requires_grad_()
    y, aux = by_hand(f, plain, x, mask)
    ((y * dy).sum() + aux).backward()
    expected = {"y": y.detach(), "x": x.grad} | gradients(plain)
    if f["lora"]:
        for name, value in adapters.items():
            moved = copy.deepcopy(adapted)
            moved.get_parameter(name).data += value.sign()
            merge_lora(moved)
            slope = sum(
                ((p - plain.get_parameter(n)) * expected[n]).sum()
                for n, p in moved.named_parameters()
                if n in expected
            )
            error = (got[name] * value.sign()).sum() - slope
            assert error.abs() <= (2e-2 if f["autocast"] else 3e-6) * got[name].abs().sum(), name
        got = {name: value for name, value in got.items() if name not in adapters}
        expected = {name: expected[name] for name in ("y", "x", "gate.weight")}
    assert_near(got, expected, torch.bfloat16 if f["autocast"] else torch.float32)


def check_with_dropout(f, mode):
    """No reference knows the masks, so the gradient must match the forward's own slope."""
    layer = build(f, 0.3).double()
    call = MODES[mode](layer)
    x, dy, mask = inputs(f)
    x = x.double().requires_grad_()

    def value():
        torch.manual_seed(2)
        return (call(x, mask) * dy).sum()

    with_aux_loss(value(), layer).backward()
    moves = {
        p: 1e-6 * p.grad.sign()
        for name, p in layer.named_parameters()
        if p.requires_grad and name != "gate.weight"
    }
    ends = []
    for sign in (1, -2):
        for parameter, move in moves.items():
            parameter.data += sign * move
        ends.append(value().item())
    expected = sum((p.grad * move).sum() for p, move in moves.items()).item()
    assert (ends[0] - ends[1]) / 2 == pytest.approx(expected, rel=1e-7, abs=0)


@settings(max_examples=200, deadline=None, derandomize=True)
@given(FEATURES, st.sampled_from(["eager", "checkpoint", "reentrant"]))
def test_any_combination_equals_the_reference(features, mode):
    (check_with_dropout if features["dropout"] else check)(features, mode)


@pytest.mark.long
@settings(max_examples=5, deadline=None, derandomize=True, phases=["generate"])
@given(FEATURES, st.sampled_from([mode for mode in MODES if "compiled" in mode]))
def test_any_compiled_combination_equals_the_reference(features, mode):
    (check_with_dropout if features["dropout"] else check)(features, mode)


@pytest.mark.long
def test_two_thousand_steps_do_not_grow_memory():
    gate = Router(H, E, K, bias_rate=0.01, balance_coef=0.01, balance_scope="global")
    layer = SparseMLP.from_parts(gate, MLPExperts(E, H, 4, recompute="adaptive"))
    optimizer = torch.optim.SGD(layer.parameters(), 0.01)

    def run(steps):
        for number in range(steps):
            x = torch.randn(2 + number % 7, H, requires_grad=True)
            with record_routing(layer) as record, torch.no_grad():
                layer(x)
            with replay_routing(layer, record):
                with_aux_loss(layer(x).square().mean(), layer).backward()
            optimizer.step()
            optimizer.zero_grad()
            update_bias(layer)
            routing_stats(layer)
        gc.collect()
        return len(gc.get_objects())

    settled = run(1200)
    assert run(800) - settled < 50
