"""Mixture-of-Experts layers for PyTorch, around the pure functions of ``moe_core``."""

import importlib
from types import ModuleType
from typing import TYPE_CHECKING

from moe_torch.choosing.profile import ExpertProfile
from moe_torch.choosing.profiling import profile_experts
from moe_torch.choosing.pruning import prune_experts
from moe_torch.choosing.training import train_experts
from moe_torch.layers.block import MoEBlock
from moe_torch.layers.experts.grouped_linear import GroupedLinear
from moe_torch.layers.experts.merging import merge_lora
from moe_torch.layers.experts.mlp import MLPExperts
from moe_torch.layers.experts.quantize import dequantize_experts
from moe_torch.layers.experts.shared import SharedExpert
from moe_torch.layers.router.router import Router
from moe_torch.layers.sparse_mlp import SparseMLP
from moe_torch.lora import add_lora
from moe_torch.ops.activations import ClampedSwiGLU
from moe_torch.ops.grouped import grouped_linear
from moe_torch.ops.mlp import expert_mlp
from moe_torch.precision import set_expert_precision
from moe_torch.quantization import quantize_experts
from moe_torch.training.aux_loss import set_aux_loss_scale, with_aux_loss
from moe_torch.training.bias import update_bias
from moe_torch.training.configure import configure_routers
from moe_torch.training.muon import Muon
from moe_torch.training.record import RoutingRecord
from moe_torch.training.replay import record_routing, replay_routing
from moe_torch.training.stats import routing_stats

__all__ = [
    "ClampedSwiGLU",
    "ExpertProfile",
    "GroupedLinear",
    "MLPExperts",
    "MoEBlock",
    "Muon",
    "Router",
    "RoutingRecord",
    "SharedExpert",
    "SparseMLP",
    "add_lora",
    "configure_routers",
    "dequantize_experts",
    "expert_mlp",
    "grouped_linear",
    "merge_lora",
    "profile_experts",
    "prune_experts",
    "quantize_experts",
    "record_routing",
    "replay_routing",
    "routing_stats",
    "set_aux_loss_scale",
    "set_expert_precision",
    "train_experts",
    "update_bias",
    "with_aux_loss",
]

if not TYPE_CHECKING:  # Or a type checker would accept any name.

    def __getattr__(name: str) -> ModuleType:
        """Import these subpackages on first use, as most programs need none."""
        if name in ("distributed", "hf", "testing"):
            return importlib.import_module(f"{__name__}.{name}")
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
