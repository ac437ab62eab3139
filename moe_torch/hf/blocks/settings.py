"""What a converted block computes in evaluation that neither its weights nor a config tell."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from torch import nn

from moe_core import checks
from moe_torch.formats.rounded import ROUNDINGS
from moe_torch.hf.blocks import own_router
from moe_torch.hf.blocks.block import ConvertedBlock, converted_blocks
from moe_torch.hf.blocks.swap import convert_block
from moe_torch.layers.common.peft_wrappers import unwrapped
from moe_torch.ops.activations import FUSABLE

SAVE_ANYWAY = "pass allow_stock_mismatch=True, and load it with moe_torch.hf.from_pretrained"
_CAUSES = {
    "router": "a router of your own",
    "bias_rate": "a balancing bias that its family does not have",
    "top_k": "another top_k than the config can give it",
    "capacity_factor_eval": "capacity_factor_eval",
    "policy": "policy='expert_choice'",
}


def differences(block: ConvertedBlock, top_k: int) -> dict[str, Any]:
    """The settings that turn the stock block, which has this ``top_k``, into this one."""
    block._link_policy()  # It takes over what the user has assigned to the native router.
    rules = block._policy.rules
    found: dict[str, Any] = {} if rules.top_k == top_k else {"top_k": rules.top_k}
    if (router := block._own_router) is not None:
        found = {"router": own_router.describe(router)}
    if block._has_foreign_bias:
        found["bias_rate"] = 0.0
    if "router" in found:
        return found
    if rules.capacity_factor_eval is not None or rules.policy == "expert_choice":
        names = ("capacity_factor_eval", "min_capacity", "drop_priority", "policy")
        found |= {name: getattr(rules, name) for name in names}
    return found


def beside(block: ConvertedBlock, base: Mapping[str, Any]) -> dict[str, Any]:
    """The settings that turn a block with the ``base`` ones, which name a top-k, into this."""
    found = differences(block, base["top_k"])
    if "router" in found:
        return found
    found |= {key: getattr(block._policy.rules, key) for key in base.keys() - {"bias_rate"}}
    return {key: value for key, value in found.items() if key not in base or base[key] != value}


def check_stock_routing(
    settings: Mapping[str, Mapping[str, Any]], way_out: str = SAVE_ANYWAY
) -> None:
    """Refuse the first of the blocks' ``differences``, which come by the block's name."""
    for name, found in settings.items():
        for key, cause in _CAUSES.items():
            if found.get(key) not in (None, "top_k", "sinkhorn"):
                raise ValueError(
                    f"{name} has {cause}, so stock transformers would load what is saved and then "
                    f"route differently; {way_out}"
                )


def check_same_formula(name: str, block: ConvertedBlock, theirs: Mapping[str, Any]) -> None:
    """Refuse a change that no loader would repeat. It would build the formula ``theirs``."""
    ours = formula(block)
    for key in (key for key, value in theirs.items() if ours.get(key, value) != value):
        raise ValueError(
            f"{name} has {key}={ours[key]!r}, but loading would give it {theirs[key]!r}; change it "
            "back, or load the model with a config that has it"
        )


def check_count(blocks: Mapping[str, ConvertedBlock], settings: Sequence[Any]) -> None:
    if settings and len(settings) != len(blocks):
        raise ValueError(
            f"the save has settings for {len(settings)} MoE layers, and the model has "
            f"{len(blocks)} converted ones; load it with moe_torch.hf.from_pretrained"
        )


def check_routers(blocks: Mapping[str, ConvertedBlock], settings: Sequence[Any]) -> None:
    """Require the blocks that a save has ``settings`` for, with the routers that they had."""
    check_count(blocks, settings)
    for (name, block), found in zip(blocks.items(), settings, strict=False):
        if "router" in found:
            own_router.check_class(name, block, found["router"])


def restore(model: nn.Module, settings: Sequence[Mapping[str, Any]]) -> None:
    """Give each block, in their order, the ``differences`` that were saved for it."""
    blocks = converted_blocks(model)
    check_routers(blocks, settings)
    for (name, block), found in zip(blocks.items(), settings, strict=False):
        options: Any = {k: value for k, value in found.items() if k not in ("top_k", "router")}
        if "router" in found and (router := block._own_router) is not None:
            own_router.restore(router, found["router"])
        if block._policy.rules.has_bias:  # The rate that the user has set stays.
            options.pop("bias_rate", None)
        if "top_k" in found:
            block._set_rules(block._checked_rules(name, {"top_k": found["top_k"]}))
        if options:
            convert_block(block, options)


def roundings(model: nn.Module) -> list[str | None]:
    """The format that each block's experts train for, or nothing if none does."""
    found = [block._stacked.storage.rounding for block in converted_blocks(model).values()]
    return found if any(found) else []


def check_roundings(model: nn.Module, saved: Sequence[str | None]) -> None:
    """Require experts that can take the ``roundings`` of a save."""
    blocks = converted_blocks(model)
    check_count(blocks, saved)
    for (name, block), format in zip(blocks.items(), saved, strict=False):
        checks.check_option("the save's format to train for", format, (None, *ROUNDINGS))
        if format is not None:
            replace(block._stacked.storage, precision=format).check_precision(block._stacked, name)


def restore_roundings(model: nn.Module, saved: Sequence[str | None]) -> None:
    for block, format in zip(converted_blocks(model).values(), saved, strict=False):
        if format is not None:
            block._stacked.storage = replace(block._stacked.storage, precision=format)


def formula(block: ConvertedBlock) -> dict[str, Any]:
    """The constants of the router and of the activation."""
    experts = block._stacked
    found: dict[str, Any] = {
        key: value
        for key, value in vars(unwrapped(block._router)).items()
        if block._own_router is None
        and isinstance(value, (bool, int, float, str))
        and not (key.startswith("_") or key in ("training", "top_k") or "jitter" in key)
    }
    # A callable is known only by its kind, as each model has an instance of its own.
    activation = experts.activation
    found["activation"] = (
        activation if isinstance(activation, FUSABLE) else type(activation).__name__
    )
    return found | {"interleaved": experts.interleaved}
