"""LoRA on the experts of every family that converts, against stock PEFT."""

import warnings

import pytest
import torch

from moe_torch import add_lora
from moe_torch.hf import accelerate_lora, load_lora, replace_moe_layer, save_lora
from tests.hf.blocks.test_families import KINDS, families, run
from tests.hf.discovery import build
from tests.hf.models import assert_close, gradients
from tests.hf.peft.test_accelerate import config, peft, randomized


def adapted(model):
    stacks = [n for n, p in model.named_parameters() if p.dim() == 3 and ".experts." in n]
    targets = sorted({"experts." + name.rpartition(".")[2] for name in stacks})
    return randomized(
        peft.get_peft_model(model, config(target_modules=[], target_parameters=targets))
    )


def step(model):
    output = run(model)
    output.loss.backward()
    return output.logits, gradients(model)


@families
def test_pefts_adapters_are_accelerated_and_keep_their_gradients(family):
    expected = step(adapted(build(family)))
    for convert in (False, True):
        model = adapted(replace_moe_layer(build(family)) if convert else build(family))
        with warnings.catch_warnings(record=True, action="always") as caught:
            accelerate_lora(model)
        # Llama 4's own experts take no other implementation.
        assert len(caught) == (family.startswith("llama4") and not convert)
        torch.testing.assert_close(step(model), expected, rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize("family", KINDS)
def test_stock_peft_and_load_lora_read_what_save_lora_writes(family, tmp_path):
    model = add_lora(replace_moe_layer(build(family)), 2, 3)
    for parameter in (p for p in model.parameters() if p.requires_grad):
        torch.nn.init.normal_(parameter, std=0.3)
    save_lora(model, tmp_path)
    expected = run(model).logits
    assert_close(run(peft.PeftModel.from_pretrained(build(family), tmp_path)).logits, expected)
    assert_close(run(load_lora(replace_moe_layer(build(family)), tmp_path)).logits, expected)
