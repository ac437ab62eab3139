"""Making the adapters of ``add_lora`` part of the PEFT adapter that was active at that call."""

import warnings
from typing import Any

from torch import nn

from moe_torch.hf.peft.accelerate import peft_layers, peft_on_experts
from moe_torch.layers.experts.lora import LowRankAdapter, find_adapters, remove_adapter
from moe_torch.layers.experts.mlp import MLPExperts
from moe_torch.layers.sparse_mlp import SparseMLP


class PeftSwitch:
    """Reads PEFT's state from one of its layers, and keeps no copy of it."""

    def __init__(self, layer: Any, adapted: list[tuple[MLPExperts, LowRankAdapter]]) -> None:
        self.names = list(layer.active_adapters)
        self._layer, self._adapted = layer, adapted

    def __call__(self) -> bool:
        from moe_torch.hf.peft.peft_internals import is_on

        return is_on(self._layer, self.names)

    def unload(self, merge: bool, names: list[str] | None) -> None:
        """Ours stay, for ``merge_lora``, if the adapter that they belong to is merged."""
        merged = self._layer.active_adapters if names is None else names
        for experts, adapter in self._adapted:
            adapter.switch = None
            if experts.adapter is adapter and not (merge and set(merged) & set(self.names)):
                remove_adapter(experts)


def owners_of(model: nn.Module) -> list[str]:
    """The names of the PEFT adapters that the experts' belong to."""
    switches = (getattr(module, "switch", None) for module in model.modules())
    return next((switch.names for switch in switches if isinstance(switch, PeftSwitch)), [])


def warn_of_peft_on_experts(model: nn.Module, call: str) -> None:
    layers = peft_on_experts(model)
    if doubled := [n for n, m in layers.items() if isinstance(m.get_base_layer(), MLPExperts)]:
        warnings.warn(
            f"PEFT already has an adapter on {doubled[0]}, so {call} gives each expert a second "
            "one; to speed up PEFT's own, call moe_torch.hf.accelerate_lora(model) instead",
            stacklevel=3,
        )


def follow_peft(model: nn.Module) -> None:
    """Have ``disable_adapter``, ``set_adapter`` and ``unload`` reach the experts' adapters."""
    adapted = {name: pair for name, pair in find_adapters(model).items() if pair[1].switch is None}
    layers = peft_layers(model)
    if not layers and hasattr(model, "disable_adapter"):
        warnings.warn(
            "this kind of PEFT adapter has no switch that the experts' adapters can follow, so "
            "disable_adapter() leaves them on; use LoRA",
            stacklevel=3,
        )
    if not (layers and adapted):
        return
    from moe_torch.hf.peft.peft_internals import UnloadHook

    switch = PeftSwitch(next(iter(layers.values())), list(adapted.values()))
    for _, adapter in adapted.values():
        adapter.switch = switch
    # PEFT does not look inside its own layers when it unloads.
    inside = tuple(f"{name}." for name in layers)
    hosts = [adapter for name, (_, adapter) in adapted.items() if not name.startswith(inside)]
    hosts = hosts or [m for m in model.modules() if isinstance(m, SparseMLP)]  # type: ignore[misc]
    for host in hosts[:1]:
        host.add_module("unload_hook", UnloadHook(switch.unload))
