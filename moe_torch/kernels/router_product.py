# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators
"""The router's products: as exact as fp32's, but on tensor cores, and with no widened copy.

Any operand is an exact sum of up to three bf16 parts, whose products fp32 holds exactly. Only
those that lie below fp32's rounding are left out.
"""

import triton
import triton.language as tl


@triton.jit
def _parts(values):
    """From the largest down. The caller takes only as many as the dtype needs."""
    high = values.to(tl.bfloat16)
    rest = values.to(tl.float32) - high.to(tl.float32)
    middle = rest.to(tl.bfloat16)
    return high, middle, (rest - middle.to(tl.float32)).to(tl.bfloat16)


@triton.jit
def _exact_dot(a, b):
    LEFT: tl.constexpr = 1 if a.dtype == tl.bfloat16 else 2 if a.dtype == tl.float16 else 3
    RIGHT: tl.constexpr = 1 if b.dtype == tl.bfloat16 else 2 if b.dtype == tl.float16 else 3
    left, right = _parts(a), _parts(b)
    total = tl.zeros((a.shape[0], b.shape[1]), tl.float32)
    for order in tl.static_range(2, -1, -1):  # The smallest first.
        for i in tl.static_range(order + 1):
            if i < LEFT and order - i < RIGHT:
                total = tl.dot(left[i], right[order - i], total)
    return total


@triton.jit(do_not_specialize=["num_tokens", "piece"])
def router_product(
    left,
    right,
    mask,
    out,
    num_tokens,
    piece,
    features,
    width,
    token_stride,
    feature_stride,
    depth_stride,
    width_stride,
    OVER_TOKENS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
):
    """``out = left @ right``, for ``left[tokens, features]`` and a dense ``out``.

    With ``OVER_TOKENS``, ``out[p] = right.T @ left`` over the ``p``-th ``piece`` of the tokens.
    What is not finite counts as 0 in a token whose ``mask`` is 0. That may be None.
    """
    height = features if OVER_TOKENS else num_tokens
    down, across = tl.cdiv(height, BLOCK_M), tl.cdiv(width, BLOCK_N)
    part, tile = tl.program_id(0) // (down * across), tl.program_id(0) % (down * across)
    ms = (tile // across * BLOCK_M + tl.arange(0, BLOCK_M)).to(tl.int64)[:, None]
    ns = (tile % across * BLOCK_N + tl.arange(0, BLOCK_N)).to(tl.int64)[None, :]
    start = part * piece if OVER_TOKENS else 0
    stop = tl.minimum(start + piece, num_tokens) if OVER_TOKENS else features

    total = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for first in range(start, stop, BLOCK_K):
        ks = (first + tl.arange(0, BLOCK_K)).to(tl.int64)
        tokens = ks[None, :] if OVER_TOKENS else ms
        cells = tokens * token_stride + (ms if OVER_TOKENS else ks[None, :]) * feature_stride
        a = tl.load(left + cells, mask=(ms < height) & (ks[None, :] < stop), other=0.0)
        if mask is not None:
            real = tl.load(mask + tokens, mask=tokens < num_tokens, other=0) != 0
            a = tl.where(real | (tl.abs(a.to(tl.float32)) < float("inf")), a, tl.zeros_like(a))
        cells = ks[:, None] * depth_stride + ns * width_stride
        b = tl.load(right + cells, mask=(ks[:, None] < stop) & (ns < width), other=0.0)
        total += _exact_dot(a, b)
    cells = (part * width + ns) * height + ms if OVER_TOKENS else ms * width + ns
    tl.store(out + cells, total, mask=(ms < height) & (ns < width))


@triton.jit(do_not_specialize=["parts"])
def add_parts(partials, out, size, parts, BLOCK: tl.constexpr):
    """``out = partials.sum(0)``, in order."""
    cells = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros((BLOCK,), tl.float32)
    for _ in range(parts):
        total += tl.load(partials + cells, mask=cells < size, other=0.0)
        partials += size
    tl.store(out + cells, total, mask=cells < size)
