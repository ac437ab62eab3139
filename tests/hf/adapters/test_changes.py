"""An adapter's folder holds all that changed beside the adapter, and nothing else of the base."""

import copy
import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

import moe_torch
from moe_torch import add_lora, hf
from tests.hf.folders import samples
from tests.hf.folders.samples import edit, logits, small, stock
from tests.hf.models import assert_close, batch, transformers

peft = pytest.importorskip("peft")

STORED = Path(__file__).parents[1] / "stored" / "beside_peft"
BOTH = ["experts.gate_up_proj", "experts.down_proj"]


def _config(**options):
    return peft.LoraConfig(
        **{"r": 2, "target_modules": ["o_proj"], "target_parameters": BOTH} | options
    )


def _add_adapter(model):
    model.add_adapter(_config())
    return model


ADAPT = {
    "add_lora": lambda model: add_lora(model, 2, 4),
    "peft": lambda model: peft.get_peft_model(model, _config()),
    "add_adapter": _add_adapter,
}
kinds = pytest.mark.parametrize("kind", ADAPT)


def save(model, folder, **options):
    if any(".adapter." in key for key in model.state_dict()):
        return hf.save_lora(model, folder, **options)
    return model.save_pretrained(folder, **options)


def step(model):
    model.train()(**batch()).loss.backward()
    torch.optim.Adam([p for p in model.parameters() if p.requires_grad], 0.02).step()
    model.zero_grad()
    return model.eval()


def others(folder):
    keys = load_file(folder / "adapter_model.safetensors")
    return {".".join(key.split(".")[-2:]) for key in keys if ".lora_" not in key}


@pytest.fixture
def base(tmp_path):
    small("gpt_oss").save_pretrained(tmp_path / "base")
    return tmp_path / "base"


@kinds
@pytest.mark.parametrize("frozen_again", [False, True])
def test_what_trained_beside_an_adapter_is_in_its_file(kind, frozen_again, base, tmp_path):
    model = ADAPT[kind](hf.from_pretrained(base))
    ends = (
        "router.weight",
        "o_proj.base_layer.bias",
        "o_proj.bias",
        "down_proj_bias",
        "norm.weight",
    )
    chosen = [p for name, p in model.named_parameters() if name.endswith(ends)]
    for parameter in chosen:
        parameter.requires_grad_()
    step(model)
    for parameter in chosen:
        parameter.requires_grad_(not frozen_again)
    save(model, out := tmp_path / "adapter")
    assert_close(logits(peft.PeftModel.from_pretrained(stock(base), out)), logits(model))
    assert_close(logits(hf.from_pretrained(out)), logits(model))


@kinds
def test_what_changed_before_the_adapter_came_is_in_its_file(kind, base, tmp_path):
    model = hf.replace_moe_layer(stock(base))
    model.model.layers[0].self_attn.o_proj.weight.data += 0.01
    moe_torch.merge_lora(step(add_lora(model, 3, 3)))
    save(model := step(ADAPT[kind](model)), out := tmp_path / "adapter")
    assert_close(logits(peft.PeftModel.from_pretrained(stock(base), out)), logits(model))
    assert_close(logits(hf.from_pretrained(out)), logits(model))


def _merge_and_unmerge(model):
    step(model := hf.accelerate_lora(ADAPT["peft"](model))).merge_adapter()
    model.unmerge_adapter()
    return model


@pytest.mark.parametrize(
    "history",
    [
        lambda model: add_lora(model.double(), 2, 4),
        lambda model: add_lora(model.bfloat16(), 2, 4),
        lambda model: add_lora(moe_torch.quantize_experts(model, "int8"), 2, 4),
        lambda model: copy.deepcopy(add_lora(model, 2, 4)),
        lambda model: peft.get_peft_model(
            model, _config(target_parameters=None, init_lora_weights="pissa")
        ),
        _merge_and_unmerge,
    ],
    ids=["widened", "narrowed", "packed", "copied", "PiSSA", "merged and unmerged"],
)
def test_an_unchanged_base_stays_out_of_the_file(history, base, tmp_path):
    save(history(hf.from_pretrained(base)), tmp_path / "adapter")
    assert others(tmp_path / "adapter") == set()


@kinds
def test_a_native_bias_needs_no_flag(kind, tmp_path):
    small("deepseek_v3").save_pretrained(base := tmp_path / "base")
    model = step(ADAPT[kind](hf.replace_moe_layer(hf.from_pretrained(base), bias_rate=0.3)))
    moe_torch.update_bias(model)
    save(model, out := tmp_path / "adapter")
    assert others(out) == {"gate.e_score_correction_bias"}
    assert_close(logits(peft.PeftModel.from_pretrained(stock(base), out)), logits(model))


