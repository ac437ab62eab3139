"""Every use of a part of PEFT that is not in its documented interface. Importing it needs PEFT.

``make test`` runs it against the newest PEFT, and ``make test-lowest`` against an older one.
"""

import re
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import peft
from peft.tuners.lora import layer as lora
from peft.tuners.tuners_utils import BaseTunerLayer
from peft.utils.other import AuxiliaryTrainingWrapper
from torch import Tensor, nn

from moe_torch import internals
from moe_torch.hf.peft.low_rank import low_rank_side, peft_swaps_factors
from moe_torch.layers.experts.factors import Factors
from moe_torch.layers.experts.mlp import MLPExperts
from moe_torch.layers.experts.quantize import EXPANDED, expand


class ParamWrapper(lora.ParamWrapper):
    """Hands its factors to the experts, in place of forming ``W + BA``.

    PEFT recognises its wrappers by the name of their class.
    """

    base_layer: nn.Module
    passes_factors = True

    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Any:
        side = low_rank_side(self.get_base_layer(), self.parameter_name)
        if side is None or self.disable_adapters or self.merged or kwargs.get("adapter_names"):
            return super().forward(x, *args, **kwargs)
        own = [self._factors(side, name) for name in self.active_adapters if name in self.lora_A]
        # The wrapper of the other projection may come next, and adds to them.
        kwargs["_lora"] = (*kwargs.get("_lora", ()), *own)
        return self.base_layer(x, *args, **kwargs)

    def merge(self, *args: Any, **kwargs: Any) -> None:
        self._expand()
        super().merge(*args, **kwargs)

    def unmerge(self) -> None:
        if self.merged:  # And quantised since.
            self._expand()
        super().unmerge()

    def _expand(self) -> None:
        """PEFT writes its update into the weight."""
        experts = self.get_base_layer()
        if isinstance(experts, MLPExperts) and experts.storage.needs_factors:
            experts.storage.check_in_memory("take an adapter's update")
            experts.storage.check_whole(
                experts, self.parameter_name, "load it on one process, and merge there"
            )
            warnings.warn(f"{EXPANDED}; quantize_experts packs them again", stacklevel=1)
            expand(experts)

    def _factors(self, side: str, name: str) -> Factors:
        a: Any = self.lora_A[name].weight
        b: Any = self.lora_B[name].weight
        a = a.unflatten(0, (self.num_experts, -1))
        b = b.unflatten(1, (-1, self.num_experts)).permute(2, 0, 1)
        if peft_swaps_factors(self.get_base_layer()):
            a, b = b.mT, a.mT
        return Factors(side, a, b, self.scaling[name])


def check_version() -> None:
    """Earlier versions exchange A and B for some experts, which a square weight would not show."""
    if tuple(map(int, re.findall(r"\d+", peft.__version__)[:3])) < (0, 19, 1):
        raise ImportError(f"this needs PEFT 0.19.1 or later, not {peft.__version__}; upgrade it")


def tuner_layers(model: nn.Module) -> dict[str, Any]:
    """The modules that PEFT has put around others, by name. Each has its switches."""
    kinds = (BaseTunerLayer, AuxiliaryTrainingWrapper)
    return {name: module for name, module in model.named_modules() if isinstance(module, kinds)}


def adapted_parameter(layer: Any) -> str | None:
    """The name of the parameter that a layer adapts, if it is one of ``target_parameters``."""
    return layer.parameter_name if isinstance(layer, lora.ParamWrapper) else None


def accelerate(layer: Any) -> bool:
    """Make a layer ours. False for another library's subclass, which may compute anything."""
    if type(layer) is lora.ParamWrapper:
        layer.__class__ = ParamWrapper
    return type(layer) is ParamWrapper


def can_accelerate(layer: Any) -> bool:
    return type(layer) in (lora.ParamWrapper, ParamWrapper)


def is_on(layer: Any, names: Sequence[str]) -> bool:
    """Whether one of these adapters is active and enabled."""
    # While a call has adapter_names=, a hook on each layer holds them.
    hooks = (getattr(hook, "keywords", {}) for hook in internals.hooks_of(layer))
    by_row = next((given["adapter_names"] for given in hooks if "adapter_names" in given), None)
    if by_row is None:
        return not layer.disable_adapters and any(name in layer.active_adapters for name in names)
    if len(answers := {name in names for name in by_row}) > 1:
        raise ValueError(
            "adapter_names mixes rows with and without the adapters of add_lora, which act on a "
            "whole batch; run those rows apart"
        )
    return any(answers)


class UnloadHook(nn.Module):
    """Calls ``callback(merge, adapter_names)`` when PEFT unloads the model that holds it."""

    weight = None  # PEFT copies it from a module that it unloads.

    def __init__(self, callback: Callable[[bool, list[str] | None], None]) -> None:
        super().__init__()
        self._callback = callback

    def unload_and_optionally_merge_module(
        self, merge: bool, safe_merge: bool, adapter_names: list[str] | None
    ) -> nn.Module:
        self._callback(merge, adapter_names)
        return nn.Identity()
