"""A converted model is the model that it was."""

import copy
import pickle

import pytest
import torch
from torch import nn

from moe_torch import SparseMLP, routing_stats, with_aux_loss
from moe_torch.hf import from_native_module, replace_moe_layer
from tests.hf.models import FAMILIES, assert_close, batch, gradients, tiny, transformers

families = pytest.mark.parametrize("family", FAMILIES)


def layers(model):
    return [module for module in model.modules() if isinstance(module, SparseMLP)]


@families
@pytest.mark.filterwarnings("error:a router's auxiliary")
def test_logits_and_every_gradient_match_on_a_padded_batch(family):
    stock, ours = tiny(family).train(), replace_moe_layer(tiny(family).train())
    expected, actual = stock(**batch()), ours(**batch())
    expected.loss.backward()
    with_aux_loss(actual.loss, ours).backward()
    assert len(layers(ours)) == 2
    assert_close(actual.logits, expected.logits)
    assert_close(gradients(ours), gradients(stock))


@pytest.mark.parametrize("family", ["mixtral", "gpt_oss"])
def test_every_backend_matches(family, target):
    stock = tiny(family, num_hidden_layers=1).to(target.device)
    ours = replace_moe_layer(copy.deepcopy(stock), backend=target.backend)
    inputs = {name: tensor.to(target.device) for name, tensor in batch().items()}
    for model in (stock, ours):
        model(**inputs).loss.backward()
    assert_close(gradients(ours), gradients(stock))


@families
def test_generation_matches_on_a_padded_batch(family):
    inputs = {name: tensor[:2] for name, tensor in batch().items() if name != "labels"}
    expected = tiny(family).generate(**inputs, max_new_tokens=4, do_sample=False)
    actual = replace_moe_layer(tiny(family)).generate(**inputs, max_new_tokens=4, do_sample=False)
    assert torch.equal(actual, expected)


@families
def test_stock_transformers_loads_what_is_saved(family, tmp_path):
    model = replace_moe_layer(tiny(family), balance_coef=0.01, capacity_factor_train=1.0)
    model.save_pretrained(tmp_path)
    loaded, report = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path, output_loading_info=True
    )
    assert not any(report.values())
    assert_close(loaded(**batch()).logits, model(**batch()).logits)


@families
def test_parameters_are_shared_in_their_order(family):
    model = tiny(family).bfloat16()
    next(p for name, p in model.named_parameters() if "experts" in name).requires_grad_(False)
    before = [(n, id(p), p.dtype, p.requires_grad) for n, p in model.named_parameters()]
    keys, random_state = list(model.state_dict()), torch.get_rng_state()
    replace_moe_layer(model)
    assert [(n, id(p), p.dtype, p.requires_grad) for n, p in model.named_parameters()] == before
    assert list(model.state_dict()) == keys
    assert torch.equal(torch.get_rng_state(), random_state)
    assert not any(module.training for module in model.modules())
    assert model(**batch()).logits.dtype == torch.bfloat16


@families
def test_ties_route_as_they_did(family):
    stock = tiny(family)
    for name, tensor in stock.state_dict().items():
        if ".gate." in name or ".router." in name:
            tensor.zero_()
    ours = replace_moe_layer(copy.deepcopy(stock)).train()
    assert_close(ours(**batch()).logits, stock(**batch()).logits)


@families
def test_our_own_routing_reproduces_the_native_router(family):
    ours = replace_moe_layer(tiny(family), capacity_factor_eval=100.0)
    ids = batch()["input_ids"]
    assert_close(ours(ids).logits, tiny(family)(ids).logits)


@pytest.mark.parametrize("family", ["mixtral", "gpt_oss"])
@pytest.mark.parametrize("used_before", [False, True])
def test_router_logits_are_still_recorded(family, used_before):
    expected, model = tiny(family)(**batch(), output_router_logits=True), tiny(family)
    if used_before:
        model(**batch(), output_router_logits=True)
    actual = replace_moe_layer(model)(**batch(), output_router_logits=True)
    assert len(actual.router_logits) == 2
    assert_close(actual.router_logits, expected.router_logits)
    assert_close(actual.aux_loss, expected.aux_loss)


