"""Expert adapters to and from PEFT itself."""

import json
import shutil
from pathlib import Path

import pytest
import torch

from moe_torch import SparseMLP, add_lora, merge_lora
from moe_torch.hf import load_lora, replace_moe_layer, save_lora
from tests.hf.models import assert_close, batch, tiny

peft = pytest.importorskip("peft")
safetensors = pytest.importorskip("safetensors.torch")

STORED = Path(__file__).parents[1] / "stored" / "adapter"
BOTH = ["experts.gate_up_proj", "experts.down_proj"]
families = pytest.mark.parametrize("family", ["mixtral", "gpt_oss", "granitemoe", "deepseek_v3"])


def trained(model):
    torch.manual_seed(1)
    for parameter in model.parameters():
        if parameter.requires_grad:
            torch.nn.init.normal_(parameter, std=0.3)
    return model.eval()


def adapted(family="mixtral", **options):
    return trained(add_lora(replace_moe_layer(tiny(family), **options), rank=2, alpha=3))


def on_attention(model, **options):
    settings = {"r": 4, "lora_alpha": 5, "target_modules": ["q_proj", "v_proj"], **options}
    return peft.get_peft_model(model, peft.LoraConfig(**settings))


def logits(model):
    return model(**batch()).logits


@families
def test_peft_loads_ours_and_computes_the_same_gradients(family, tmp_path):
    ours = adapted(family)
    save_lora(ours, tmp_path)
    theirs = peft.PeftModel.from_pretrained(tiny(family), tmp_path, is_trainable=True)
    assert not torch.allclose(logits(ours), logits(tiny(family)), atol=0.01)
    for model in (ours, theirs):
        optimizer = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], 0.1)
        model(**batch()).loss.backward()
        optimizer.step()
    assert_close(logits(ours), logits(theirs))


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("mixtral", {}),
        ("gpt_oss", {}),
        ("granitemoe", {}),
        ("qwen2_moe", {"use_rslora": True}),
        ("mixtral", {"target_parameters": ["down_proj"]}),
        ("mixtral", {"target_parameters": ["1.mlp.experts.gate_up_proj"]}),
        ("mixtral", {"rank_pattern": {"down_proj": 3}, "alpha_pattern": {"gate_up_proj": 7}}),
    ],
)
def test_we_load_pefts_and_save_it_back(family, options, tmp_path):
    settings = {"r": 2, "target_modules": [], "target_parameters": BOTH, **options}
    theirs = trained(peft.get_peft_model(tiny(family), peft.LoraConfig(**settings)))
    theirs.save_pretrained(tmp_path / "theirs")
    ours = load_lora(replace_moe_layer(tiny(family)), tmp_path / "theirs")
    assert_close(logits(ours), logits(theirs))
    assert all(("adapter" in name) == p.requires_grad for name, p in ours.named_parameters())
    save_lora(ours, tmp_path / "ours")
    again = peft.PeftModel.from_pretrained(tiny(family), tmp_path / "ours")
    assert_close(logits(again), logits(theirs))
    assert_close(logits(merge_lora(ours)), logits(theirs))


@pytest.mark.parametrize("options", [{}, {"use_rslora": True}])
def test_a_peft_model_gets_the_experts_adapters_of_a_folder_as_its_own(options, tmp_path):
    both = {"target_parameters": BOTH, "rank_pattern": {"down_proj": 3}}
    save_lora(
        model := trained(on_attention(replace_moe_layer(tiny()), **both, **options)), tmp_path
    )
    assert_close(logits(peft.PeftModel.from_pretrained(tiny(), tmp_path)), logits(model))
    fresh = on_attention(replace_moe_layer(tiny()), lora_dropout=0.1, **options)
    before = {p for p in fresh.parameters() if p.requires_grad}
    assert_close(logits(load_lora(fresh, tmp_path).eval()), logits(model))
    after = {p for p in fresh.parameters() if p.requires_grad}
    assert before < after
    assert len(after) == 16
    fresh.save_pretrained(tmp_path)
    assert_close(logits(peft.PeftModel.from_pretrained(tiny(), tmp_path)), logits(model))


def test_pefts_own_expert_adapters_keep_their_layout_on_a_converted_model(tmp_path):
    config = peft.LoraConfig(target_modules=[], target_parameters=BOTH)
    model = trained(peft.get_peft_model(replace_moe_layer(tiny("gpt_oss")), config))
    model.save_pretrained(tmp_path)
    assert_close(logits(peft.PeftModel.from_pretrained(tiny("gpt_oss"), tmp_path)), logits(model))


