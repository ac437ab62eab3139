# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators
"""Parts of a tile. An epilogue takes one at a time, to stay within the registers."""

import triton
import triton.language as tl

from moe_torch.kernels.fp8 import TILE, store_quantized
from moe_torch.kernels.tiles import load_tile, store_tile


@triton.jit
def _halves(tile):
    """The left and the right half of a tile's columns."""
    return tl.split(tl.permute(tl.reshape(tile, (tile.shape[0], 2, tile.shape[1] // 2)), (0, 2, 1)))


@triton.jit
def alternates(tile):
    """The even and the odd columns of a tile."""
    return tl.split(tl.reshape(tile, (tile.shape[0], tile.shape[1] // 2, 2)))


@triton.jit
def strip(tile, INDEX: tl.constexpr, STRIP: tl.constexpr):
    """Columns ``INDEX * STRIP`` onwards of a tile, by halving it until ``STRIP`` are left."""
    HALF: tl.constexpr = tile.shape[1] // STRIP // 2
    if HALF == 0:
        part = tile
    elif HALF > INDEX:
        part = strip(_halves(tile)[0], INDEX, STRIP)
    else:
        part = strip(_halves(tile)[1], INDEX - HALF, STRIP)
    return part


@triton.jit
def band(tile, INDEX: tl.constexpr, BAND: tl.constexpr):
    """Rows ``INDEX * BAND`` onwards of a tile, likewise."""
    return tl.trans(strip(tl.trans(tile), INDEX, BAND))


@triton.jit
def load_strip(
    h,
    first,
    stop,
    start,
    width,
    M: tl.constexpr,
    N: tl.constexpr,
    GATED: tl.constexpr,
    INTERLEAVED: tl.constexpr,
):
    """The gate and up columns of ``h`` from unit ``start`` on; without a gate, the same twice."""
    if INTERLEAVED:
        gate, up = alternates(load_tile(h, 2 * width, first, stop, 2 * start, 2 * width, M, 2 * N))
    elif GATED:
        gate = load_tile(h, 2 * width, first, stop, start, width, M, N)
        up = load_tile(h + width, 2 * width, first, stop, start, width, M, N)
    else:
        gate = load_tile(h, width, first, stop, start, width, M, N)
        up = gate
    return gate, up


@triton.jit
def store_strip(
    h, first, stop, start, width, gate, up, GATED: tl.constexpr, INTERLEAVED: tl.constexpr
):
    """The reverse of ``load_strip``."""
    if INTERLEAVED:
        store_tile(h, 2 * width, first, stop, 2 * start, 2 * width, tl.interleave(gate, up))
    elif GATED:
        store_tile(h, 2 * width, first, stop, start, width, gate)
        store_tile(h, 2 * width, first, stop, width + start, 2 * width, up)
    else:
        store_tile(h, width, first, stop, start, width, gate)


@triton.jit
def store_strip_in_fp8(
    codes,
    scales,
    h,
    first,
    stop,
    start,
    width,
    gate,
    up,
    GATED: tl.constexpr,
    INTERLEAVED: tl.constexpr,
):
    """The same with ``store_quantized``, for a strip of one tile."""
    second = width + start
    if INTERLEAVED:
        gate, up = _halves(tl.interleave(gate, up))
        start, second = 2 * start, 2 * start + TILE
    columns = 2 * width if GATED else width
    store_quantized(codes, scales, h, first, stop, start, columns, gate)
    if GATED:
        store_quantized(codes, scales, h, first, stop, second, columns, up)
