"""Low-rank adapters on the experts, against weights that are merged by hand."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils import parametrizations, prune

from moe_core import Routing, route
from moe_torch import ClampedSwiGLU, MLPExperts, SparseMLP, add_lora, merge_lora
from tests.layers.toys import gradients
from tests.ops.cases import assert_near

LAYOUTS = {
    "plain": {},
    "ungated": {"gated": False, "activation": "gelu"},
    "gpt_oss": {
        "transposed": True,
        "interleaved": True,
        "bias": True,
        "activation": ClampedSwiGLU(limit=1.0),
    },
    "callable": {"activation": torch.tanh},
    "composed": {"fused": False},
    "recomputed": {"recompute": "full", "bias": True},
}


def adapted(**options):
    torch.manual_seed(0)
    experts = add_lora(MLPExperts(4, 6, 5, **options), rank=2, alpha=3)
    for parameter in experts.parameters():
        nn.init.normal_(parameter, std=0.5)
    return experts


def inputs(device="cpu", dtype=torch.float32):
    """Nine tokens, with one empty slot and an idle expert."""
    torch.manual_seed(1)
    weights, indices = route(torch.randn(9, 3, dtype=dtype), 2)
    weights[0, 1], indices[0, 1] = 0, -1
    x = torch.randn(9, 6, dtype=dtype).to(device).requires_grad_()
    return x, Routing(weights.to(device).requires_grad_(), indices.to(device))


def by_hand(experts, x, routing):
    """One token at a time, through W + alpha / rank * B @ A."""
    adapter, name = experts.adapter, "gate_up_proj" if experts.gated else "up_proj"
    w_in, w_out = getattr(experts, name), experts.down_proj
    if experts.transposed:
        w_in, w_out = w_in.mT, w_out.mT
    w_in = w_in + 1.5 * adapter.in_b @ adapter.in_a
    w_out = w_out + 1.5 * adapter.out_b @ adapter.out_a
    b_in, b_out = getattr(experts, f"{name}_bias"), experts.down_proj_bias
    act = {"silu": functional.silu, "gelu": functional.gelu}.get(experts.activation)
    act = act or experts.activation

    def expert(e, token):
        h = functional.linear(token, w_in[e], None if b_in is None else b_in[e])
        if experts.interleaved:
            a = act(h[0::2], h[1::2])
        else:
            a = act(h[:5]) * h[5:] if experts.gated else act(h)
        return functional.linear(a, w_out[e], None if b_out is None else b_out[e])

    return torch.stack(
        [
            sum(s * expert(e, token) for s, e in zip(weights, indices, strict=True) if e >= 0)
            for token, weights, indices in zip(x, *routing, strict=True)
        ]
    )


def output_and_gradients(function, experts, x, routing):
    y = function(x, routing)
    leaves = [x, routing.weights, *(p for p in experts.parameters() if p.requires_grad)]
    return y, torch.autograd.grad(y.sin().sum(), leaves)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_output_and_gradients_equal_those_of_merged_weights(layout, target):
    experts = adapted(**LAYOUTS[layout], backend=target.backend).to(target.device)
    experts.requires_grad_(layout in ("gpt_oss", "recomputed")).adapter.requires_grad_()
    arguments = (experts, *inputs(target.device))
    expected = output_and_gradients(lambda *args: by_hand(experts, *args), *arguments)
    torch.testing.assert_close(
        output_and_gradients(experts, *arguments), expected, rtol=1e-4, atol=1e-4
    )


@pytest.mark.parametrize("layout", LAYOUTS)
def test_merging_keeps_the_output_and_removes_the_adapters(layout):
    experts = adapted(**LAYOUTS[layout]).double()
    x, routing = inputs(dtype=torch.float64)
    expected, weight = experts(x, routing), experts.down_proj
    merge_lora(experts)
    torch.testing.assert_close(experts(x, routing), expected)
    assert experts.down_proj is weight
    assert experts.state_dict().keys() == MLPExperts(4, 6, 5, **LAYOUTS[layout]).state_dict().keys()


def offload(experts):
    pytest.importorskip("accelerate").cpu_offload(experts, torch.device("cpu"))


def tie(experts):
    experts.twin = MLPExperts(4, 6, 5)
    experts.twin.down_proj = experts.down_proj


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (offload, "offloaded"),
        (tie, "tied"),
        (lambda experts: parametrizations.weight_norm(experts, "down_proj"), "parametrized"),
        (lambda experts: prune.l1_unstructured(experts, "down_proj", 0.5), "pruned"),
    ],
)
def test_merging_into_weights_that_cannot_be_written_is_refused(change, message):
    model = nn.ModuleList([adapted(), adapted()])
    change(model[1])
    before = [experts(*inputs()) for experts in model]
    with pytest.raises(ValueError, match=f"cannot merge into 1: .*{message}"):
        merge_lora(model)
    torch.testing.assert_close([experts(*inputs()) for experts in model], before, rtol=0, atol=0)
    assert model[0].adapter is not None


def test_only_the_adapted_expert_changes():
    experts = add_lora(MLPExperts(2, 1, 1, activation="relu", gated=False), rank=1, alpha=1)
    with torch.no_grad():
        experts.up_proj.fill_(1)
        experts.down_proj.fill_(1)
        experts.adapter.out_a[1], experts.adapter.out_b[1] = 2, 3
    x, routing = torch.ones(2, 1), Routing(torch.ones(2, 1), torch.tensor([[0], [1]]))
    assert experts(x, routing).flatten().tolist() == [1, 7]
    assert merge_lora(experts)(x, routing).flatten().tolist() == [1, 7]


def test_new_adapters_change_nothing_and_alone_are_trained():
    layer, x = SparseMLP(4, 6, 5, shared_intermediate_size=3, router_loss=False), torch.randn(9, 6)
    expected = layer(x)
    y = add_lora(layer, 2, 4)(x)
    torch.testing.assert_close(y, expected)
    y.sum().backward()
    trained = {name for name, p in layer.named_parameters() if p.grad is not None}
    assert trained == {f"experts.adapter.{name}" for name in ("in_a", "in_b", "out_a", "out_b")}
    assert layer.experts.adapter.in_b.grad.any()


def seeded(experts, routing):
    def function(x, weights, *adapter):
        torch.manual_seed(0)
        names = [f"adapter.{name}" for name, _ in experts.adapter.named_parameters()]
        state = dict(zip(names, adapter, strict=True))
        return torch.func.functional_call(experts, state, (x, Routing(weights, routing.indices)))

    return function


@pytest.mark.parametrize("options", [{}, {"recompute": "full"}, {"fused": False}], ids=str)
@pytest.mark.parametrize("dropout", [0.0, 0.5])
def test_first_and_second_derivatives(options, dropout):
    experts, (x, routing) = (
        adapted(dropout=dropout, **options).double(),
        inputs(dtype=torch.float64),
    )
    function, leaves = seeded(experts, routing), [x, routing.weights, *experts.adapter.parameters()]
    assert torch.autograd.gradcheck(function, leaves, fast_mode=True)
    assert torch.autograd.gradgradcheck(function, leaves, fast_mode=True)


def test_create_graph_changes_no_gradient(target):
    layer = add_lora(SparseMLP(4, 6, 5, mlp_dropout=0.5, backend=target.backend), 2, 3)
    for parameter in layer.to(target.device).parameters():
        nn.init.normal_(parameter, std=0.5)
    x = inputs(target.device)[0]
    layer.gate.eval()
    y = layer(x)
    leaves = [x, *layer.experts.adapter.parameters()]
    results = [torch.autograd.grad(y.sum(), leaves, None, True, flag) for flag in (False, True)]
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)


@pytest.mark.sampled(3)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("frozen", ["x", "in_a in_b", "in_a out_b", "x in_a in_b out_a", ""])
@pytest.mark.parametrize(("tokens", "rank"), [(150, 20), (9, 1)])
def test_any_part_of_an_adapter_trains_at_any_rank(target, dtype, frozen, tokens, rank):
    torch.manual_seed(0)
    experts = add_lora(MLPExperts(3, 24, 5, backend=target.backend), rank, 1.5 * rank)
    for name, parameter in experts.named_parameters():
        parameter.data = (torch.randn(parameter.shape) / 4).bfloat16().float()
        parameter.requires_grad_("adapter" in name and name[8:] not in frozen.split())
    x = torch.randn(tokens, 24).bfloat16().double().requires_grad_("x" not in frozen)
    routing, twin = route(torch.randn(tokens, 3), 2), copy.deepcopy(experts).double()
    ours = x.detach().to(target.device, dtype).requires_grad_(x.requires_grad)
    y = experts.to(target.device, dtype)(ours, Routing(*(t.to(ours.device) for t in routing)))
    results = []
    for module, leaf, out in ((experts, ours, y), (twin, x, by_hand(twin, x, routing))):
        out.backward(torch.arange(out.numel()).sin().bfloat16().view(out.shape).to(out))
        results.append(
            {"y": out, **gradients(module)} | ({} if "x" in frozen else {"x": leaf.grad})
        )
    assert_near(*results, dtype)


@pytest.mark.parametrize("autocast", [False, True])
def test_half_precision_experts_get_fp32_adapters(autocast):
    dtype = torch.float32 if autocast else torch.bfloat16
    experts = add_lora(MLPExperts(4, 6, 5, dtype=dtype), 2, 3)
    experts.load_state_dict(adapted().state_dict())
    x, routing = inputs()
    with torch.autocast("cpu", enabled=autocast):
        y = experts(x.to(dtype), routing)
    y.sum().backward()
    assert (y.dtype, experts.adapter.in_a.grad.dtype) == (torch.bfloat16, torch.float32)
    expected = adapted()(x, routing)
    assert (y - expected).norm() < 0.03 * expected.norm()


def test_no_tokens_give_zero_gradients():
    experts = adapted()
    experts(torch.empty(0, 6), route(torch.empty(0, 4), 2)).sum().backward()
    assert not any(p.grad.any() for p in experts.adapter.parameters())


def test_backward_keeps_little_more_than_the_input_and_first_projection():
    experts = add_lora(MLPExperts(4, 256, 128), rank=2, alpha=2)
    x, routing = torch.randn(64, 256, requires_grad=True), route(torch.randn(64, 4), 2)
    routing.weights.requires_grad_()
    with torch.profiler.profile(profile_memory=True) as profile:
        y = experts(x, routing)
    held = sum(event.self_cpu_memory_usage for event in profile.events()) - y.nbytes
    h = 64 * 2 * 256 * 4
    assert h <= held < 1.2 * h


def test_adapters_compile_to_one_graph():
    experts = adapted(bias=True)
    compiled = torch.compile(experts, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(
        output_and_gradients(compiled, experts, *inputs()),
        output_and_gradients(experts, experts, *inputs()),
    )


def test_a_second_call_thaws_frozen_adapters():
    experts = adapted().requires_grad_(False)
    before = copy.deepcopy(experts.state_dict())
    add_lora(experts, 2, 3)
    assert all(p.requires_grad for p in experts.adapter.parameters())
    torch.testing.assert_close(experts.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ((0, 1), ValueError, "rank=0"),
        ((2.0, 1), TypeError, "rank must be an int"),
        ((2, 0), ValueError, "alpha=0"),
        ((4, 3), ValueError, "1 already has.*rank=2.*merge_lora"),
    ],
)
def test_bad_arguments_change_nothing(arguments, error, message):
    model = nn.ModuleList([MLPExperts(4, 6, 5), adapted()])
    with pytest.raises(error, match=message):
        add_lora(model, *arguments)
    assert model[0].adapter is None
    assert model[0].down_proj.requires_grad


def test_models_without_experts_or_adapters_are_refused():
    with pytest.raises(ValueError, match=r"no moe_torch experts.*replace_moe_layer"):
        add_lora(nn.Linear(2, 2), 2, 2)
    with pytest.raises(ValueError, match="no expert adapters"):
        merge_lora(SparseMLP(4, 6, 5))
