# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators
"""Grouped products whose rows are split among the experts, with their epilogues.

Each starts with the arguments of ``tile_product``, and those of ``find_work``. With ``DESCRIBED``,
the weight and the wide results are tensor descriptors. ``tail`` is a result as a pointer, if its
rows past the last expert's are to be zeroed.

A program that is not persistent has a loop of one turn, which the compiler then removes.
"""

import triton
import triton.language as tl

from moe_torch.kernels.activations import activate, dropout_factors
from moe_torch.kernels.fp8 import quantize
from moe_torch.kernels.products import column_span, tile_product
from moe_torch.kernels.scheduling import find_work, take_tile, zero_rows
from moe_torch.kernels.strips import (
    alternates,
    band,
    load_strip,
    store_strip,
    store_strip_in_fp8,
    strip,
)
from moe_torch.kernels.tiles import store_tile


@triton.jit(do_not_specialize=["num_rows", "num_experts", "first_expert"])
def product(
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
    counts,
    table,
    num_rows,
    num_experts,
    first_expert,
    bias,
    out,
    tail,
    out_stride,
    factor,
    PACKING: tl.constexpr,
    PAIRS: tl.constexpr,
    GROUP: tl.constexpr,
    RANK: tl.constexpr,
    EXPERTS: tl.constexpr,
    PRECISION: tl.constexpr,
    PERSISTENT: tl.constexpr,
    DESCRIBED: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
):
    """``out[r] = factor * (weight[e] @ source[tokens[r]] + bias[e])``.

    ``factor`` and ``bias`` may be None.
    """
    # A descriptor's stores pass through shared memory, of which the buffers leave little.
    STRIP: tl.constexpr = min(BLOCK_N, 64) if DESCRIBED else BLOCK_N
    across = tl.cdiv(width, BLOCK_N)
    turns, filled, found = find_work(
        counts,
        table,
        num_experts,
        num_rows,
        across,
        first_expert,
        GROUP,
        PERSISTENT,
        EXPERTS,
        BLOCK_M,
    )
    if tail is not None:
        zero_rows(tail, out_stride, filled, num_rows, width)
    if turns == 0:
        return
    for turn in tl.range(0, turns if PERSISTENT else 1, flatten=PERSISTENT):
        place = take_tile(table, found, turn, across, PERSISTENT, BLOCK_M)
        expert, first, stop, tile = place
        span = column_span(tile, width, False, BLOCK_N)
        total = tile_product(
            source, source_scale, tokens, weight, weight_scale, global_scale, low, lora_b,
            source_stride, expert_stride, width_stride, depth_stride, width, depth,
            place, span, first_expert, PACKING, PAIRS, RANK, PRECISION, BLOCK_M, BLOCK_K,
        )  # fmt: skip
        if bias is not None:
            total += tl.load(bias + expert.to(tl.int64) * width + span[0], span[1], 0.0)[None, :]
        if factor is not None:
            total *= factor
        rounded = total.to(out.dtype if DESCRIBED else out.dtype.element_ty)
        for i in tl.static_range(BLOCK_N // STRIP):
            start = span[2] + i * STRIP
            store_tile(out, out_stride, first, stop, start, width, strip(rounded, i, STRIP))


@triton.jit(do_not_specialize=["num_rows", "num_experts", "first_expert"])
def project_and_activate(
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
    counts,
    table,
    num_rows,
    num_experts,
    first_expert,
    bias,
    seed,
    h,
    tail,
    a,
    units,
    alpha,
    limit,
    dropout,
    ACTIVATION: tl.constexpr,
    GATED: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    DTYPE: tl.constexpr,
    PACKING: tl.constexpr,
    PAIRS: tl.constexpr,
    GROUP: tl.constexpr,
    RANK: tl.constexpr,
    EXPERTS: tl.constexpr,
    PRECISION: tl.constexpr,
    PERSISTENT: tl.constexpr,
    DESCRIBED: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
):
    """``h[r] = weight[e] @ source[tokens[r]] + bias[e]`` and ``a = act(h)``; either may be None.

    ``a`` has ``units`` columns. With a gate, one wide product covers gate and up columns alike.
    """
    UNITS: tl.constexpr = BLOCK_N // 2 if GATED else BLOCK_N
    STRIP: tl.constexpr = min(UNITS, 64)
    across = tl.cdiv(width, BLOCK_N)
    turns, filled, found = find_work(
        counts,
        table,
        num_experts,
        num_rows,
        across,
        first_expert,
        GROUP,
        PERSISTENT,
        EXPERTS,
        BLOCK_M,
    )
    if tail is not None:
        zero_rows(tail, width, filled, num_rows, width)
    if turns == 0:
        return
    for turn in tl.range(0, turns if PERSISTENT else 1, flatten=PERSISTENT):
        place = take_tile(table, found, turn, across, PERSISTENT, BLOCK_M)
        expert, first, stop, tile = place
        span = column_span(
            tile, width if INTERLEAVED else units, GATED and not INTERLEAVED, BLOCK_N
        )
        total = tile_product(
            source, source_scale, tokens, weight, weight_scale, global_scale, low, lora_b,
            source_stride, expert_stride, width_stride, depth_stride, width, depth,
            place, span, first_expert, PACKING, PAIRS, RANK, PRECISION, BLOCK_M, BLOCK_K,
        )  # fmt: skip
        if bias is not None:
            total += tl.load(bias + expert.to(tl.int64) * width + span[0], span[1], 0.0)[None, :]
        # Backward sees only the rounded h, so the activation starts from it too.
        rounded = total.to(DTYPE)
        for i in tl.static_range(UNITS // STRIP):
            start = tile * UNITS + i * STRIP
            if INTERLEAVED:
                gate, up = alternates(strip(rounded, i, 2 * STRIP))
            else:
                gate = strip(rounded, i, STRIP)
                up = strip(rounded, i + UNITS // STRIP, STRIP) if GATED else gate
            if h is not None:
                store_strip(h, first, stop, start, units, gate, up, GATED, INTERLEAVED)
            if a is not None:
                value = activate(gate, up, alpha, limit, ACTIVATION, GATED)[0]
                if seed is not None:
                    value *= dropout_factors(seed, dropout, first, start, BLOCK_M, STRIP)
                store_tile(a, units, first, stop, start, units, value)


@triton.jit(do_not_specialize=["num_rows", "num_experts", "first_expert", "partial_stride"])
def project_and_differentiate(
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
    counts,
    table,
    num_rows,
    num_experts,
    first_expert,
    scales,
    seed,
    h,
    dh,
    scaled_a,
    partials,
    dh_codes,
    dh_scale,
    partial_stride,
    alpha,
    limit,
    dropout,
    ACTIVATION: tl.constexpr,
    GATED: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    BAND: tl.constexpr,
    PACKING: tl.constexpr,
    PAIRS: tl.constexpr,
    GROUP: tl.constexpr,
    RANK: tl.constexpr,
    EXPERTS: tl.constexpr,
    PRECISION: tl.constexpr,
    PERSISTENT: tl.constexpr,
    DESCRIBED: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
):
    """From ``g = weight[e] @ source[tokens[r]]``, which is never stored, write those not None of

    - ``dh = act'(h) * s * g``, and in FP8 ``dh_codes`` with their scale,
    - ``scaled_a = s * act(h)``, for the gradient of ``w_out``,
    - ``partials[r, j]``: the part of ``ds = <g, act(h)>`` from the ``j``-th tile of columns.

    The epilogue takes ``BAND`` rows at a time.
    """
    DTYPE: tl.constexpr = h.dtype.element_ty
    across = tl.cdiv(width, BLOCK_N)
    turns, _filled, found = find_work(
        counts,
        table,
        num_experts,
        num_rows,
        across,
        first_expert,
        GROUP,
        PERSISTENT,
        EXPERTS,
        BLOCK_M,
    )
    if turns == 0:
        return
    for turn in tl.range(0, turns if PERSISTENT else 1, flatten=PERSISTENT):
        place = take_tile(table, found, turn, across, PERSISTENT, BLOCK_M)
        first, stop, tile = place[1:]
        span = column_span(tile, width, False, BLOCK_N)
        total = tile_product(
            source, source_scale, tokens, weight, weight_scale, global_scale, low, lora_b,
            source_stride, expert_stride, width_stride, depth_stride, width, depth,
            place, span, first_expert, PACKING, PAIRS, RANK, PRECISION, BLOCK_M, BLOCK_K,
        )  # fmt: skip
        rounded = total.to(DTYPE)  # As an unfused product would. It frees registers.
        start = span[2]
        for i in tl.static_range(BLOCK_M // BAND):
            g = band(rounded, i, BAND).to(tl.float32)
            top = first + i * BAND
            rows = top + tl.arange(0, BAND)
            scale = tl.load(scales + rows, mask=rows < stop, other=0.0)[:, None]
            gate, up = load_strip(h, top, stop, start, width, BAND, BLOCK_N, GATED, INTERLEAVED)
            value, slope, up_slope = activate(gate, up, alpha, limit, ACTIVATION, GATED)
            da = scale * g
            if seed is not None:
                kept = dropout_factors(seed, dropout, top, start, BAND, BLOCK_N)
                value *= kept
                da *= kept
            if source_scale is not None:
                value = quantize(value.to(DTYPE))[2]
            ds = tl.sum(tl.where(span[1][None, :], g * value, 0.0), 1)
            if scaled_a is not None:
                store_tile(scaled_a, width, top, stop, start, width, scale * value)
            gate, up = (da * slope).to(DTYPE), (da * up_slope).to(DTYPE)
            if source_scale is not None:
                store_strip_in_fp8(
                    dh_codes, dh_scale, dh, top, stop, start, width, gate, up, GATED, INTERLEAVED
                )
            elif dh is not None:
                store_strip(dh, top, stop, start, width, gate, up, GATED, INTERLEAVED)
            if partials is not None:
                tl.store(partials + rows.to(tl.int64) * partial_stride + tile, ds, mask=rows < stop)
