"""PEFT's own LoRA on our low-rank path, against PEFT's code."""

import copy
import pickle
import warnings

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

from moe_torch import Muon, merge_lora
from moe_torch.hf import accelerate_lora, replace_moe_layer
from tests import reference
from tests.hf.interface.test_register import FOUND, build
from tests.hf.models import assert_close, batch, gradients, tiny

peft = pytest.importorskip("peft")

BOTH = ["experts.gate_up_proj", "experts.down_proj"]
converted = pytest.mark.parametrize("convert", [False, True], ids=["stock", "converted"])


def config(**options):
    defaults = {"r": 2, "lora_alpha": 3, "target_modules": ["o_proj"], "target_parameters": BOTH}
    return peft.LoraConfig(**defaults | options)


def randomized(model):
    torch.manual_seed(1)
    for name, parameter in model.named_parameters():
        if "lora_" in name:
            nn.init.normal_(parameter, std=0.3)
    return model


def pair(convert, family="mixtral", others=(), **options):
    """Ours and stock PEFT's, with the same adapters."""
    models = []
    for base in (replace_moe_layer(tiny(family)) if convert else tiny(family), tiny(family)):
        model = peft.get_peft_model(base, config(**options))
        for name in others:
            model.add_adapter(name, config(r=3))
        models.append(randomized(model))
    with warnings.catch_warnings(action="error"):
        return accelerate_lora(models[0]), models[1]


def step(model):
    model.zero_grad()
    output = model(**batch())
    output.loss.backward()
    return output.logits, {name: g for name, g in gradients(model).items() if g is not None}


def logits(model):
    with torch.no_grad():
        return model(**batch()).logits


def forms_no_merged_weight(model):
    experts = sum(p.nbytes for p in model.parameters() if p.dim() == 3)
    ids = batch()["input_ids"][:1, :1]
    return reference.saved_bytes(lambda: model(ids), list(model.parameters()))[1] < experts


@pytest.mark.parametrize(("module", "name"), FOUND)
def test_every_experts_class_has_pefts_outputs_and_gradients(module, name):
    results, indices = [], torch.tensor([[0, 1], [4, 1], [2, 0]])
    for fast in (True, False):
        experts = build(module, name)
        stacks = [f"experts.{n}" for n, p in experts.named_parameters() if p.dim() == 3]
        options = config(target_modules=[], target_parameters=stacks)
        model = randomized(
            peft.inject_adapter_in_model(options, nn.ModuleDict({"experts": experts}))
        )
        if fast:
            with warnings.catch_warnings(action="error"):
                accelerate_lora(model)
        x, weights = torch.randn(3, 8, requires_grad=True), torch.rand(3, 2, requires_grad=True)
        with torch.profiler.profile() as profile:
            y = model["experts"](x, indices, weights)
        # An activation that is not fused runs between the operators of the composed path.
        ours = ("_Experts", "moe_torch::")
        assert any(event.name.startswith(ours) for event in profile.events()) == fast
        y.sin().sum().backward()
        results.append((y, x.grad, weights.grad, gradients(model)))
    torch.testing.assert_close(*results, rtol=1e-3, atol=1e-4)


@converted
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"family": "gpt_oss"},
        {"family": "gpt_oss", "target_parameters": [*BOTH, "experts.down_proj_bias"]},
        {"family": "deepseek_v3", "use_rslora": True},
        {"family": "qwen3_moe", "target_modules": "all-linear", "target_parameters": None},
        {"target_parameters": BOTH[1:]},
        {"rank_pattern": {"experts.down_proj": 3}, "alpha_pattern": {"gate_up_proj": 7}},
        {"modules_to_save": ["lm_head", "mlp.gate"]},
    ],
    ids=str,
)
def test_a_step_equals_pefts_without_forming_merged_weights(convert, options):
    ours, theirs = pair(convert, **options)
    assert_close(step(ours), step(theirs))
    assert_close(logits(ours), logits(theirs))
    if "target_parameters" not in options:
        assert (forms_no_merged_weight(ours), forms_no_merged_weight(theirs)) == (True, False)


@converted
def test_switches_do_what_they_do_in_peft(convert):
    results = []
    for model in pair(convert, others=["other"]):
        found = []
        with model.disable_adapter():
            found.append(logits(model))
        for active in ("other", ["default", "other"], "default"):
            model.base_model.set_adapter(active)
            found.append(step(model))
        model.merge_adapter()
        found.append(logits(model))
        model.unmerge_adapter()
        model.add_adapter("late", config())
        randomized(model).delete_adapter("default")
        model.set_adapter("late")
        results.append([*found, step(model), logits(model.unload())])
    assert_close(*results)
    assert_close(results[0][0], logits(tiny()))


