# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators
"""Packed weights of any scheme, decoded one at a time in fp32: in a product's loop, or to scratch.

The layouts are those of ``moe_torch.formats``. Values are decoded from bytes with integer
operations, which every GPU has. A tile covers ``outs``, any of the matrix's ``N`` outputs, and
``SIZE`` of its ``K`` inputs from ``start`` on.

``tensors`` are the values, the scales, and for NVFP4 the table of ``divide_scales``. ``PACKING``
holds, in this order: the format; whether the product's matrix is the transpose of what is stored;
``N`` and ``K``; the outputs and the inputs that share a scale; and the outputs that share a table.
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
    PACKING: tl.constexpr,
    BLOCK_K: tl.constexpr,
    PRECISION: tl.constexpr,
):
    """As ``multiply``. ``span`` is from ``column_span``; a transpose's columns have no gap."""
    DEPTH: tl.constexpr = PACKING[2] if PACKING[1] else PACKING[3]
    steps = tl.arange(0, BLOCK_K)
    left = rows[:, None] + steps[None, :]
    columns, wanted, first_column, _ = span
    for done in range(0, DEPTH, BLOCK_K):
        inside = steps < DEPTH - done
        a = tl.load(left, mask=inside[None, :], other=0.0)
        if PACKING[1]:
            SIZE: tl.constexpr = columns.shape[0]
            b = _tile(tensors, expert, done + steps, inside, first_column, SIZE, PACKING).to(
                a.dtype
            )
        else:
            b = tl.trans(
                _tile(tensors, expert, columns, wanted, done, BLOCK_K, PACKING).to(a.dtype)
            )
        total = dot(a, b, total, PRECISION)
        left += BLOCK_K
    return total


