"""``save_pretrained`` over packed experts, with stock transformers as the reader."""

import copy
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file

from moe_torch import add_lora, dequantize_experts, quantize_experts
from moe_torch.hf import from_pretrained, replace_moe_layer, save_pretrained
from tests.formats.cases import FORMATS
from tests.hf.folders import samples
from tests.hf.folders.samples import contents, logits, small
from tests.hf.folders.test_loading import assert_same_state
from tests.hf.models import transformers


def packed(family="qwen3_moe", format="int4"):
    return quantize_experts(replace_moe_layer(small(family, 128)), format)


def stock(folder, format, family):
    """Expanded, as a CPU has no kernels for these."""
    if family == "gpt_oss":
        config = transformers.Mxfp4Config(dequantize=True)
    elif format == "fp8":
        config = transformers.FineGrainedFP8Config(dequantize=True)
    else:
        return samples.stock(folder)
    return samples.stock(folder, quantization_config=config)


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("family", ["mixtral", "deepseek_v3", "gpt_oss", "granitemoe"])
def test_stock_transformers_loads_the_folder_or_saving_refuses(family, format, tmp_path):
    model = packed(family, format)
    readable = {"gpt_oss": ["mxfp4"], "granitemoe": []}.get(family, FORMATS[:4])
    if format in readable:
        model.save_pretrained(tmp_path)
        # Stock transformers expands to bf16.
        theirs = stock(tmp_path, format, family).state_dict()
        ours = dequantize_experts(copy.deepcopy(model)).state_dict()
        torch.testing.assert_close(theirs, ours, rtol=2**-7, atol=0, check_dtype=False)
    else:
        with pytest.raises(ValueError, match=r"stock transformers would not load .*experts"):
            save_pretrained(model, tmp_path)
        assert not contents(tmp_path)
        save_pretrained(model, tmp_path, allow_stock_mismatch=True)
    loaded = from_pretrained(tmp_path)
    assert_same_state(loaded, model)
    assert torch.equal(logits(loaded), logits(model))


@pytest.mark.parametrize("offload", [False, True])
@pytest.mark.parametrize(
    "publish", [samples.compressed_tensors, samples.block_fp8, samples.gpt_oss]
)
def test_published_experts_are_written_back_byte_for_byte(publish, offload, tmp_path):
    def experts_in(folder):
        tensors = {k: t for f in folder.glob("*.safetensors") for k, t in load_file(f).items()}
        return {
            k: (t.dtype, t.view(torch.uint8).tolist())
            for k, t in tensors.items()
            if ".experts." in k
        }

    publish(tmp_path)
    before = experts_in(tmp_path)
    model = from_pretrained(tmp_path, offload=offload)
    expected = logits(model)
    save_pretrained(model, tmp_path)  # Over the files that it maps.
    assert experts_in(tmp_path) == before
    assert torch.equal(logits(model), expected)
    assert torch.equal(logits(from_pretrained(tmp_path)), expected)


def test_layers_in_different_formats_come_back(tmp_path):
    model = replace_moe_layer(small(num_hidden_layers=3))
    quantize_experts(model.model.layers[0], "int8")
    quantize_experts(model.model.layers[2], "mxfp4")
    with pytest.raises(ValueError, match="one format for all experts"):
        save_pretrained(model, tmp_path)
    save_pretrained(model, tmp_path, allow_stock_mismatch=True)
    assert_same_state(from_pretrained(tmp_path), model)


def test_a_dense_save_replaces_a_packed_one(tmp_path):
    model = packed()
    save_pretrained(model, tmp_path)
    save_pretrained(dequantize_experts(model), tmp_path)
    assert_same_state(from_pretrained(tmp_path), model)


def test_a_failed_save_leaves_the_earlier_one(tmp_path):
    save_pretrained(packed(), tmp_path)
    before = contents(tmp_path)
    with (
        mock.patch("safetensors.torch.save_file", side_effect=OSError("disk full")),
        pytest.raises(OSError, match="disk full"),
    ):
        save_pretrained(packed(format="int8"), tmp_path)
    with pytest.raises(ValueError, match="merge_lora"):
        save_pretrained(add_lora(packed(), 2, 4), tmp_path)
    assert contents(tmp_path) == before
