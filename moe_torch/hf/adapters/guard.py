"""One adapter system on a model, and no save by PEFT that leaves something out.

PEFT tells a model nothing when it wraps it. So the first model that we prepare installs one of
torch's hooks on the registration of modules, which acts only on models that we have prepared.
"""

import functools
import inspect
import sys
from typing import Any

from torch import nn

from moe_torch.hf.adapters import changes
from moe_torch.hf.adapters.saving import save_peft
from moe_torch.hf.peft.accelerate import peft_layers
from moe_torch.hf.wrappers import base_of, is_peft_model, unwrapped
from moe_torch.layers.common import baseline
from moe_torch.layers.experts.adapter import has_adapters
from moe_torch.layers.experts.mlp import MLPExperts

_USE_PEFT = (
    "adapt the experts with PEFT too, by LoraConfig(target_parameters=['experts.gate_up_proj', "
    "'experts.down_proj']) and moe_torch.hf.accelerate_lora, which is as fast"
)


def watch(model: nn.Module) -> None:
    """From now on, saving this model's adapters also saves what changes beside them."""
    watch_peft()
    model = unwrapped(model)
    if not baseline.is_marked(model):
        changes.mark(base_of(model), is_stored=False)
    if is_peft_model(model):
        _guard(model, model.base_model)


@functools.cache
def watch_peft() -> None:
    nn.modules.module.register_module_module_registration_hook(_on_registration)


def check_no_peft(model: nn.Module) -> None:
    if isinstance(model, nn.Module) and (is_peft_model(unwrapped(model)) or peft_layers(model)):
        raise ValueError(
            f"model has PEFT's adapters, and PEFT would miss those of add_lora or train_experts; "
            f"call its merge_and_unload() first, or {_USE_PEFT}"
        )


def _guard(model: nn.Module, tuner: Any) -> None:
    from moe_torch.hf.peft import peft_internals

    vars(model)["save_pretrained"] = _GuardedSave(model)
    peft_internals.check_merges_first(tuner)


class _GuardedSave:
    """Takes the place of ``save_pretrained`` on one ``PeftModel``."""

    def __init__(self, model: nn.Module) -> None:
        self.model = model

    def __call__(self, *args: Any, allow_stock_mismatch: bool = False, **kwargs: Any) -> None:
        path, options = save_arguments(self.model, args, kwargs)
        save_peft(self.model, path, allow_stock_mismatch, options)


def save_arguments(
    model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[Any, dict[str, Any]]:
    """The folder and the other arguments, by name, of a call of the model's ``save_pretrained``."""
    names = list(inspect.signature(type(model).save_pretrained).parameters)[1:]
    options = dict(zip(names, args, strict=False), **kwargs)
    if "save_directory" not in options:
        raise TypeError("save_pretrained needs save_directory")
    return options.pop("save_directory"), options


def _on_registration(module: nn.Module, name: str, child: nn.Module | None) -> None:
    names = ("model", "base_model", "base_layer")
    if name not in names or child is None or sys.modules.get("peft.peft_model") is None:
        return
    if not (baseline.is_marked(child) or any(isinstance(m, MLPExperts) for m in child.modules())):
        return
    from moe_torch.hf.peft import peft_internals

    if name == "base_layer":
        if peft_internals.is_tuner_layer(module):
            baseline.settle(child)
    elif peft_internals.takes_over(module, name):
        if has_adapters(child):
            raise ValueError(
                "the model has the adapters of add_lora or train_experts, which PEFT would freeze "
                "and not save; call moe_torch.merge_lora(model) first, or leave those out and "
                f"{_USE_PEFT}"
            )
        if not baseline.is_marked(child):
            changes.mark(child, is_stored=False)
        if is_peft_model(module):
            _guard(module, child)
