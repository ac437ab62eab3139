"""The schemes that people have: each is read right, and an export keeps it byte for byte.

``stored/publishers.safetensors`` holds matrices that NVIDIA ModelOpt 0.49.0 and AutoGPTQ 0.7.1
quantised, each with the values that the same package expands it to. Never regenerate it.
"""

import itertools
import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from moe_torch import add_lora, dequantize_experts, hf, merge_lora, quantize_experts
from moe_torch.layers.experts.mlp import find_experts
from tests.hf.folders import samples
from tests.hf.folders.samples import edit, logits, small, stock, stored
from tests.hf.models import assert_close

MATRICES = load_file(Path(__file__).parents[1] / "stored" / "publishers.safetensors")
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 32, "sym": True, "desc_act": False}
# By name: the matrices, their format here, the config's entries and other files.
SCHEMES = {
    "ModelOpt NVFP4": (
        "nvfp4",
        "nvfp4",
        {"quantization_config": {"quant_method": "modelopt", "quant_algo": "NVFP4"}},
        {},
    ),
    "ModelOpt NVFP4 apart": (
        "nvfp4",
        "nvfp4",
        {},
        {"hf_quant_config.json": {"quantization": {"quant_algo": "NVFP4", "group_size": 16}}},
    ),
    "ModelOpt FP8 apart": (
        "fp8",
        "fp8",
        {},
        {"hf_quant_config.json": {"quantization": {"quant_algo": "FP8"}}},
    ),
    "ModelOpt MXFP8": (
        "mxfp8",
        "fp8",
        {"quantization_config": {"quant_method": "modelopt", "quant_algo": "MXFP8"}},
        {},
    ),
    "MXFP8": ("mxfp8", "fp8", {"quantization_config": {"quant_method": "mxfp8"}}, {}),
    "FP8 by matrix": (
        "fp8",
        "fp8",
        {"quantization_config": {"quant_method": "fp8", "activation_scheme": "static"}},
        {},
    ),
    "FP8 compression_config": (
        "fp8",
        "fp8",
        {
            "compression_config": {
                "config_groups": {
                    "all": {"weights": {"type": "float", "num_bits": 8, "strategy": "tensor"}}
                }
            }
        },
        {},
    ),
    "GPTQ int4": ("gptq4", "int4", {"quantization_config": GPTQ}, {}),
    "GPTQ int4 apart": ("gptq4", "int4", {}, {"quantize_config.json": GPTQ}),
    "GPTQ int8": ("gptq8", "int8", {"quantization_config": GPTQ | {"bits": 8}}, {}),
}


def publish(folder, name):
    """Returns the dense model that the folder stands for. The attention is quantised too."""
    kind, _, entries, files = SCHEMES[name]
    numbers = itertools.cycle([0, 1, 2, 1])

    def quantize(weight):
        prefix = f"{kind}.{next(numbers)}."
        own = {
            k.removeprefix(prefix): t.clone() for k, t in MATRICES.items() if k.startswith(prefix)
        }
        dense = own.pop("expanded")
        return {f"/{leaf}": tensor for leaf, tensor in own.items()}, dense

    def rename(tensors):
        for key in [key for key in tensors if "/" in key]:
            tensors[key.replace("weight/", "")] = tensors.pop(key)

    twin = samples.publish(folder, small(head_dim=32), r"_proj\.weight$", quantize, None)
    edit(folder, rename, **entries)
    for file, content in files.items():
        (folder / file).write_text(json.dumps(content))
    return twin


def _descriptions(folder):
    config = json.loads((folder / "config.json").read_text())
    files = {f.name: json.loads(f.read_text()) for f in folder.glob("*quant*.json")}
    return config.get("quantization_config") or config.get("compression_config"), files


def _assert_same_bytes(first, second):
    first, second = (
        {
            k: (t.dtype, t.shape, t.reshape(-1).view(torch.uint8).numpy().tobytes())
            for k, t in stored(f).items()
        }
        for f in (first, second)
    )
    assert first.keys() == second.keys()
    assert [key for key in first if first[key] != second[key]] == []


@pytest.mark.sampled(3)
@pytest.mark.parametrize("name", SCHEMES)
def test_a_scheme_is_read_and_kept(name, tmp_path):
    twin, model = publish(source := tmp_path / "in", name), hf.from_pretrained(tmp_path / "in")
    formats = {p.format for e in find_experts(model).values() for p in e.storage.packings.values()}
    assert formats == {SCHEMES[name][1]}
    assert_close(logits(model), logits(twin))
    model.save_pretrained(out := tmp_path / "out", allow_stock_mismatch=True)
    _assert_same_bytes(source, out)
    assert _descriptions(out) == _descriptions(source)
    streamed = dict(hf.named_weights(model))
    assert {k for k in streamed if ".experts." in k} == {
        k
        for k in stored(out)
        if ".experts." in k and "input_scale" not in k and not k.endswith(".bias")
    }

    # A trained layer is stored dense and listed so, and the experts stay as they were.
    model.model.layers[0].self_attn.q_proj.weight.data += 0.01
    model.save_pretrained(out, allow_stock_mismatch=True)
    assert "q_proj" in json.dumps(_descriptions(out))
    assert_close(logits(hf.from_pretrained(out)), logits(model))
    dequantize_experts(model).save_pretrained(out)
    assert _descriptions(out) == (None, {})
    assert_close(logits(stock(out)), logits(model))


