# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators
"""The score functions of ``moe_core.scores``, on a tile of tokens by experts."""

import triton
import triton.language as tl


@triton.jit
def load_logits(logits, mask, tokens, stop, num_experts, EXPERTS: tl.constexpr):
    """Rows of logits and whether each is a real token's. All else is -inf."""
    experts, real = tl.arange(0, EXPERTS)[None, :], tokens < stop
    if mask is not None:
        real &= tl.load(mask + tokens, mask=real, other=0) != 0
    cells = tokens.to(tl.int64) * num_experts + experts
    return tl.load(logits + cells, mask=real & (experts < num_experts), other=float("-inf")), real


@triton.jit
def softmax(logs):
    """Each row's softmax and its log-sum-exp; zeros for a row of nothing but -inf."""
    is_open = tl.max((logs != float("-inf")).to(tl.int32), 1, keep_dims=True) > 0
    top = tl.where(is_open, tl.max(logs, 1, keep_dims=True), 0.0)
    powers = tl.exp(logs - top)
    total = tl.where(is_open, tl.sum(powers, 1, keep_dims=True), 1.0)
    return powers / total, top + tl.log(total)


@triton.jit
def log_score(x, SCORE: tl.constexpr):
    """A score's logarithm, which does not underflow; for softmax, up to a constant."""
    if SCORE == "softmax":
        result = x
    else:
        # log1p(small): the quotient undoes the rounding of 1 + small.
        small = tl.exp(-tl.abs(x))
        near = 1 + small
        bend = tl.where(near == 1, small, tl.log(near) * (small / (near - 1)))
        if SCORE == "sigmoid":
            result = tl.where(x > 0, 0.0, x) - bend
        else:
            result = tl.where(x <= -40, x, tl.log(tl.where(x < 0, 0.0, x) + bend)) / 2
    return result


@triton.jit
def log_slope(x, SCORE: tl.constexpr):
    """The derivative of ``log_score``."""
    if SCORE == "softmax":
        result = 1.0
    elif SCORE == "sigmoid":
        result = tl.exp(log_score(-x, "sigmoid"))
    else:
        result = (
            tl.where(x <= -40, 1.0, tl.exp(log_score(x, "sigmoid") - 2 * log_score(x, SCORE))) / 2
        )
    return result
