"""Finding PEFT's layers, and moving its LoRA on the experts to our low-rank path."""

import sys
import warnings
from typing import Any

from torch import nn

from moe_torch.hf import private_api
from moe_torch.hf.interface.experts_layout import uses_interface
from moe_torch.hf.interface.register import register
from moe_torch.hf.peft.low_rank import is_plain, low_rank_side
from moe_torch.layers.common.peft_wrappers import base_modules
from moe_torch.layers.experts.mlp import MLPExperts


def accelerate_experts(model: nn.Module) -> bool:
    """Speed up what can be, warn once of the rest, and return whether there was either."""
    layers = peft_on_experts(model)
    if not layers:
        return False
    from moe_torch.hf.peft import peft_internals

    peft_internals.check_version()
    register()
    slow = []
    for name, layer in layers.items():
        experts, parameter = layer.get_base_layer(), peft_internals.adapted_parameter(layer) or ""
        if is_plain(getattr(experts, parameter)) and uses_interface(experts):
            private_api.set_implementation(experts, "moe_torch")
        if low_rank_side(experts, parameter) is None or not peft_internals.accelerate(layer):
            slow.append(f"{name} ({type(experts).__name__}.{parameter})")
    if slow:
        warnings.warn(
            f"{len(slow)} of the experts' adapters stay on PEFT's slower code, such as {slow[0]}: "
            "only LoRA on experts that replace_moe_layer has converted, or on plain ones that use "
            "transformers' experts interface, can be sped up",
            stacklevel=3,
        )
    return True


def skips_experts(model: nn.Module) -> bool:
    """Whether PEFT adapts all linear layers of the decoder layers, and none of their experts."""
    if not peft_layers(model) or peft_on_experts(model):
        return False
    linears = [
        is_wrapped
        for name, module, is_wrapped in base_modules(model)
        if isinstance(module, nn.Linear) and any(part.isdigit() for part in name.split("."))
    ]
    return bool(linears) and all(linears)


def check_peft_passes_factors(model: nn.Module) -> None:
    """Before experts are packed or rounded: refuse a wrapper that reads their weights."""
    for name, layer in (peft_on_experts(model) if isinstance(model, nn.Module) else {}).items():
        from moe_torch.hf.peft import peft_internals

        peft_internals.check_version()
        is_ours = isinstance(layer.get_base_layer(), MLPExperts)
        if is_ours and not peft_internals.can_accelerate(layer):
            raise ValueError(
                f"{name} is a {type(layer).__name__} that is not PEFT's own, and may read dense "
                "weights; merge or unload it first"
            )


def accelerate_where_needed(model: nn.Module) -> None:
    """Move PEFT's adapters to the low-rank path on experts that have no other."""
    for layer in peft_on_experts(model).values():
        from moe_torch.hf.peft import peft_internals

        if isinstance(base := layer.get_base_layer(), MLPExperts) and base.storage.needs_factors:
            peft_internals.accelerate(layer)


def try_peft() -> None:
    """Require the wrappers that we look through, if PEFT can have made any."""
    if sys.modules.get("peft") is not None:
        from moe_torch.hf.peft import peft_internals

        peft_internals.try_wrappers()


def peft_layers(model: nn.Module) -> dict[str, Any]:
    """The modules that PEFT has put around others, by name."""
    if sys.modules.get("peft") is None:  # Then it made none, and need not be installed.
        return {}
    from moe_torch.hf.peft import peft_internals

    return peft_internals.tuner_layers(model)


def merged_layers(model: nn.Module) -> list[str]:
    """The names of those of them that have added their update to the weights."""
    layers = peft_layers(model).items()
    return [name for name, layer in layers if vars(layer).get("merged_adapters")]


def peft_on_experts(model: nn.Module) -> dict[str, Any]:
    """Those of them that adapt a stack of matrices."""
    if not (layers := peft_layers(model)):
        return {}
    from moe_torch.hf.peft.peft_internals import adapted_parameter

    return {
        name: layer
        for name, layer in layers.items()
        if (parameter := adapted_parameter(layer)) is not None
        and getattr(layer.get_base_layer(), parameter).dim() >= 3
    }
