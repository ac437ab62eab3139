# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators
"""Grouped products whose rows are split among the experts, with their epilogues.

Each adds an adapter's term to its product, as in ``start_tile``, unless ``low`` is None. Unless
``PACKING`` is None, the weight is packed, as in ``multiply_packed``, and its strides are unused.
"""

import triton
import triton.language as tl

from moe_torch.kernels.activations import activate, dropout_factors
from moe_torch.kernels.strips import alternates, band, load_strip, store_strip, strip
from moe_torch.kernels.tiles import find_tile, multiply, row_pointers, start_tile, store_tile
from moe_torch.kernels.unpacking import multiply_packed


@triton.jit(do_not_specialize=["num_rows", "num_experts"])
def product(
    source,
    tokens,
    weight,
    weight_scale,
    global_scale,
    bias,
    low,
    lora_b,
    counts,
    out,
    num_rows,
    num_experts,
    width,
    depth,
    source_stride,
    expert_stride,
    width_stride,
    depth_stride,
    out_stride,
    factor,
    ZERO_TAIL: tl.constexpr,
    PACKING: tl.constexpr,
    RANK: tl.constexpr,
    EXPERTS: tl.constexpr,
    PRECISION: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
):
    """``out[r] = factor * (weight[e] @ source[tokens[r]] + bias[e])``.

    ``factor``, ``tokens`` and ``bias`` may be None.
    """
    across = tl.cdiv(width, BLOCK_N)
    expert, first, stop, tile = find_tile(counts, num_experts, num_rows, across, EXPERTS, BLOCK_M)
    if first >= stop:
        return
    rows = first + tl.arange(0, BLOCK_M)
    columns = tile * BLOCK_N + tl.arange(0, BLOCK_N)
    wanted = columns < width
    if expert >= num_experts:
        if ZERO_TAIL:
            store_tile(out, out_stride, rows, stop, columns, wanted, 0.0)
        return

    expert = expert.to(tl.int64)
    left = row_pointers(source, source_stride, tokens, rows, stop)
    total = start_tile(low, lora_b, expert, rows, stop, columns, wanted, width, RANK, PRECISION)
    if PACKING is None:
        right = weight + expert * expert_stride + columns.to(tl.int64) * width_stride
        total = multiply(total, left, right, wanted, depth, depth_stride, BLOCK_K, PRECISION)
    else:
        packed, span = (weight, weight_scale, global_scale), (columns, wanted, tile * BLOCK_N)
        total = multiply_packed(
            total, left, packed, expert, span, width, depth, PACKING, BLOCK_K, PRECISION
        )
    if bias is not None:
        total += tl.load(bias + expert * width + columns, mask=wanted, other=0.0)[None, :]
    if factor is not None:
        total *= factor
    store_tile(out, out_stride, rows, stop, columns, wanted, total)


