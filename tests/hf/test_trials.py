"""A release of transformers, PEFT or TRL that has changed what we read is refused at first use."""

from unittest import mock

import peft
import pytest
import torch
from peft.tuners.lora import layer as lora
from transformers import GradientCheckpointingLayer, PreTrainedModel, Trainer, TrainingArguments
from transformers.integrations import moe

from moe_torch.hf import accelerate_lora, attach, private_api, register, replace_moe_layer
from moe_torch.hf.peft import peft_internals
from moe_torch.hf.trainer import private_api as trainers
from tests.hf.models import batch, tiny
from tests.renaming import renamed, untried


@pytest.mark.parametrize(
    ("trial", "owner", "name"),
    [
        (private_api.try_experts, moe.use_experts_implementation, "_apply_gate"),
        (private_api.try_experts, moe.use_experts_implementation, "is_transposed"),
        (private_api.try_conversion, PreTrainedModel, "_is_hf_initialized"),
        (private_api.try_conversion, GradientCheckpointingLayer, "_gradient_checkpointing_func"),
        (peft_internals.try_wrappers, peft.utils.other.AuxiliaryTrainingWrapper, "original_module"),
    ],
)
def test_conversion_changes_nothing_and_names_the_releases_that_work(trial, owner, name):
    model = tiny()
    kinds = list(map(type, model.modules()))
    refusal = rf"{name}.* It works with {trial.package} \d"
    with untried(trial), renamed(owner, name), pytest.raises(RuntimeError, match=refusal):
        replace_moe_layer(model)
    assert list(map(type, model.modules())) == kinds


def test_the_backend_is_not_registered_for_experts_with_other_flags():
    change = renamed(moe.use_experts_implementation, "has_gate")
    with untried(private_api.try_experts), change, pytest.raises(RuntimeError, match="has_gate"):
        register()


def test_peft_with_another_update_for_the_same_factors_is_refused():
    config = peft.LoraConfig(target_modules=[], target_parameters=["experts.down_proj"])
    model, forward = accelerate_lora(peft.get_peft_model(tiny(), config)), lora.ParamWrapper.forward
    doubled = mock.patch.object(lora.ParamWrapper, "forward", lambda *args: 2 * forward(*args))
    with untried(peft_internals.try_factors):
        with doubled, pytest.raises(RuntimeError, match=r"peft .* its LoRA on the experts"):
            model(**batch())
        state = torch.get_rng_state()
        model(**batch())
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize(
    "name", [trainers._STEPS, "_load_best_model", "_has_mixed_mesh_grads", "backward"]
)
def test_attach_refuses_a_trainer_that_no_longer_uses_what_we_wrap_or_read(name, tmp_path):
    model = replace_moe_layer(tiny(), balance_coef=0.1)
    trainer = Trainer(model, TrainingArguments(tmp_path, use_cpu=True))
    refusal = pytest.raises(RuntimeError, match=f"for attach .*{name}")
    with untried(trainers.try_trainer), renamed(Trainer, name), refusal:
        attach(trainer)
    assert "compute_loss" not in vars(trainer)


@pytest.mark.parametrize(
    ("kind", "name"),
    [
        ("SFT", "aux_loss_enabled"),
        ("DPO", "aux_loss_enabled"),
        ("DPO", "ref_model"),
        ("GRPO", "beta"),
    ],
)
def test_attach_refuses_a_trainer_of_trl_without_what_we_read(kind, name, tmp_path):
    trl = pytest.importorskip("trl")
    trainer = object.__new__(getattr(trl, f"{kind}Trainer"))
    arguments = getattr(trl, f"{kind}Config")(tmp_path, use_cpu=True, bf16=False)
    Trainer.__init__(trainer, replace_moe_layer(tiny(), balance_coef=0.1), arguments)
    vars(trainer).update(aux_loss_enabled=True, beta=0.1, ref_model=None)
    trainers.check_private_parts(trainer)
    delattr(trainer, name)
    with pytest.raises(RuntimeError, match=f"trl .* for attach .*{name}"):
        attach(trainer)
