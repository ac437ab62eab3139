"""Training for a format: against its definition, and against the packed model that follows."""

import copy
from contextlib import nullcontext

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from moe_torch import (
    MLPExperts,
    Router,
    SparseMLP,
    add_lora,
    merge_lora,
    quantize_experts,
    set_expert_precision,
    with_aux_loss,
)
from moe_torch.formats import packed
from tests import reference
from tests.formats.cases import dense
from tests.layers.toys import MODES, compiled, gradients, only, paired
from tests.ops.cases import assert_near

FORMATS = ["int8", "int4", "mxfp4", "nvfp4"]
BOTH = ["experts.gate_up_proj", "experts.down_proj"]
KINDS = ["full", "add_lora", "both", "peft"]


def build(format, kind="full", dtype=torch.float64, **options):
    torch.manual_seed(0)
    experts = MLPExperts(4, 64, 32, bias=True, init_std=0.2, dtype=dtype, **options)
    model = SparseMLP.from_parts(Router(64, 4, 2, dtype=dtype), experts)
    if kind == "peft":
        peft = pytest.importorskip("peft")
        config = peft.LoraConfig(r=3, lora_alpha=5, target_modules=[], target_parameters=BOTH)
        model = peft.get_peft_model(model, config)
    elif kind != "full":
        add_lora(model, 3, 5)
    for name, parameter in model.named_parameters():
        if name.endswith("bias") or "lora_" in name or "adapter" in name:
            nn.init.normal_(parameter, std=0.1)
    return set_expert_precision(model.requires_grad_() if kind == "both" else model, format)


def tokens(count=9, dtype=torch.float64):
    return torch.randn(count, 64, generator=torch.Generator().manual_seed(1)).to(dtype)


def step(model, forward=None, dtype=torch.float64, device="cpu"):
    x = tokens(dtype=dtype).to(device).requires_grad_()
    y = (model if forward is None else forward)(x)
    with_aux_loss(y.double().square().sum(), model).backward()
    return {"y": y.detach(), "x": x.grad} | gradients(model)


def defined(model, format):
    """Weights are really packed, NumPy unpacks them, and gradients pass straight through."""
    layer = next(m for m in model.modules() if isinstance(m, SparseMLP))
    experts = next(m for m in model.modules() if isinstance(m, MLPExperts))
    wrappers = {m.parameter_name: m for m in model.modules() if hasattr(m, "parameter_name")}

    def stack(name, side):
        weight = getattr(experts, name)
        total = (weight.mT if experts.transposed else weight).double()
        if experts.adapter is not None:
            a, b = experts.adapter.pair(side)
            total = total + 5 / 3 * b.double() @ a.double()
        elif wrappers:
            a, b = (getattr(wrappers[name], f"lora_{f}").default.weight.double() for f in "AB")
            total = total + 5 / 3 * torch.einsum(
                "ore,eri->eoi", b.unflatten(1, (3, 4)), a.unflatten(0, (4, 3))
            )
        matrices = (packed.pack(matrix.to(weight.dtype), format) for matrix in total.detach())
        return dense(packed.stack(matrices, 4, format)) + (total - total.detach())

    def forward(x):
        biases = experts.gate_up_proj_bias.double(), experts.down_proj_bias.double()
        stacks = stack("gate_up_proj", "in"), stack("down_proj", "out")
        return reference.expert_mlp(x.double(), layer.gate(x)[1], *stacks, *biases)

    return forward


@pytest.mark.parametrize("fused", [True, False])
@pytest.mark.parametrize(("format", "kind"), paired(FORMATS, KINDS))
def test_a_step_follows_the_definition(format, kind, fused, target):
    options = {"fused": fused, "backend": target.backend, "transposed": kind == "both"}
    model = build(format, kind, torch.float32, **options)
    expected = step(model, defined(model, format), torch.float32)
    got = step(model.to(target.device), None, torch.float32, target.device)
    assert_near(got, {name: value.double() for name, value in expected.items()}, torch.float32)
    plain = step(build(None, kind, torch.float32, transposed=kind == "both"), None, torch.float32)
    assert not torch.allclose(got["y"].cpu(), plain["y"], rtol=1e-4, atol=1e-4)


@pytest.mark.sampled(2)
@pytest.mark.parametrize("fused", [True, False])
@pytest.mark.parametrize("mode", only(MODES, "checkpoint", "reentrant", "checkpoint-in-compiled"))
def test_under_checkpointing_and_compilation(mode, fused):
    model = build("int4", "both", fused=fused, recompute="full" if mode == "reentrant" else None)
    assert_close(step(model, MODES[mode](model)), step(model, defined(model, "int4")))


