"""Every tensor of a folder is used, carried or refused, whatever the model's class is."""

import json
import shutil
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file, save_file

from moe_torch import add_lora, configure_routers, hf, merge_lora, update_bias
from moe_torch.hf.folders.files import Files
from tests.hf.folders import samples
from tests.hf.folders.samples import WEIGHTS, edit, logits, multimodal, small, stock, stored
from tests.hf.models import assert_close, batch, save_with_tokenizer, transformers

WAYS = pytest.mark.parametrize("way", [{}, {"quantize": "int8"}, {"offload": True}], ids=str)


def _step(model, **inputs):
    model.train()(**batch() | inputs).loss.backward()
    torch.optim.SGD([p for p in model.parameters() if p.requires_grad], 0.1).step()
    return model.eval()


@pytest.mark.parametrize("family", ["mixtral", "granitemoe", "gpt_oss", "deepseek_v3"])
def test_a_model_that_is_saved_unchanged_has_the_same_tensors(family, tmp_path):
    small(family).save_pretrained(tmp_path / "wide")
    stock(tmp_path / "wide", dtype=torch.bfloat16).save_pretrained(
        tmp_path / "in", max_shard_size="100KB"
    )
    hf.from_pretrained(tmp_path / "in").save_pretrained(tmp_path / "out")
    torch.testing.assert_close(stored(tmp_path / "out"), stored(tmp_path / "in"), rtol=0, atol=0)


@WAYS
@pytest.mark.parametrize(
    "part", ["mlp.gate.weight", "q_proj.weight", "lm_head.weight", "3.up_proj.weight"]
)
def test_a_missing_or_spoilt_tensor_is_refused(part, way, tmp_path):
    small().save_pretrained(tmp_path)
    key = next(key for key in Files(tmp_path).entries if key.endswith(part))
    edit(tmp_path, lambda tensors: tensors[key].view(-1)[3:4].fill_(torch.nan))
    with pytest.raises(ValueError, match=f"{part}.*(NaN|finite)"):
        hf.from_pretrained(tmp_path, **way)
    edit(tmp_path, lambda tensors: tensors.pop(key))
    with pytest.raises(ValueError, match=f"lacks .*{part}|differ at expert 3"):
        hf.from_pretrained(tmp_path, **way)


def test_the_index_alone_says_where_a_tensor_lies(tmp_path):
    (model := small()).save_pretrained(folder := tmp_path / "model", max_shard_size="200KB")
    index = json.loads((file := folder / "model.safetensors.index.json").read_text())
    key, places = "lm_head.weight", index["weight_map"]
    other = folder / max(set(places.values()) - {places[key]})
    save_file(
        {k: t.clone() for k, t in load_file(other).items()} | {key: torch.ones(40, 64)}, other
    )
    assert_close(logits(hf.from_pretrained(folder)), logits(model))
    shutil.copy(folder / places[key], tmp_path / "outside.safetensors")
    places[key] = "../outside.safetensors"
    file.write_text(json.dumps(index))
    with pytest.raises(ValueError, match="outside its folder"):
        hf.from_pretrained(folder)


@WAYS
def test_a_layer_that_the_class_does_not_use_is_never_read_and_is_carried(way, tmp_path):
    small("glm4_moe", moe_intermediate_size=64).save_pretrained(source := tmp_path / "source")
    edit(
        source, lambda t: t["model.layers.2.mlp.gate.weight"].fill_(torch.nan), num_hidden_layers=2
    )
    model = hf.from_pretrained(source, **way)
    model.save_pretrained(tmp_path / "first")
    expected = {key: t.clone() for key, t in stored(source).items() if ".layers.2." in key}
    copy = source.rename(tmp_path / "moved")
    model.save_pretrained(tmp_path / "second")  # The first export stands in for the source.
    found = {key: t for key, t in stored(tmp_path / "second").items() if ".layers.2." in key}
    torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True)
    for name in ("first", "second"):
        shutil.rmtree(tmp_path / name)
    with pytest.raises(ValueError, match=r"is gone or has changed.*layers\.2"):
        model.save_pretrained(tmp_path / "third")
    assert not (tmp_path / "third").exists()
    again = hf.from_pretrained(copy, quantize=way.get("quantize"))
    again.load_state_dict(model.state_dict())
    again.save_pretrained(tmp_path / "third")
    assert stored(tmp_path / "third").keys() >= expected.keys()


