"""The other copies of the policy that TRL's trainers use: the reference, and vLLM's."""

import copy
from typing import Any

from torch import nn

from moe_torch.hf.adapters.wrappers import base_of, stock_name
from moe_torch.hf.blocks import settings
from moe_torch.hf.blocks.block import converted_blocks
from moe_torch.hf.trainer import private_api
from moe_torch.hf.trainer.parallel import is_parallel
from moe_torch.layers.common.peft_wrappers import base_modules
from moe_torch.layers.experts.lora import LowRankAdapter
from moe_torch.layers.experts.mlp import MLPExperts
from moe_torch.layers.router.policy import policy_of


def check(trainer: Any) -> None:
    model = trainer.model
    if vars(trainer.args).get("use_vllm") and (cause := _unknown_to_vllm(model)) is not None:
        raise ValueError(
            f"use_vllm would generate with another policy, as TRL does not send {cause}; turn it "
            "off, or use dense experts with PEFT's target_parameters"
        )
    if not private_api.is_own_reference(trainer):
        return
    if any(p.rules.bias_rate for m in model.modules() if (p := policy_of(m)) is not None):
        raise ValueError(
            "bias_rate would also move the routing of this trainer's reference model, which shares "
            "the routers; balance with balance_coef instead"
        )
    for path, module, _ in base_modules(base_of(model)):
        if any(parameter.requires_grad for parameter in module.parameters(recurse=False)):
            raise ValueError(
                f"{stock_name(path)} trains beside the adapters, and so would move this trainer's "
                "reference model, which shares it; freeze it, or name it in modules_to_save"
            )


def match_packed_experts(trainer: Any) -> None:
    """TRL loads its reference again from the folder, and so with other weights than packed ones."""
    model, reference = trainer.model, private_api.reference_of(trainer)
    is_packed = any(isinstance(m, MLPExperts) and m.storage.is_packed for m in model.modules())
    if reference is None or not is_packed or converted_blocks(reference):
        return
    if vars(reference).get("name_or_path") != vars(base_of(model)).get("name_or_path"):
        return  # The user has chosen another model.
    adapters = (m for m in model.modules() if isinstance(m, LowRankAdapter))
    is_used = vars(trainer.args).get("precompute_ref_log_probs")
    if (
        is_used
        or is_parallel(model)
        or any(a.pair(side)[1].any() for a in adapters for side in a.sizes)
    ):
        raise ValueError(
            "the trainer's reference model has dense experts, and the policy packed ones; load it "
            "with moe_torch.hf.from_pretrained as the policy was, and pass it as ref_model=, or "
            "where the trainer has no such argument, assign it to trainer.ref_model"
        )
    shared = {id(p): p for p in model.parameters() if not p.requires_grad}
    twin = copy.deepcopy(model, shared).requires_grad_(False).eval()
    trainer.ref_model = trainer.accelerator.prepare_model(twin, evaluation_mode=True)


def _unknown_to_vllm(model: nn.Module) -> str | None:
    for module in model.modules():
        if isinstance(module, LowRankAdapter):
            return "the adapters of add_lora"
        if isinstance(module, MLPExperts) and module.storage.is_frozen:
            return "packed or offloaded experts"
    for block in converted_blocks(model).values():
        if found := settings.differences(block, block._family.scoring["top_k"]):
            return f"the routers' {next(iter(found))}"
    return None
