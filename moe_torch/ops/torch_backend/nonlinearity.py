"""The activation, its derivative and dropout, by hand and into given buffers."""

import torch
from torch import Tensor

from moe_torch.ops.activations import (
    ClampedSwiGLU,
    Nonlinearity,
    clamp_has_slope_at_bound,
    pointwise,
    split_gate,
)

aten = torch.ops.aten


def forward(h: Tensor, step: Nonlinearity, out: Tensor) -> Tensor:
    """Write ``act(h)`` to ``out``."""
    if not step.gated:
        return _pointwise(h, step.name, out)
    gate, up = split_gate(h, step.interleaved)
    if step.name == "clamped_swiglu":
        return out.copy_(ClampedSwiGLU(step.alpha, step.limit)(gate, up))
    return _pointwise(gate, step.name, out).mul_(up)


def backward(h: Tensor, grad: Tensor, step: Nonlinearity, out: Tensor) -> Tensor:
    """Write ``act'(h) * grad`` to ``out``, which has the shape of ``h``."""
    if not step.gated:
        return _slope(h, grad, step.name, out)
    gated_backward(*split_gate(h, step.interleaved), grad, step, *split_gate(out, step.interleaved))
    return out


def gated_backward(
    gate: Tensor, up: Tensor, grad: Tensor, step: Nonlinearity, d_gate: Tensor, d_up: Tensor
) -> None:
    if step.name == "clamped_swiglu":
        low, inner = gate.clamp(max=step.limit), up.clamp(-step.limit, step.limit)
        inside = torch.le if clamp_has_slope_at_bound() else torch.lt
        d_up.copy_(grad * low * torch.sigmoid(step.alpha * low))
        d_up.masked_fill_(~inside(up.abs(), step.limit), 0)
        _slope(step.alpha * low, grad * (inner + 1), "silu", d_gate)
        d_gate.masked_fill_(~inside(gate, step.limit), 0)
    else:
        _pointwise(gate, step.name, d_up).mul_(grad)
        _slope(gate, grad, step.name, d_gate).mul_(up)


class DropoutMasks:
    """Draws one mask after another from a seed, so that backward can draw the same ones."""

    def __init__(self, seed: Tensor, probability: float) -> None:
        self._generator = torch.Generator(seed.device).manual_seed(int(seed))
        self._keep = 1 - probability

    def draw(self, like: Tensor) -> Tensor:
        """Factors of 0 or ``1 / keep``, in fp32 at least so that the mean stays exact."""
        dtype = torch.promote_types(like.dtype, torch.float32)
        mask = like.new_empty(like.shape, dtype=dtype)
        return mask.bernoulli_(self._keep, generator=self._generator).div_(self._keep)


def _pointwise(x: Tensor, name: str, out: Tensor) -> Tensor:
    if name == "silu":
        aten.silu.out(x, out=out)
        return out
    return out.copy_(pointwise(x, name))


def _slope(x: Tensor, grad: Tensor, name: str, out: Tensor) -> Tensor:
    if name == "silu":
        aten.silu_backward.grad_input(grad, x, grad_input=out)
    elif name == "relu":
        aten.threshold_backward.grad_input(grad, x, 0, grad_input=out)
    elif name == "relu2":
        torch.mul(grad, x.relu(), out=out).mul_(2)
    else:
        # Not into out: oneDNN's GELU kernels assume a dense destination.
        out.copy_(aten.gelu_backward(grad, x, approximate="none" if name == "gelu" else "tanh"))
    return out
