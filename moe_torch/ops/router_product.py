"""The router's products as one operator, which Triton runs on tensor cores."""

from typing import Any

import torch
from torch import Tensor
from torch.utils.flop_counter import register_flop_formula

from moe_core import checks
from moe_torch import internals
from moe_torch.ops.padding import finite_padding
from moe_torch.ops.selection import router_kernels, wants_triton
from moe_torch.ops.tensors import no_autocast


def wide_product(
    rows: Tensor,
    right: Tensor,
    mask: Tensor | None,
    dtype: torch.dtype,
    backend: str,
    over_tokens: bool = False,
) -> Tensor:
    """``rows[..., K] @ right[K, N]``, or ``right[..., N].T @ rows`` ``over_tokens``.

    The rows' padding is made finite, and the product is in at least fp32, rounded to ``dtype``.
    """
    # The kernel has no derivative.
    if torch.is_grad_enabled() or not wants_triton(backend, rows.device):
        return _in_torch(rows, right, mask, dtype, over_tokens)
    mask = None if mask is None else checks.checked_mask(mask, "x", rows)
    if internals.is_plain(rows, right, mask):
        return _multiply(rows, right, mask, dtype, backend, over_tokens)
    if internals.in_forward_mode() or checks.in_transform(rows) or checks.in_transform(right):
        return _in_torch(rows, right, mask, dtype, over_tokens)
    result: Tensor = _product(rows, right, mask, dtype, backend, over_tokens)
    return result


def _in_torch(
    rows: Tensor, right: Tensor, mask: Tensor | None, dtype: torch.dtype, over_tokens: bool
) -> Tensor:
    wide = torch.promote_types(torch.promote_types(rows.dtype, right.dtype), torch.float32)
    rows, right = (rows if mask is None else finite_padding(rows, mask)).to(wide), right.to(wide)
    left, right = (_flat(right).T, _flat(rows)) if over_tokens else (rows, right)
    # A compiled backward can run under an autocast that its trace did not see.
    if torch.compiler.is_compiling() or (
        not rows.is_meta and torch.is_autocast_enabled(rows.device.type)
    ):
        with no_autocast(rows):
            product = left @ right
    else:
        product = left @ right
    # Compiled by torch 2.11, a Function whose result is an idle cast gets a gradient of zero.
    return product if product.dtype == dtype else product.to(dtype)


def _flat(tokens: Tensor) -> Tensor:
    return tokens.reshape(-1, tokens.shape[-1])


def _multiply(
    rows: Tensor,
    right: Tensor,
    mask: Tensor | None,
    dtype: torch.dtype,
    backend: str,
    over_tokens: bool,
) -> Tensor:
    # fp32 under autocast stays with torch, so that autocast changes no choice of experts.
    sizes = {rows.element_size(), right.element_size(), dtype.itemsize}
    kernels = router_kernels(backend, rows.device, torch.bfloat16)
    if 8 in sizes or 2 not in sizes or kernels is None:
        return _in_torch(rows, right, mask, dtype, over_tokens).contiguous()
    flat = rows.reshape(-1, rows.shape[-1])
    if over_tokens:
        return kernels.over_tokens(flat, _flat(right), mask, dtype)  # type: ignore[no-any-return]
    out: Tensor = kernels.product(flat, right, mask, dtype)
    if rows.dim() == 2:
        return out
    # A Function's result must be no view, or the caller could not change it in place.
    return internals.reshape_without_view(out, (*rows.shape[:-1], right.shape[1]))


_product = torch.library.custom_op("moe_torch::router_product", _multiply, mutates_args=())


@_product.register_fake
def _(
    rows: Tensor,
    right: Tensor,
    mask: Tensor | None,
    dtype: torch.dtype,
    backend: str,
    over_tokens: bool,
) -> Tensor:
    width = right.shape[-1]
    shape = (width, rows.shape[-1]) if over_tokens else (*rows.shape[:-1], width)
    return rows.new_empty(shape, dtype=dtype)


@register_flop_formula(torch.ops.moe_torch.router_product)
def _(rows: torch.Size, right: torch.Size, *_: Any, **__: Any) -> int:
    return 2 * rows.numel() * right[-1]
