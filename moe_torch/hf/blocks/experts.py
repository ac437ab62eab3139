"""The ``MLPExperts`` that take the place of a native experts module."""

from functools import partial
from typing import Any

from torch import Tensor, nn

from moe_torch.hf import private_api
from moe_torch.hf.blocks.copies import empty_copy
from moe_torch.hf.interface.experts_layout import (
    gating_of,
    layout_of,
    projections_of,
    uses_interface,
)
from moe_torch.layers.experts.mlp import MLPExperts
from moe_torch.ops.activations import WholeActivation


class NativeGate(WholeActivation):
    """A family's own gate, as an activation that ``MLPExperts`` accepts."""

    def __call__(self, h: Tensor) -> Tensor:
        return self.function(h)

    def __repr__(self) -> str:
        return f"NativeGate({self.function.__qualname__})"


def share_experts(native: Any) -> MLPExperts:
    """Experts with the same parameters. A gate or a norm that we lack stays the family's code."""
    num_experts, hidden_size, width = projections_of(native)[1].data.shape
    # It runs that code, and must not keep the weights alive once they are sharded.
    weightless = empty_copy(native)
    for name, child in native.named_children():
        weightless.add_module(name, child)
    gating = gating_of(native) or (NativeGate(private_api.gate_function(weightless)), False)
    layout = layout_of(native)
    experts = MLPExperts(
        num_experts,
        hidden_size,
        width,
        activation=gating[0],
        gated=layout.gated,
        bias=layout.bias,
        interleaved=gating[1],
        transposed=layout.transposed,
        device="meta",
    )
    for name, parameter in native.named_parameters(recurse=False):
        setattr(experts, name, parameter)
    for name, child in native.named_children():
        if has_tensors(child):
            experts.add_module(name, child)
    if private_api.has_output_norm(native):
        experts._epilogue = partial(private_api.normalize_outputs, weightless)
    # PEFT reads this flag, which experts outside the interface do not have.
    vars(experts)["is_transposed"] = uses_interface(native) and layout.transposed
    private_api.copy_initialized(native, experts)
    return experts.train(native.training)


def has_tensors(module: nn.Module) -> bool:
    return any(True for tensors in (module.parameters(), module.buffers()) for _ in tensors)