@pytest.mark.parametrize("size", [128, 192])
def test_ragged_blocks_and_activation_settings_are_kept(size, tmp_path):
    samples.block_fp8(tmp_path / "in", size=size)
    model = hf.from_pretrained(tmp_path / "in")
    model.save_pretrained(tmp_path / "out", allow_stock_mismatch=True)
    _assert_same_bytes(tmp_path / "in", tmp_path / "out")
    add_lora(model, 2, 4).model.layers[1].mlp.experts.adapter.out_b.data.fill_(0.1)
    merge_lora(model, requantize=True).save_pretrained(
        tmp_path / "tuned", allow_stock_mismatch=True
    )
    assert _descriptions(tmp_path / "out") == _descriptions(tmp_path / "in")
    assert_close(logits(hf.from_pretrained(tmp_path / "tuned")), logits(model))


def test_an_fp8_export_lists_every_matrix_that_is_not_quantised(tmp_path):
    small(size=128).save_pretrained(tmp_path / "in")
    hf.from_pretrained(tmp_path / "in", quantize="fp8").save_pretrained(out := tmp_path / "out")
    config, _ = _descriptions(out)
    wide = {
        k.removesuffix(".weight")
        for k, t in stored(out).items()
        if k.endswith(".weight") and t.dim() == 2 and t.element_size() > 1
    }
    assert "model.layers.0.mlp.gate" in wide
    assert set(config["modules_to_not_convert"]) == set(config["ignored_layers"]) == wide


@pytest.mark.parametrize(
    ("leaf", "message"),
    [(".qzeros", "asymmetric weights"), (".g_idx", "activation-ordered groups")],
)
def test_gptq_that_we_cannot_hold_is_refused_whatever_its_config_says(leaf, message, tmp_path):
    publish(source := tmp_path / "gptq", "GPTQ int4")
    key = "model.layers.1.mlp.experts.2.down_proj" + leaf
    edit(source, lambda tensors: tensors[key].view(-1)[0].add_(1))
    with pytest.raises(ValueError, match=f"{key}.*{message}.*16-bit model.*quantize="):
        hf.from_pretrained(source)


def test_a_quantised_folder_needs_its_description(tmp_path):
    twin = publish(tmp_path, "ModelOpt FP8 apart")
    aside = (tmp_path / "hf_quant_config.json").rename(tmp_path / "aside")
    with pytest.raises(ValueError, match=r"does not say how; put back.*hf_quant_config\.json"):
        hf.from_pretrained(tmp_path)
    aside.rename(tmp_path / "hf_quant_config.json")
    assert_close(logits(hf.from_pretrained(tmp_path)), logits(twin))


@pytest.mark.parametrize(
    "config",
    [
        {"quant_method": "awq"},
        {"quant_method": "modelopt", "quant_algo": "W4A8_AWQ"},
        GPTQ | {"sym": False},
        GPTQ | {"bits": 3},
    ],
    ids=str,
)
def test_the_advice_for_a_scheme_that_we_cannot_hold_works(config, tmp_path):
    twin = publish(tmp_path / "refused", "GPTQ int4")
    edit(tmp_path / "refused", quantization_config=config)
    with pytest.raises(
        ValueError, match="load the 16-bit model that it was made from, with quantize="
    ):
        hf.from_pretrained(tmp_path / "refused")
    twin.save_pretrained(tmp_path / "wide")
    model = hf.from_pretrained(tmp_path / "wide", quantize="int8")
    assert_close(logits(model), logits(quantize_experts(hf.replace_moe_layer(twin), "int8")))


def test_both_ways_out_of_an_export_that_stock_transformers_cannot_read_work(tmp_path):
    publish(tmp_path / "in", "ModelOpt NVFP4")
    model = hf.from_pretrained(tmp_path / "in")
    with pytest.raises(ValueError, match=r"dequantize_experts.*allow_stock_mismatch"):
        model.save_pretrained(tmp_path / "out")
    model.save_pretrained(tmp_path / "out", allow_stock_mismatch=True)
    assert_close(logits(hf.from_pretrained(tmp_path / "out")), logits(model))
    dequantize_experts(model).save_pretrained(tmp_path / "out")
    assert_close(logits(stock(tmp_path / "out")), logits(model))
