"""Swapping transformers' MoE blocks for ours."""

from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, TypedDict, TypeVar, Unpack

import torch
from torch import nn

from moe_core import checks
from moe_torch import internals
from moe_torch.hf import padding
from moe_torch.hf.block import ConvertedBlock
from moe_torch.hf.families import FAMILIES, Family, stock_name
from moe_torch.hf.native import gating_of, projections_of, uses_interface
from moe_torch.hf.saving import GuardedSave
from moe_torch.layers.experts import MLPExperts
from moe_torch.layers.policy import BIAS_NAME, RoutingPolicy, policy_of
from moe_torch.layers.recompute import Recompute
from moe_torch.layers.rules import Rules
from moe_torch.layers.sparse_mlp import SparseMLP

Model = TypeVar("Model", bound=nn.Module)

_OTHER_WAY = (
    "Where the family uses transformers' experts interface, call moe_torch.hf.register() and "
    "model.set_experts_implementation('moe_torch') instead"
)


class Options(TypedDict, total=False):
    """As in ``Router``, and from ``recompute`` on as in ``MLPExperts``."""

    policy: str
    noise: str | None
    noise_eps: float
    capacity_factor_train: float | None
    capacity_factor_eval: float | None
    min_capacity: int
    drop_priority: str
    bias_rate: float | None
    balance_coef: float
    z_coef: float
    balance_scope: str
    recompute: str | None
    recompute_threshold: float
    dropout: float
    fused: bool
    backend: str


def replace_moe_layer(model: Model, **options: Unpack[Options]) -> Model:
    """Swap each MoE block, in place, for a ``SparseMLP`` that shares its parameters.

    Converts Mixtral, Qwen2-MoE, Qwen3-MoE, OLMoE, DeepSeek-V2 and V3, GLM4-MoE, GPT-OSS and
    GraniteMoE. With no option the model computes what it did, adds no loss, and saves what stock
    transformers loads. A second call changes only the options that it names.

    Args:
        model: A model or a lone decoder layer, on any device, ``"meta"`` included.
        **options: ``policy``, ``noise``, ``noise_eps``, ``capacity_factor_train``,
            ``capacity_factor_eval``, ``min_capacity``, ``drop_priority``, ``bias_rate``,
            ``balance_coef``, ``z_coef`` and ``balance_scope`` as in ``Router``, except that both
            coefficients default to 0; ``recompute``, ``recompute_threshold``, ``dropout``,
            ``fused`` and ``backend`` as in ``MLPExperts``.

    Raises:
        ValueError: There is no MoE block, or one cannot be converted exactly. Nothing has changed.

    Example:
        >>> from transformers import AutoConfig, AutoModel
        >>> sizes = dict(hidden_size=32, intermediate_size=8, num_hidden_layers=1, vocab_size=9)
        >>> model = AutoModel.from_config(AutoConfig.for_model("mixtral", **sizes))
        >>> isinstance(replace_moe_layer(model, balance_coef=0.01).layers[0].mlp, SparseMLP)
        True
    """
    _check_module("model", model)
    if _is_block(model):
        raise ValueError(
            f"model is itself a MoE block ({type(model).__name__}), which cannot be swapped in "
            "place; use block = from_native_module(block)"
        )
    blocks = {name: module for name, module in model.named_modules() if _is_block(module)}
    if not blocks:
        raise ValueError(
            f"model ({type(model).__name__}) has no MoE block of transformers; "
            "moe_torch.hf.upcycle makes a dense model sparse"
        )
    plans = {block: _plan(name, block, options) for name, block in blocks.items()}
    converted = {block: _carry_out(plan) for block, plan in plans.items()}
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
    layer = _carry_out(_plan("block", block, options))
    if return_gate_logits:
        layer.return_gate_logits, layer._reports_weights = True, False
    return layer


class _Plan(NamedTuple):
    """A checked conversion that has changed nothing yet."""

    layer: ConvertedBlock
    rules: Rules
    recompute: Recompute
    settings: dict[str, Any]  # Attributes of the experts.


def _is_block(module: nn.Module) -> bool:
    if isinstance(module, SparseMLP):
        return isinstance(module, ConvertedBlock)
    children = internals.children(module)
    if any(uses_interface(child) for child in module.children()):
        return True
    return "experts" in children or {"router", "input_linear"} <= children.keys()


def _plan(name: str, block: nn.Module, options: Options) -> _Plan:
    if unknown := sorted(options.keys() - Options.__annotations__.keys()):
        raise TypeError(
            f"unknown option {unknown[0]!r}; expected some of {', '.join(Options.__annotations__)}"
        )
    if isinstance(block, ConvertedBlock):
        layer = block
    else:
        family = _checked_family(name, block)
        layer = ConvertedBlock(block, family, _share_experts(block.experts))
    router, experts = layer._router, layer.experts
    if (policy := policy_of(router)) is not None:
        rules = policy.rules
    else:
        rules = Rules(experts.num_experts, router.top_k, **layer._family.scoring(router))

    given: dict[str, Any] = dict(options)
    if rules.bias_rate is not None and given.get("bias_rate", 0) is None:
        raise ValueError(f"{name} already has a balancing bias; bias_rate=0.0 holds it still")
    if given.get("policy") == "expert_choice":
        given["normalize"] = None
    elif "policy" in given:
        given["normalize"] = layer._family.scoring(router)["normalize"]
    mode = given.pop("recompute", experts._recompute.mode)
    recompute = Recompute(mode, given.pop("recompute_threshold", experts._recompute.threshold))
    settings = {key: given.pop(key, getattr(experts, key)) for key in ("dropout", "fused")}
    checks.check_number("dropout", settings["dropout"], 0, 1)
    checks.check_option("fused", settings["fused"], (True, False))
    settings["backend"] = given.get("backend", experts.backend)
    return _Plan(layer, replace(rules, **given), recompute, settings)


