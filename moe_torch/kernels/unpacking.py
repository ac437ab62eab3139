# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators
"""The loop of a product whose weights are packed, and each format's load of one tile.

The layouts are those of ``moe_torch.formats``. Values are decoded from bytes with integer
operations, which every GPU has. A tile covers ``outs``, any of the matrix's ``N`` outputs, and
``SIZE`` of its ``K`` inputs from ``start`` on.
"""

import triton
import triton.language as tl

from moe_torch.kernels.tiles import dot


@triton.jit
def multiply_packed(
    total,
    rows,
    tensors,
    expert,
    span,
    width,
    depth,
    PACKING: tl.constexpr,
    BLOCK_K: tl.constexpr,
    PRECISION: tl.constexpr,
):
    """As ``multiply``, for an expert's ``[width, depth]`` matrix.

    ``tensors`` are the values and the two scales. ``span`` is from ``column_span``; a
    transpose's columns run without a gap.

    ``PACKING`` is the format, whether the matrix is the transpose of what is stored, the outputs
    and the inputs that share a scale, and the outputs that share a global scale.
    """
    steps = tl.arange(0, BLOCK_K)
    left = rows[:, None] + steps[None, :]
    columns, wanted, first_column, _ = span
    for done in range(0, depth, BLOCK_K):
        inside = steps < depth - done
        a = tl.load(left, mask=inside[None, :], other=0.0)
        if PACKING[1]:
            outs = done + steps
            SIZE: tl.constexpr = columns.shape[0]
            b = _tile(tensors, expert, outs, inside, first_column, depth, width, SIZE, PACKING)
            b = b.to(a.dtype)
        else:
            b = _tile(tensors, expert, columns, wanted, done, width, depth, BLOCK_K, PACKING)
            b = tl.trans(b.to(a.dtype))
        total = dot(a, b, total, PRECISION)
        left += BLOCK_K
    return total


@triton.jit
def _tile(tensors, expert, outs, wanted, start, N, K, SIZE: tl.constexpr, PACKING: tl.constexpr):
    """``[outs, SIZE]`` weights in fp32, with zeros outside the matrix."""
    FORMAT: tl.constexpr = PACKING[0]
    values, scale, global_scale = tensors
    outs = outs.to(tl.int64)
    if FORMAT == "int8":
        tile = _bytes(values, expert, outs, wanted, start, N, K, SIZE).to(tl.int8, bitcast=True)
    elif FORMAT == "fp8":
        tile = _e4m3(_bytes(values, expert, outs, wanted, start, N, K, SIZE))
    elif FORMAT == "int4":
        tile = _int4(values, expert, outs, wanted, start, N, K, SIZE)
    else:
        tile = _e2m1(values, expert, outs, wanted, start, N, K, SIZE)

    # A run of inputs has one scale, which is loaded once.
    ROWS: tl.constexpr = PACKING[2]
    COLUMNS: tl.constexpr = PACKING[3]
    RUN: tl.constexpr = min(COLUMNS & -COLUMNS, SIZE)
    ins = start + RUN * tl.arange(0, SIZE // RUN)
    mask = wanted[:, None] & (ins < K)[None, :]
    across = K // COLUMNS
    if FORMAT == "int4":
        offsets = (expert * across + ins // COLUMNS)[None, :] * N + outs[:, None]
    else:
        offsets = (expert * (N // ROWS) + outs // ROWS)[:, None] * across + (ins // COLUMNS)[
            None, :
        ]
    factors = tl.load(scale + offsets, mask=mask, other=0)
    if FORMAT == "mxfp4":
        factors = tl.maximum(factors.to(tl.int32) << 23, 1 << 22).to(tl.float32, bitcast=True)
    elif FORMAT == "nvfp4":
        BAND: tl.constexpr = PACKING[4]
        whole = tl.load(global_scale + expert * (N // BAND) + outs // BAND, mask=wanted, other=1.0)
        factors = tl.div_rn(_e4m3(factors), tl.broadcast_to(whole[:, None], factors.shape))
    runs = tl.reshape(tile.to(tl.float32), (outs.shape[0], SIZE // RUN, RUN))
    return tl.reshape(runs * factors.to(tl.float32)[:, :, None], (outs.shape[0], SIZE))


@triton.jit
def _bytes(values, expert, outs, wanted, start, N, length, SIZE: tl.constexpr):
    """Of rows that have ``length`` bytes."""
    places = start + tl.arange(0, SIZE)
    pointers = values + (expert * N + outs)[:, None] * length + places[None, :]
    return tl.load(pointers, mask=wanted[:, None] & (places < length)[None, :], other=0)


@triton.jit
def _e4m3(codes):
    """The bits move to their places in an fp16, whose exponent's bias is 8 more."""
    bits = codes.to(tl.uint16)
    bits = (bits & 0x80) << 8 | (bits & 0x7F) << 7
    return bits.to(tl.float16, bitcast=True).to(tl.float32) * 256.0


@triton.jit
def _e2m1(values, expert, outs, wanted, start, N, K, SIZE: tl.constexpr):
    """Likewise, with a bias that is 14 more."""
    first, length = tl.multiple_of(start // 2, SIZE // 2), tl.multiple_of(K // 2, 8)
    bits = _bytes(values, expert, outs, wanted, first, N, length, SIZE // 2).to(tl.uint16)
    low, high = (bits & 8) << 12 | (bits & 7) << 9, (bits & 0x80) << 8 | (bits & 0x70) << 5
    return tl.interleave(low, high).to(tl.float16, bitcast=True).to(tl.float32) * 16384.0


@triton.jit
def _int4(values, expert, outs, wanted, start, N, K, SIZE: tl.constexpr):
    """Two outputs load the same byte, and each takes its nibble."""
    ins = start + tl.arange(0, SIZE)
    places = (expert * (N // 64) + outs // 64) * K * 32 + outs % 32
    places = tl.max_contiguous(tl.multiple_of(places, 16), 16)
    mask = wanted[:, None] & (ins < K)[None, :]
    data = tl.load(values + places[:, None] + ins[None, :] * 32, mask=mask, other=0)
    return (data >> (outs // 32 % 2 * 4).to(tl.uint8)[:, None] & 15).to(tl.int8) - 8
