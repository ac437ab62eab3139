"""Every use of a part of PEFT that is not in its documented interface. Importing it needs PEFT.

``make test`` runs it against the newest PEFT, and ``make test-lowest`` against an older one.
"""

import copy
import re
import warnings
from functools import partial
from typing import Any

import peft
import torch
from peft.tuners.lora import layer as lora
from peft.tuners.tuners_utils import BaseTuner, BaseTunerLayer, check_adapters_to_merge
from peft.utils.other import AuxiliaryTrainingWrapper, ModulesToSaveWrapper, TrainableTokensWrapper
from torch import Tensor, nn

from moe_torch import internals
from moe_torch.hf.peft.low_rank import has_swapped_factors, low_rank_side
from moe_torch.internals.trial import has, mentions, trial
from moe_torch.layers.common import baseline
from moe_torch.layers.common.peft_wrappers import unwrapped
from moe_torch.layers.experts.factors import Factors
from moe_torch.layers.experts.merging import add_update
from moe_torch.layers.experts.mlp import MLPExperts
from moe_torch.layers.experts.quantize import EXPANDED, expand
from moe_torch.ops.projection import Projection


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
        _factors_are_tried()
        own = [self._factors(side, name) for name in self.active_adapters if name in self.lora_A]
        # The wrapper of the other projection may come next, and adds to them.
        kwargs["_lora"] = (*kwargs.get("_lora", ()), *own)
        return self.base_layer(x, *args, **kwargs)

    def merge(self, safe_merge: bool = False, adapter_names: list[str] | None = None) -> None:
        self._expand()
        experts = self.get_base_layer()
        if not (isinstance(experts, MLPExperts) and experts.storage.rounding):
            return super().merge(safe_merge, adapter_names)
        # PEFT rounds the update before it adds it, which can tip the rounding to the format.
        names = [n for n in check_adapters_to_merge(self, adapter_names) if n in self.lora_A]
        with torch.no_grad():
            p = Projection(experts.storage.weight(experts, self.parameter_name))
            for _, a, b, scale in (self._factors("", name) for name in names):
                if safe_merge and not (a.isfinite().all() and b.isfinite().all()):
                    raise ValueError(f"the adapter of {self.parameter_name} holds NaN or infinity")
                p = p.with_lora(a, b, scale)
            add_update(p)
        self.merged_adapters += names
        return None

    def unmerge(self) -> None:
        if self.merged:  # And quantised since.
            self._expand()
        super().unmerge()

    def _expand(self) -> None:
        """PEFT writes its update into the weight."""
        experts = self.get_base_layer()
        _check_can_merge(self)
        if isinstance(experts, MLPExperts) and experts.storage.is_packed:
            warnings.warn(f"{EXPANDED}; quantize_experts packs them again", stacklevel=1)
            resume = baseline.suspend_for_packing(experts)
            expand(experts)
            resume()

    def _factors(self, side: str, name: str) -> Factors:
        a: Any = self.lora_A[name].weight
        b: Any = self.lora_B[name].weight
        a = a.unflatten(0, (self.num_experts, -1))
        b = b.unflatten(1, (-1, self.num_experts)).permute(2, 0, 1)
        if has_swapped_factors(self.get_base_layer()):
            a, b = b.mT, a.mT
        return Factors(side, a, b, self.scaling[name])

    def _move_adapter_to_device_of_base_layer(
        self, adapter_name: str, *args: Any, **kwargs: Any
    ) -> None:
        super()._move_adapter_to_device_of_base_layer(adapter_name, *args, **kwargs)
        follow_offloaded(self)


@trial("peft", "routers and experts inside its wrappers")
def try_wrappers() -> bool:
    switches = ("active_adapters", "disable_adapters")
    return (
        has(BaseTunerLayer, *switches, "merged", "get_base_layer", "adapter_layer_names")
        and has(ModulesToSaveWrapper, *switches, "adapter_layer_names")
        and mentions(BaseTunerLayer, "merged_adapters")
        and mentions(BaseTunerLayer.get_base_layer, "base_layer")
        and mentions(AuxiliaryTrainingWrapper, "original_module")
        and mentions(ModulesToSaveWrapper, "modules_to_save")
        and mentions(lora.ParamWrapper, "parameter_name", "num_experts", "adapter_names")
        and mentions(lora.ParamWrapper, "lora_A", "lora_B", "scaling")
        and has(lora.ParamWrapper, "_move_adapter_to_device_of_base_layer")
        and mentions(TrainableTokensWrapper, "token_adapter")
        and mentions(BaseTuner, "model", "inject_adapter", "peft_config")
        and mentions(peft.PeftModel, "base_model")
    )


@trial("peft", "its LoRA on the experts")
def try_factors() -> bool:
    """The factors that we read must give the update that PEFT's own forward adds."""

    class Stack(nn.Module):
        def __init__(self, transposed: bool) -> None:
            super().__init__()
            self.is_transposed = transposed
            self.stack = nn.Parameter(torch.zeros(2, 3, 5, dtype=torch.float32, device="cpu"))

        def forward(self, x: Tensor) -> Tensor:
            return self.stack.mT + x if self.is_transposed else self.stack + x

    options: dict[str, Any] = {"r": 4, "lora_alpha": 12, "init_lora_weights": False}
    for transposed in (False, True):
        config = peft.LoraConfig(target_modules=[], target_parameters=["0.stack"], **options)
        with torch.random.fork_rng(devices=[]):
            model = peft.inject_adapter_in_model(config, nn.Sequential(Stack(transposed)))
        layer: Any = model.get_submodule("0")
        _, a, b, scale = ParamWrapper._factors(layer, "in", "default")
        if not torch.allclose(layer(a.new_zeros(())), scale * b @ a, atol=0.05):
            return False
    return True


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _factors_are_tried() -> bool:
    """This waits for a forward, as PEFT may be building on the meta device as it wraps experts."""
    try_factors()
    return True


