"""Finding the model inside the wrappers that it trains in."""

from typing import Any

from torch import nn

from moe_torch import internals
from moe_torch.hf import private_api
from moe_torch.layers.common.peft_wrappers import INNER_NAMES

PREFIX = "base_model.model."  # PEFT's files have it before each of the model's names.


def is_peft_model(model: nn.Module) -> bool:
    return any(kind.__name__ == "PeftModel" for kind in type(model).__mro__)


def is_transformers_model(model: nn.Module) -> bool:
    return hasattr(type(model), "base_model_prefix")


def has_peft_adapter(model: nn.Module) -> bool:
    """Also true after transformers' ``add_adapter``, which makes no ``PeftModel``."""
    if is_transformers_model(model):
        return private_api.saves_only_adapters(model)
    return is_peft_model(model)


def base_of(model: Any) -> Any:
    """The model inside a ``PeftModel``, or any other model itself."""
    return model.get_base_model() if is_peft_model(model) else model


def unwrapped(model: nn.Module) -> Any:
    """The model inside DDP and ``torch.compile``."""
    while isinstance(model, nn.Module):
        if isinstance(model, nn.parallel.DistributedDataParallel):
            model = model.module
        elif (inner := internals.uncompiled(model)) is not model:
            model = inner
        else:
            break
    return model


def stock_name(name: str) -> str:
    """A tensor's or a module's name without any wrapper, PEFT's included."""
    parts = internals.plain_name(name).removeprefix(PREFIX).split(".")
    return ".".join(part for part in parts if part not in INNER_NAMES)
