"""Reading the experts modules that implement transformers' experts interface."""

from typing import Any

from torch import Tensor, nn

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


def uses_interface(module: nn.Module) -> bool:
    return all(flag in vars(module) for flag in ("has_gate", "has_bias", "is_transposed"))


def activation_of(function: Any) -> Activation:
    """The name of an activation module that we can fuse, or else the module."""
    activation: Activation = _ACTIVATIONS.get(type(function).__name__, function)
    return activation


def gating_of(experts: Any) -> tuple[Activation, bool] | None:
    """``(activation, interleaved)`` as ``expert_mlp`` takes them, or None for an unknown gate."""
    if not experts.has_gate:
        return activation_of(experts.act_fn), False
    kind = type(experts)
    if "_apply_gate" in experts.__dict__:
        return None
    if kind._apply_gate.__name__ == "_default_apply_gate":
        return activation_of(experts.act_fn), False
    if kind.__name__ not in _CLAMPED_GATES:
        return None
    alpha, limit, interleaved = _CLAMPED_GATES[kind.__name__]
    return ClampedSwiGLU(getattr(experts, alpha), getattr(experts, limit)), interleaved


def projections_of(experts: Any) -> tuple[Projection, Projection]:
    """The parameters as ``run_experts`` takes them: views, never copies."""

    def projection(name: str) -> Projection:
        data: Tensor = getattr(experts, name)
        bias = getattr(experts, f"{name}_bias") if experts.has_bias else None
        return Projection(data.mT if experts.is_transposed else data, bias)

    up, down = map(projection, names_of(experts))
    return up, down


def names_of(experts: Any) -> tuple[str, str]:
    """Of the two projections' parameters."""
    return "gate_up_proj" if experts.has_gate else "up_proj", "down_proj"