@kinds
@pytest.mark.parametrize("setting", ["bias", "top_k"])
def test_other_routing_must_be_asked_for_and_our_loader_restores_it(kind, setting, base, tmp_path):
    model, out = ADAPT[kind](hf.from_pretrained(base)), tmp_path / "adapter"
    if setting == "bias":
        moe_torch.update_bias(step(hf.replace_moe_layer(model, bias_rate=0.3)))
    else:
        moe_torch.configure_routers(step(model), top_k=3)
    with pytest.raises(ValueError, match=f"{setting}.*allow_stock_mismatch"):
        save(model, out)
    assert not out.exists()
    save(model, out, allow_stock_mismatch=True)
    assert_close(logits(hf.from_pretrained(out)), logits(model))
    assert_close(
        logits(hf.load_lora(ADAPT[kind](hf.from_pretrained(base)).eval(), out)), logits(model)
    )


@kinds
@pytest.mark.filterwarnings("ignore:Setting `save_embedding_layers`")
def test_a_wider_vocabulary_comes_back(kind, base, tmp_path):
    (model := hf.from_pretrained(base)).resize_token_embeddings(48, mean_resizing=False)
    save(model := step(ADAPT[kind](model)), tmp_path / "adapter")
    assert_close(logits(hf.from_pretrained(tmp_path / "adapter")), logits(model))


def test_a_copy_that_peft_trains_is_not_taken_for_the_original(base, tmp_path):
    model = step(peft.get_peft_model(hf.from_pretrained(base), _config(modules_to_save=["router"])))
    model.save_pretrained(tmp_path / "adapter")
    assert_close(logits(loaded := hf.from_pretrained(tmp_path / "adapter")), logits(model))
    with loaded.disable_adapter():
        assert_close(logits(loaded), logits(stock(base)))


def test_an_adapters_folder_gives_its_base_as_it_was_held(base, tmp_path):
    model = step(add_lora(hf.from_pretrained(base, quantize="int4", num_experts_per_tok=3), 2, 4))
    hf.save_lora(model, tmp_path / "packed")
    assert_close(logits(hf.from_pretrained(tmp_path / "packed")), logits(model))
    samples.gpt_oss(tmp_path / "published")
    model = moe_torch.merge_lora(
        step(
            add_lora(moe_torch.dequantize_experts(hf.from_pretrained(tmp_path / "published")), 2, 4)
        )
    )
    hf.save_lora(step(add_lora(model, 2, 4)), tmp_path / "expanded")
    assert_close(logits(hf.from_pretrained(tmp_path / "expanded")), logits(model))


def test_a_trained_weight_with_its_adapter_merged_in_is_refused(base, tmp_path):
    model = ADAPT["peft"](hf.from_pretrained(base))
    model.get_base_model().model.layers[0].self_attn.o_proj.base_layer.requires_grad_()
    step(model).merge_adapter()
    with pytest.raises(ValueError, match="unmerge_adapter"):
        model.save_pretrained(tmp_path / "adapter")
    model.unmerge_adapter()
    model.save_pretrained(tmp_path / "adapter")
    assert_close(logits(hf.from_pretrained(tmp_path / "adapter")), logits(model))


@pytest.mark.parametrize("call", ["merge_and_unload", "merge_adapter"])
def test_a_merge_that_the_experts_refuse_changes_no_other_layer(call, base):
    pytest.importorskip("peft", minversion="0.22")
    model = step(ADAPT["peft"](hf.from_pretrained(base, offload=True)))
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(ValueError, match="offloaded"):
        getattr(model, call)()
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize("way", ["packed and expanded", "loaded packed and expanded", "one layer"])
def test_experts_come_back_with_the_rounding_that_they_had(way, base, tmp_path):
    model = hf.from_pretrained(base, quantize="int4" if "loaded" in way else None)
    moe_torch.quantize_experts(model.model.layers[1] if way == "one layer" else model, "int4")
    if "expanded" in way:
        moe_torch.dequantize_experts(model)
    hf.save_lora(step(add_lora(model, 2, 4)), tmp_path / "adapter")
    assert_close(logits(hf.from_pretrained(tmp_path / "adapter")), logits(model))