@pytest.mark.parametrize(
    "way", only(["fused", "composed", "compiled", "inductor"], "fused", "composed")
)
def test_under_autocast_it_is_still_the_stored_weights_that_are_rounded(way):
    model = build("int4", "both", torch.float32, fused=way != "composed")
    options = {"backend": "inductor"} if way == "inductor" else {}
    forward = compiled(model, **options) if way in ("compiled", "inductor") else model
    got = step(model, torch.autocast("cpu")(lambda x: forward(x)), torch.float32)
    expected = step(model, defined(model, "int4"), torch.float32)
    assert_near(got, {name: value.double() for name, value in expected.items()}, torch.bfloat16)
    assert all(got[name].dtype == p.dtype for name, p in model.named_parameters())
    with torch.autocast("cpu"), torch.no_grad():
        x = tokens(600, torch.float32)
        y = model(x)
        assert_close(quantize_experts(merge_lora(model), "int4")(x), y, **_equal(way))


def _equal(way):
    """The composed path adds a packed projection's bias in a step of its own."""
    return {"rtol": 0.02, "atol": 0.05} if way == "composed" else {"rtol": 0, "atol": 0}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("kind", ["full", "add_lora", "peft"])
@pytest.mark.parametrize("format", FORMATS)
@torch.no_grad()
def test_merging_and_packing_changes_no_bit_of_the_outputs(format, kind, dtype):
    model, inputs = build(format, kind, dtype).eval(), [tokens(n, dtype) for n in (1, 40, 600)]
    expected = [model(x) for x in inputs]
    if kind != "full":
        with pytest.raises(ValueError, match="merge_lora or PEFT's merge_and_unload first"):
            quantize_experts(model, format)
        model = model.merge_and_unload() if kind == "peft" else merge_lora(model)
    assert_close([model(x) for x in inputs], expected, rtol=0, atol=0)
    assert quantize_experts(model, format).experts.precision is None
    assert_close([model(x) for x in inputs], expected, rtol=0, atol=0)


@pytest.mark.parametrize("fused", [True, False])
@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("kind", ["full", "add_lora"])
def test_no_more_is_saved_for_backward(kind, autocast, fused):
    def saved(format):
        model, x = build(format, kind, torch.float32, fused=fused), tokens(dtype=torch.float32)
        with torch.autocast("cpu") if autocast else nullcontext():
            return reference.saved_bytes(lambda: model(x.requires_grad_()), model.parameters())[1]

    assert saved("int4") <= saved(None)


@pytest.mark.parametrize("fused", [True, False])
def test_second_derivatives_pass_straight_through_too(fused):
    model = build("mxfp4", "both", fused=fused)

    def curvature(forward):
        x = tokens().requires_grad_()
        (grad,) = torch.autograd.grad(forward(x).square().sum(), x, create_graph=True)
        return torch.autograd.grad(grad.square().sum(), [x, *model.experts.parameters()])

    model.eval()
    assert_close(curvature(model), curvature(defined(model, "mxfp4")))


def test_a_forward_mode_derivative_is_that_of_the_packed_layer():
    model, pair = build("int8", fused=False).eval(), ((tokens(),), (tokens().cos(),))
    twin = quantize_experts(copy.deepcopy(model), "int8")
    assert_close(torch.func.jvp(model, *pair), torch.func.jvp(twin, *pair))


def test_a_pass_for_the_input_and_then_one_for_the_weights(target):
    model = build("int4", "both", torch.float32, backend=target.backend).to(target.device).eval()
    x, weights = (
        tokens(dtype=torch.float32).to(target.device).requires_grad_(),
        [*model.experts.parameters()],
    )
    y = model(x)
    apart = [torch.autograd.grad(y, each, x, retain_graph=True) for each in ([x], weights)]
    assert_close((*apart[0], *apart[1]), torch.autograd.grad(y, [x, *weights], x))


def test_what_cannot_be_rounded_is_refused_and_nothing_changes():
    model = nn.Sequential(build(None), SparseMLP(4, 64, 48))
    with pytest.raises(ValueError, match=r"1\.experts's gate_up_proj.*formats that fit: 'int8'"):
        set_expert_precision(model, "int4")
    assert model[0].experts.precision is None
    with pytest.raises(ValueError, match="packed experts, from which a small update"):
        set_expert_precision(quantize_experts(build(None), "int4"), "int4")
    with pytest.raises(ValueError, match=r"set_expert_precision\(model, None\) first"):
        quantize_experts(build("int4"), "mxfp4")
