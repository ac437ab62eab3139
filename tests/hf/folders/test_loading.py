"""``from_pretrained``, on folders that the formats' own code has quantised."""

import copy
import json
from unittest import mock

import pytest
import torch

from moe_torch import MLPExperts, SparseMLP, dequantize_experts, quantize_experts
from moe_torch.formats import packed
from moe_torch.hf import from_pretrained, replace_moe_layer
from moe_torch.hf.folders import published
from tests.formats import oracles
from tests.formats.cases import FORMATS
from tests.hf import discovery
from tests.hf.blocks.test_families import REFUSED
from tests.hf.folders import samples
from tests.hf.folders.samples import WEIGHTS, contents, edit, logits, small
from tests.hf.models import assert_close, batch, transformers

EXPERT = "model.layers.1.mlp.experts.3.down_proj.weight"


def experts_of(model):
    return [module for module in model.modules() if isinstance(module, MLPExperts)]


def assert_same_state(got, expected):
    torch.testing.assert_close(got.state_dict(), expected.state_dict(), rtol=0, atol=0)


def assert_loads_packed(folder, twin, **options):
    with mock.patch.object(published, "expand", wraps=published.expand) as expand:
        model = from_pretrained(folder, dtype=torch.float32, **options)
    assert not [call for call in expand.call_args_list if ".experts." in call.args[0].name]
    assert {experts.down_proj.dtype for experts in experts_of(model)} == {torch.uint8}
    assert_close(logits(model), logits(twin))
    return model


@pytest.mark.parametrize("scheme", oracles.SCHEMES)
def test_compressed_tensors_experts_stay_packed_and_other_layers_are_expanded(scheme, tmp_path):
    twin = samples.compressed_tensors(tmp_path, scheme)
    if scheme != "nvfp4":
        assert_loads_packed(tmp_path, twin)
        return
    # Its own code rounds these weights to bf16.
    ours = dequantize_experts(from_pretrained(tmp_path, dtype=torch.float32))
    torch.testing.assert_close(ours.state_dict(), twin.state_dict(), rtol=2**-7, atol=0)


def test_a_familys_own_names_are_read(tmp_path):
    assert_loads_packed(tmp_path, samples.compressed_tensors(tmp_path, family="mixtral"))


@pytest.mark.parametrize("size", [128, 192])
def test_block_scaled_fp8_stays_packed(size, tmp_path):
    assert_loads_packed(tmp_path, samples.block_fp8(tmp_path, size=size))


def test_gpt_oss_stays_packed_and_equals_stock_transformers(tmp_path):
    model = assert_loads_packed(tmp_path, samples.gpt_oss(tmp_path))
    expanded = samples.stock(
        tmp_path, quantization_config=transformers.Mxfp4Config(dequantize=True)
    )
    assert_close(logits(model), logits(expanded.float()))


def test_layers_that_the_publisher_left_alone_are_dense_and_train(tmp_path):
    twin = samples.compressed_tensors(tmp_path, pattern=r"layers\.1\.mlp\.experts")
    model = from_pretrained(tmp_path)
    assert [experts.down_proj.requires_grad for experts in experts_of(model)] == [True, False]
    assert_close(logits(model), logits(twin))


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("family", ["mixtral", "gpt_oss", "granitemoe"])
def test_packing_while_loading_equals_packing_afterwards(family, format, tmp_path):
    dense = small(family, 128).bfloat16()
    dense.save_pretrained(tmp_path, max_shard_size="200KB")
    model = from_pretrained(tmp_path, quantize=format)
    assert_same_state(model, quantize_experts(from_pretrained(tmp_path), format))
    assert (model.dtype, model.training, model.name_or_path) == (
        torch.bfloat16,
        False,
        str(tmp_path),
    )


@pytest.mark.sampled(3)
@pytest.mark.parametrize("family", sorted(discovery.FOUND.keys() - REFUSED))
def test_every_family_is_packed_while_it_loads(family, tmp_path):
    discovery.build(family).save_pretrained(tmp_path)
    model = from_pretrained(tmp_path, quantize="int8")
    expected = quantize_experts(from_pretrained(tmp_path), "int8")
    assert_same_state(model, expected)
    outputs = [(torch.manual_seed(0), logits(m))[1] for m in (model, dequantize_experts(expected))]
    assert_close(*outputs)


def test_keywords_reach_transformers_and_a_bar_shows_progress(tmp_path, capsys):
    dense = small()
    dense.generation_config.max_new_tokens = 3
    dense.save_pretrained(tmp_path / "inner")
    options = {"subfolder": "inner", "dtype": "float16", "device_map": "cpu"}
    options |= {"attn_implementation": "eager", "num_experts_per_tok": 3}
    model, info = from_pretrained(tmp_path, quantize="int4", output_loading_info=True, **options)
    assert "Loading experts" in capsys.readouterr().err
    assert not any(info.values())
    assert (model.dtype, model.config._attn_implementation) == (torch.float16, "eager")
    assert model.config.num_experts_per_tok == 3
    assert model.generate(batch()["input_ids"][:1]).shape == (1, 10)
    assert not hasattr(model.config, "quantization_config")
    assert isinstance(model.model.layers[0].mlp, SparseMLP)


def test_a_plain_checkpoint_is_only_converted(tmp_path):
    dense = small()
    dense.save_pretrained(tmp_path)
    assert_same_state(from_pretrained(tmp_path), replace_moe_layer(copy.deepcopy(dense)))


