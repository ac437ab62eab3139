# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators
"""The activations, their derivatives and dropout."""

import triton
import triton.language as tl


@triton.jit
def _sigmoid(x):
    """Within a few fp32 roundings, and without the range checks of ``exp`` and of a division."""
    root = tl.rsqrt(1 + tl.exp2(-1.4426950408889634 * x))
    return root * root


@triton.jit
def _is_clamped(x, limit, NAME: tl.constexpr):
    """Where a clamp has no slope: in the "open" variant, at the limit itself too."""
    return x >= limit if NAME == "clamped_swiglu_open" else x > limit


@triton.jit
def _pointwise(x, alpha, limit, NAME: tl.constexpr):
    """An activation's value and slope. The compiler drops whichever is not used."""
    if NAME == "relu":
        value = tl.where(x < 0, 0.0, x)  # Unlike maximum, this keeps a NaN.
        slope = tl.where(x <= 0, 0.0, 1.0)
    elif NAME == "relu2":
        positive = tl.where(x < 0, 0.0, x)
        value = positive * positive
        slope = 2 * positive
    elif NAME == "gelu":
        share = 0.5 + 0.5 * tl.erf(x * 0.7071067811865476)
        value = x * share
        slope = share + x * tl.exp(-0.5 * x * x) * 0.3989422804014327
    elif NAME == "gelu_tanh":
        # (1 + tanh(u)) / 2 is sigmoid(2u), and 1.5957... is 2 * sqrt(2 / pi).
        share = _sigmoid(1.5957691216057308 * x * (1 + 0.044715 * x * x))
        value = x * share
        slope = share + value * (1 - share) * 1.5957691216057308 * (1 + 0.134145 * x * x)
    elif NAME == "silu":
        share = _sigmoid(x)
        value = x * share
        slope = share + value * (1 - share)
    else:
        tl.static_assert(NAME == "clamped_swiglu" or NAME == "clamped_swiglu_open")
        low = tl.where(x > limit, limit, x)
        share = _sigmoid(alpha * low)
        value = low * share
        slope = tl.where(_is_clamped(x, limit, NAME), 0.0, share + alpha * value * (1 - share))
    return value, slope


@triton.jit
def activate(gate, up, alpha, limit, NAME: tl.constexpr, GATED: tl.constexpr):
    """``act(gate) * up`` in fp32, and its slopes along both. Without a gate, just ``act(gate)``."""
    value, slope = _pointwise(gate.to(tl.float32), alpha, limit, NAME)
    up_slope = value
    if GATED:
        up = up.to(tl.float32)
        if NAME == "clamped_swiglu" or NAME == "clamped_swiglu_open":
            up_slope = tl.where(_is_clamped(tl.abs(up), limit, NAME), 0.0, value)
            up = tl.where(up > limit, limit, tl.where(up < -limit, -limit, up)) + 1
        value, slope = value * up, slope * up
    return value, slope, up_slope


@triton.jit
def _mix(bits):
    """A bijection of 32 bits, each of which flips about half of the result's.

    The constants are those of Chris Wellons's ``lowbias32``.
    """
    bits = (bits ^ (bits >> 16)) * 0x7FEB352D
    bits = (bits ^ (bits >> 15)) * 0x846CA68B
    return bits ^ (bits >> 16)


@triton.jit
def dropout_factors(seed, probability, first, start, M: tl.constexpr, N: tl.constexpr):
    """0 or ``1 / (1 - probability)``, by seed and position alone, so any tiling draws the same.

    Philox draws for each row and each column. For each element it would spill the registers.
    """
    seed, rows, columns = tl.load(seed), first + tl.arange(0, M), start + tl.arange(0, N)
    of_rows = tl.randint(seed, 2 * rows).to(tl.uint32, bitcast=True)
    of_columns = tl.randint(seed, 2 * columns + 1).to(tl.uint32, bitcast=True)
    draws = (_mix(of_rows[:, None] + of_columns[None, :]) >> 8).to(tl.int32)
    least = tl.cast(probability * 16777216.0, tl.int32)
    return tl.where(draws < least, 0.0, 1 / (1 - probability))
