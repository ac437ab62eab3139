# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators
"""The loop of a 16-bit product whose packed weights are decoded two at a time.

The weights are the left operand, which tensor cores take from registers. A register holds two
neighbouring terms of the sum, so integer operations on 32 bits decode both. Each weight is rounded
as in ``unpacking.py``: its exact value times its scale, once.

Between the loads and the product there are only views, constants and elementwise operations. With
anything else there, such as a range, Triton passes the decoded tile through shared memory.
"""

import triton
import triton.language as tl

from moe_torch.kernels.strips import alternates
from moe_torch.kernels.unpacking import divides, load_factors, spread, within

# In bf16 the table of NVFP4's scales makes up for ``_widened``, but for ``_unit``.
NVFP4_FACTOR = 2.0**100


@triton.jit
def arranged(tile, PACKING: tl.constexpr):
    """A tile's columns, which are its first dimension, in the order of the tensor cores' rows.

    A thread holds rows that are 8 apart. Where one load has two columns, they become such rows.
    """
    APART: tl.constexpr = _apart(PACKING)
    if APART == 1:
        tile = _exchanged(tile, 8, 2, 1)
    elif APART == 32:
        tile = _exchanged(tile, 2, 4, 8)
    return tile


@triton.jit
def in_order(tile, PACKING: tl.constexpr):
    """The reverse of ``arranged``."""
    APART: tl.constexpr = _apart(PACKING)
    if APART == 1:
        tile = _exchanged(tile, 2, 8, 1)
    elif APART == 32:
        tile = _exchanged(tile, 4, 2, 8)
    return tile


@triton.constexpr_function
def _apart(packing):
    """How far apart the two columns of one load are, or 0 if it has two terms of one column."""
    if packing[0] == "int4":
        return 0 if packing[1] else 32
    return 1 if packing[1] else 0


@triton.jit
def _exchanged(tile, FIRST: tl.constexpr, SECOND: tl.constexpr, RUN: tl.constexpr):
    """With each ``FIRST`` by ``SECOND`` runs of rows transposed."""
    shape: tl.constexpr = (
        tile.shape[0] // (FIRST * SECOND * RUN),
        FIRST,
        SECOND,
        RUN,
        tile.shape[1],
    )
    return tl.reshape(tl.permute(tl.reshape(tile, shape), (0, 2, 1, 3, 4)), tile.shape)