def test_mixtrals_jitter_reaches_the_experts():
    stock = tiny(router_jitter_noise=0.3).train()
    ours = replace_moe_layer(copy.deepcopy(stock))
    torch.manual_seed(1)
    expected = stock(**batch()).logits
    torch.manual_seed(1)
    assert_close(ours(**batch()).logits, expected)


def test_an_unfused_activation_converts():
    ours = replace_moe_layer(tiny(hidden_act="mish"))
    assert_close(ours(**batch()).logits, tiny(hidden_act="mish")(**batch()).logits)


@pytest.mark.parametrize("family", ["mixtral", "deepseek_v3"])
def test_a_meta_model_converts_and_then_loads(family):
    stock = tiny(family)
    with torch.device("meta"):
        model = tiny(family)
    replace_moe_layer(model).to_empty(device="cpu").load_state_dict(stock.state_dict())
    model.model.rotary_emb = stock.model.rotary_emb
    assert_close(model(**batch()).logits, stock(**batch()).logits)


def test_init_weights_reaches_the_experts_as_it_does_in_stock_transformers():
    model = replace_moe_layer(tiny("gpt_oss"), bias_rate=0.1)
    before = copy.deepcopy(model.state_dict())
    model.init_weights()
    assert_close(model.state_dict(), before)
    for tensor in model.state_dict().values():
        tensor.fill_(torch.nan)
    for module in model.modules():
        module._is_hf_initialized = False
    model.init_weights()
    assert all(tensor.isfinite().all() for tensor in model.state_dict().values())
    assert 0.25 < model.model.layers[0].mlp.experts.gate_up_proj.std() < 0.35


def test_reset_parameters_covers_the_native_parts():
    layer = layers(replace_moe_layer(tiny("qwen2_moe"), bias_rate=0.1))[0]
    for tensor in layer.state_dict().values():
        tensor.fill_(torch.nan)
    layer.reset_parameters()
    assert all(p.isfinite().all() and p.any() for p in layer.parameters())
    assert not layer.gate.e_score_correction_bias.any()


def test_converting_twice_changes_nothing():
    model = replace_moe_layer(tiny(), bias_rate=0.1, recompute="full")
    model.model.layers[0].mlp.gate.e_score_correction_bias[0] = 1

    def describe():
        modules = [(id(m), len(m._forward_pre_hooks)) for m in model.modules()]
        recompute = model.model.layers[0].mlp.experts._recompute.mode
        return modules, repr(model), recompute, model(**batch()).logits.tolist()

    before = describe()
    assert replace_moe_layer(model) is model
    assert describe() == before


def test_a_second_call_sets_the_options_that_it_names():
    model = replace_moe_layer(replace_moe_layer(tiny(), z_coef=0.1), balance_coef=0.1).train()
    with_aux_loss(model(**batch()).loss, model).backward()
    assert all(s.z_loss > 0 and s.balance_loss > 0 for s in routing_stats(model).values())


def test_a_lone_decoder_layer_converts():
    model = tiny()
    replace_moe_layer(model.model.layers[1])
    assert layers(model) == [model.model.layers[1].mlp]
    assert_close(model(**batch()).logits, tiny()(**batch()).logits)


@pytest.mark.parametrize("family", ["mixtral", "gpt_oss"])
def test_one_block_returns_what_the_native_one_does(family):
    block, x = tiny(family).model.layers[0].mlp, torch.randn(2, 3, 16)
    assert_close(from_native_module(block)(x), block(x))
    _, logits = from_native_module(block, return_gate_logits=True)(x)
    router = block.gate if family == "mixtral" else block.router
    assert_close(logits, router(x.flatten(0, 1))[0])