@triton.jit(do_not_specialize=["num_rows", "num_experts"])
def project_and_activate(
    x,
    tokens,
    weight,
    weight_scale,
    global_scale,
    bias,
    low,
    lora_b,
    counts,
    seed,
    h,
    a,
    num_rows,
    num_experts,
    width,
    depth,
    x_stride,
    expert_stride,
    width_stride,
    depth_stride,
    alpha,
    limit,
    dropout,
    ACTIVATION: tl.constexpr,
    GATED: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    PACKING: tl.constexpr,
    RANK: tl.constexpr,
    EXPERTS: tl.constexpr,
    PRECISION: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
):
    """``h[r] = weight[e] @ x[tokens[r]] + bias[e]`` and ``a = act(h)``; either may be None.

    ``a`` has ``width`` columns. With a gate, one wide product covers gate and up columns alike.
    """
    PARTS: tl.constexpr = 2 if GATED else 1
    UNITS: tl.constexpr = BLOCK_N // PARTS
    across = tl.cdiv(width, UNITS)
    expert, first, stop, tile = find_tile(counts, num_experts, num_rows, across, EXPERTS, BLOCK_M)
    if first >= stop:
        return
    rows = first + tl.arange(0, BLOCK_M)
    lanes = tl.arange(0, BLOCK_N)
    if GATED and not INTERLEAVED:
        columns = tile * UNITS + lanes % UNITS
        wanted = columns < width
        columns += lanes // UNITS * width
    else:
        columns = tile * BLOCK_N + lanes
        wanted = columns < PARTS * width
    if expert >= num_experts:
        if h is not None:
            store_tile(h, PARTS * width, rows, stop, columns, wanted, 0.0)
        return

    expert = expert.to(tl.int64)
    left = row_pointers(x, x_stride, tokens, rows, stop)
    outputs = PARTS * width
    total = start_tile(low, lora_b, expert, rows, stop, columns, wanted, outputs, RANK, PRECISION)
    if PACKING is None:
        right = weight + expert * expert_stride + columns.to(tl.int64) * width_stride
        total = multiply(total, left, right, wanted, depth, depth_stride, BLOCK_K, PRECISION)
    else:
        packed, span = (weight, weight_scale, global_scale), (columns, wanted, tile * BLOCK_N)
        total = multiply_packed(
            total, left, packed, expert, span, outputs, depth, PACKING, BLOCK_K, PRECISION
        )
    if bias is not None:
        total += tl.load(bias + expert * outputs + columns, mask=wanted, other=0.0)[None, :]
    # Backward sees only the rounded h, so the activation starts from it too.
    rounded = total.to(x.dtype.element_ty)
    STRIP: tl.constexpr = min(UNITS, 64)
    for i in tl.static_range(UNITS // STRIP):
        start = tile * UNITS + i * STRIP
        if INTERLEAVED:
            gate, up = alternates(strip(rounded, i, 2 * STRIP))
        else:
            gate = strip(rounded, i, STRIP)
            up = strip(rounded, i + UNITS // STRIP, STRIP) if GATED else gate
        if h is not None:
            store_strip(h, rows, stop, start, width, gate, up, GATED, INTERLEAVED)
        if a is not None:
            value = activate(gate, up, alpha, limit, ACTIVATION, GATED)[0]
            units = start + tl.arange(0, STRIP)
            if seed is not None:
                value *= dropout_factors(seed, dropout, rows, units)
            store_tile(a, width, rows, stop, units, units < width, value)


@triton.jit(do_not_specialize=["num_rows", "num_experts", "partial_stride"])
def project_and_differentiate(
    dy,
    tokens,
    scales,
    weight,
    weight_scale,
    global_scale,
    low,
    lora_b,
    counts,
    seed,
    h,
    dh,
    scaled_a,
    partials,
    num_rows,
    num_experts,
    width,
    depth,
    dy_stride,
    expert_stride,
    width_stride,
    depth_stride,
    partial_stride,
    alpha,
    limit,
    dropout,
    ACTIVATION: tl.constexpr,
    GATED: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    PACKING: tl.constexpr,
    RANK: tl.constexpr,
    EXPERTS: tl.constexpr,
    PRECISION: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
):
    """From ``g = weight[e] @ dy[tokens[r]]``, which is never stored, write those not None of

    - ``dh = act'(h) * s * g``,
    - ``scaled_a = s * act(h)``, for the gradient of ``w_out``,
    - ``partials[r, j]``: the part of ``ds = <g, act(h)>`` from the ``j``-th tile of columns.
    """
    across = tl.cdiv(width, BLOCK_N)
    expert, first, stop, tile = find_tile(counts, num_experts, num_rows, across, EXPERTS, BLOCK_M)
    if (first >= stop) | (expert >= num_experts):
        return
    rows = first + tl.arange(0, BLOCK_M)
    start = tile * BLOCK_N
    columns = start + tl.arange(0, BLOCK_N)
    wanted = columns < width
    left = row_pointers(dy, dy_stride, tokens, rows, stop)
    expert = expert.to(tl.int64)
    total = start_tile(low, lora_b, expert, rows, stop, columns, wanted, width, RANK, PRECISION)
    if PACKING is None:
        right = weight + expert * expert_stride + columns.to(tl.int64) * width_stride
        total = multiply(total, left, right, wanted, depth, depth_stride, BLOCK_K, PRECISION)
    else:
        packed, span = (weight, weight_scale, global_scale), (columns, wanted, tile * BLOCK_N)
        total = multiply_packed(
            total, left, packed, expert, span, width, depth, PACKING, BLOCK_K, PRECISION
        )
    rounded = total.to(dy.dtype.element_ty)  # As an unfused product would. It frees registers.
    BAND: tl.constexpr = min(BLOCK_M, (2048 if INTERLEAVED else 4096) // BLOCK_N)
    for i in tl.static_range(BLOCK_M // BAND):
        g = band(rounded, i, BAND).to(tl.float32)
        some = first + i * BAND + tl.arange(0, BAND)
        scale = tl.load(scales + some, mask=some < stop, other=0.0)[:, None]
        gate, up = load_strip(h, some, stop, start, width, BLOCK_N, GATED, INTERLEAVED)
        value, slope, up_slope = activate(gate, up, alpha, limit, ACTIVATION, GATED)
        da = scale * g
        if seed is not None:
            kept = dropout_factors(seed, dropout, some, columns)
            value *= kept
            da *= kept
        ds = tl.sum(tl.where(wanted[None, :], g * value, 0.0), 1)
        if scaled_a is not None:
            store_tile(scaled_a, width, some, stop, columns, wanted, scale * value)
        if dh is not None:
            store_strip(dh, some, stop, start, width, da * slope, da * up_slope, GATED, INTERLEAVED)
        if partials is not None:
            tl.store(partials + some.to(tl.int64) * partial_stride + tile, ds, mask=some < stop)
