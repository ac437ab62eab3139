# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators
"""One tile of an expert's product, whichever form its operands have."""

import triton
import triton.language as tl

from moe_torch.kernels.fp8 import TILE, multiply_fp8
from moe_torch.kernels.pairs import arranged, in_order, multiply_pairs
from moe_torch.kernels.tiles import dot, multiply, row_pointers
from moe_torch.kernels.unpacking import multiply_packed


@triton.jit
def column_span(tile, width, HALVES: tl.constexpr, BLOCK_N: tl.constexpr):
    """A tile's columns, their mask, and the first column of each of its halves.

    With ``HALVES`` these hold the same units of gate and up, each of which has ``width``.
    """
    HALF: tl.constexpr = BLOCK_N // 2
    lanes = tl.arange(0, BLOCK_N)
    if HALVES:
        start, second = tile * HALF, tile * HALF + width
        wanted = start + lanes % HALF < width
        columns = start + lanes % HALF + lanes // HALF * width
    else:
        start, second = tile * BLOCK_N, tile * BLOCK_N + HALF
        columns = start + lanes
        wanted = columns < width
    return columns, wanted, start, second


@triton.jit
def tile_product(
    source,
    source_scale,
    tokens,
    weight,
    weight_scale,
    global_scale,
    low,
    lora_b,
    source_stride,
    expert_stride,
    width_stride,
    depth_stride,
    width,
    depth,
    place,
    span,
    first_expert,
    PACKING: tl.constexpr,
    PAIRS: tl.constexpr,
    RANK: tl.constexpr,
    PRECISION: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_K: tl.constexpr,
):
    """``source[tokens[rows]] @ weight[expert, columns].T`` in fp32; ``tokens`` may be None.

    ``place`` is from ``take_tile``, and ``span`` from ``column_span``. An adapter adds
    ``low[rows] @ lora_b[expert, columns].T``, both dense. The weight's strides are unused if it is
    a descriptor, packed (given ``PACKING``), or in FP8 like the source (given ``source_scale``).
    With ``PAIRS`` a packed one is the left operand. A dense one starts at any ``first_expert``.
    """
    expert, stop, rows = place[0].to(tl.int64), place[2], place[1] + tl.arange(0, BLOCK_M)
    columns, wanted = span[0], span[1]
    BLOCK_N: tl.constexpr = columns.shape[0]
    total = tl.zeros((BLOCK_N, BLOCK_M) if PAIRS else (BLOCK_M, BLOCK_N), tl.float32)
    if low is not None and PAIRS:
        outs = tl.reshape(arranged(tl.where(wanted, columns, 0)[:, None], PACKING), (BLOCK_N,))
        lows = row_pointers(low, RANK, None, rows, stop)
        total = multiply(
            total,
            lora_b + (expert * width + outs) * RANK,
            lows,
            rows < stop,
            RANK,
            1,
            16,
            PRECISION,
        )
    elif low is not None:
        right = lora_b + (expert * width + columns) * RANK
        lows = row_pointers(low, RANK, None, rows, stop)
        total = multiply(total, lows, right, wanted, RANK, 1, 16, PRECISION)
    left = row_pointers(source, source_stride, tokens, rows, stop)
    if source_scale is not None:
        scales = row_pointers(source_scale, depth // TILE, tokens, rows, stop)
        total = multiply_fp8(total, left, scales, weight, weight_scale, expert, span, width, depth)
    elif PAIRS:
        packed = (weight, weight_scale, global_scale)
        total = multiply_pairs(total, left, packed, expert, span, depth, PACKING, BLOCK_K)
        total = tl.trans(in_order(total, PACKING))
    elif PACKING is not None:
        packed = (weight, weight_scale, global_scale)
        total = multiply_packed(total, left, packed, expert, span, PACKING, BLOCK_K, PRECISION)
    elif isinstance(weight, tl.tensor_descriptor):
        total = _multiply_described(total, left, weight, place[0], span[2], depth, BLOCK_K)
    else:
        held = expert if first_expert is None else expert - first_expert
        right = weight + held * expert_stride + columns.to(tl.int64) * width_stride
        total = multiply(total, left, right, wanted, depth, depth_stride, BLOCK_K, PRECISION)
    return total


@triton.jit
def _multiply_described(total, rows, weight, expert, start, depth, BLOCK_K: tl.constexpr):
    """As ``multiply``, for ``weight[E, halves, outputs, inputs]`` or ``[E, inputs, outputs]``."""
    BLOCK_N: tl.constexpr = total.shape[1]
    steps = tl.arange(0, BLOCK_K)
    left = rows[:, None] + steps[None, :]
    for done in range(0, depth, BLOCK_K):
        a = tl.load(left + done, mask=(steps < depth - done)[None, :], other=0.0)
        if len(weight.block_shape) == 4:
            b = tl.trans(tl.reshape(weight.load([expert, 0, start, done]), (BLOCK_N, BLOCK_K)))
        else:
            b = tl.reshape(weight.load([expert, done, start]), (BLOCK_K, BLOCK_N))
        total = dot(a, b, total, "ieee")
    return total
