"""A router's projection, which computes in at least fp32 without keeping a widened input."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from moe_torch import internals
from moe_torch.ops.padding import finite_padding
from moe_torch.ops.router_product import wide_product


def wide_linear(
    x: Tensor, weight: Tensor, bias: Tensor | None, mask: Tensor | None, backend: str
) -> Tensor:
    """A linear map of ``finite_padding(x, mask)`` in at least fp32, which saves ``x`` as it is."""
    dtype = torch.promote_types(torch.promote_types(x.dtype, weight.dtype), torch.float32)
    # Under autocast even fp32 takes the long way: torch.compile would narrow a plain backward.
    plain = x.dtype == weight.dtype == dtype and (mask is None or x.is_cpu)
    plain &= not torch.is_autocast_enabled("cpu" if x.is_meta else x.device.type)
    if plain:
        logits = functional.linear(finite_padding(x, mask), weight)
    elif not torch.is_grad_enabled() or internals.in_forward_mode():
        logits = wide_product(x, weight.T, mask, dtype, backend)
    else:
        logits = _Widen.apply(x, weight, mask, dtype, backend)  # type: ignore[no-untyped-call]
    return logits if bias is None else logits + bias.to(dtype)


class _Widen(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, mask: Any, dtype: torch.dtype, backend: str
    ) -> Tensor:
        ctx.dtype, ctx.backend = x.dtype, backend
        ctx.save_for_backward(x if weight.requires_grad else None, weight, mask)
        return wide_product(x, weight.T, mask, dtype, backend)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, mask = ctx.saved_tensors
        compiling = torch.compiler.is_compiling()
        wanted = ctx.needs_input_grad if compiling else internals.wanted_gradients(ctx)
        dx = d_weight = None
        if wanted[0]:
            dx = wide_product(grad, weight, None, ctx.dtype, ctx.backend)
        if wanted[1]:
            d_weight = wide_product(x, grad, mask, weight.dtype, ctx.backend, over_tokens=True)
        return dx, d_weight, None, None, None
