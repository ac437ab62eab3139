# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators
"""FP8 training: the rounding of ``moe_torch.formats.fp8_training``, and the product's loop.

Values are dense e4m3 with the summed dimension last, as the tensor cores need. Scales are fp32.
"""

import triton
import triton.language as tl

from moe_torch.kernels.tiles import row_pointers

TILE = tl.constexpr(128)


@triton.jit
def _size(values):
    """Magnitudes as integers, whose maximum keeps a NaN."""
    return values.to(tl.int32, bitcast=True) & 0x7FFFFFFF


@triton.jit
def _scale(top):
    """The scale for a largest ``_size``, and its inverse."""
    exponent = tl.maximum(((top + 0x1FFFFF) >> 23) - 8, 27)
    scale = (exponent << 23).to(tl.float32, bitcast=True)
    inverse = ((254 - exponent) << 23).to(tl.float32, bitcast=True)
    return tl.where(top < 0x7F800000, scale, float("nan")), inverse


@triton.jit
def quantize(values):
    """``[rows, TILE]`` values in e4m3, each row's scale, and what the two stand for."""
    values = values.to(tl.float32)
    scale, inverse = _scale(tl.max(_size(values), 1))
    codes = (values * inverse[:, None]).to(tl.float8e4nv)
    return codes, scale, codes.to(tl.float32) * scale[:, None]


@triton.jit
def store_quantized(codes, scales, rounded, first, stop, start, width, values):
    """Write a ``[rows, TILE]`` part of dense matrices; ``codes`` or ``rounded`` may be None."""
    rows = first + tl.arange(0, values.shape[0])
    inside, rows = rows < stop, rows.to(tl.int64)
    cells = rows[:, None] * width + (start + tl.arange(0, TILE))[None, :]
    small, scale, wide = quantize(values)
    if codes is not None:
        tl.store(codes + cells, small, mask=inside[:, None])
        tl.store(scales + rows * (width // TILE) + start // TILE, scale, mask=inside)
    if rounded is not None:
        tl.store(rounded + cells, wide, mask=inside[:, None])


@triton.jit(do_not_specialize=["num_rows"])
def quantize_rows(source, codes, scales, rounded, num_rows, width, stride, BLOCK_M: tl.constexpr):
    across = width // TILE
    first, start = tl.program_id(0) // across * BLOCK_M, tl.program_id(0) % across * TILE
    rows = row_pointers(source, stride, None, first + tl.arange(0, BLOCK_M), num_rows)
    values = tl.load(rows[:, None] + (start + tl.arange(0, TILE))[None, :])
    store_quantized(codes, scales, rounded, first, num_rows, start, width, values)


@triton.jit
def quantize_weights(
    weight, counts, codes, scales, width, depth, expert_stride, width_stride, depth_stride
):
    """A program takes one block. An idle expert's are left unwritten."""
    down, across, block = width // TILE, depth // TILE, tl.program_id(0)
    expert = (block // (down * across)).to(tl.int64)
    if tl.load(counts + expert) <= 0:
        return
    outs = (block // across % down * TILE + tl.arange(0, TILE)).to(tl.int64)[:, None]
    ins = (block % across * TILE + tl.arange(0, TILE)).to(tl.int64)[None, :]
    values = tl.load(weight + expert * expert_stride + outs * width_stride + ins * depth_stride)
    values = values.to(tl.float32)
    scale, inverse = _scale(tl.max(_size(values)))
    tl.store(codes + (expert * width + outs) * depth + ins, (values * inverse).to(tl.float8e4nv))
    tl.store(scales + block, scale)


@triton.jit
def multiply_fp8(total, rows, row_scales, weight, scales, expert, span, width, depth):
    """As ``multiply``. Each tile's sum leaves the tensor cores, whose own keeps too few bits."""
    columns, _, start, second = span
    steps, tiles = tl.arange(0, TILE), depth // TILE
    left = rows[:, None] + steps[None, :]
    right = weight + ((expert * width + columns) * depth)[None, :] + steps[:, None]
    # Each half of the columns lies within one block.
    in_first = tl.arange(0, columns.shape[0]) < columns.shape[0] // 2
    first_scales = scales + (expert * width + start) // TILE * tiles
    second_scales = scales + (expert * width + second) // TILE * tiles
    for i in range(tiles):
        of_columns = tl.where(in_first, tl.load(first_scales + i), tl.load(second_scales + i))
        factors = tl.load(row_scales + i)[:, None] * of_columns[None, :]
        total += tl.dot(tl.load(left), tl.load(right)) * factors
        left += TILE
        right += TILE
    return total