def _carry_out(plan: _Plan) -> ConvertedBlock:
    layer, rules, recompute, settings = plan
    router, experts = layer._router, layer.experts
    if policy_of(router) is None:
        router.policy = RoutingPolicy(rules, router).train(router.training)
    router.policy.rules = rules
    if rules.bias_rate is not None:
        bias = getattr(router, BIAS_NAME, None)
        if bias is None:
            bias = torch.zeros(rules.num_experts, device=router.weight.device)
        router.register_buffer(BIAS_NAME, bias.float())
    old = experts._recompute
    if (old.mode, old.threshold) != (recompute.mode, recompute.threshold):
        experts._recompute = recompute
    for key, value in settings.items():
        setattr(experts, key, value)
    return layer


def _checked_family(name: str, block: nn.Module) -> Family:
    family = FAMILIES.get(stock_name(block) or "")
    if family is None:
        known = ", ".join(family.prefix for family in FAMILIES.values())
        raise ValueError(
            f"cannot convert {name} ({type(block).__name__}): only transformers' own blocks of "
            f"{known} convert. {_OTHER_WAY}"
        )
    for part, suffix in ((family.gate, family.router_suffix), ("experts", "Experts")):
        child = block.get_submodule(part)
        if stock_name(child) != family.prefix + suffix:
            raise ValueError(
                f"cannot convert {name}: its {part} is a {type(child).__name__}, not a "
                f"{family.prefix}{suffix}; load the model without quantization, and merge or "
                "unload adapters on that part first"
            )
    experts = block.get_submodule("experts")
    for module in (block, experts):
        if (obstacle := _obstacle(module)) is not None:
            raise ValueError(
                f"cannot convert {name} exactly: its {type(module).__name__} {obstacle}; convert "
                f"the model before that. {_OTHER_WAY}"
            )
    kinds = {type(parameter) for parameter in experts.parameters()}
    floating = all(p.is_floating_point() and p.element_size() > 1 for p in experts.parameters())
    if kinds != {nn.Parameter} or not floating:
        raise ValueError(
            f"cannot convert {name}: its experts are sharded or quantized; convert the plain "
            "model, and shard it with moe_torch.distributed.parallelize"
        )
    if gating_of(experts) is None or any(child.state_dict() for child in experts.children()):
        raise ValueError(
            f"cannot convert {name} exactly: its experts have a custom gate, or an activation "
            f"with parameters. {_OTHER_WAY}"
        )
    return family


def _obstacle(module: nn.Module) -> str | None:
    """What would be lost with a module that conversion discards."""
    placement = getattr(module, "_hf_hook", None)  # From a device_map.
    if any(getattr(hook, "offload", False) for hook in getattr(placement, "hooks", [placement])):
        return "is offloaded"
    if "forward" in vars(module) and placement is None:
        return "has a replaced forward"
    return "has hooks" if internals.hooks_of(module) else None


def _share_experts(native: Any) -> MLPExperts:
    num_experts, hidden_size, width = projections_of(native)[1].data.shape
    activation, interleaved = gating_of(native) or ("silu", False)
    experts = MLPExperts(
        num_experts,
        hidden_size,
        width,
        activation=activation,
        bias=native.has_bias,
        interleaved=interleaved,
        transposed=native.is_transposed,
        device="meta",
    )
    for name, parameter in native.named_parameters():
        setattr(experts, name, parameter)
    # PEFT reads the first, and transformers the second.
    flags = ("is_transposed", "_is_hf_initialized")
    vars(experts).update({flag: getattr(native, flag, False) for flag in flags})
    return experts.train(native.training)


def _connect(model: nn.Module) -> None:
    """Send the attention mask to the converted blocks, and teach their owners about them."""
    for module in model.modules():
        if not hasattr(type(module), "save_pretrained") or not hasattr(module, "base_model_prefix"):
            continue
        if not any(isinstance(inner, ConvertedBlock) for inner in module.modules()):
            continue
        if type(module).__module__.startswith("peft."):  # It saves adapters, not the model.
            continue
        vars(module).update(
            save_pretrained=GuardedSave(module), _init_weights=partial(_init_weights, module)
        )
        layers = internals.child(module, "layers")
        if isinstance(layers, nn.ModuleList) and all(hasattr(x, "self_attn") for x in layers):
            carrier = padding.connect(module)
            for block in layers.modules():
                if isinstance(block, ConvertedBlock):
                    block._carrier = carrier


def _init_weights(model: Any, module: nn.Module) -> None:
    """The model's own ``_init_weights`` knows only the native experts."""
    from transformers import initialization

    type(model)._init_weights(model, module)
    if isinstance(module, MLPExperts):
        for name, parameter in module.named_parameters(recurse=False):
            if name.endswith("_bias"):
                initialization.zeros_(parameter)
            else:
                initialization.normal_(parameter, std=model.config.initializer_range)
    elif policy_of(module) is not None and hasattr(module, BIAS_NAME):
        initialization.zeros_(getattr(module, BIAS_NAME))


def _check_module(name: str, value: object) -> None:
    if not isinstance(value, nn.Module):
        raise TypeError(f"{name} must be a torch.nn.Module, got {type(value).__name__}")