@pytest.mark.parametrize("family", ["qwen3_5_moe", "qwen3_vl_moe"])
@pytest.mark.parametrize("chosen", [None, transformers.AutoModelForImageTextToText])
def test_a_multimodal_model_trains_and_keeps_its_vision_tower(family, chosen, tmp_path):
    (whole := multimodal(family)).save_pretrained(tmp_path / "in")
    model = hf.from_pretrained(tmp_path / "in", auto_class=chosen)
    assert type(model).__name__.endswith("CausalLM") == (family == "qwen3_5_moe" and not chosen)
    assert_close(logits(model), logits(whole))
    _step(model).save_pretrained(tmp_path / "out")
    back = transformers.AutoModelForImageTextToText.from_pretrained(tmp_path / "out")
    assert_close(logits(back), logits(model))
    torch.testing.assert_close(back.model.visual.state_dict(), whole.model.visual.state_dict())

    packed = _step(
        add_lora(hf.from_pretrained(tmp_path / "in", auto_class=chosen, quantize="int4"), 2, 4)
    )
    hf.save_lora(packed, tmp_path / "adapter")
    assert_close(logits(hf.from_pretrained(tmp_path / "adapter")), logits(packed))
    packed.save_pretrained(tmp_path / "packed", allow_stock_mismatch=True)
    assert_close(logits(hf.from_pretrained(tmp_path / "packed", auto_class=chosen)), logits(packed))
    assert any("visual" in key for key in stored(tmp_path / "packed"))


@WAYS
@pytest.mark.parametrize("tied", [False, True])
def test_a_reward_model_gets_a_new_head_only_when_asked_and_keeps_it(tied, way, tmp_path):
    small(tie_word_embeddings=tied).save_pretrained(tmp_path / "language")
    kind, inputs = transformers.AutoModelForSequenceClassification, {**batch(), "labels": None}
    model = hf.from_pretrained(tmp_path / "language", auto_class=kind, num_labels=1, **way)
    _step(model, labels=torch.ones(3)).save_pretrained(tmp_path / "reward")
    # Stock transformers would round packed experts to bf16 as it expands them.
    for load in (hf.from_pretrained, *[kind.from_pretrained] * ("quantize" not in way)):
        loaded = load(tmp_path / "reward")
        assert type(loaded) is type(model)
        assert_close(loaded(**inputs).logits, model(**inputs).logits)
    model = hf.from_pretrained(tmp_path / "language", auto_class=kind, num_labels=1, **way)
    hf.save_lora(
        add_lora(model, 2, 4), tmp_path / "adapter"
    )  # The head is frozen, and is no base's.
    assert_close(hf.from_pretrained(tmp_path / "adapter")(**inputs).logits, model(**inputs).logits)


def test_an_export_gets_the_tokenizer_unless_it_has_one_or_the_vocabulary_changed(tmp_path):
    save_with_tokenizer(small(), source := tmp_path / "source")
    (source / "chat_template.jinja").write_text("{{ messages[0].content }}")
    (model := hf.from_pretrained(source)).save_pretrained(tmp_path / "new")
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "new")
    assert tokenizer.apply_chat_template([{"content": "ab"}], tokenize=False) == "ab"
    tokenizer.chat_template = "own"
    tokenizer.save_pretrained(tmp_path / "new")
    model.save_pretrained(tmp_path / "new")
    assert (tmp_path / "new" / "chat_template.jinja").read_text() == "own"
    model.resize_token_embeddings(48, mean_resizing=False)
    model.save_pretrained(tmp_path / "wider")
    assert not list((tmp_path / "wider").glob("tokenizer*"))
    assert_close(logits(stock(tmp_path / "wider")), logits(model))


def test_a_changed_top_k_goes_into_the_config(tmp_path):
    model = hf.replace_moe_layer(small())
    configure_routers(model, top_k=3)
    model.save_pretrained(tmp_path)
    assert_close(logits(stock(tmp_path)), logits(model))


