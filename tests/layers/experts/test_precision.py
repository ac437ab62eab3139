"""``set_expert_precision`` with each other feature: right, or refused."""

import copy
import pickle

import pytest
import torch
from torch.testing import assert_close

from moe_torch import SparseMLP, add_lora, quantize_experts, set_expert_precision, with_aux_loss
from tests import fp8_reference
from tests.layers.toys import MODES, gradients


def build(precision="fp8", width=128):
    torch.manual_seed(0)
    return set_expert_precision(SparseMLP(4, 128, width, dtype=torch.float64), precision)


def tokens(count=7):
    return torch.randn(count, 128, generator=torch.Generator().manual_seed(1)).double()


def step(layer, forward=None):
    x = tokens().requires_grad_()
    y = (forward or layer)(x)
    with_aux_loss(y.square().sum(), layer).backward()
    return {"y": y.detach(), "x": x.grad} | gradients(layer)


def defined(layer):
    experts = layer.experts
    stacks = experts.gate_up_proj, experts.down_proj
    return lambda x: fp8_reference.expert_mlp(x, layer.gate(x)[1], *stacks)


@pytest.mark.sampled(2)
@pytest.mark.parametrize("fused", [True, False])
@pytest.mark.parametrize("mode", ["eager", "checkpoint", "reentrant", "checkpoint-in-compiled"])
def test_a_step_follows_the_definition(mode, fused):
    layer = build()
    layer.experts.fused = fused
    assert_close(step(layer, MODES[mode](layer)), step(layer, defined(layer)))


@torch.no_grad()
def test_decoding_rounds_too():
    layer = build().eval()
    assert_close(layer(tokens(1)), defined(layer)(tokens(1)))


def test_the_weights_are_untouched_and_none_undoes_it():
    layer, plain = build(), build(None)
    assert not torch.allclose(step(layer)["y"], step(plain)["y"], rtol=1e-3)
    assert_close(layer.state_dict(), plain.state_dict(), rtol=0, atol=0)
    assert_close(step(set_expert_precision(layer, None)), step(plain), rtol=0, atol=0)


def test_copies_keep_it():
    layer = build()
    for twin in (copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))):
        assert "precision='fp8'" in repr(twin)
        assert torch.equal(twin(tokens()), layer(tokens()))


def test_pefts_lora_stays_unrounded_or_is_refused():
    peft = pytest.importorskip("peft")
    names = ["experts.gate_up_proj", "experts.down_proj"]
    config = peft.LoraConfig(r=4, target_modules=[], target_parameters=names)
    config.init_lora_weights = False
    model = set_expert_precision(peft.get_peft_model(build(None), config), "fp8")
    layer = model.base_model.model
    wrappers = {m.parameter_name: m for m in layer.modules() if hasattr(m, "parameter_name")}
    stacks = [getattr(layer.experts.get_base_layer(), name[8:]) for name in names]
    updates = [wrappers[name[8:]].get_delta_weight("default") for name in names]
    expected = fp8_reference.expert_mlp(tokens(), layer.gate(tokens())[1], *stacks, updates=updates)
    assert_close(model(tokens()), expected)
    with pytest.raises(ValueError, match="accelerate_lora"):
        peft.get_peft_model(build(), config)(tokens())


@pytest.mark.parametrize(("fused", "adapted"), [(True, False), (True, True), (False, False)])
def test_second_and_forward_mode_derivatives_are_refused(fused, adapted):
    layer, x = add_lora(build(), 4, 8) if adapted else build(), tokens().requires_grad_()
    layer.experts.fused = fused
    (grad,) = torch.autograd.grad(
        with_aux_loss(layer(x).square().sum(), layer), x, create_graph=True
    )
    with pytest.raises(RuntimeError, match="FP8 experts round their gradients"):
        grad.square().sum().backward()
    with pytest.raises(RuntimeError, match="no forward-mode derivative"):
        torch.func.jvp(layer.eval(), (tokens(),), (tokens(),))


def test_packing_is_refused_in_either_order():
    with pytest.raises(ValueError, match="experts has packed or offloaded"):
        set_expert_precision(quantize_experts(build(None), "int8"), "fp8")
    with pytest.raises(ValueError, match=r"set_expert_precision\(model, None\) first"):
        quantize_experts(build(), "int8")


def test_bad_arguments_change_nothing():
    model = torch.nn.Sequential(build(None), build(None, 96))
    with pytest.raises(ValueError, match=r"1\.experts has hidden size 128 and expert width 96"):
        set_expert_precision(model, "fp8")
    with pytest.raises(ValueError, match="precision='fp4'"):
        set_expert_precision(model, "fp4")
    with pytest.raises(ValueError, match="no moe_torch experts"):
        set_expert_precision(torch.nn.Linear(2, 2), "fp8")
    assert model[0].experts.precision is None
