# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators
"""Token-choice routing in one launch: the choices of ``moe_core.route``, and their weights."""

import triton
import triton.language as tl

from moe_torch.kernels.scores import load_logits, log_score, log_slope, softmax

# Ranks are integers that order as their floats do.
_TAKEN = tl.constexpr(-0x7FFFFFFF)  # Already taken.
_FORBIDDEN = tl.constexpr(-0x7F800000)  # -inf
_FIRST = tl.constexpr(0x7FFFFFFF)  # Any NaN.


@triton.jit(do_not_specialize=["num_tokens", "k", "top_groups"])
def top_k(
    logits,
    keys,
    bias,
    mask,
    weights,
    indices,
    num_tokens,
    num_groups,
    group_size,
    k,
    top_groups,
    SCORE: tl.constexpr,
    NORMALIZE: tl.constexpr,
    GROUP_SCORE: tl.constexpr,
    TOKENS: tl.constexpr,
    GROUPS: tl.constexpr,
    MEMBERS: tl.constexpr,
    SLOTS: tl.constexpr,
):
    """Choose by ``keys + bias``, or by ``logits`` without keys, and weigh by ``logits``.

    Choosing only adds and compares, so it agrees with torch bit for bit. ``keys``, ``bias`` and
    ``mask`` may be None. Without groups, all experts form one.
    """
    tokens = tl.program_id(0) * TOKENS + tl.arange(0, TOKENS)[:, None]
    lanes = tl.arange(0, GROUPS * MEMBERS)[None, :]
    experts = lanes // MEMBERS * group_size + lanes % MEMBERS
    exists = (lanes // MEMBERS < num_groups) & (lanes % MEMBERS < group_size)
    starts = tokens.to(tl.int64) * num_groups * group_size
    real = tokens < num_tokens
    if mask is not None:
        real &= tl.load(mask + tokens, mask=real, other=0) != 0
    # Spare lanes are forbidden experts. Spare groups come last, so they lose every tie.
    row = tl.load(logits + starts + experts, mask=real & exists, other=float("-inf"))
    key = row
    if keys is not None:
        key = tl.load(keys + starts + experts, mask=real & exists, other=0.0)
        if bias is not None:
            key += tl.load(bias + experts, mask=exists, other=0.0)
        key = tl.where(row == float("-inf"), row, key)
    ranks = _rank(key)
    if GROUPS > 1:
        grouped = tl.reshape(ranks, (TOKENS, GROUPS, MEMBERS))
        grouped = _close_groups(grouped, top_groups, GROUP_SCORE)
        ranks = tl.reshape(grouped, (TOKENS, GROUPS * MEMBERS))

    slots = tl.arange(0, SLOTS)[None, :]
    chosen = tl.full((TOKENS, SLOTS), -1, tl.int32)
    for slot in range(k):
        best, expert = _best(ranks, experts, 1)
        chosen = tl.where((slots == slot) & (best > _FORBIDDEN), expert, chosen)
        ranks = tl.where(experts == expert, _TAKEN, ranks)

    picked = tl.load(logits + starts + chosen, mask=chosen >= 0, other=float("-inf"))
    logs = log_score(picked, SCORE)
    if NORMALIZE:
        values = _share(logs, logs)
    elif SCORE == "softmax":
        values = _share(logs, row)
    else:
        values = tl.exp(logs)
    cells, wanted = tokens.to(tl.int64) * k + slots, (tokens < num_tokens) & (slots < k)
    tl.store(weights + cells, tl.where(chosen >= 0, values, 0.0), mask=wanted)
    tl.store(indices + cells, chosen, mask=wanted)


@triton.jit
def _rank(value):
    bits = value.to(tl.int32, bitcast=True)
    size = bits & 0x7FFFFFFF
    return tl.where(size > 0x7F800000, _FIRST, tl.where(bits < 0, -size, size))


@triton.jit
def _value(rank):
    size = tl.abs(rank).to(tl.float32, bitcast=True)
    return tl.where(rank < 0, -size, size)


@triton.jit
def _best(ranks, positions, AXIS: tl.constexpr):
    """The highest rank along an axis, and the lowest position that has it."""
    best = tl.max(ranks, AXIS, keep_dims=True)
    return best, tl.min(tl.where(ranks == best, positions, _FIRST), AXIS, keep_dims=True)


@triton.jit
def _close_groups(ranks, top_groups, GROUP_SCORE: tl.constexpr):
    """Forbid the experts of ``ranks[tokens, groups, members]`` outside the best groups."""
    groups = tl.arange(0, ranks.shape[1])[None, :, None]
    members = tl.arange(0, ranks.shape[2])[None, None, :]
    merit, member = _best(ranks, members, 2)
    if GROUP_SCORE == "top2_sum":
        second = tl.max(tl.where(members == member, _FORBIDDEN, ranks), 2, keep_dims=True)
        merit = _rank(_value(merit) + tl.where(second == _FORBIDDEN, 0.0, _value(second)))
    for _ in range(top_groups):
        merit = tl.where(groups == _best(merit, groups, 1)[1], _TAKEN, merit)
    return tl.where(merit == _TAKEN, ranks, _FORBIDDEN)


@triton.jit
def _share(logs, among):
    top = tl.max(among, 1, keep_dims=True)
    return tl.exp(logs - top) / tl.sum(tl.exp(among - top), 1, keep_dims=True)


@triton.jit(do_not_specialize=["num_tokens", "k"])
def differentiate_top_k(
    grad,
    weights,
    indices,
    logits,
    mask,
    out,
    num_tokens,
    num_experts,
    k,
    SCORE: tl.constexpr,
    NORMALIZE: tl.constexpr,
    TOKENS: tl.constexpr,
    EXPERTS: tl.constexpr,
):
    """The logits' gradient. A normalised softmax needs no ``logits``.

    A weight is the exponential of a log score, less that of the scores' sum where it has one.
    """
    tokens = tl.program_id(0) * TOKENS + tl.arange(0, TOKENS)[:, None]
    experts, inside = tl.arange(0, EXPERTS)[None, :], tokens < num_tokens
    shares, d_logs = (
        tl.zeros((TOKENS, EXPERTS), tl.float32),
        tl.zeros((TOKENS, EXPERTS), tl.float32),
    )
    is_chosen = tl.zeros((TOKENS, EXPERTS), tl.int1)
    for slot in range(k):
        cells = tokens.to(tl.int64) * k + slot
        here = tl.load(indices + cells, mask=inside, other=-1) == experts
        weight = tl.load(weights + cells, mask=inside, other=0.0)
        shares = tl.where(here, weight, shares)
        d_logs = tl.where(here, weight * tl.load(grad + cells, mask=inside, other=0.0), d_logs)
        is_chosen |= here
    total = tl.sum(d_logs, 1, keep_dims=True)
    if NORMALIZE:
        d_logs -= shares * total
    if logits is not None:
        row, _ = load_logits(logits, mask, tokens, num_tokens, num_experts, EXPERTS)
        d_logs *= log_slope(row, SCORE)
    d_logits = tl.where(is_chosen, d_logs, 0.0)
    if SCORE == "softmax" and not NORMALIZE:
        d_logits -= softmax(row)[0] * total
    cells = tokens.to(tl.int64) * num_experts + experts
    tl.store(out + cells, d_logits, mask=inside & (experts < num_experts))