def test_an_adapter_repeats_a_given_config_and_cannot_ask_to_run_code(base, tmp_path):
    config = transformers.AutoConfig.from_pretrained(base, rms_norm_eps=0.5)
    hf.save_lora(
        model := step(add_lora(hf.from_pretrained(base, config=config), 2, 4)),
        out := tmp_path / "out",
    )
    assert_close(logits(hf.from_pretrained(out)), logits(model))
    (base / "own.py").write_text("raise SystemExit('it ran')")
    edit(base, auto_map={"AutoConfig": "own.C"})
    file, asked = out / "adapter_model.safetensors", {"trust_remote_code": True}
    record = json.dumps({"options": asked | {"config_overrides": {"rms_norm_eps": 0.5} | asked}})
    save_file({k: t.clone() for k, t in load_file(file).items()}, file, {"moe_torch": record})
    assert_close(logits(hf.from_pretrained(out)), logits(model))


def test_a_packed_layer_of_your_own_can_get_its_base_after_its_adapters(tmp_path):
    def build():
        return moe_torch.quantize_experts(moe_torch.SparseMLP(4, 64, 64), "int8").eval()

    base, layer, x = build(), add_lora(build(), 2, 4), torch.randn(5, 64)
    layer.load_state_dict(base.state_dict(), strict=False)
    layer.experts.adapter.out_b.data.fill_(1.0)
    hf.save_lora(layer, tmp_path)
    assert_close(hf.load_lora(base, tmp_path)(x), layer(x))
    with pytest.raises(ValueError, match="differs from the base"):
        hf.save_lora(add_lora(moe_torch.merge_lora(layer, requantize=True), 2, 4), tmp_path)


def test_changed_packed_experts_are_refused(base, tmp_path):
    model = hf.from_pretrained(base)
    moe_torch.quantize_experts(moe_torch.merge_lora(step(add_lora(model, 2, 4))), "int8")
    with pytest.raises(ValueError, match=r"differs from the base model's.*save_pretrained"):
        hf.save_lora(add_lora(model, 2, 4), tmp_path / "adapter")


@pytest.mark.parametrize(
    "build",
    [
        lambda model: add_lora(ADAPT["peft"](model), 2, 4),
        lambda model: add_lora(ADAPT["peft"](model).get_base_model(), 2, 4),
        lambda model: add_lora(_add_adapter(model), 2, 4),
        lambda model: ADAPT["peft"](add_lora(model, 2, 4)),
        lambda model: _add_adapter(add_lora(model, 2, 4)),
        lambda model: peft.get_peft_model(
            add_lora(model, 2, 4),
            peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2),
        ),
    ],
)
def test_a_model_takes_one_adapter_system(build):
    model = hf.replace_moe_layer(small())
    with pytest.raises(ValueError, match="target_parameters"):
        build(model)
    assert (
        len(
            {".lora_" in key for key in model.state_dict() if ".lora_" in key or ".adapter." in key}
        )
        == 1
    )


@pytest.mark.parametrize("part", ["", "experts"])
@pytest.mark.parametrize("kind", ["lora", "dora", "ia3"])
@torch.no_grad()
def test_a_stored_experts_folder_loads_as_pefts_own(kind, part, tmp_path):
    expected = torch.load(STORED / "outputs.pt")[kind]
    model = peft.PeftModel.from_pretrained(hf.from_pretrained(STORED / "base"), STORED / kind)
    assert_close(hf.load_lora(model, STORED / kind / part)(**batch()).logits, expected)
    assert not any(".adapter." in key for key in model.state_dict())
    with model.disable_adapter():
        assert_close(logits(model), logits(stock(STORED / "base")))
    model.peft_config["default"].base_model_name_or_path = str(STORED / "base")
    model.save_pretrained(tmp_path)
    assert_close(hf.from_pretrained(tmp_path)(**batch()).logits, expected)
    if kind == "lora":
        assert_close(
            peft.PeftModel.from_pretrained(stock(STORED / "base"), tmp_path)(**batch()).logits,
            expected,
        )
    if kind != "ia3":  # PEFT cannot unload two kinds of adapter at once.
        assert_close(model.merge_and_unload()(**batch()).logits, expected)


@torch.no_grad()
def test_a_stored_export_with_adapters_and_a_bias_loads_once_it_has_its_alpha(tmp_path):
    folder = shutil.copytree(STORED / "mismatch", tmp_path / "mismatch")
    with pytest.raises(ValueError, match='adding "lora_alpha" to its config'):
        hf.from_pretrained(folder)
    edit(folder, lora_alpha=5)
    assert_close(
        hf.from_pretrained(folder)(**batch()).logits, torch.load(STORED / "outputs.pt")["mismatch"]
    )
