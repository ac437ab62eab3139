"""``named_weights``, written to a folder, gives stock transformers the same model."""

import warnings

import pytest
import torch
from safetensors.torch import save_file

from moe_torch import add_lora, hf, quantize_experts
from tests.distributed.ranks import mesh_of, run
from tests.hf.folders.samples import WEIGHTS, logits, small, stock, stored
from tests.hf.models import assert_close

peft = pytest.importorskip("peft")
BOTH = ["experts.gate_up_proj", "experts.down_proj"]


def _with_peft(**options):
    return lambda model: peft.get_peft_model(model, peft.LoraConfig(r=2, **options))


ADAPTERS = {
    "none": lambda model: model,
    "add_lora": lambda model: add_lora(model, 2, 4),
    "peft": _with_peft(target_modules=["o_proj"], target_parameters=BOTH, modules_to_save=["norm"]),
    "dora": _with_peft(target_modules=["o_proj", "lm_head"], use_dora=True),
}


@torch.no_grad()
def trained(model):
    for number, parameter in enumerate(p for p in model.parameters() if p.requires_grad):
        torch.manual_seed(number)
        parameter += 0.05 * torch.randn_like(parameter)
    return model.eval()


def served(weights, model, folder):
    model.config.save_pretrained(folder)
    save_file(
        {key: t.clone(memory_format=torch.contiguous_format) for key, t in weights},
        folder / WEIGHTS,
    )
    loaded, report = stock(folder, output_loading_info=True)
    assert not any(report.values())
    return logits(loaded)


@pytest.mark.parametrize("family", ["mixtral", "gpt_oss", "granitemoe"])
@pytest.mark.parametrize("kind", ADAPTERS)
def test_adapters_are_merged_into_copies(kind, family, tmp_path):
    model = trained(ADAPTERS[kind](hf.replace_moe_layer(small(family))))
    before = {key: tensor.clone() for key, tensor in model.state_dict().items()}
    assert_close(served(hf.named_weights(model), model, tmp_path), logits(model))
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize("format", [None, "int4"])
def test_the_stream_is_what_a_save_writes(format, tmp_path):
    model = hf.replace_moe_layer(small("mixtral", tie_word_embeddings=True))
    (model if format is None else quantize_experts(model, format)).save_pretrained(tmp_path)
    torch.testing.assert_close(dict(hf.named_weights(model)), stored(tmp_path), rtol=0, atol=0)


def test_what_an_engine_would_run_differently_is_refused_by_the_call(tmp_path):
    model = trained(
        add_lora(quantize_experts(hf.replace_moe_layer(small("gpt_oss")), "int8"), 2, 4)
    )
    with pytest.raises(ValueError, match="unpack=True"):
        hf.named_weights(model)
    assert_close(served(hf.named_weights(model, unpack=True), model, tmp_path), logits(model))
    with pytest.raises(ValueError, match="balancing bias"):
        hf.named_weights(hf.replace_moe_layer(model, bias_rate=0.1), unpack=True)


def test_an_adapter_on_a_tied_head_is_refused_until_the_config_unties_it(tmp_path):
    with warnings.catch_warnings(action="ignore"):  # PEFT warns of tied weights.
        model = trained(ADAPTERS["dora"](hf.replace_moe_layer(small(tie_word_embeddings=True))))
    with pytest.raises(ValueError, match="tie_word_embeddings=False"):
        hf.named_weights(model)
    model.config.tie_word_embeddings = False
    assert_close(served(hf.named_weights(model), model, tmp_path), logits(model))


def _stream_on_a_mesh(folder, kind):
    from moe_torch import distributed as md

    layout = {"tensor_dim": "tp", "expert_dims": ()}
    model = hf.from_pretrained(folder, mesh=mesh_of(dp=2, tp=2), parallel_options=layout)
    torch.manual_seed(0)
    model = trained(md.fsdp(ADAPTERS[kind](model)))
    own = folder / str(torch.distributed.get_rank())
    assert_close(served(hf.named_weights(model), model, own), logits(model))


@pytest.mark.sampled(2)
@pytest.mark.parametrize("kind", ["add_lora", "peft"])
def test_every_rank_gets_whole_weights(kind, tmp_path):
    if kind == "peft":
        pytest.importorskip("peft", minversion="0.22")
    small("granitemoe").save_pretrained(tmp_path)
    run(4, _stream_on_a_mesh, folder=tmp_path, kind=kind)
