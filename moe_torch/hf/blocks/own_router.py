"""A user's ``Router`` in the place of a converted block's own.

It takes over the native router's tensors under their names, so a folder has the family's keys. What
its class adds is stored under ``STORED_AS``.
"""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from torch import Tensor, nn

from moe_torch import internals
from moe_torch.hf import private_api
from moe_torch.hf.blocks.block import ConvertedBlock
from moe_torch.hf.blocks.copies import share_members
from moe_torch.layers.common import baseline
from moe_torch.layers.common.init import is_dtensor
from moe_torch.layers.common.peft_wrappers import is_wrapper, router_weight
from moe_torch.layers.router.policy import BIAS_NAME
from moe_torch.layers.router.router import Router
from moe_torch.layers.router.rules import Rules

MakeRouter = Callable[[int, int, int], Router]

STORED_AS = "moe_torch_router"
# These change what a router computes in evaluation.
_SAVED = (
    *("top_k", "policy", "score", "normalize", "scale", "groups", "group_score"),
    *("capacity_factor_eval", "min_capacity", "drop_priority"),
)
_OF_EVERY_ROUTER = ("training", "hidden_size", "num_experts", "keep_fp32", "init_std")


def build(name: str, block: ConvertedBlock, make: MakeRouter, rules: Rules) -> tuple[Router, Rules]:
    """A checked router, and its rules: the block's, but for those that its maker has set."""
    if isinstance(make, nn.Module) or not callable(make):
        raise TypeError(
            f"router must be a subclass of Router, or a function of (hidden_size, num_experts, "
            f"top_k) that builds one for each layer; got a {type(make).__name__}"
        )
    _check_block(name, block)
    weight = router_weight(block._router)
    router = make(weight.shape[1], rules.num_experts, rules.top_k)
    _check_router(router, weight, block)
    own, plain = router.policy.rules.settings(), Rules(rules.num_experts, rules.top_k).settings()
    given = {key: value for key, value in own.items() if value != plain[key]}
    given |= {key: own[key] for key in ("balance_coef", "z_coef")}
    given = {key: value for key, value in given.items() if key not in router._default_losses}
    if own["policy"] == "expert_choice":
        given["normalize"] = None
    router.to(weight.device, block._stacked.storage.dense_like(block._stacked).dtype)
    return router, replace(rules, **given)


def install(block: ConvertedBlock, router: Router, policy: nn.Module) -> None:
    native, projection = block._router, block._family.projection
    own = (baseline.saved_tensors(native).keys() | internals.children(native).keys()) - {"policy"}
    if router.bias is not None and not router.bias.is_meta:
        router.bias.detach().zero_()
    router.register_buffer(BIAS_NAME, None)
    for name in (own | {"weight", "bias"} if projection else own) & {*dir(router)}:
        delattr(router, name)
    share_members(native, router)
    router.policy, bias = policy, block._selection_bias()  # type: ignore[assignment]
    router._projection = projection or None
    # The block moves the selection bias, which can be [1, E].
    tensors = native.state_dict(keep_vars=True).items()
    router._pretrained = {key: "unchanged" if t is bias else "rows" for key, t in tensors}
    baseline.copy_marks(native, router)
    for module in router.modules():
        private_api.copy_initialized(native, module)
    setattr(block, block._family.gate, router.train(native.training))
    router.policy.ledger.watch(router)


def added_tensors(block: ConvertedBlock) -> dict[str, Tensor]:
    """Those that the router's class has added, by their names in the router."""
    if (router := block._own_router) is None:
        return {}
    known = {*(router._pretrained or ()), BIAS_NAME}
    return {k: t for k, t in router.state_dict(keep_vars=True).items() if k not in known}


def describe(router: Router) -> dict[str, Any]:
    """What loading needs beside the class and its tensors, as JSON."""
    settings = {key: getattr(router.policy.rules, key) for key in _SAVED}
    attributes = {
        key: value
        for key, value in vars(router).items()
        if isinstance(value, bool | int | float | str)
        and key[0] != "_"
        and key not in _OF_EVERY_ROUTER
    }
    return {"class": type(router).__name__, "settings": settings, "attributes": attributes}


def check_class(name: str, block: ConvertedBlock, described: Mapping[str, Any]) -> None:
    if (kind := described["class"]) != type(block._own_router).__name__:
        raise ValueError(
            f"{name} was saved with a router of the class {kind}; load it with "
            f"moe_torch.hf.from_pretrained(path, router={kind}), or first call "
            f"replace_moe_layer(model, router={kind})"
        )


def restore(router: Router, described: Mapping[str, Any]) -> None:
    settings = dict(described["settings"])
    settings["groups"] = settings["groups"] and tuple(settings["groups"])
    router.policy.rules = replace(router.policy.rules, **settings)
    vars(router).update(described["attributes"])


def _check_block(name: str, block: ConvertedBlock) -> None:
    family, native = block._family, block._router
    if block._own_router is not None:
        raise ValueError(
            f"{name} already has a {type(block._own_router).__name__}; load the model again to "
            "give it another router"
        )
    if any(map(is_wrapper, native.modules())):
        raise ValueError(f"PEFT adapts the router of {name}; pass router= before get_peft_model")
    if any(map(is_dtensor, block.parameters())) or internals.is_fsdp_managed(native):
        raise ValueError(f"{name} is sharded; pass router= first, or to hf.from_pretrained")
    if private_api.offloads(private_api.placement_hook(native)):
        raise ValueError(f"{name} is offloaded by a device map; load it with offload=True instead")
    prefix = f"{family.projection}." if family.projection else ""
    known, bias = {f"{prefix}weight", f"{prefix}bias"}, block._selection_bias()
    others = [
        k for k, t in native.state_dict(keep_vars=True).items() if k not in known and t is not bias
    ]
    if family.projection is None or others or not (family.outputs or family.format.scales_input):
        raise ValueError(
            f"the router of {name} ({type(native).__name__}) is more than a projection to its "
            "experts' logits, so another cannot take it over; leave router out"
        )


def _check_router(router: Any, weight: Tensor, block: ConvertedBlock) -> None:
    kind = type(router).__name__
    if not isinstance(router, Router) or router._pretrained is not None:
        raise TypeError(f"router must build a new moe_torch.Router, but gave a {kind}")
    if router.weight.shape != weight.shape:
        raise ValueError(
            f"router built a {kind} for (num_experts, hidden_size) = {tuple(router.weight.shape)}, "
            f"and the pretrained one has {tuple(weight.shape)}; use the sizes that it is given"
        )
    if router.keep_fp32 or (router.bias is not None and block._family.projection):
        raise ValueError(
            f"{kind} takes over the pretrained projection as it is; leave keep_fp32 and bias out"
        )
    for name in set(router._inputs.required) - {"hidden_states"}:
        raise ValueError(
            f"{kind}.choose needs the input {name!r}, which a transformers model does not pass to "
            "its blocks; it can take hidden_states, and sequence_ids=None"
        )
