"""Putting our blocks in the place of a model's own, once all are known to convert."""

from collections.abc import Hashable
from dataclasses import replace
from typing import Any, NamedTuple, TypedDict

import torch
from torch import nn

from moe_core import checks
from moe_torch import internals
from moe_torch.hf.blocks import find, own_router
from moe_torch.hf.blocks.block import ConvertedBlock
from moe_torch.hf.blocks.copies import rewrapped
from moe_torch.hf.blocks.experts import share_experts
from moe_torch.hf.blocks.families import Family, RouterFormat, check_honoured
from moe_torch.hf.blocks.family_forward import keep_placement
from moe_torch.hf.blocks.probe import probe
from moe_torch.hf.blocks.probe_copy import kind_of
from moe_torch.layers.common.peft_wrappers import router_weight, variants
from moe_torch.layers.experts.recompute import Recompute
from moe_torch.layers.router.policy import RoutingPolicy, policy_of
from moe_torch.layers.router.router import Router
from moe_torch.layers.router.rules import Rules

_Kinds = dict[Hashable, tuple[type[ConvertedBlock], Family]]


class Options(TypedDict, total=False):
    """As in ``Router``, and from ``recompute`` on as in ``MLPExperts``."""

    policy: str
    noise: str | None
    noise_eps: float
    noise_std: float | None
    capacity_factor_train: float | None
    capacity_factor_eval: float | None
    min_capacity: int
    drop_priority: str
    bias_rate: float | None
    bias_rule: str
    balance_coef: float
    sequence_balance_coef: float
    z_coef: float
    balance_scope: str
    recompute: str | None
    recompute_threshold: float
    dropout: float
    fused: bool
    backend: str


def convert_blocks(
    model: nn.Module, options: Options, router: own_router.MakeRouter | None = None
) -> None:
    if find.is_block(model):
        raise ValueError(
            f"model is itself a MoE block ({type(model).__name__}), which cannot be swapped in "
            "place; use block = from_native_module(block)"
        )
    blocks = {
        name: module
        for name, module in model.named_modules()
        if find.is_block(module) and not find.is_in_vision_tower(module)
    }
    if not blocks:
        raise ValueError(
            f"model ({type(model).__name__}) has no MoE block of transformers; "
            "moe_torch.hf.upcycle makes a dense model sparse"
        )
    kinds: _Kinds = {}
    plans = {block: _plan(name, block, options, kinds, router) for name, block in blocks.items()}
    if len({plan.router for plan in plans.values()} - {None}) < sum(
        p.router is not None for p in plans.values()
    ):
        raise ValueError("router gave several layers the same module; build a new one in each call")
    converted = {block: _carry_out(plan) for block, plan in plans.items()}
    for block, layer in converted.items():
        if layer is not block:
            keep_placement(block, layer)
    for parent in list(model.modules()):
        for name, child in internals.children(parent).items():
            if child in converted:
                setattr(parent, name, converted[child])


def convert_block(
    block: nn.Module, options: Options, router: own_router.MakeRouter | None = None
) -> ConvertedBlock:
    return _carry_out(_plan("block", block, options, {}, router))


class _Plan(NamedTuple):
    """A checked conversion that has changed nothing yet."""

    layer: ConvertedBlock
    rules: Rules
    recompute: Recompute
    settings: dict[str, Any]  # Attributes of the experts.
    router: Router | None  # It is to take the native one's place.


def _plan(
    name: str, block: nn.Module, options: Options, kinds: _Kinds, make: own_router.MakeRouter | None
) -> _Plan:
    if unknown := sorted(options.keys() - Options.__annotations__.keys()):
        raise TypeError(
            f"unknown option {unknown[0]!r}; expected some of {', '.join(Options.__annotations__)}"
        )
    if isinstance(block, ConvertedBlock):
        layer = block
    else:
        family = find.family_of(name, block)
        if (key := kind_of(block)) not in kinds:
            kinds[key] = probe(name, block, family)
        kind, family = kinds[key]
        layer = kind(block, family, rewrapped(block.get_submodule("experts"), share_experts))
    family, experts, policy = layer._family, layer._stacked, _existing_policy(layer)
    rules = Rules(**family.scoring) if policy is None else policy.rules

    router = None
    if make is not None and not family.format.is_hashed:
        router, rules = own_router.build(name, layer, make, rules)
    if router is not None or layer._own_router is not None:  # The family's limits are its router's.
        scoring = family.scoring | {"normalize": rules.normalize}
        family = family._replace(format=RouterFormat(), chooses=True, scoring=scoring)
    given = check_honoured(name, family, options)
    if rules.has_bias and given.get("bias_rate", 0) is None:
        raise ValueError(f"{name} already has a balancing bias; bias_rate=0.0 holds it still")
    mode = given.pop("recompute", experts._recompute.mode)
    recompute = Recompute(mode, given.pop("recompute_threshold", experts._recompute.threshold))
    settings = {key: given.pop(key, getattr(experts, key)) for key in ("dropout", "fused")}
    checks.check_number("dropout", settings["dropout"], 0, 1)
    checks.check_option("fused", settings["fused"], (True, False))
    settings["backend"] = given.get("backend", experts.backend)
    return _Plan(layer, replace(rules, **given), recompute, settings, router)


def _existing_policy(layer: ConvertedBlock) -> RoutingPolicy | None:
    return vars(layer).get("_policy_in_use") or policy_of(variants(layer._router)[0])


def _carry_out(plan: _Plan) -> ConvertedBlock:
    layer, rules, recompute, settings, own = plan
    family, router = layer._family, variants(layer._router)[0]
    policy = _existing_policy(layer) or RoutingPolicy(rules, router)
    layer._adopt(policy)
    policy.rules = rules
    if own is not None:
        own_router.install(layer, own, policy)
        policy.cannot_replay, router = None, own
    elif not family.weighs and layer._own_router is None:
        policy.cannot_replay = (
            f"the router of {family.native.__name__} weighs experts by a rule of its own, which "
            "cannot be given another choice"
        )
    if rules.bias_rate is not None:
        policy.has_added_bias = family.bias is None
        for holder, name in layer._bias_places():
            bias = getattr(holder, name, None)
            if bias is None:
                bias = torch.zeros(rules.num_experts, device=router_weight(router).device)
            elif isinstance(bias, nn.Parameter):  # FSDP would shard it, and cast it.
                bias = bias.detach()
                delattr(holder, name)
            holder.register_buffer(name, bias.float())
    experts: Any
    for experts in variants(layer.experts):
        old = experts._recompute
        if (old.mode, old.threshold) != (recompute.mode, recompute.threshold):
            experts._recompute = recompute
        for key, value in settings.items():
            setattr(experts, key, value)
    return layer
