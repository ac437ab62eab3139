"""The autograd Functions behind ``scale_gradient``, ``attach_loss`` and ``barrier``."""

from typing import Any

import torch
from torch import Tensor


def _read_in_backward(value: float | Tensor, grad: Tensor) -> float | Tensor:
    """Return ``value`` as it is when ``grad`` arrives, under ``torch.compile`` too."""
    if isinstance(value, Tensor) and torch.compiler.is_compiling():
        late: Tensor = _read_after(value, grad)
        return late
    return value


# Opaque, and dependent on the gradient, so that the compiler cannot move the read into forward.
@torch.library.custom_op("moe_core::read_after", mutates_args=())
def _read_after(value: Tensor, grad: Tensor) -> Tensor:
    return value.clone()


@_read_after.register_fake
def _(value: Tensor, grad: Tensor) -> Tensor:
    return torch.empty_like(value)


@_read_after.register_vmap
def _(info: Any, in_dims: tuple[int | None, ...], value: Tensor, grad: Tensor) -> tuple[Any, Any]:
    return _read_after(value, grad), in_dims[0]


class ScaleGradient(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(x: Tensor, factor: float | Tensor) -> Tensor:
        return x.clone()

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.factor = inputs[1]  # Not save_for_backward, which forbids a change before backward.

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad * _read_in_backward(ctx.factor, grad), None


class _ScaleGradientAndTangent(ScaleGradient):
    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor) -> Tensor:
        scaled: Tensor = tangents[0] * ctx.factor
        return scaled


class AttachLoss(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(x: Tensor, loss: Tensor, scale: float | Tensor) -> Tensor:
        return x.clone()

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        _, loss, ctx.scale = inputs
        ctx.dtype, ctx.device = loss.dtype, loss.device

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        one = torch.ones((), dtype=ctx.dtype, device=ctx.device)
        return grad, (one * _read_in_backward(ctx.scale, grad)).to(ctx.dtype), None


class _AttachLossAndTangent(AttachLoss):
    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor) -> Tensor:
        return tangents[0].clone()


@torch.library.custom_op("moe_core::barrier", mutates_args=())
def _opaque_copy(tensor: Tensor) -> Tensor:
    return tensor.clone(memory_format=torch.contiguous_format)


_opaque_copy.register_fake(lambda tensor: tensor.new_empty(tensor.shape))
_opaque_copy.register_vmap(lambda info, in_dims, tensor: (_opaque_copy(tensor), in_dims[0]))


class _Barrier(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(tensor: Tensor) -> Tensor:
        copy: Tensor = _opaque_copy(tensor)
        return copy

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor], output: Tensor) -> None:
        return None

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        copy: Tensor = _Barrier.apply(grad)  # type: ignore[no-untyped-call]
        return copy

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor) -> Tensor:
        return _Barrier.backward(ctx, tangents[0])


WITH_TANGENT: dict[str, type[torch.autograd.Function]] = {
    "scale_gradient": _ScaleGradientAndTangent,
    "attach_loss": _AttachLossAndTangent,
    "barrier": _Barrier,
}
