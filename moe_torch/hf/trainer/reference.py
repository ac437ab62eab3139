"""The reference model that some of TRL's trainers compare the policy with."""

from typing import Any

from torch import nn

from moe_torch.hf.blocks import settings
from moe_torch.hf.blocks.block import converted_blocks
from moe_torch.hf.convert import replace_moe_layer
from moe_torch.hf.trainer import private_api
from moe_torch.hf.trainer.parallel import is_parallel
from moe_torch.hf.wrappers import base_of, stock_name
from moe_torch.layers.common.peft_wrappers import base_modules
from moe_torch.layers.experts.copies import ExpertCopies
from moe_torch.layers.experts.lora import find_adapters
from moe_torch.layers.experts.mlp import MLPExperts, find_experts
from moe_torch.layers.experts.weights import hold
from moe_torch.ops.offload import Prefetcher
from moe_torch.training.gates import find_rules, find_stateful, has_own_routers, has_routers


def check(trainer: Any) -> None:
    model = trainer.model
    if not private_api.is_own_reference(trainer):
        return
    if any(rules.bias_rate for rules in find_rules(model)):
        raise ValueError(
            "bias_rate would also move the routing of this trainer's reference model, which shares "
            "the routers; balance with balance_coef instead"
        )
    for router in find_stateful(model).values() if has_routers(model) else ():
        raise ValueError(
            f"{type(router).__name__}.update would also move the routing of this trainer's "
            "reference model, which shares the routers; pass ref_model=, or use add_lora"
        )
    for path, module, _ in base_modules(base_of(model)):
        if any(parameter.requires_grad for parameter in module.parameters(recurse=False)):
            raise ValueError(
                f"{stock_name(path)} trains beside the adapters, and so would move this trainer's "
                "reference model, which shares it; freeze it, or name it in modules_to_save"
            )


def match_experts(trainer: Any) -> None:
    """TRL loads its reference again from the folder, and so neither packed nor rounded."""
    model, reference = trainer.model, private_api.reference_of(trainer)
    is_packed = any(isinstance(m, MLPExperts) and m.storage.is_packed for m in model.modules())
    roundings = settings.roundings(model)
    is_source = reference is not None and vars(reference).get("name_or_path") == vars(
        base_of(model)
    ).get("name_or_path")
    if is_source and has_own_routers(model) and not converted_blocks(reference):
        raise ValueError(
            "the trainer's reference model has the family's routers, and the policy yours. Pass "
            "ref_model=, loaded as the policy was; or call replace_moe_layer on trainer.ref_model"
        )
    if reference is None or not (is_packed or roundings) or converted_blocks(reference):
        return
    if not is_source:
        return  # The user has chosen another model.
    is_used = vars(trainer.args).get("precompute_ref_log_probs")
    if is_used or (is_packed and (is_parallel(model) or _is_tuned(model))):
        raise ValueError(
            "the trainer's reference model has dense experts, and the policy packed or rounded "
            "ones. Pass ref_model=, loaded as the policy was; or call replace_moe_layer, "
            "quantize_experts and load_lora on trainer.ref_model"
        )
    found, prefetcher = find_experts(replace_moe_layer(reference)), Prefetcher()
    settings.restore_roundings(reference, roundings)
    for (path, theirs), ours in zip(found.items(), find_experts(model).values(), strict=True):
        if ours.storage.is_packed:  # The two then share the memory.
            stacks = [ours.storage.weight(ours, name) for name in ours.storage.names]
            hold(theirs, stacks, path, prefetcher=prefetcher if ours.storage.is_offloaded else None)


def _is_tuned(model: nn.Module) -> bool:
    """Whether our adapters change what the model computes."""
    return any(
        adapter.differs_from(experts)
        if isinstance(adapter, ExpertCopies)
        else any(factors.b.any() for factors in adapter())
        for experts, adapter in find_adapters(model).values()
    )
