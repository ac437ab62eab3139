"""What moe_torch.hf.private_api takes from the installed transformers and accelerate."""

import pytest
import torch

from moe_torch import internals, routing_stats
from moe_torch.hf import private_api, replace_moe_layer
from tests.hf.discovery import build
from tests.hf.models import assert_close, batch, tiny


def test_gates_are_told_apart():
    plain, clamped = (tiny(name).model.layers[0].mlp.experts for name in ("mixtral", "gpt_oss"))
    assert private_api.has_default_gate(plain)
    assert not private_api.has_default_gate(clamped)
    assert not private_api.has_replaced_gate(clamped)
    h = torch.randn(3, 2)
    assert_close(private_api.gate_function(plain)(h), h[:, :1] * h[:, :1].sigmoid() * h[:, 1:])


def test_one_module_runs_eagerly():
    model = tiny()
    model.set_experts_implementation("batched_mm")
    experts = model.model.layers[0].mlp.experts
    private_api.run_eagerly(experts)
    assert experts.config._experts_implementation == "eager"
    assert model.config._experts_implementation == "batched_mm"


def test_an_initializer_sees_only_modules_without_the_mark():
    model, seen = tiny(), []
    model.marked, model.fresh = torch.nn.Linear(1, 1), torch.nn.Linear(1, 1)
    private_api.copy_initialized(model.lm_head, model.marked)
    private_api.set_initializer(model, seen.append)
    model.init_weights()
    assert seen == [model.fresh]
    private_api.init_module(model, model.fresh)
    assert not model.fresh.bias.any()


def test_a_layer_checkpoints_through_its_function():
    model, calls = tiny().train(), []
    layer = model.model.layers[0]
    assert private_api.checkpoint_function(layer) is None
    model.gradient_checkpointing_enable()
    inner = private_api.checkpoint_function(layer)
    private_api.set_checkpoint_function(layer, lambda *args: calls.append(1) or inner(*args))
    model(**batch())
    assert calls == [1]


def test_output_hooks_are_recognised():
    model = tiny()
    model(**batch(), output_hidden_states=True)
    hooks = internals.hooks_of(model.model.layers[0])
    assert [private_api.is_output_hook(hook) for hook in (*hooks, print)] == [True, False]


def test_a_layer_that_is_a_block_keeps_its_placement():
    hooks = pytest.importorskip("accelerate.hooks")
    model, hook = build("gemma4_text").train(), hooks.AlignDevicesHook("cpu")
    layer = hooks.add_hook_to_module(model.model.layers[0], hook)
    assert vars(layer).keys() >= set(private_api.PLACEMENT_ATTRIBUTES)
    replace_moe_layer(model)(**batch()).loss.backward()
    assert private_api.placement_hook(model.model.layers[0]) is hook
    assert routing_stats(model)["model.layers.0"].counts.sum() == 32


def test_a_files_keys_lead_to_the_models_names_and_back():
    model, key = tiny(), "model.layers.1.block_sparse_moe.experts.3.w3.weight"
    name, conversion = private_api.key_renamer(model, None)(key)
    assert name == "model.layers.1.mlp.experts.gate_up_proj"
    assert (conversion.only_stacks, conversion.part, conversion.parts) == (True, 1, 2)
    assert key in private_api.as_stored(model, {name: model.get_parameter(name).detach()})
    assert not private_api.saves_only_adapters(model)
