"""The settings that change what a model computes in evaluation, and that no tensor shows."""

import re
from collections.abc import Mapping
from typing import Any

from torch import nn

from moe_torch.layers.block import MoEBlock
from moe_torch.layers.experts.lora import LowRankAdapter
from moe_torch.layers.experts.mlp import MLPExperts
from moe_torch.layers.experts.shared import SharedExpert
from moe_torch.layers.router.policy import RoutingPolicy
from moe_torch.layers.router.router import Router
from moe_torch.layers.router.rules import Rules
from moe_torch.ops.activations import Activation, ClampedSwiGLU

# By module and then by setting. Values are text, which any release can load and compare.
Settings = dict[str, dict[str, str]]


def settings_of(modules: Mapping[str, nn.Module]) -> Settings:
    found = {name: _own_settings(module) for name, module in modules.items()}
    return {name: {k: str(v) for k, v in own.items()} for name, own in found.items() if own}


def differences(saved: Settings, current: Settings) -> list[str]:
    """A phrase for each change, however many modules share it."""
    places: dict[str, list[str]] = {}
    for name, own in current.items():
        for key, value in own.items():
            if (old := saved.get(name, {}).get(key, value)) != value:
                places.setdefault(f"{key}={value}, but was saved with {old}", []).append(name)
    return [
        f"{change} (in {names[0] or 'model'}{f' and {len(names) - 1} more' if names[1:] else ''})"
        for change, names in places.items()
    ]


def _own_settings(module: nn.Module) -> dict[str, Any]:
    if isinstance(module, RoutingPolicy):
        return _routing(module.rules)
    if isinstance(module, Router):
        return {"choose": getattr(module.choose, "__qualname__", "")}
    if isinstance(module, MLPExperts):
        layout = {"interleaved": bool(module.interleaved), "transposed": bool(module.transposed)}
        rounding = {"the format to train for": module.storage.rounding}
        return {"activation": _activation(module.activation), **layout, **rounding}
    if isinstance(module, SharedExpert):
        return {"activation": _activation(module.activation)}
    if isinstance(module, LowRankAdapter):
        alphas = dict.fromkeys(str(float(size.alpha)) for _, size in sorted(module.sizes.items()))
        return {"alpha": " and ".join(alphas)}
    if isinstance(module, MoEBlock):
        return {"pre_norm": bool(module.pre_norm), "eps": getattr(module.norm, "eps", None)}
    return {}


def _routing(rules: Rules) -> dict[str, Any]:
    """Defaults are spelled out, and settings without effect left out, so that equals compare so."""
    factor = rules.capacity_factor_eval
    found: dict[str, Any] = {"top_k": rules.top_k, "policy": rules.policy, "score": rules.score}
    if rules.policy == "expert_choice":
        factor = factor or 1
    else:
        found["normalize"] = rules.top_k > 1 if rules.normalize is None else bool(rules.normalize)
    found["scale"] = float(rules.scale)
    found["groups"] = rules.groups and tuple(map(int, rules.groups))
    if rules.groups:
        found["group_score"] = rules.group_score
    found["capacity_factor_eval"] = factor and float(factor)
    if factor:
        found |= {"min_capacity": rules.min_capacity, "drop_priority": rules.drop_priority}
    return found


def _activation(activation: Activation) -> str:
    if isinstance(activation, str):
        return "silu" if activation == "swiglu" else activation
    if isinstance(activation, ClampedSwiGLU):
        return repr(ClampedSwiGLU(float(activation.alpha), float(activation.limit)))
    return re.sub(r" at 0x\w+", "", getattr(activation, "__name__", repr(activation)))