@triton.jit(do_not_specialize=["first"])
def unpack(
    values,
    scale,
    table,
    counts,
    dense,
    first,
    PACKING: tl.constexpr,
    OUTS: tl.constexpr,
    INS: tl.constexpr,
):
    """Fill ``dense[experts, N, K]`` with the experts from ``first`` on, but for the idle ones."""
    N: tl.constexpr = PACKING[2]
    K: tl.constexpr = PACKING[3]
    ACROSS: tl.constexpr = (K + INS - 1) // INS
    TILES: tl.constexpr = (N + OUTS - 1) // OUTS * ACROSS
    place, index = (tl.program_id(0) // TILES).to(tl.int64), tl.program_id(0) % TILES
    if tl.load(counts + first + place) > 0:
        outs, start = index // ACROSS * OUTS + tl.arange(0, OUTS), index % ACROSS * INS
        tensors = (values, scale, table)
        tile = _tile(tensors, first + place, outs, outs < N, start, INS, PACKING)
        ins = start + tl.arange(0, INS)
        mask = (outs < N)[:, None] & (ins < K)[None, :]
        tl.store(dense + (place * N + outs)[:, None] * K + ins[None, :], tile, mask=mask)


@triton.jit
def divide_scales(global_scale, table, factor):
    """Fill a row of ``table`` with what each byte of an NVFP4 scale stands for, times ``factor``.

    A look-up in that costs a product's loop a fraction of a division.
    """
    row, codes = tl.program_id(0), tl.arange(0, 256)
    whole = tl.broadcast_to(tl.load(global_scale + row), codes.shape)
    tl.store(table + row * 256 + codes, tl.div_rn(_e4m3(codes), whole) * factor)


@triton.constexpr_function
def divides(size, bound):
    """In the interpreter, a number has no remainder by a constant."""
    return bound % size == 0


@triton.jit
def within(indices, BOUND: tl.constexpr, SIZE: tl.constexpr):
    """``indices < BOUND`` for one of the aligned runs of ``SIZE`` that start below the bound."""
    return tl.full(indices.shape, True, tl.int1) if divides(SIZE, BOUND) else indices < BOUND


@triton.jit
def load_factors(tensors, expert, outs, wanted, start, SIZE: tl.constexpr, PACKING: tl.constexpr):
    """What multiplies a tile's values. It has one for each run of inputs that share it."""
    FORMAT: tl.constexpr = PACKING[0]
    N: tl.constexpr = PACKING[2]
    K: tl.constexpr = PACKING[3]
    ROWS: tl.constexpr = PACKING[4]
    COLUMNS: tl.constexpr = PACKING[5]
    RUN: tl.constexpr = SIZE if COLUMNS == K else min(COLUMNS & -COLUMNS, SIZE)
    ACROSS: tl.constexpr = K // COLUMNS
    _, scale, table = tensors
    ins = start + RUN * tl.arange(0, SIZE // RUN)
    if COLUMNS == K:
        groups = tl.zeros((1,), tl.int32)
    elif COLUMNS == RUN:  # This way the compiler sees that they follow one another.
        groups = tl.multiple_of(start // RUN, SIZE // RUN) + tl.arange(0, SIZE // RUN)
    else:
        groups = ins // COLUMNS
    if FORMAT == "int4":
        offsets = groups[None, :] * N + outs[:, None]
    else:
        offsets = (outs // ROWS * ACROSS)[:, None] + groups[None, :]
    if FORMAT == "nvfp4":  # If Triton copied these ahead too, all else would get half the buffers.
        offsets = tl.max_contiguous(offsets, [1, 1])
    mask = wanted[:, None] & within(ins, K, SIZE)[None, :]
    factors = tl.load(scale + expert * (N // ROWS * ACROSS) + offsets, mask=mask, other=0)
    if FORMAT == "mxfp4":
        bits = factors.to(tl.int16) << 7
        factors = tl.maximum(bits, 1 << 6).to(tl.int16).to(tl.bfloat16, bitcast=True)
    elif FORMAT == "nvfp4":
        BAND: tl.constexpr = PACKING[6]
        tables = table + (expert * (N // BAND) + outs // BAND) * 256
        factors = tl.load(tables[:, None] + factors.to(tl.int32), mask=mask, other=0.0)
    return factors


@triton.jit
def spread(factors, SIZE: tl.constexpr):
    """One of ``load_factors`` for each of a tile's ``SIZE`` inputs."""
    OUTS: tl.constexpr = factors.shape[0]
    RUNS: tl.constexpr = factors.shape[1]
    return tl.reshape(
        tl.broadcast_to(factors[:, :, None], (OUTS, RUNS, SIZE // RUNS)), (OUTS, SIZE)
    )


@triton.jit
def _tile(tensors, expert, outs, wanted, start, SIZE: tl.constexpr, PACKING: tl.constexpr):
    """``[outs, SIZE]`` weights in fp32, with zeros outside the matrix."""
    FORMAT: tl.constexpr = PACKING[0]
    N: tl.constexpr = PACKING[2]
    K: tl.constexpr = PACKING[3]
    factors = load_factors(tensors, expert, outs, wanted, start, SIZE, PACKING)
    values, outs = tensors[0], outs.to(tl.int64)
    if FORMAT == "int8":
        tile = _bytes(values, expert, outs, wanted, start, N, K, SIZE).to(tl.int8, bitcast=True)
    elif FORMAT == "fp8":
        tile = _e4m3(_bytes(values, expert, outs, wanted, start, N, K, SIZE))
    elif FORMAT == "int4":
        tile = _int4(values, expert, outs, wanted, start, N, K, SIZE)
    else:
        tile = _e2m1(values, expert, outs, wanted, start, N, K, SIZE)
    return tile.to(tl.float32) * spread(factors.to(tl.float32), SIZE)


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
def _e2m1(
    values, expert, outs, wanted, start, N: tl.constexpr, K: tl.constexpr, SIZE: tl.constexpr
):
    """Likewise, with a bias that is 14 more."""
    first = tl.multiple_of(start // 2, SIZE // 2)
    bits = _bytes(values, expert, outs, wanted, first, N, K // 2, SIZE // 2).to(tl.uint16)
    low, high = (bits & 8) << 12 | (bits & 7) << 9, (bits & 0x80) << 8 | (bits & 0x70) << 5
    return tl.interleave(low, high).to(tl.float16, bitcast=True).to(tl.float32) * 16384.0


@triton.jit
def _int4(
    values, expert, outs, wanted, start, N: tl.constexpr, K: tl.constexpr, SIZE: tl.constexpr
):
    """Two outputs load the same byte, and each takes its nibble."""
    ins = start + tl.arange(0, SIZE)
    places = (expert * (N // 64) + outs // 64) * K * 32 + outs % 32
    places = tl.max_contiguous(tl.multiple_of(places, 16), 16)
    mask = wanted[:, None] & (ins < K)[None, :]
    data = tl.load(values + places[:, None] + ins[None, :] * 32, mask=mask, other=0)
    return (data >> (outs // 32 % 2 * 4).to(tl.uint8)[:, None] & 15).to(tl.int8) - 8
