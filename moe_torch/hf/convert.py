"""Swapping transformers' MoE blocks for ours."""

import math
from functools import partial
from typing import Any, TypeVar, Unpack

from torch import nn

from moe_torch.hf import private_api
from moe_torch.hf.adapters.guard import watch, watch_peft
from moe_torch.hf.blocks import mask_hooks
from moe_torch.hf.blocks.block import ConvertedBlock, converted_blocks
from moe_torch.hf.blocks.copies import share_members
from moe_torch.hf.blocks.own_router import MakeRouter
from moe_torch.hf.blocks.swap import Options, convert_block, convert_blocks
from moe_torch.hf.peft.accelerate import try_peft
from moe_torch.hf.saving import GuardedSave
from moe_torch.layers.experts.factors import SIDES
from moe_torch.layers.experts.mlp import MLPExperts
from moe_torch.layers.experts.weights import matrix_shape
from moe_torch.layers.router.policy import BIAS_NAME, policy_of
from moe_torch.layers.router.router import Router
from moe_torch.layers.sparse_mlp import SparseMLP

Model = TypeVar("Model", bound=nn.Module)

_GUARDED = "_moe_torch_refuses_router_logits"


def replace_moe_layer(
    model: Model, *, router: MakeRouter | None = None, **options: Unpack[Options]
) -> Model:
    """Swap each MoE block, in place, for a ``SparseMLP`` that shares its parameters.

    Blocks are found by their structure, and each kind is checked against the native one first.
    With no option the model computes what it did, adds no loss, and saves what stock transformers
    loads. A second call changes only the options that it names.

    The parameters are the same objects, so an optimizer stays valid, and the native router stays,
    so ``output_router_logits`` works. PEFT can come before or after. Remote code, hooks on a block,
    and experts that another library has quantised, sharded or offloaded are refused.

    A model's 2-D ``attention_mask`` keeps padding out of every count, loss and drop. A 4-D mask,
    such as ``generate`` makes for a static cache, marks no padding, and neither does a lone
    layer's. A loss of each sequence tells packed documents apart by ``position_ids``. In Gemma 4
    the block is the whole decoder layer, and statistics name that.

    With ``router``, padding gets no experts, and ``output_router_logits``, ``merge_adapter`` and
    ``named_weights`` are refused.

    Args:
        model: A model or a lone decoder layer, on any device, ``"meta"`` included.
        router: A subclass of ``Router``, or a function of ``(hidden_size, num_experts, top_k)``
            that builds one. Each block gets one, which takes over the pretrained projection and any
            selection bias, and the family's settings where it has the defaults. Layers that route
            by a hash stay as they are.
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
    convert_blocks(model, options, router)
    _connect(model)
    watch_peft()
    # A model with a name came from a folder, against which its adapters are saved.
    if vars(model).get("name_or_path") and not any(p.is_meta for p in model.parameters()):
        watch(model)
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
    layer = convert_block(block, options)
    if return_gate_logits:
        layer.return_gate_logits, layer._reports_weights = True, False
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
        vars(owner)["num_parameters"] = partial(_num_parameters, owner)
        if _has_own_routers(owner) and not vars(owner).setdefault(_GUARDED, False):
            vars(owner)[_GUARDED] = True
            owner.register_forward_pre_hook(_refuse_router_logits, with_kwargs=True)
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


def _has_own_routers(model: nn.Module) -> bool:
    return any(block._own_router is not None for block in converted_blocks(model).values())


def _refuse_router_logits(model: Any, args: Any, kwargs: dict[str, Any]) -> None:
    """transformers collects them from its own classes, and its loss takes them for a top-k's."""
    asked = kwargs.get("output_router_logits")
    if getattr(model.config, "output_router_logits", False) if asked is None else asked:
        raise ValueError(
            "output_router_logits works only with the family's own routers; set it to False in the "
            "call and the config, and balance with balance_coef and with_aux_loss, or call "
            "moe_torch.hf.attach(trainer)"
        )


def _num_parameters(model: Any, only_trainable: bool = False, *args: Any, **kwargs: Any) -> int:
    """transformers' count, with packed experts' weights in place of their bytes."""
    count: int = type(model).num_parameters(model, only_trainable, *args, **kwargs)
    for experts in () if only_trainable else model.modules():
        if isinstance(experts, MLPExperts) and experts.storage.is_packed:
            count -= sum(tensor.numel() for tensor in experts.storage.tensors(experts).values())
            count += experts.num_experts * sum(math.prod(matrix_shape(experts, s)) for s in SIDES)
    return count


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
    std = getattr(model.config.get_text_config(), "initializer_range", 0.02)
    if isinstance(module, MLPExperts):
        for name, parameter in module.named_parameters(recurse=False):
            if name.endswith("_bias"):
                initialization.zeros_(parameter)
            else:
                initialization.normal_(parameter, std=std)
    elif isinstance(module, Router) and module._projection is None:
        initialization.normal_(module.weight, std=std)
        for name in (name for name in ("bias", BIAS_NAME) if getattr(module, name) is not None):
            initialization.zeros_(getattr(module, name))
    elif policy_of(module) is not None and getattr(module, BIAS_NAME, None) is not None:
        initialization.zeros_(getattr(module, BIAS_NAME))


def _check_module(name: str, value: object) -> None:
    if not isinstance(value, nn.Module):
        raise TypeError(f"{name} must be a torch.nn.Module, got {type(value).__name__}")
    private_api.try_experts()
    private_api.try_conversion()
    try_peft()
