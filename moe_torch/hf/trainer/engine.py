"""Sending the policy to the inference engine with which TRL's trainers generate."""

from collections.abc import Iterator
from functools import partial
from typing import Any

from torch import Tensor, nn

from moe_torch.distributed.mesh.agreement import together
from moe_torch.distributed.mesh.sync import whole_group
from moe_torch.hf.blocks import settings
from moe_torch.hf.blocks.block import converted_blocks
from moe_torch.hf.folders.source import source_of
from moe_torch.hf.streaming import named_weights
from moe_torch.hf.trainer import private_api
from moe_torch.hf.trainer.parallel import is_parallel
from moe_torch.hf.wrappers import base_of
from moe_torch.layers.experts.mlp import MLPExperts
from moe_torch.training.gates import find_rules, has_own_routers

_REFUSAL = "use_vllm would generate with another policy, as"


def connect(trainer: Any) -> None:
    """Have TRL send ``named_weights``, or refuse a model that the engine would not get."""
    model = trainer.model
    if not vars(trainer.args).get("use_vllm"):
        return
    base, sender = base_of(model), private_api.sender_of(trainer)
    blocks = converted_blocks(base)
    for block in blocks.values():
        if found := settings.differences(block, block._family.scoring["top_k"]):
            raise ValueError(
                f"{_REFUSAL} the engine's routers lack {next(iter(found))}; turn one of the two off"
            )
    if sender is not None and private_api.sends_only_adapters(sender):
        if (cause := _unknown_to_trl(model)) is not None:
            raise ValueError(
                f"{_REFUSAL} TRL would send this server only PEFT's adapter, and not {cause}; "
                "start the server without --enable-lora"
            )
        return
    # TRL itself knows how to expand the weights of bitsandbytes.
    if sender is None or not blocks or "hf_quantizer" in vars(base):
        if (cause := _unknown_to_trl(model)) is not None:
            raise ValueError(
                f"{_REFUSAL} this trainer would not send {cause}; use GRPOTrainer or RLOOTrainer, "
                "with use_vllm in the arguments that it is built with, and a model from "
                "moe_torch.hf.from_pretrained"
            )
        return
    # The engine has loaded the model's folder, so it holds packed experts only if that does.
    source = source_of(base)
    is_quantized = source is not None and source.is_quantized
    with together(whole_group(model) if is_parallel(model) else None):
        try:
            if source is not None and source.quantizes_others:
                raise ValueError(
                    "layers beside the experts are quantised, and the model expands them"
                )
            if is_quantized and not all(b._stacked.storage.is_packed for b in blocks.values()):
                raise ValueError("the model has expanded its experts")
            named_weights(model, unpack=not is_quantized)
        except ValueError as error:
            if not is_quantized:
                raise
            raise ValueError(
                f"{_REFUSAL} the engine has loaded the quantised {base.name_or_path}, which cannot "
                f"hold the policy ({str(error).partition(';')[0]}); expand that folder with "
                "moe-torch merge, and load the result, with quantize= to pack its experts"
            ) from error
    private_api.set_weights(sender, partial(_weights, trainer, not is_quantized))


def _weights(trainer: Any, unpack: bool) -> Iterator[tuple[str, Tensor]]:
    """A broadcast needs each tensor dense, and on the trainer's device."""
    for name, tensor in named_weights(trainer.model, unpack=unpack):
        yield name, tensor.to(trainer.accelerator.device).contiguous()


def _unknown_to_trl(model: nn.Module) -> str | None:
    """What TRL's own sending of the parameters would get wrong."""
    for module in model.modules():
        if isinstance(module, MLPExperts) and module.adapter is not None:
            return "the adapters of add_lora or train_experts"
        if isinstance(module, MLPExperts) and module.storage.is_frozen:
            return "packed or offloaded experts"
        if isinstance(module, MLPExperts) and (module.storage.sharding or module.storage.rounding):
            return "sharded or rounded experts"
    if has_own_routers(model):
        return "a router of your own"
    return "the balancing biases" if any(rules.bias_rate for rules in find_rules(model)) else None