def replaced(suffix, change):
    return lambda tensors: tensors.update({EXPERT + suffix: change(tensors.get(EXPERT + suffix))})


def without(suffix):
    return lambda tensors: tensors.pop(EXPERT + suffix)


def without_expert(tensors):
    for key in [key for key in tensors if key.startswith(EXPERT)]:
        del tensors[key]


def nan_byte(values):
    return values.view(torch.uint8).index_fill(0, torch.tensor([2]), 0x7F).view(values.dtype)


@pytest.mark.parametrize(
    ("scheme", "change", "message"),
    [
        ("int4", without("_scale"), f"{EXPERT}_packed .* lacks its scale"),
        ("int4", without("_packed"), f"{EXPERT}_s.* but not its weight"),
        ("int4", without_expert, "layers.1.mlp.experts.down_proj .* expert 3"),
        ("int4", replaced("_scale", lambda s: s[:, :1]), rf"{EXPERT}_scale is F32\[64, 1\]"),
        ("int4", replaced("_scale", lambda s: s.T), rf"{EXPERT}_scale is F32\[2, 64\]"),
        ("int4", replaced("_scale", lambda s: s / 0), f"{EXPERT}_scale holds NaN or infinite"),
        ("int4", replaced("_packed", lambda w: w[1:]), rf"{EXPERT}_packed is I32\[63, 8\]"),
        ("int4", replaced("_zero_point", lambda _: torch.ones(64, 2)), "point .* asymmetric"),
        ("int4", replaced("_g_idx", lambda _: torch.arange(64) % 2), "g_idx.*activation-ordered"),
        ("fp8-rows", without("_scale"), f"{EXPERT} .* lacks its scale"),
        ("fp8-rows", replaced("", nan_byte), f"{EXPERT} holds NaN"),
        ("mxfp4", replaced("_scale", lambda s: s | 255), f"{EXPERT}_scale holds NaN"),
        ("nvfp4", without("_global_scale"), f"{EXPERT}_packed .* global scale"),
        ("nvfp4", replaced("_global_scale", lambda s: s * 0), f"{EXPERT}_.*scale holds NaN or inf"),
    ],
)
def test_a_bad_tensor_is_named_and_nothing_is_written(scheme, change, message, tmp_path):
    samples.compressed_tensors(tmp_path / "model", scheme)
    edit(tmp_path / "model", change)
    before = contents(tmp_path)
    for options in ({}, {"offload": True, "offload_folder": tmp_path / "copy"}):
        with pytest.raises(ValueError, match=message):
            from_pretrained(tmp_path / "model", **options)
    assert contents(tmp_path) == before


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        ({"symmetric": False}, "asymmetric"),
        ({"actorder": "group"}, "activation-ordered"),
        ({"num_bits": 3}, "3-bit int"),
        (None, "quant_method='awq'"),
    ],
)
def test_a_scheme_that_we_do_not_read_is_refused(weights, message, tmp_path):
    samples.compressed_tensors(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())["quantization_config"]
    config["config_groups"]["group_0"]["weights"] |= weights or {}
    edit(tmp_path, quantization_config=config if weights else {"quant_method": "awq"})
    with pytest.raises(ValueError, match=rf"cannot read model\.layers\.0\..*{message}"):
        from_pretrained(tmp_path)


def test_gpt_oss_with_nan_in_a_scale_is_refused(tmp_path):
    samples.gpt_oss(tmp_path)
    key = "model.layers.1.mlp.experts.down_proj_scales"
    edit(tmp_path, lambda tensors: tensors[key][2, 3].fill_(255))
    with pytest.raises(ValueError, match=f"{key} holds NaN"):
        from_pretrained(tmp_path)


@pytest.mark.parametrize("options", [{}, {"quantize": "int4"}, {"offload": True}])
def test_a_cut_file_is_named(options, tmp_path):
    small().save_pretrained(tmp_path)
    (tmp_path / WEIGHTS).write_bytes((tmp_path / WEIGHTS).read_bytes()[:-100])
    with pytest.raises(ValueError, match=f"{WEIGHTS} is not a whole safetensors file"):
        from_pretrained(tmp_path, **options)


def test_weights_that_cannot_be_packed_are_named(tmp_path):
    small().save_pretrained(tmp_path)
    with (
        mock.patch.object(packed, "pack", side_effect=AssertionError),
        pytest.raises(ValueError, match=r"layers.0.mlp.experts.gate_up_proj .* multiples of 128"),
    ):
        from_pretrained(tmp_path, quantize="fp8")
    edit(tmp_path, replaced("", lambda weight: weight / 0))
    with pytest.raises(ValueError, match=f"{EXPERT} holds NaN or infinite"):
        from_pretrained(tmp_path, quantize="int4")


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"quantize": "nf4"}, ValueError, "quantize='nf4'"),
        ({"quantize": "int8"}, ValueError, "already int4"),
        ({"offload": "disk"}, ValueError, "offload='disk'"),
        ({"offload_folder": "copy"}, ValueError, "offload=True"),
        ({"dtype": torch.int8}, TypeError, "dtype must be"),
        ({"gguf_file": "a.gguf"}, ValueError, "gguf_file does not work"),
        ({"variant": "fp16"}, ValueError, "has no model.fp16.safetensors"),
        ({"auto_class": "causal"}, TypeError, "auto_class must be"),
    ],
)
def test_bad_arguments_are_named(options, error, message, tmp_path):
    samples.compressed_tensors(tmp_path)
    with pytest.raises(error, match=message):
        from_pretrained(tmp_path, **options)
