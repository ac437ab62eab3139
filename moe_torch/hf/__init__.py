"""Mixture-of-Experts models of transformers, on our kernels. Needs ``moe-torch[hf]``."""

from moe_torch.hf.accelerating import accelerate_lora
from moe_torch.hf.adapters.loading import load_lora
from moe_torch.hf.adapters.saving import save_lora
from moe_torch.hf.convert import from_native_module, replace_moe_layer
from moe_torch.hf.interface.register import register
from moe_torch.hf.loading import from_pretrained
from moe_torch.hf.merging.api import merge_adapter
from moe_torch.hf.saving import save_pretrained
from moe_torch.hf.streaming import named_weights
from moe_torch.hf.trainer.attach import attach
from moe_torch.hf.upcycling import upcycle

__all__ = [
    "accelerate_lora",
    "attach",
    "from_native_module",
    "from_pretrained",
    "load_lora",
    "merge_adapter",
    "named_weights",
    "register",
    "replace_moe_layer",
    "save_lora",
    "save_pretrained",
    "upcycle",
]
