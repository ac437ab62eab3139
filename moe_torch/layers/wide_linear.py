"""A router's projection, which computes in at least fp32 without keeping a widened input."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from moe_core import checks
from moe_torch import internals
from moe_torch.layers.padding import finite_padding
from moe_torch.ops.tensors import no_autocast


def wide_linear(x: Tensor, weight: Tensor, bias: Tensor | None, mask: Tensor | None) -> Tensor:
    """A linear map of ``finite_padding(x, mask)`` in at least fp32, which saves ``x`` as it is."""
    dtype = checks.wide_dtype(torch.promote_types(x.dtype, weight.dtype))
    # Under autocast even fp32 takes the long way: torch.compile would narrow a plain backward.
    plain = x.dtype == weight.dtype == dtype and (mask is None or x.is_cpu)
    plain &= not torch.is_autocast_enabled("cpu" if x.is_meta else x.device.type)
    if plain:
        logits = functional.linear(finite_padding(x, mask), weight)
    elif not torch.is_grad_enabled() or internals.in_forward_mode():
        logits = _wide_product(x, weight, mask, dtype)
    else:
        logits = _Widen.apply(x, weight, mask, dtype)  # type: ignore[no-untyped-call]
    return logits if bias is None else logits + bias.to(dtype)


def _wide_product(x: Tensor, weight: Tensor, mask: Tensor | None, dtype: torch.dtype) -> Tensor:
    with no_autocast(x):
        return functional.linear(finite_padding(x, mask).to(dtype), weight.to(dtype))


class _Widen(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, mask: Any, dtype: torch.dtype) -> Tensor:
        ctx.dtype = x.dtype
        ctx.save_for_backward(x if weight.requires_grad else None, weight, mask)
        return _wide_product(x, weight, mask, dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, mask = ctx.saved_tensors
        compiling = torch.compiler.is_compiling()
        wanted = ctx.needs_input_grad if compiling else internals.wanted_gradients(ctx)
        dx = d_weight = None
        with no_autocast(grad):
            if wanted[0]:
                dx = (grad @ weight.to(grad.dtype)).to(ctx.dtype)
            if wanted[1]:
                rows = finite_padding(x, mask).reshape(-1, x.shape[-1]).to(grad.dtype)
                d_weight = (grad.reshape(-1, grad.shape[-1]).T @ rows).to(weight.dtype)
        return dx, d_weight, None, None
