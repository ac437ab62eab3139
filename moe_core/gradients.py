"""Identities that change only the backward pass."""

import torch
from torch import Tensor

from moe_core import checks
from moe_core.identities import WITH_TANGENT


def scale_gradient(x: Tensor, factor: float | Tensor) -> Tensor:
    """Return a copy of ``x``, bit for bit, whose gradient is multiplied by ``factor``.

    Args:
        x: Any shape.
        factor: A number, or a 0-d tensor, which is read at backward time.

    Example:
        >>> x = torch.ones(2, requires_grad=True)
        >>> scale_gradient(x, 0.5).sum().backward()
        >>> x.grad
        tensor([0.5000, 0.5000])
    """
    checks.check_floating("x", x, 0)
    return _apply("scale_gradient", x, _checked_scale("factor", factor))


def attach_loss(x: Tensor, loss: Tensor, scale: float | Tensor = 1.0) -> Tensor:
    """Return a copy of ``x``, bit for bit; backward through it also backpropagates ``scale*loss``.

    The loss then lives in the graph, so it survives checkpointing and compilation. Its gradient
    does not depend on the gradient that reaches ``x``, and forward-mode derivatives ignore it.

    Args:
        x: Any shape.
        loss: A 0-d tensor.
        scale: A number, or a 0-d tensor, which is read at backward time.

    Example:
        >>> w = torch.tensor(3.0, requires_grad=True)
        >>> attach_loss(torch.ones(2), w**2, scale=0.5).sum().backward()
        >>> w.grad
        tensor(3.)
    """
    checks.check_floating("x", x, 0)
    checks.check_floating("loss", loss, 0)
    checks.check_shape("loss", loss, (), "a single number")
    return _apply("attach_loss", x, loss, _checked_scale("scale", scale))


def _apply(name: str, *inputs: float | Tensor) -> Tensor:
    if not torch.compiler.is_compiling():
        result: Tensor = WITH_TANGENT[name].apply(*inputs)
        return result
    from moe_core.transforms import apply_compiled

    return apply_compiled(name, *inputs)


def _checked_scale(name: str, value: float | Tensor) -> float | Tensor:
    if isinstance(value, Tensor):
        checks.check_shape(name, value, (), "a single number")
        if value.requires_grad:
            raise ValueError(f"{name} requires grad but gets none; pass {name}.detach()")
    else:
        checks.check_number(name, value)
    return value