def check_version() -> None:
    """Earlier versions exchange A and B for some experts, which a square weight would not show."""
    if tuple(map(int, re.findall(r"\d+", peft.__version__)[:3])) < (0, 19, 1):
        raise ImportError(f"this needs PEFT 0.19.1 or later, not {peft.__version__}; upgrade it")


def tuner_layers(model: nn.Module) -> dict[str, Any]:
    """The modules that PEFT has put around others, by name. Each has its switches."""
    try_wrappers()
    kinds = (BaseTunerLayer, AuxiliaryTrainingWrapper)
    return {name: module for name, module in model.named_modules() if isinstance(module, kinds)}


def adapted_parameter(layer: Any) -> str | None:
    """The name of the parameter that a layer adapts, if it is one of ``target_parameters``."""
    return layer.parameter_name if isinstance(layer, lora.ParamWrapper) else None


def accelerate(layer: Any) -> bool:
    """Make a layer ours. False for another library's subclass, which may compute anything."""
    if type(layer) is lora.ParamWrapper:
        layer.__class__ = ParamWrapper
        follow_offloaded(layer)
    return type(layer) is ParamWrapper


def can_accelerate(layer: Any) -> bool:
    return type(layer) in (lora.ParamWrapper, ParamWrapper)


def check_merges_first(tuner: nn.Module) -> None:
    """PEFT merges layer by layer, so a refusal by the experts would leave the model half merged."""
    for name in ("merge_and_unload", "merge_adapter") if isinstance(tuner, BaseTuner) else ():
        vars(tuner)[name] = partial(_checked_merge, tuner, name)


def _checked_merge(tuner: nn.Module, name: str, *args: Any, **kwargs: Any) -> Any:
    for layer in tuner.modules():
        if isinstance(layer, ParamWrapper):
            _check_can_merge(layer)
    return getattr(type(tuner), name)(tuner, *args, **kwargs)


def _check_can_merge(layer: ParamWrapper) -> None:
    if isinstance(experts := layer.get_base_layer(), MLPExperts) and experts.storage.needs_factors:
        experts.storage.check_in_memory("take an adapter's update")
        experts.storage.check_whole(
            experts, layer.parameter_name, "load it on one process, and merge there"
        )


def follow_offloaded(layer: Any) -> None:
    """PEFT makes factors where the weights lie, but offloaded experts compute elsewhere."""
    if isinstance(experts := layer.get_base_layer(), MLPExperts) and experts.storage.is_offloaded:
        for factors in (layer.lora_A, layer.lora_B):
            factors.to(experts.storage.dense_like(experts).device)


def takes_over(module: nn.Module, name: str) -> bool:
    """Whether a child of this name is the model that ``module`` is about to adapt."""
    try_wrappers()
    return isinstance(module, BaseTuner if name == "model" else peft.PeftModel)


def is_tuner_layer(module: nn.Module) -> bool:
    return isinstance(module, BaseTunerLayer)


def inject(model: Any, config: Any, name: str) -> None:
    """Add the layers of ``config`` to an adapter that a ``PeftModel`` has, and keep its others."""
    configs, trainable = model.peft_config, {p: p.requires_grad for p in model.parameters()}
    own, configs[name] = configs[name], config
    try:
        model.base_model.inject_adapter(model.get_base_model(), name)
    finally:
        configs[name] = own
    for parameter, flag in trainable.items():
        parameter.requires_grad = flag


def active_factors(layer: Any, side: str) -> list[Factors]:
    """The updates that a wrapper of stacked experts adds to their weights in a forward."""
    if layer.disable_adapters or layer.merged:
        return []
    try_factors()
    names = (name for name in layer.active_adapters if name in layer.lora_A)
    return [ParamWrapper._factors(layer, side, name) for name in names]


def expert_factors(layer: Any) -> list[tuple[nn.Module, int]]:
    """A wrapper's linear layers, each with the dimension of its weight that counts experts.

    In A the expert is the slower part of that index, and in B the faster.
    """
    try_factors()
    return [(m, dim) for dim, ms in enumerate((layer.lora_A, layer.lora_B)) for m in ms.values()]


def merged_copy(layer: Any, memo: dict[int, Any]) -> nn.Module:
    """A plain module that computes what a wrapper does. ``memo`` is as in ``deepcopy``."""
    own: Any = copy.deepcopy(layer, memo)
    while isinstance(own, (BaseTunerLayer, AuxiliaryTrainingWrapper)):
        if isinstance(own, ModulesToSaveWrapper):
            own = unwrapped(own)
        elif isinstance(own, AuxiliaryTrainingWrapper):
            own = own.token_adapter
        else:
            if not (own.disable_adapters or own.merged):
                own.merge()
            own = internals.child(own, "base_layer")  # type: ignore[arg-type]
    return own  # type: ignore[no-any-return]
