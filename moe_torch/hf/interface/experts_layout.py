"""Reading the experts modules that implement transformers' experts interface."""

from typing import Any, NamedTuple

from torch import Tensor, nn

from moe_torch.hf import private_api
from moe_torch.ops.activations import Activation, ClampedSwiGLU
from moe_torch.ops.projection import Projection

# By class name, so that a subclass, which may compute anything, is not taken for its parent.
_ACTIVATIONS = {
    "SiLU": "silu",
    "SiLUActivation": "silu",
    "ReLU": "relu",
    "ReLUSquaredActivation": "relu2",
    "GELUActivation": "gelu",
    "GELUTanh": "gelu_tanh",
    "NewGELUActivation": "gelu_tanh",
}

# Gates that are a ClampedSwiGLU: the attributes with alpha and the limit, and whether interleaved.
_CLAMPED_GATES = {
    "GptOssExperts": ("alpha", "limit", True),
    "OpenAIPrivacyFilterExperts": ("alpha", "limit", False),
    "MiniMaxM3VLExperts": ("swiglu_alpha", "swiglu_limit", False),
}


class Layout(NamedTuple):
    gated: bool
    bias: bool
    transposed: bool


# Stacked experts that do not use the interface, and so have no flags.
_LAYOUTS = {"Llama4TextExperts": Layout(gated=True, bias=False, transposed=True)}


def uses_interface(module: nn.Module) -> bool:
    return all(flag in vars(module) for flag in ("has_gate", "has_bias", "is_transposed"))


def layout_of(experts: Any) -> Layout:
    if hasattr(experts, "has_gate"):
        return Layout(experts.has_gate, experts.has_bias, experts.is_transposed)
    return _LAYOUTS[type(experts).__name__]


def has_known_layout(experts: nn.Module) -> bool:
    """Whether the module's own tensors are two stacked projections, and any biases of theirs."""
    if not (uses_interface(experts) or type(experts).__name__ in _LAYOUTS):
        return False
    suffixes = ("", "_bias") if layout_of(experts).bias else ("",)
    tensors = (*experts.named_parameters(recurse=False), *experts.named_buffers(recurse=False))
    expected = {name + suffix for name in names_of(experts) for suffix in suffixes}
    return {name for name, _ in tensors} == expected


def activation_of(function: Any) -> Activation:
    """The name of an activation module that we can fuse, or else the module."""
    activation: Activation = _ACTIVATIONS.get(type(function).__name__, function)
    return activation


def gating_of(experts: Any) -> tuple[Activation, bool] | None:
    """``(activation, interleaved)`` as ``expert_mlp`` takes them, or None for an unknown gate."""
    if not layout_of(experts).gated:
        return activation_of(experts.act_fn), False
    kind = type(experts)
    if private_api.has_replaced_gate(experts):
        return None
    if private_api.has_default_gate(experts):
        return activation_of(experts.act_fn), False
    if kind.__name__ not in _CLAMPED_GATES:
        return None
    alpha, limit, interleaved = _CLAMPED_GATES[kind.__name__]
    return ClampedSwiGLU(getattr(experts, alpha), getattr(experts, limit)), interleaved


def projections_of(experts: Any) -> tuple[Projection, Projection]:
    """The parameters as ``run_experts`` takes them: views, never copies."""
    layout = layout_of(experts)

    def projection(name: str) -> Projection:
        data: Tensor = getattr(experts, name)
        bias = getattr(experts, f"{name}_bias") if layout.bias else None
        return Projection(data.mT if layout.transposed else data, bias)

    up, down = map(projection, names_of(experts))
    return up, down


def names_of(experts: Any) -> tuple[str, str]:
    """Of the two projections' parameters."""
    return "gate_up_proj" if layout_of(experts).gated else "up_proj", "down_proj"
