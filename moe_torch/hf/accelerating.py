"""``accelerate_lora``: PEFT's own LoRA on the experts, on our low-rank path."""

import warnings
from typing import TypeVar

from torch import nn

from moe_torch.hf.adapters.guard import watch
from moe_torch.hf.peft.accelerate import accelerate_experts, peft_layers

Model = TypeVar("Model", bound=nn.Module)


def accelerate_lora(model: Model) -> Model:
    """Run PEFT's LoRA on the experts as low-rank products, in place, and return the model.

    PEFT forms ``W + BA`` for every expert, and a gradient of that size; this forms neither. PEFT
    keeps the parameters, the switches, saving and merging. The experts of a model that is not
    converted move to ``experts_implementation="moe_torch"``. Adapters that cannot be sped up stay
    on PEFT's code, with one warning.

    It needs PEFT 0.19.1, and 0.22 over packed or offloaded experts and with ``tensor_dim``. On a
    mesh, PEFT's adapters stay whole on each rank unless ``fsdp`` shards them.

    Args:
        model: A ``PeftModel``, or a model that PEFT's adapters were added to.

    Example::

        config = peft.LoraConfig(target_parameters=["experts.gate_up_proj", "experts.down_proj"])
        model = accelerate_lora(peft.get_peft_model(model, config))
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    if not peft_layers(model):
        raise ValueError(
            f"model ({type(model).__name__}) has no layer of PEFT's; call peft.get_peft_model first"
        )
    watch(model)
    if not accelerate_experts(model):
        warnings.warn(
            "model has no LoRA on stacked experts, so there is nothing to speed up; name their "
            "parameters in LoraConfig(target_parameters=...), as 'experts.down_proj'",
            stacklevel=2,
        )
    return model
