"""Merging with quantised folders on either side, and after training for a format."""

import contextlib
import json
from unittest import mock

import pytest
import torch

import moe_torch
from moe_torch import hf
from moe_torch.hf.merging import experts, others
from tests.hf import disk
from tests.hf.folders import samples
from tests.hf.folders.samples import logits, small, stock, stored
from tests.hf.models import assert_close, batch, gradients
from tests.hf.test_streaming import ADAPTERS, BOTH, peft, served, trained
from tests.layers.toys import paired

FORMATS = ["int8", "int4", "mxfp4", "nvfp4"]
FAMILIES = ["mixtral", "granitemoe", "gpt_oss", "deepseek_v3"]
SOURCES = [samples.compressed_tensors, samples.block_fp8, samples.gpt_oss]
ANYWAY = {"allow_stock_mismatch": True}


def assert_equal(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def config_of(folder):
    return json.loads((folder / "config.json").read_text())


@pytest.fixture(autouse=True, params=["whole", "in pieces"])
def options(request):
    """Small tensors can take the way of those that are too large to hold."""
    if request.param == "whole":
        yield ANYWAY
        return
    with mock.patch.object(others, "PIECE", 1500), mock.patch.object(experts, "PIECE", 1500):
        yield ANYWAY | {"max_shard_size": "9KB"}


@pytest.mark.parametrize(("format", "family"), paired([*FORMATS, "fp8"], FAMILIES))
def test_quantising_writes_what_loading_and_saving_do(format, family, options, tmp_path):
    small(family, 128 if format == "fp8" else 64).bfloat16().save_pretrained(tmp_path / "base")
    hf.from_pretrained(tmp_path / "base", quantize=format).save_pretrained(
        tmp_path / "saved", **ANYWAY
    )
    hf.merge_adapter(tmp_path / "base", None, tmp_path / "out", quantize=format, **options)
    # Loading widens the weight and the selection bias of DeepSeek's router.
    routers = {key: t for key, t in stored(tmp_path / "base").items() if ".mlp.gate." in key}
    assert_equal(stored(tmp_path / "out"), stored(tmp_path / "saved") | routers)
    ours, theirs = (config_of(tmp_path / name) for name in ("out", "saved"))
    for config in (ours, theirs):
        for key in {"ignored_layers", "modules_to_not_convert"} & config[
            "quantization_config"
        ].keys():
            config["quantization_config"][key].sort()
    assert ours == theirs


@pytest.mark.parametrize("source", SOURCES)
def test_expanding(source, options, tmp_path):
    twin = source(tmp_path / "base")
    hf.merge_adapter(tmp_path / "base", None, tmp_path / "out", **options)
    assert "quantization_config" not in config_of(tmp_path / "out")
    model, report = stock(tmp_path / "out", output_loading_info=True)
    assert not any(report.values())
    assert_close(model.state_dict(), twin.state_dict())


@pytest.mark.sampled(3)
@pytest.mark.parametrize(
    "targets", [{"target_modules": ["o_proj"]}, {"target_modules": [], "target_parameters": BOTH}]
)
@pytest.mark.parametrize("source", SOURCES)
def test_a_quantised_base_keeps_the_experts_that_are_left_alone(source, targets, options, tmp_path):
    model = trained(peft.get_peft_model(source(tmp_path / "base"), peft.LoraConfig(**targets)))
    model.save_pretrained(tmp_path / "adapter")
    folders = [tmp_path / name for name in ("base", "adapter", "out")]
    if "target_parameters" in targets and source is not samples.block_fp8:
        with pytest.raises(ValueError, match="rounded twice"):
            hf.merge_adapter(*folders, quantize="int4", **options)
    hf.merge_adapter(*folders, **options)
    assert_close(logits(hf.from_pretrained(tmp_path / "out")), logits(model))
    if "target_parameters" in targets:
        assert_close(logits(stock(tmp_path / "out")), logits(model))
        return
    before, after = ({k: t for k, t in stored(f).items() if ".experts." in k} for f in folders[::2])
    assert_equal(after, before)
    is_listed = "o_proj" in json.dumps(config_of(tmp_path / "out")["quantization_config"])
    assert is_listed == (source is not samples.gpt_oss)


@pytest.mark.sampled(3)
@pytest.mark.parametrize(("kind", "offload"), paired(["add_lora", "peft"], [False, True]))
@pytest.mark.parametrize(("format", "family"), paired(FORMATS, FAMILIES))
def test_an_adapter_for_a_format_gives_the_trained_model(
    format, family, kind, offload, options, tmp_path
):
    if kind == "peft":
        pytest.importorskip("peft", minversion="0.22")
    base, adapter = tmp_path / "base", tmp_path / "adapter"
    small(family).bfloat16().save_pretrained(base)
    model = hf.from_pretrained(base, dtype=torch.float32 if offload else "auto", offload=offload)
    if kind == "peft":
        model = peft.get_peft_model(
            model, peft.LoraConfig(target_modules=[], target_parameters=BOTH)
        )
    else:
        moe_torch.add_lora(model, 2, 4)
    expected = logits(trained(moe_torch.set_expert_precision(model, format)))
    hf.save_lora(model, adapter)
    assert_equal(logits(hf.from_pretrained(adapter)), expected)
    with pytest.raises(ValueError, match="packed experts, from which"):
        hf.from_pretrained(adapter, quantize=format)
    with pytest.raises(ValueError, match=f"trained for {format}"):
        hf.merge_adapter(
            base, adapter, tmp_path / "out", quantize="int4" if format == "int8" else "int8"
        )
    hf.merge_adapter(base, adapter, tmp_path / "out", quantize=format, **options)
    assert_equal(logits(hf.from_pretrained(tmp_path / "out", dtype=model.dtype)), expected)
    hf.merge_adapter(base, adapter, tmp_path / "dense", dtype=model.dtype, **options)
    dense = stored(tmp_path / "dense")
    assert dense.keys() == stored(base).keys()
    torch.testing.assert_close(
        dict(hf.named_weights(model)), dense, rtol=0, atol=0, check_dtype=False
    )
    if offload:
        assert_close(logits(stock(tmp_path / "dense")), expected)


def test_full_training_for_a_format(options, tmp_path):
    model = moe_torch.set_expert_precision(hf.replace_moe_layer(small()), "int4")
    expected = logits(model)
    assert_close(served(hf.named_weights(model), model, tmp_path / "engine"), expected)
    with pytest.raises(ValueError, match=r"quantize_experts\(model, 'int4'\)"):
        model.save_pretrained(tmp_path / "base")
    model.save_pretrained(tmp_path / "base", **ANYWAY)
    hf.merge_adapter(tmp_path / "base", None, tmp_path / "out", quantize="int4", **options)
    hf.merge_adapter(tmp_path / "base", None, tmp_path / "dense", **options)
    assert "moe_torch" not in config_of(tmp_path / "out") | config_of(tmp_path / "dense")
    for folder, way in [("base", {}), ("base", {"quantize": "int4"}), ("out", {})]:
        assert_equal(logits(hf.from_pretrained(tmp_path / folder, **way)), expected)
    assert_close(logits(stock(tmp_path / "dense")), expected)
    with pytest.raises(ValueError, match="packed experts, from which"):
        hf.from_pretrained(tmp_path / "base", quantize="int8")


@pytest.mark.parametrize("fused", [True, False])
def test_offloaded_experts_train_for_a_format_as_resident_ones_do(fused, tmp_path):
    small().save_pretrained(tmp_path)
    found = []
    for offload in (False, True):
        model = hf.replace_moe_layer(hf.from_pretrained(tmp_path, offload=offload), fused=fused)
        torch.manual_seed(0)
        trained(ADAPTERS["add_lora"](moe_torch.set_expert_precision(model, "nvfp4")))
        model(**batch()).loss.backward()
        found.append(gradients(model))
    assert_equal(*found)


@pytest.mark.sampled(3)
@pytest.mark.parametrize("kind", disk.KINDS)
def test_a_merge_that_stops_leaves_no_model_and_can_run_again(kind, options, tmp_path):
    (model := small("granitemoe", 32, num_hidden_layers=1)).save_pretrained(tmp_path / "base")
    with disk.failing(kind, 10**6) as steps:
        hf.merge_adapter(tmp_path / "base", None, tmp_path / "whole", **options)
    for number in range(0, len(steps), max(len(steps) // 6, 1)):
        arguments = tmp_path / "base", None, (out := tmp_path / str(number))
        with contextlib.suppress(OSError, disk.Stopped), disk.failing(kind, number):
            hf.merge_adapter(*arguments, **options)
        if not any(
            (out / name).exists() for name in ("model.safetensors", "model.safetensors.index.json")
        ):
            hf.merge_adapter(*arguments, **options)
        assert_equal(logits(stock(out)), logits(model))
