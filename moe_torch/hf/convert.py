"""Swapping transformers' MoE blocks for ours."""

from collections.abc import Hashable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, TypedDict, TypeVar, Unpack

import torch
from torch import nn

from moe_core import checks
from moe_torch import internals
from moe_torch.hf import private_api
from moe_torch.hf.blocks import find, mask_hooks
from moe_torch.hf.blocks.block import ConvertedBlock, converted_blocks
from moe_torch.hf.blocks.copies import rewrapped, share_members
from moe_torch.hf.blocks.experts import share_experts
from moe_torch.hf.blocks.families import Family, check_honoured
from moe_torch.hf.blocks.family_forward import keep_placement
from moe_torch.hf.blocks.probe import probe
from moe_torch.hf.blocks.probe_copy import kind_of
from moe_torch.hf.peft.accelerate import try_peft
from moe_torch.hf.saving import GuardedSave
from moe_torch.layers.common.peft_wrappers import router_weight, variants
from moe_torch.layers.experts.mlp import MLPExperts
from moe_torch.layers.experts.recompute import Recompute
from moe_torch.layers.router.policy import BIAS_NAME, RoutingPolicy, policy_of
from moe_torch.layers.router.rules import Rules
from moe_torch.layers.sparse_mlp import SparseMLP

Model = TypeVar("Model", bound=nn.Module)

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


def replace_moe_layer(model: Model, **options: Unpack[Options]) -> Model:
    """Swap each MoE block, in place, for a ``SparseMLP`` that shares its parameters.

    Blocks are found by their structure, and each kind is checked against the native one first.
    With no option the model computes what it did, adds no loss, and saves what stock transformers
    loads. A second call changes only the options that it names.

    Args:
        model: A model or a lone decoder layer, on any device, ``"meta"`` included.
        **options: ``policy``, ``noise``, ``noise_eps``, ``noise_std``, ``capacity_factor_train``,
            ``capacity_factor_eval``, ``min_capacity``, ``drop_priority``, ``bias_rate``,
            ``bias_rule``, ``balance_coef``, ``sequence_balance_coef``, ``z_coef`` and
            ``balance_scope`` as in ``Router``, except that all coefficients default to 0;
            ``recompute``, ``recompute_threshold``, ``dropout``, ``fused`` and ``backend`` as in
            ``MLPExperts``.

    Raises:
        ValueError: There is no MoE block, one cannot be converted exactly, or its family cannot
            honour an option. Nothing has changed.

    Example:
        >>> from transformers import AutoConfig, AutoModel
        >>> sizes = dict(hidden_size=32, intermediate_size=8, num_hidden_layers=1, vocab_size=9)
        >>> model = AutoModel.from_config(AutoConfig.for_model("mixtral", **sizes))
        >>> isinstance(replace_moe_layer(model, balance_coef=0.01).layers[0].mlp, SparseMLP)
        True
    """
    _check_module("model", model)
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
    plans = {block: _plan(name, block, options, kinds) for name, block in blocks.items()}
    converted = {block: _carry_out(plan) for block, plan in plans.items()}
    for block, layer in converted.items():
        if layer is not block:
            keep_placement(block, layer)
    for parent in list(model.modules()):
        for name, child in internals.children(parent).items():
            if child in converted:
                setattr(parent, name, converted[child])
    _connect(model)
    return model


def from_native_module(
    block: nn.Module, *, return_gate_logits: bool = False, **options: Unpack[Options]
) -> SparseMLP:
    """Return a ``SparseMLP`` that shares one native block's router and parameters.

    Args:
        block: As ``model.model.layers[0].mlp``.
        return_gate_logits: Return ``(y, logits[T, E])``, and not what the native block does.
        **options: As in ``replace_moe_layer``.
    """
    _check_module("block", block)
    layer = _carry_out(_plan("block", block, options, {}))
    if return_gate_logits:
        layer.return_gate_logits, layer._reports_weights = True, False
    return layer


class _Plan(NamedTuple):
    """A checked conversion that has changed nothing yet."""

    layer: ConvertedBlock
    rules: Rules
    recompute: Recompute
    settings: dict[str, Any]  # Attributes of the experts.


def _plan(name: str, block: nn.Module, options: Options, kinds: _Kinds) -> _Plan:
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

    given = check_honoured(name, family, options)
    if rules.has_bias and given.get("bias_rate", 0) is None:
        raise ValueError(f"{name} already has a balancing bias; bias_rate=0.0 holds it still")
    mode = given.pop("recompute", experts._recompute.mode)
    recompute = Recompute(mode, given.pop("recompute_threshold", experts._recompute.threshold))
    settings = {key: given.pop(key, getattr(experts, key)) for key in ("dropout", "fused")}
    checks.check_number("dropout", settings["dropout"], 0, 1)
    checks.check_option("fused", settings["fused"], (True, False))
    settings["backend"] = given.get("backend", experts.backend)
    return _Plan(layer, replace(rules, **given), recompute, settings)


def _existing_policy(layer: ConvertedBlock) -> RoutingPolicy | None:
    return vars(layer).get("_policy_in_use") or policy_of(variants(layer._router)[0])


def _carry_out(plan: _Plan) -> ConvertedBlock:
    layer, rules, recompute, settings = plan
    family, router = layer._family, variants(layer._router)[0]
    policy = _existing_policy(layer) or RoutingPolicy(rules, router)
    layer._adopt(policy)
    policy.rules = rules
    if not family.weighs:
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


def _connect(model: nn.Module) -> None:
    """Send the attention mask to the converted blocks, and teach their owners about them."""
    owners: list[Any] = [
        module
        for module in model.modules()
        if hasattr(type(module), "save_pretrained")
        and hasattr(module, "base_model_prefix")
        and not type(module).__module__.startswith("peft.")  # It saves adapters, not the model.
        and converted_blocks(module)
    ]
    for owner in owners:
        vars(owner)["save_pretrained"] = GuardedSave(owner)
        private_api.set_initializer(owner, partial(_init_weights, owner))
        stacks = {
            name: blocks
            for name, child in owner.named_children()
            if isinstance(child, nn.ModuleList) and (blocks := converted_blocks(child))
        }
        if stacks:
            outer = [o for o in owners if o.config is not owner.config and owner in o.modules()]
            carrier = mask_hooks.connect(owner, tuple(stacks), outer)
            for block in (block for blocks in stacks.values() for block in blocks.values()):
                block._carrier = carrier


def _init_weights(model: Any, module: nn.Module) -> None:
    """The model's own initialiser knows only the native classes."""
    from transformers import initialization

    if isinstance(module, ConvertedBlock) and not isinstance(module, module._family.native):
        native = object.__new__(module._family.native)
        nn.Module.__init__(native)
        share_members(module, native)
        module = native
    if isinstance(module, MLPExperts) and module.storage.is_frozen:
        module.reset_parameters()  # For its error.
    private_api.init_module(model, module)
    if isinstance(module, MLPExperts):
        std = getattr(model.config.get_text_config(), "initializer_range", 0.02)
        for name, parameter in module.named_parameters(recurse=False):
            if name.endswith("_bias"):
                initialization.zeros_(parameter)
            else:
                initialization.normal_(parameter, std=std)
    elif policy_of(module) is not None and hasattr(module, BIAS_NAME):
        initialization.zeros_(getattr(module, BIAS_NAME))


def _check_module(name: str, value: object) -> None:
    if not isinstance(value, nn.Module):
        raise TypeError(f"{name} must be a torch.nn.Module, got {type(value).__name__}")
    private_api.try_experts()
    private_api.try_conversion()
    try_peft()