@triton.jit
def multiply_pairs(
    total, rows, tensors, expert, span, depth, PACKING: tl.constexpr, BLOCK_K: tl.constexpr
):
    """As ``multiply_packed``, for a ``total`` that is transposed and ``arranged``."""
    FORMAT: tl.constexpr = PACKING[0]
    DTYPE: tl.constexpr = rows.dtype.element_ty
    BLOCK_N: tl.constexpr = total.shape[0]
    DEPTH: tl.constexpr = PACKING[2] if PACKING[1] else PACKING[3]
    BITS: tl.constexpr = 8 if FORMAT == "int8" or FORMAT == "fp8" else 4
    UNIT: tl.constexpr = _unit(FORMAT, tl.bfloat16 == DTYPE)
    # These formats' scales need fp32, and in bf16 it costs less to decode straight into that.
    WIDE: tl.constexpr = tl.bfloat16 == DTYPE and (FORMAT == "fp8" or FORMAT == "nvfp4")
    steps = tl.arange(0, BLOCK_K)
    right = rows[:, None] + steps[None, :]
    values = tensors[0] + expert * (PACKING[2] * PACKING[3] * BITS // 8)
    if BITS == 8:
        values = values.to(tl.pointer_type(tl.uint16))
    elif WIDE:  # The sign that a load extends is then already in its place.
        values = values.to(tl.pointer_type(tl.int8))
    if not PACKING[1] and divides(
        BLOCK_N, PACKING[2]
    ):  # Then no load needs a mask for its columns.
        span = span[0], tl.full((BLOCK_N,), True, tl.int1), span[2], span[3]
    total *= UNIT
    tl.assume(depth > 0)  # If the loop might not run, ptxas would wait for each of its products.
    for done in range(0, depth, BLOCK_K):
        inside = within(done + steps, DEPTH, BLOCK_K)
        x = tl.load(right + done, mask=inside[None, :], other=0.0)
        if PACKING[1]:
            codes = _transposed(values, span[2], done, PACKING, BITS, WIDE, BLOCK_N, BLOCK_K)
            # A step's outputs can lie in one block, and then share its scales.
            outs = done + tl.arange(0, 1 if divides(BLOCK_K, PACKING[4]) else BLOCK_K)
            wanted = within(outs, DEPTH, BLOCK_K)
            factors = load_factors(tensors, expert, outs, wanted, span[2], BLOCK_N, PACKING)
        else:
            codes = _as_stored(values, span, done, PACKING, BITS, WIDE, BLOCK_N, BLOCK_K)
            factors = load_factors(tensors, expert, span[0], span[1], done, BLOCK_K, PACKING)
        if WIDE and FORMAT == "fp8":
            factors = factors.to(tl.float32) * (2.0**120 * UNIT)
        scales = tl.trans(spread(factors, BLOCK_N)) if PACKING[1] else spread(factors, BLOCK_K)
        weights = _widened(codes, BITS) if WIDE else _decoded(codes, FORMAT, DTYPE)
        if weights.dtype != scales.dtype:
            weights, scales = weights.to(tl.float32), scales.to(tl.float32)
        total = tl.dot(arranged((weights * scales).to(DTYPE), PACKING), tl.trans(x), total)
    return total * (1 / UNIT)


@triton.constexpr_function
def _unit(format, is_bf16):
    """The power of two by which the loop's weights are too small. It changes no rounding."""
    if not is_bf16 or format == "mxfp4":
        return 1.0
    return 2.0**-6 if format in ("int8", "int4") else 2.0**-26


@triton.jit
def _as_stored(
    values,
    span,
    first,
    PACKING: tl.constexpr,
    BITS: tl.constexpr,
    WIDE: tl.constexpr,
    OUTS: tl.constexpr,
    INS: tl.constexpr,
):
    """The ``_terms`` of a tile of ``OUTS`` outputs by ``INS`` inputs."""
    N: tl.constexpr = PACKING[2]
    K: tl.constexpr = PACKING[3]
    outs, wanted, start, second = span
    if PACKING[0] == "int4":
        lanes, ins = tl.arange(0, OUTS // 2), first + tl.arange(0, INS)
        is_first = lanes < max(OUTS // 4, 32)
        tiles = tl.where(is_first, start // 64, second // 64 - OUTS // 128) + lanes // 32
        places = tl.max_contiguous(tl.multiple_of(tiles * (K * 32) + lanes % 32, 32), 32)
        mask = tl.max_constancy(tiles < N // 64, 32)[:, None] & within(ins, K, INS)[None, :]
        even, odd = alternates(tl.load(values + places[:, None] + ins[None, :] * 32, mask, 0))
        codes = _with_second(_terms(even, odd, WIDE), BITS, 32)
    else:
        ins = tl.multiple_of(first // 2, INS // 2) + tl.arange(0, INS // 2)
        mask = wanted[:, None] & within(ins, K // 2, INS // 2)[None, :]
        both = tl.load(values + outs[:, None] * (K // 2) + ins[None, :], mask, 0).to(tl.int32)
        codes = _terms(both, both >> BITS, WIDE)
    return codes


@triton.jit
def _transposed(
    values,
    start,
    first,
    PACKING: tl.constexpr,
    BITS: tl.constexpr,
    WIDE: tl.constexpr,
    INS: tl.constexpr,
    OUTS: tl.constexpr,
):
    """The ``_terms`` of a tile of ``INS`` inputs by ``OUTS`` outputs."""
    N: tl.constexpr = PACKING[2]
    K: tl.constexpr = PACKING[3]
    if PACKING[0] == "int4":
        ins, lanes = start + tl.arange(0, INS), tl.arange(0, OUTS // 4)
        tiles = first // 64 + lanes // 16
        places = tl.max_contiguous(tl.multiple_of(tiles * (K * 16) + lanes % 16, 16), 16)
        wanted = tl.max_constancy(within(tiles, N // 64, OUTS // 64), 16)
        shorts = values.to(tl.pointer_type(tl.uint16)) + places[:, None] + ins[None, :] * 16
        both = tl.load(shorts, wanted[:, None] & within(ins, K, INS)[None, :], 0)
        codes = tl.trans(_with_second(_terms(both, both >> 8, WIDE), BITS, 16))
    else:
        ins = tl.multiple_of(start // 2, INS // 2) + tl.arange(0, INS // 2)
        outs = first + tl.arange(0, OUTS)
        mask = within(ins, K // 2, INS // 2)[:, None] & within(outs, N, OUTS)[None, :]
        even, odd = alternates(tl.load(values + ins[:, None] + outs[None, :] * (K // 2), mask, 0))
        codes = _with_second(_terms(even, odd, WIDE), BITS, 1)
    return codes


@triton.jit
def _terms(even, odd, WIDE: tl.constexpr):
    """Two terms' codes in the low bits of the halves of a word; if ``WIDE``, of a word each."""
    even, odd = even.to(tl.int32), odd.to(tl.int32)
    return tl.interleave(even, odd) if WIDE else even | odd << 16


@triton.jit
def _with_second(words, BITS: tl.constexpr, RUN: tl.constexpr):
    """Twice the rows: after each ``RUN`` of them, the same with their second codes."""
    runs = tl.reshape(words, (words.shape[0] // RUN, RUN, words.shape[1]))
    both = tl.permute(tl.join(runs, runs >> BITS), (0, 3, 1, 2))
    return tl.reshape(both, (2 * words.shape[0], words.shape[1]))


@triton.jit
def _widened(codes, BITS: tl.constexpr):
    """Each code's bits at their places in fp32: 2 ** -120 of an e4m3, or 2 ** -126 of an e2m1."""
    bits = codes << 32 - BITS >> (4 if BITS == 8 else 6)
    return (bits & (0x87F00000 if BITS == 8 else 0x81C00000) - 2**32).to(tl.float32, bitcast=True)


@triton.jit
def _decoded(words, FORMAT: tl.constexpr, DTYPE: tl.constexpr):
    """The exact values of both halves' codes, times ``_unit``.

    In bf16 an integer's bits are read as they are, which is a tiny multiple of it, and in fp16 they
    go behind a power of two. A small float's bits move to their places, and a power of two makes
    up for the larger bias of the exponent.
    """
    pairs = words.to(tl.uint32, bitcast=True)
    if FORMAT == "int8" or FORMAT == "int4":
        HALF: tl.constexpr = 128 if FORMAT == "int8" else 8
        codes = pairs & 0x00FF00FF ^ 0x00800080 if FORMAT == "int8" else pairs & 0x000F000F
        if tl.bfloat16 == DTYPE:
            values = _floats(codes, DTYPE) * 2.0**127 - HALF / 64
        else:
            values = _floats(codes | 0x64006400, DTYPE) - (1024.0 + HALF)
    elif FORMAT == "fp8":  # In bf16 it is widened.
        values = _floats((pairs & 0x00800080) << 8 | (pairs & 0x007F007F) << 7, DTYPE) * 256.0
    elif tl.bfloat16 == DTYPE:
        values = _floats((pairs & 0x000F000F) * 0x1040 & 0x81C081C0, DTYPE) * 2.0**126
    else:
        codes = pairs & 0x000F000F
        values = _floats((codes << 12 | codes << 9) & 0x8E008E00, DTYPE) * 16384.0
    return values


@triton.jit
def _floats(words, DTYPE: tl.constexpr):
    """The two halves of each word, as the bits of two numbers."""
    halves = tl.interleave(words.to(tl.uint16), (words >> 16).to(tl.uint16))
    return halves.to(DTYPE, bitcast=True)
