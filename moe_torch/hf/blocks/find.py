"""Finding MoE blocks and their parts, and refusing those that conversion would change."""

from typing import NoReturn

from torch import Tensor, nn

from moe_torch import internals
from moe_torch.hf import private_api
from moe_torch.hf.blocks.block import ConvertedBlock
from moe_torch.hf.blocks.experts import has_tensors
from moe_torch.hf.blocks.families import FORMATS, REFUSED_BLOCKS, Family, RouterFormat, stock_name
from moe_torch.hf.interface.experts_layout import gating_of, has_known_layout, uses_interface
from moe_torch.layers.common.init import is_partitioned
from moe_torch.layers.common.peft_wrappers import unwrapped, variants
from moe_torch.layers.router.policy import BIAS_NAME, policy_of
from moe_torch.layers.sparse_mlp import SparseMLP

_ROUTERS = ("gate", "router")
_SHARED = ("shared_experts", "shared_expert", "shared_mlp")
# JetMoE's and Doge's, which are found so that they can be refused by name.
_OTHER_BLOCKS = ({"router", "input_linear"}, {"router_gate", "up_embed"})
_BIASES = (BIAS_NAME, "expert_bias", "balancing_biases")


def is_block(module: nn.Module) -> bool:
    if isinstance(module, SparseMLP):
        return isinstance(module, ConvertedBlock)
    if unwrapped(module) is not module or isinstance(module, nn.ModuleDict):
        return False
    children = internals.children(module)
    if any(uses_interface(child) for child in module.children()):
        return True
    return "experts" in children or any(parts <= children.keys() for parts in _OTHER_BLOCKS)


def is_in_vision_tower(block: nn.Module) -> bool:
    """Such a block runs for some batches only, on tokens that no record or mask describes."""
    return "Vision" in (stock_name(block) or "")


def family_of(name: str, block: nn.Module) -> Family:
    """What a block's structure tells of it; the probe adds how it routes."""
    if stock_name(block) is None:
        refuse(name, block, "only transformers' own blocks convert")
    if (reason := REFUSED_BLOCKS.get(type(block).__name__)) is not None:
        refuse(name, block, reason)
    children = internals.children(block)
    gate = next((key for key in _ROUTERS if key in children), None)
    if gate is None or "experts" not in children:
        refuse(name, block, "it is not a router beside one module of stacked experts")
    for part in (gate, "experts"):
        for module in variants(children[part]):
            if stock_name(module) is None and (part, type(module)) != (gate, nn.Linear):
                raise ValueError(
                    f"cannot convert {name}: its {part} is a {type(module).__name__}, which is not "
                    "the family's own; load the model without quantization or other wrappers"
                )
    for module in dict.fromkeys([block, children["experts"], *variants(children["experts"])]):
        if (obstacle := _obstacle(module)) is not None:
            kind = type(module).__name__
            refuse(name, block, f"its {kind} {obstacle}; convert the model before that")
    for experts in variants(children["experts"]):
        _check_experts(name, block, experts)
    router = variants(children[gate])[0]
    shared = next((key for key in _SHARED if key in children), None)
    shared_gate = "shared_expert_gate" if "shared_expert_gate" in children else None
    output_format = FORMATS.get(type(router).__name__, RouterFormat)()
    bias = _bias_path(block, gate, router)
    return Family(type(block), gate, output_format, bias, shared, shared_gate, {})


def refuse(name: str, block: nn.Module, reason: str) -> NoReturn:
    raise ValueError(
        f"cannot convert {name} ({type(block).__name__}) exactly: {reason}. Where the family uses "
        "transformers' experts interface, call moe_torch.hf.register() and "
        "model.set_experts_implementation('moe_torch') instead"
    )


def _check_experts(name: str, block: nn.Module, experts: nn.Module) -> None:
    if any(map(is_partitioned, experts.parameters())):
        raise ValueError(f"cannot convert {name}: {private_api.PARTITIONED}")
    if not has_known_layout(experts):
        refuse(name, block, "its experts are not two stacked projections")
    kinds = {type(parameter) for parameter in experts.parameters()}
    floating = all(p.is_floating_point() and p.element_size() > 1 for p in experts.parameters())
    if kinds != {nn.Parameter} or not floating:
        raise ValueError(
            f"cannot convert {name}: its experts are sharded or quantized; convert the plain "
            "model, and shard it with moe_torch.distributed.parallelize"
        )
    gating = gating_of(experts)
    learns = gating is not None and isinstance(gating[0], nn.Module) and has_tensors(gating[0])
    if private_api.has_replaced_gate(experts) or learns:
        refuse(name, block, "its experts have a custom gate, or an activation with parameters")


def _obstacle(module: nn.Module) -> str | None:
    """What would be lost with a module that conversion discards."""
    placement = private_api.placement_hook(module)
    if private_api.offloads(placement):
        return "is offloaded"
    if "forward" in vars(module) and placement is None:
        return "has a replaced forward"
    return None if all(map(private_api.is_output_hook, internals.hooks_of(module))) else "has hooks"


def _bias_path(block: nn.Module, gate: str, router: nn.Module) -> str | None:
    policy = policy_of(router)  # A router that from_native_module has seen can have our bias.
    if policy is not None and policy.has_added_bias:
        return None
    holders = {"": block, f"{gate}.": router}
    holders |= {f"{gate}.{name}.": child for name, child in router.named_children()}
    for prefix, holder in holders.items():
        for name in _BIASES:
            if isinstance(getattr(holder, name, None), Tensor):
                return prefix + name
    return None
