"""Gathering rows and summing them back: in fp32, with no fp32 copy of half-precision rows."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from moe_core import checks
from moe_core.barrier import barrier

# Half precision is widened in up to this many bands of columns, of at least this many elements.
_BANDS, _BAND_ELEMENTS = 16, 1 << 20
_TO_A_SPARE_ROW = 32


def gather_rows(x: Tensor, source: Tensor) -> Tensor:
    """``x[source]``, where the index ``len(x)`` gives zeros. Its gradient is ``sum_rows``."""
    if _has_bands(x, source.shape[0]) and x.shape[0]:
        rows: Tensor = _Gather.apply(x, source)  # type: ignore[no-untyped-call]
        return rows
    dtype = checks.wide_dtype(x.dtype) if torch.is_grad_enabled() else x.dtype
    source, spare = _spread(source, x.shape[0])
    return _select(pad(x.to(dtype), (0, 0, 0, spare)), source).to(x.dtype)


def sum_rows(rows: Tensor, target: Tensor, count: int, factors: Tensor | None = None) -> Tensor:
    """Add ``rows * factors`` to ``count`` rows in a fixed order. The index ``count`` is dropped."""
    if not _has_bands(rows, rows.shape[0]):
        return _sum(rows, target, count, factors)
    bands = rows.chunk(min(rows.numel() // _BAND_ELEMENTS, _BANDS), 1)
    return torch.cat([_sum(band, target, count, factors) for band in bands], 1)


def _has_bands(like: Tensor, rows: int) -> bool:
    """Not when compiling, which fuses the casts."""
    narrow = like.element_size() < 4 and not torch.compiler.is_compiling()
    return narrow and rows * like.shape[1] >= 2 * _BAND_ELEMENTS


def _spread(indices: Tensor, count: int) -> tuple[Tensor, int]:
    """Share the index ``count`` among spare rows, and say how many.

    A GPU makes its repeatable additions to one row in turn, so that row would outlast the rest.
    """
    if indices.is_cpu:
        return indices, 1
    spares = count + torch.arange(indices.shape[0], device=indices.device) // _TO_A_SPARE_ROW
    return torch.where(indices == count, spares, indices), indices.shape[0] // _TO_A_SPARE_ROW + 1


def _select(x: Tensor, source: Tensor) -> Tensor:
    """Each branch has its device's repeatable gradient."""
    return barrier(x).index_select(0, source) if x.is_cpu else x[source]


def _sum(rows: Tensor, target: Tensor, count: int, factors: Tensor | None) -> Tensor:
    wide = rows.to(checks.wide_dtype(rows.dtype)) if factors is None else rows * factors
    # Each branch is its device's repeatable sum.
    target, spare = _spread(target, count)
    total = wide.new_zeros(count + spare, rows.shape[1])
    if rows.is_cpu:
        total = barrier(total.scatter_add_(0, target[:, None].expand_as(wide), wide))
    else:
        total = total.index_put((target,), wide, accumulate=True)
    return total[:count].to(rows.dtype)


class _Gather(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(x: Tensor, source: Tensor) -> Tensor:
        rows = _select(x, source.clamp(max=x.shape[0] - 1))
        return rows.masked_fill_((source == x.shape[0])[:, None], 0)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, Tensor], output: Tensor) -> None:
        ctx.count = inputs[0].shape[0]
        ctx.save_for_backward(inputs[1])
        ctx.save_for_forward(inputs[1])

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return sum_rows(grad, ctx.saved_tensors[0], ctx.count), None

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor) -> Tensor:
        return gather_rows(tangents[0], ctx.saved_tensors[0])