def test_merged_adapters_load_in_stock_transformers(tmp_path):
    model = adapted("granitemoe")
    expected = logits(model)
    with pytest.raises(ValueError, match=r"has LoRA adapters.*merge_lora"):
        model.save_pretrained(tmp_path)
    merge_lora(model).save_pretrained(tmp_path)
    loaded, report = type(model).from_pretrained(tmp_path, output_loading_info=True)
    assert not any(report.values())
    assert_close(logits(loaded), expected)


def test_loading_keeps_existing_parameters(tmp_path):
    save_lora(adapted(), tmp_path)
    model = add_lora(replace_moe_layer(tiny()), 2, 3)
    before = [id(parameter) for parameter in model.parameters()]
    assert_close(logits(load_lora(model, tmp_path)), logits(adapted()))
    assert [id(parameter) for parameter in model.parameters()] == before


def counted_layer():
    """Adapters whose values are 0, 1, 2, ... in our layout: those of the stored folder."""
    layer = add_lora(SparseMLP(3, 4, 5), rank=2, alpha=6)
    for parameter in layer.experts.adapter.parameters():
        parameter.data = torch.arange(float(parameter.numel())).view_as(parameter)
    return layer


def test_the_stored_adapter_is_still_read_and_written(tmp_path):
    expected = counted_layer().experts.adapter
    actual = load_lora(SparseMLP(3, 4, 5), STORED).experts.adapter
    torch.testing.assert_close(actual.state_dict(), expected.state_dict(), rtol=0, atol=0)
    assert actual.sizes == expected.sizes
    save_lora(counted_layer(), tmp_path)
    folders = (tmp_path, STORED)
    torch.testing.assert_close(
        *(safetensors.load_file(f / "adapter_model.safetensors") for f in folders)
    )
    new, old = (json.loads((f / "adapter_config.json").read_text()) for f in folders)
    assert new == old


def _configured(**changes):
    def change(folder):
        file = folder / "adapter_config.json"
        file.write_text(json.dumps({**json.loads(file.read_text()), **changes}))

    return change


def _rewritten(metadata=None, **extra):
    def change(folder):
        file = folder / "adapter_model.safetensors"
        tensors = {key: value.clone() for key, value in safetensors.load_file(file).items()}
        safetensors.save_file({**tensors, **extra}, file, metadata)

    return change


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (shutil.rmtree, "no readable adapter_config.json"),
        (lambda f: (f / "adapter_model.safetensors").write_text("cut"), "not a whole safetensors"),
        (_configured(peft_type="IA3"), "does not describe a LoRA"),
        (_configured(r=3), r"is \(10, 16\), but 5 experts of rank 3 need \(15, 16\)"),
        (_configured(target_parameters=None), "no adapter for the experts"),
        (_configured(peft_version="0.18.1"), "PEFT 0.18.1.*merge it with that version"),
        (_configured(init_lora_weights="pissa"), "can change the base weights"),
        (_rewritten({"moe_torch_format": "2"}), "format version 2.*upgrade"),
        (_rewritten(other=torch.ones(1)), "also holds other.*PeftModel"),
    ],
)
def test_a_folder_that_does_not_fit_changes_nothing(spoil, message, tmp_path):
    save_lora(adapted(), tmp_path / "adapter")
    spoil(tmp_path / "adapter")
    model = replace_moe_layer(tiny())
    with pytest.raises(ValueError, match=message):
        load_lora(model, tmp_path / "adapter")
    assert model.state_dict().keys() == tiny().state_dict().keys()
    assert all(parameter.requires_grad for parameter in model.parameters())


def test_adapters_of_another_size_are_refused(tmp_path):
    save_lora(trained(on_attention(replace_moe_layer(tiny()), target_parameters=BOTH)), tmp_path)
    with pytest.raises(ValueError, match=r"differ at.*q_proj"):
        load_lora(on_attention(replace_moe_layer(tiny()), lora_alpha=6), tmp_path)
    other = {"target_parameters": BOTH, "rank_pattern": {"down_proj": 3}}
    with pytest.raises(ValueError, match=r"differ at.*experts"):
        load_lora(on_attention(replace_moe_layer(tiny()), **other), tmp_path)
    save_lora(adapted(), tmp_path)
    with pytest.raises(ValueError, match="load into a model without expert adapters"):
        load_lora(add_lora(replace_moe_layer(tiny()), 2, 4), tmp_path)


def test_what_peft_would_run_differently_is_refused(tmp_path):
    with pytest.raises(ValueError, match=r"a balancing bias.*allow_stock_mismatch"):
        save_lora(adapted(bias_rate=0.1), tmp_path)
    with pytest.raises(ValueError, match="no expert adapters"):
        save_lora(replace_moe_layer(tiny()), tmp_path)
    assert not list(tmp_path.iterdir())
