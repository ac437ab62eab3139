"""``grouped_linear``: one matrix for each run of rows, differentiable any number of times."""

from typing import Any

import torch
from torch import Tensor

from moe_core import checks
from moe_torch import internals
from moe_torch.ops.backend import BACKENDS
from moe_torch.ops.graphs import define, needs_host
from moe_torch.ops.selection import select_backend
from moe_torch.ops.tensors import check_operands, check_stack, compute_dtype


def grouped_linear(
    rows: Tensor,
    weight: Tensor,
    counts: Tensor,
    bias: Tensor | None = None,
    *,
    backend: str = "auto",
) -> Tensor:
    """Apply expert ``e``'s linear map to the next ``counts[e]`` rows.

    Rows past the last group give zeros. Follows autocast.

    Args:
        rows: ``[rows, in_features]``, in expert order, as from ``moe_core.permute``.
        weight: ``[experts, out_features, in_features]``, with any strides.
        counts: ``[experts]``, on the device of ``rows``.
        bias: ``[experts, out_features]``.
        backend: ``"torch"``, ``"triton"``, or ``"auto"`` for Triton on a GPU that it supports.

    Example:
        >>> weight = torch.tensor([[[2.0]], [[3.0]]])
        >>> grouped_linear(torch.ones(4, 1), weight, torch.tensor([1, 2])).flatten()
        tensor([2., 3., 3., 0.])
    """
    checks.check_option("backend", backend, BACKENDS)
    check_stack("weight", weight, "[experts, out_features, in_features]")
    check_operands("rows", rows, weight=weight, bias=bias)
    checks.check_shape("rows", rows, (rows.shape[0], weight.shape[2]), "[rows, in_features]")
    if bias is not None:
        checks.check_shape("bias", bias, weight.shape[:2], "[experts, out_features]")
    checks.check_integer("counts", counts)
    checks.check_shape("counts", counts, weight.shape[:1], "one count for each expert of weight")
    checks.check_device("counts", counts, "rows", rows)
    checks.check_counts("counts", counts)
    if checks.is_readable(counts) and (total := int(counts.sum())) > rows.shape[0]:
        raise ValueError(f"counts sums to {total}, but rows has only {rows.shape[0]} rows")

    dtype = compute_dtype(rows)
    bias = None if bias is None else bias.to(dtype)
    return _product(rows.to(dtype), weight.to(dtype), counts.long(), bias, backend)


def _product(
    rows: Tensor, weight: Tensor, counts: Tensor, bias: Tensor | None, backend: str
) -> Tensor:
    operator = _PRODUCT[needs_host(backend, rows)]
    function: Any = _ProductWithTangent.apply if internals.in_forward_mode() else operator
    out: Tensor = function(rows, weight, counts, bias, backend)
    return out


def _outer(left: Tensor, right: Tensor, counts: Tensor, backend: str) -> Tensor:
    operator = _OUTER[needs_host(backend, left)]
    function: Any = _OuterWithTangent.apply if internals.in_forward_mode() else operator
    out: Tensor = function(left, right, counts, backend)
    return out


def _run_product(
    rows: Tensor, weight: Tensor, counts: Tensor, bias: Tensor | None, backend: str
) -> Tensor:
    return select_backend(backend, rows.device, rows.dtype).grouped_product(
        rows, weight, counts, bias
    )


def _run_outer(left: Tensor, right: Tensor, counts: Tensor, backend: str) -> Tensor:
    return select_backend(backend, left.device, left.dtype).grouped_outer(left, right, counts)


def _fake_product(
    rows: Tensor, weight: Tensor, counts: Tensor, bias: Tensor | None, backend: str
) -> Tensor:
    return rows.new_empty(rows.shape[0], weight.shape[1])


def _fake_outer(left: Tensor, right: Tensor, counts: Tensor, backend: str) -> Tensor:
    return left.new_empty(counts.shape[0], left.shape[1], right.shape[1])


def _save_factors(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    """Both operations are bilinear: each factor is saved only for the other's gradient."""
    first, second, counts = inputs[:3]
    ctx.backend = inputs[-1]
    ctx.transposed = second.stride(-1) != 1
    ctx.save_for_backward(
        first if second.requires_grad else None, second if first.requires_grad else None, counts
    )


def _product_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    rows, weight, counts = ctx.saved_tensors
    wants_rows, wants_weight, _, wants_bias, _ = internals.wanted_gradients(ctx)
    d_rows = d_weight = d_bias = None
    if wants_rows:
        d_rows = _product(grad, weight.mT, counts, None, ctx.backend)
    if wants_weight and ctx.transposed:  # In the weight's layout, which saves a copy.
        d_weight = _outer(rows, grad, counts, ctx.backend).mT
    elif wants_weight:
        d_weight = _outer(grad, rows, counts, ctx.backend)
    if wants_bias:
        d_bias = _outer(grad, grad.new_ones(grad.shape[0], 1), counts, ctx.backend).squeeze(2)
    return d_rows, d_weight, None, d_bias, None


def _outer_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    left, right, counts = ctx.saved_tensors
    wants_left, wants_right, *_ = internals.wanted_gradients(ctx)
    d_left = _product(right, grad, counts, None, ctx.backend) if wants_left else None
    d_right = _product(left, grad.mT, counts, None, ctx.backend) if wants_right else None
    return d_left, d_right, None, None


class _WithTangent(torch.autograd.Function):
    """An operator cannot register a forward-mode rule, so a Function around it has that."""

    generate_vmap_rule = True

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.backend, ctx.transposed = inputs[-1], False
        ctx.save_for_backward(*inputs[:3])
        ctx.save_for_forward(*inputs[:3])


class _ProductWithTangent(_WithTangent):
    backward = staticmethod(_product_backward)

    @staticmethod
    def forward(*inputs: Any) -> Any:
        return _PRODUCT[False](*inputs)

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Tensor:
        (rows, weight, counts), (d_rows, d_weight, _, d_bias, _) = ctx.saved_tensors, tangents
        along_rows = _product(d_rows, weight, counts, d_bias, ctx.backend)
        return along_rows + _product(rows, d_weight, counts, None, ctx.backend)


class _OuterWithTangent(_WithTangent):
    backward = staticmethod(_outer_backward)

    @staticmethod
    def forward(*inputs: Any) -> Any:
        return _OUTER[False](*inputs)

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Tensor:
        (left, right, counts), (d_left, d_right, _, _) = ctx.saved_tensors, tangents
        along_left = _outer(d_left, right, counts, ctx.backend)
        return along_left + _outer(left, d_right, counts, ctx.backend)


def _product_flops(rows: Tensor, weight: Tensor, *_: Any, **__: Any) -> int:
    return 2 * rows.numel() * weight.shape[1]


def _outer_flops(left: Tensor, right: Tensor, *_: Any, **__: Any) -> int:
    return 2 * left.numel() * right.shape[1]


_PRODUCT = define("grouped_product", _run_product, _fake_product, _product_flops)
_OUTER = define("grouped_outer", _run_outer, _fake_outer, _outer_flops)
for _with_host in (False, True):
    _PRODUCT[_with_host].register_autograd(_product_backward, setup_context=_save_factors)
    _OUTER[_with_host].register_autograd(_outer_backward, setup_context=_save_factors)
