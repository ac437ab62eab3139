"""Launches of the kernels that round to FP8."""

import functools

import torch
from torch import Tensor

from moe_torch.formats import fp8_training
from moe_torch.formats.elements import E4M3
from moe_torch.formats.fp8_training import TILE
from moe_torch.kernels import fp8 as kernels
from moe_torch.ops.triton_backend import launch
from moe_torch.ops.triton_backend.rows import Quantized, Rows
from moe_torch.ops.triton_backend.settings import ceil_div

_ROWS = 32


def empty(like: Tensor, height: int, width: int) -> Quantized:
    scale = like.new_empty(height, width // TILE, dtype=torch.float32)
    return Quantized(like.new_empty(height, width, dtype=E4M3), scale)


def quantize_rows(rows: Rows, *, small: bool, wide: bool) -> Rows:
    """The rows with ``fp8`` if ``small``, for FP8 products, and rounded if ``wide``, for others."""
    if launch.INTERPRETED and not _interprets_fp8():
        raise ValueError(
            "Triton's interpreter (TRITON_INTERPRET=1) rounds wrongly to FP8; use backend='torch'"
        )
    return _quantize_rows(rows, small, wide)


@functools.cache
def _interprets_fp8() -> bool:
    values = torch.logspace(-4, 2.6, 8 * TILE, dtype=torch.float32, device="cpu").view(TILE, 8).T
    got = _quantize_rows(Rows(values.contiguous()), False, True).matrix
    return torch.equal(got, fp8_training.rounded(values))


def _quantize_rows(rows: Rows, small: bool, wide: bool) -> Rows:
    matrix = rows.matrix
    height, width = matrix.shape
    fp8 = empty(matrix, height, width) if small else None
    rounded = matrix.new_empty(height, width) if wide else None
    programs = ceil_div(height, _ROWS) * (width // TILE) * (small or wide)
    arguments = (matrix, *(fp8 or (None, None)), rounded, height, width, matrix.stride(0))
    launch.run(kernels.quantize_rows, programs, *arguments, BLOCK_M=_ROWS)
    return Rows(shape_only(matrix, height, width) if rounded is None else rounded, rows.tokens, fp8)


def shape_only(like: Tensor, height: int, width: int) -> Tensor:
    """The ``matrix`` of rows that only FP8 products read."""
    return like.new_empty(()).expand(height, width)


def quantize_weights(weight: Tensor, counts: Tensor) -> Quantized:
    """Round the weights of the experts that have rows."""
    num_experts, width, depth = weight.shape
    scale = weight.new_empty(num_experts, width // TILE, depth // TILE, dtype=torch.float32)
    out = Quantized(weight.new_empty(weight.shape, dtype=E4M3), scale)
    arguments = (weight, counts, *out, width, depth, *weight.stride())
    launch.run(kernels.quantize_weights, scale.numel(), *arguments, num_warps=8)
    return out