def test_a_block_names_a_wrong_shape():
    layer = from_native_module(tiny().model.layers[0].mlp)
    with pytest.raises(
        ValueError, match=r"hidden_states has shape \(2, 4, 8\); expected \(2, 4, 16\)"
    ):
        layer(torch.ones(2, 4, 8))
    with pytest.raises(ValueError, match=r"mask has shape \(2, 3\); expected \(2, 4\)"):
        layer(torch.ones(2, 4, 16), torch.ones(2, 3))


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_a_copy_stands_alone(clone, tmp_path):
    model = replace_moe_layer(tiny()).train()
    twin = clone(model)
    twin(**batch()).loss.backward()
    assert [int(s.counts.sum()) for s in routing_stats(twin).values()] == [32, 32]
    assert [int(s.counts.sum()) for s in routing_stats(model).values()] == [0, 0]
    nn.init.zeros_(twin.lm_head.weight)
    twin.save_pretrained(tmp_path)
    assert not type(model).from_pretrained(tmp_path).lm_head.weight.any()


def test_a_converted_model_compiles_to_one_graph():
    model = replace_moe_layer(tiny(num_hidden_layers=1))
    with torch.no_grad():
        actual = torch.compile(model, fullgraph=True, backend="eager")(**batch()).logits
    assert_close(actual, model(**batch()).logits)


def _hooked(block):
    block.register_forward_hook(lambda *_: None)


def _wrapped(block):
    block.experts = nn.Sequential(block.experts)


def _subclassed(block):
    block.__class__ = type(type(block).__name__, (type(block),), {})


def _regated(block):
    block.experts._apply_gate = torch.tanh


def _quantized(block):
    block.experts.down_proj = nn.Parameter(block.experts.down_proj.to(torch.int8), False)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (_hooked, "has hooks.*register"),
        (_wrapped, "its experts is a Sequential"),
        (_subclassed, "only transformers' own blocks.*register"),
        (_regated, "custom gate.*register"),
        (_quantized, "sharded or quantized"),
    ],
)
def test_one_inexact_block_stops_everything(spoil, message):
    model = tiny()
    spoil(model.model.layers[1].mlp)
    before = list(model.modules())
    with pytest.raises(ValueError, match=f"model.layers.1.mlp.*{message}"):
        replace_moe_layer(model, bias_rate=0.1)
    assert list(model.modules()) == before
    assert not any("correction" in key for key in model.state_dict())


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"capacity": 1}, TypeError, "unknown option 'capacity'"),
        ({"recompute": "yes"}, ValueError, "recompute='yes'"),
        ({"balance_coef": -1}, ValueError, "balance_coef=-1"),
        ({"dropout": 2}, ValueError, "dropout=2"),
        ({"backend": "cuda"}, ValueError, "backend='cuda'"),
    ],
)
def test_a_bad_option_changes_nothing(options, error, message):
    model = tiny()
    before = list(model.modules())
    with pytest.raises(error, match=message):
        replace_moe_layer(model, **options)
    assert list(model.modules()) == before


def test_other_models_are_told_the_way_out():
    with pytest.raises(ValueError, match=r"no MoE block.*upcycle"):
        replace_moe_layer(tiny("llama"))
    with pytest.raises(ValueError, match=r"JetMoe.*register\(\)"):
        replace_moe_layer(tiny("jetmoe"))
    with pytest.raises(ValueError, match="from_native_module"):
        replace_moe_layer(tiny().model.layers[0].mlp)
    with pytest.raises(TypeError, match=r"model must be a torch\.nn\.Module, got str"):
        replace_moe_layer("mixtral")


@pytest.mark.parametrize(
    "options", [{"bias_rate": 0.1}, {"capacity_factor_eval": 1.0}, {"policy": "expert_choice"}]
)
def test_saving_what_stock_would_route_differently_must_be_asked_for(options, tmp_path):
    model = replace_moe_layer(tiny(), **options)
    with pytest.raises(ValueError, match=r"route differently.*allow_stock_mismatch"):
        model.save_pretrained(tmp_path)
    assert not list(tmp_path.iterdir())
    model.save_pretrained(tmp_path, allow_stock_mismatch=True)
    assert (tmp_path / "model.safetensors").exists()