@pytest.mark.parametrize("way", [{}, {"quantize": "int4"}], ids=str)
def test_our_loader_restores_what_stock_transformers_would_not(way, tmp_path):
    small("granitemoe").save_pretrained(tmp_path / "in")
    model = hf.from_pretrained(tmp_path / "in", **way)
    hf.replace_moe_layer(model, bias_rate=0.2, capacity_factor_eval=0.7, min_capacity=1)
    update_bias(_step(add_lora(model, 2, 5)))
    with pytest.raises(ValueError, match=r"has LoRA adapters.*attach"):
        model.save_pretrained(tmp_path / "out")
    model.save_pretrained(tmp_path / "out", allow_stock_mismatch=True)
    assert_close(logits(loaded := hf.from_pretrained(tmp_path / "out")), logits(model))
    with pytest.warns(UserWarning, match="dense") if way else torch.no_grad():
        merge_lora(loaded)
    assert_close(logits(loaded), logits(model))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda m: setattr(m.model.layers[1].mlp.gate, "norm_topk_prob", False), "norm_topk_prob"),
        (lambda m: m.add_module("value", torch.nn.Linear(2, 2)), "value.weight is no tensor"),
        (
            lambda m: setattr(m, "lm_head", torch.nn.Linear(64, 7, bias=False)),
            r"has shape \(7, 64\)",
        ),
    ],
)
def test_a_change_that_no_loader_would_repeat_is_refused(change, message, tmp_path):
    change(model := hf.replace_moe_layer(small()))
    with pytest.raises(ValueError, match=message):
        model.save_pretrained(tmp_path / "out", allow_stock_mismatch=True)
    assert not (tmp_path / "out").exists()


def test_unmerged_layers_of_peft_are_refused_and_the_advice_works(tmp_path):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False)
    adapted = peft.get_peft_model(model := hf.replace_moe_layer(small()), config)
    with pytest.raises(ValueError, match="merge_and_unload"):
        hf.save_pretrained(model, tmp_path)
    expected = logits(adapted.eval())
    adapted.merge_and_unload().save_pretrained(tmp_path)
    assert_close(logits(stock(tmp_path)), expected)


@WAYS
def test_a_folders_own_code_is_run_if_trusted_and_is_exported(way, tmp_path, monkeypatch):
    (model := small()).save_pretrained(source := tmp_path / "source")
    code = "import transformers as t\nclass C(t.Qwen3MoeConfig):\n    model_type = 'own'\n"
    (source / "own.py").write_text(code + "class M(t.Qwen3MoeForCausalLM):\n    config_class = C\n")
    edit(
        source, model_type="own", auto_map={"AutoConfig": "own.C", "AutoModelForCausalLM": "own.M"}
    )
    save_file({k: t.clone() for k, t in model.state_dict().items()}, source / WEIGHTS)
    monkeypatch.setattr(
        transformers.dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "code")
    )
    with mock.patch("builtins.input", side_effect=AssertionError("it asks")):
        loaded = hf.from_pretrained(source, trust_remote_code=True, **way)
        loaded.save_pretrained(tmp_path / "out", allow_stock_mismatch=True)
        again = hf.from_pretrained(tmp_path / "out", trust_remote_code=True)
    assert type(again).__name__ == "M"
    assert_close(logits(again), logits(loaded))


@pytest.mark.parametrize("way", [{}, {"quantize": "int8"}], ids=str)
def test_a_device_map_with_the_disk_names_offload(way, tmp_path):
    small().save_pretrained(tmp_path)
    places = dict.fromkeys(
        ["model.embed_tokens", "model.rotary_emb", "model.layers.0", "model.norm", "lm_head"], "cpu"
    )
    with pytest.raises(ValueError, match="offload=True"):
        hf.from_pretrained(tmp_path, device_map=places | {"model.layers.1": "disk"}, **way)
    assert (
        logits(hf.from_pretrained(tmp_path, device_map="cpu", offload=True, **way)).isfinite().all()
    )


def test_packed_experts_count_as_their_weights(tmp_path):
    (model := small()).save_pretrained(tmp_path)
    assert hf.from_pretrained(tmp_path, quantize="int4").num_parameters() == model.num_parameters()


def test_a_quantised_file_is_not_copied_into_expanded_weights(tmp_path):
    samples.block_fp8(tmp_path)
    with pytest.raises(ValueError, match=r"quantised, and the model holds it expanded.*attach"):
        hf.from_pretrained(tmp_path).load_state_dict(stored(tmp_path), strict=False)


def test_the_advice_for_pickled_weights_works(tmp_path):
    (model := small()).config.save_pretrained(tmp_path)
    torch.save(model.state_dict(), tmp_path / "pytorch_model.bin")
    with pytest.raises(ValueError, match="load it with transformers and call replace_moe_layer"):
        hf.from_pretrained(tmp_path)
    assert_close(logits(hf.replace_moe_layer(stock(tmp_path))), logits(model))
