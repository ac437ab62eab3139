"""The step between an expert's two projections."""

import functools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from moe_core import checks

NAMES = ("relu", "gelu", "gelu_tanh", "silu", "relu2", "swiglu")


@dataclass(frozen=True)
class ClampedSwiGLU:
    """GPT-OSS's gated activation: ``g * sigmoid(alpha * g) * (u + 1)``.

    The gate ``g`` is clamped to at most ``limit``, and ``u`` to ``[-limit, limit]``.

    Example:
        >>> ClampedSwiGLU(limit=1.0)(torch.tensor(5.0), torch.tensor(5.0))
        tensor(1.6916)
    """

    alpha: float = 1.702
    limit: float = 7.0

    def __post_init__(self) -> None:
        checks.check_number("alpha", self.alpha)
        checks.check_number("limit", self.limit, 0, above=True)

    def __call__(self, gate: Tensor, up: Tensor) -> Tensor:
        gate = gate.clamp(max=self.limit)
        return gate * torch.sigmoid(self.alpha * gate) * (up.clamp(-self.limit, self.limit) + 1)


Activation = str | ClampedSwiGLU | Callable[[Tensor], Tensor]
FUSABLE = (str, ClampedSwiGLU)  # The fused path takes activations of these types.


@dataclass(frozen=True)
class WholeActivation:
    """A function of all of ``h``, which splits it into gate and up by itself."""

    function: Callable[[Tensor], Tensor]


class Nonlinearity(NamedTuple):
    """A named activation with its options: all that a backend needs to turn ``h`` into ``a``."""

    name: str  # "relu", "gelu", "gelu_tanh", "silu", "relu2" or "clamped_swiglu"
    gated: bool
    interleaved: bool  # Gate in the even columns of h, and not in its first half.
    alpha: float  # This and limit belong to "clamped_swiglu".
    limit: float
    dropout: float


def check_activation(activation: Activation, gated: bool, interleaved: bool = False) -> None:
    checks.check_option("gated", gated, (True, False))
    if interleaved and not gated:
        raise ValueError("interleaved=True describes a gate; it cannot go with gated=False")
    if isinstance(activation, str):
        checks.check_option("activation", activation, NAMES)
    elif isinstance(activation, type) or not callable(activation):
        raise TypeError(f"activation must be a name, a function or an instance, got {activation!r}")
    if not gated and (isinstance(activation, ClampedSwiGLU) or activation == "swiglu"):
        raise ValueError(f"activation={activation!r} needs a gate; use gated experts, or 'silu'")


def nonlinearity_of(
    activation: Activation | WholeActivation, gated: bool, interleaved: bool, dropout: float
) -> Nonlinearity:
    """Spell out a fusable activation."""
    if isinstance(activation, ClampedSwiGLU):
        alpha, limit = float(activation.alpha), float(activation.limit)
        return Nonlinearity("clamped_swiglu", gated, interleaved, alpha, limit, float(dropout))
    name = "silu" if activation == "swiglu" else str(activation)
    return Nonlinearity(name, gated, interleaved, 0.0, 0.0, float(dropout))


def activation_of(step: Nonlinearity) -> Activation:
    """The reverse of ``nonlinearity_of``."""
    return ClampedSwiGLU(step.alpha, step.limit) if step.name == "clamped_swiglu" else step.name


@functools.cache
def clamp_has_slope_at_bound() -> bool:
    """Whether ``clamp``'s gradient exactly at a bound is 1, as up to torch 2.13, and not 0."""

    def probe() -> bool:
        x = torch.ones((), device="cpu", requires_grad=True)
        return bool(torch.autograd.grad(x.clamp(max=1.0), x)[0])

    # A new thread has autograd on and no mode active, even while an operator is running.
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(probe).result()


def activate(
    h: Tensor, activation: Activation | WholeActivation, gated: bool, interleaved: bool = False
) -> Tensor:
    """Apply any activation with ordinary autograd: ``[..., 2I or I]`` to ``[..., I]``."""
    if isinstance(activation, WholeActivation):
        return activation.function(h)
    gate, up = split_gate(h, interleaved) if gated else (None, h)
    return activate_parts(gate, up, activation)


def activate_parts(gate: Tensor | None, up: Tensor, activation: Activation) -> Tensor:
    """``act(gate) * up``, or ``act(up)`` without a gate."""
    x = up if gate is None else gate
    if isinstance(activation, ClampedSwiGLU):
        return activation(x, up)
    a = pointwise(x, activation) if isinstance(activation, str) else activation(x)
    checks.check_shape("activation's result", a, x.shape, "the shape of its input")
    return (a if gate is None else a * up).to(up.dtype)


def split_gate(h: Tensor, interleaved: bool) -> tuple[Tensor, Tensor]:
    """Views of the gate and the up columns."""
    if interleaved:
        return h[..., 0::2], h[..., 1::2]
    gate, up = h.chunk(2, -1)
    return gate, up


def pointwise(x: Tensor, name: str) -> Tensor:
    if name in ("silu", "swiglu"):
        return functional.silu(x)
    if name in ("gelu", "gelu_tanh"):
        return functional.gelu(x, approximate="none" if name == "gelu" else "tanh")
    return x.relu() if name == "relu" else x.relu().square()