@converted
def test_saving_loading_and_merging_stay_pefts(convert, tmp_path):
    ours, theirs = pair(convert)
    for name, model in (("ours", ours), ("theirs", theirs)):
        model.save_pretrained(tmp_path / name)
    files = [(tmp_path / n / "adapter_model.safetensors") for n in ("ours", "theirs")]
    torch.testing.assert_close(*map(load_file, files), rtol=0, atol=0)
    expected = logits(theirs)
    ours.load_adapter(tmp_path / "theirs", "loaded")
    ours.set_adapter("loaded")
    for model in (ours, copy.deepcopy(ours), pickle.loads(pickle.dumps(ours))):
        assert_close(logits(model), expected)
    ours.merge_and_unload().save_pretrained(tmp_path / "merged")
    stock = type(tiny()).from_pretrained(tmp_path / "merged", experts_implementation="eager")
    assert_close(logits(stock), expected)


@converted
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_keeps_the_gradients(convert, reentrant):
    ours, theirs = pair(convert)
    ours.gradient_checkpointing_enable({"use_reentrant": reentrant})
    ours.enable_input_require_grads()
    assert_close(step(ours.train()), step(theirs.train()))


@pytest.mark.sampled(2)
@converted
def test_it_compiles_to_one_graph(convert):
    ours, theirs = pair(convert)
    torch.compiler.reset()
    ours.get_base_model().model.compile(fullgraph=True, backend="aot_eager")
    assert_close(step(ours), step(theirs))


@converted
def test_generation_and_half_precision(convert):
    ours, theirs = pair(convert)
    prompt = {"input_ids": batch()["input_ids"][:1], "max_new_tokens": 5}
    assert torch.equal(ours.generate(**prompt), theirs.generate(**prompt))
    x = torch.randn(1, 9, 16)
    blocks = [model.get_base_model().model.layers[0].mlp for model in (ours, theirs)]
    routing = torch.tensor([[0, 1]] * 9), torch.rand(9, 2)
    expected = blocks[1].experts(x[0], *routing)
    for parameter in blocks[0].parameters():  # As PEFT has them: fp32 adapters on bf16 weights.
        parameter.data = parameter.data if parameter.requires_grad else parameter.data.bfloat16()
    y = blocks[0].experts(x[0].bfloat16(), *([routing[::-1]] if convert else routing))
    assert y.dtype == torch.bfloat16
    assert (y - expected).norm() < 0.02 * expected.norm()


def test_another_experts_implementation_goes_back_to_pefts_code():
    ours, theirs = pair(False)
    ours.set_experts_implementation("eager")
    assert_close(step(ours), step(theirs))


def test_a_variant_that_cannot_be_sped_up_stays_pefts_with_one_warning():
    ours, theirs = (randomized(peft.get_peft_model(tiny(), config())) for _ in range(2))

    class Variant(peft.tuners.lora.ParamWrapper):
        pass

    for layer in ours.get_base_model().model.layers:
        layer.mlp.experts.__class__ = Variant
    with pytest.warns(UserWarning, match="2 of the experts' adapters stay on PEFT's") as caught:
        accelerate_lora(ours)
    assert len(caught) == 1
    assert_close(step(ours), step(theirs))


def test_muon_orthogonalises_each_experts_factors_apart():
    model, _ = pair(True)
    stacks = {
        name: p for name, p in model.named_parameters() if "experts" in name and "lora_" in name
    }
    model(**batch()).loss.backward()

    def cut_of(name, stack):
        """A has a band of rows for each expert, and B every fifth column. Gate and up are apart."""
        if "lora_A" in name:
            return lambda t: t.chunk(5)
        halves = len(stack) // 12 if "base_layer" in name else 1
        return lambda t: [h for b in t.unflatten(1, (-1, 5)).unbind(2) for h in b.chunk(halves)]

    parts = [cut_of(name, stack) for name, stack in stacks.items()]
    apart = []
    for cut, stack in zip(parts, stacks.values(), strict=True):
        for values, gradient in zip(cut(stack.detach()), cut(stack.grad), strict=True):
            apart.append(nn.Parameter(values.clone()))
            apart[-1].grad = gradient.clone()
    before = torch.cat([matrix.detach().flatten() for matrix in apart])
    torch.optim.Muon(apart, lr=0.02).step()
    Muon(stacks.values(), lr=0.02, model=model).step()
    ours = torch.cat(
        [m.flatten() for cut, s in zip(parts, stacks.values(), strict=True) for m in cut(s)]
    )
    theirs = torch.cat([matrix.flatten() for matrix in apart])
    assert (ours - theirs).norm() < 0.05 * (theirs - before).norm()  # Both iterate in bf16.


def test_merge_lora_names_pefts_own_way():
    with pytest.raises(ValueError, match="merge_and_unload"):
        merge_lora(pair(True)[0])


def test_a_model_with_nothing_to_speed_up_is_named():
    with pytest.raises(ValueError, match="get_peft_model"):
        accelerate_lora(tiny())
    with pytest.raises(TypeError, match="model must be"):
        accelerate_lora("model")
    with pytest.warns(UserWarning, match="target_parameters"):
        accelerate_lora(peft.get_peft_model(tiny(), config(target_parameters=None)))
