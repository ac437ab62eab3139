# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators
"""A microbatch's counts, and ``moe_core``'s balance and z losses with their gradient.

A chunk of tokens leaves two rows of ``EXPERTS`` counts, before and after dropping, and a row of
sums: of the normalised scores, and at ``EXPERTS`` and after it, of the squared log-sum-exps and of
the real tokens.
"""

import triton
import triton.language as tl

from moe_torch.kernels.scores import load_logits, log_score, log_slope, softmax


@triton.jit(do_not_specialize=["num_tokens", "k", "chunk"])
def measure_chunks(
    logits,
    mask,
    chosen,
    kept,
    counts,
    sums,
    num_tokens,
    num_experts,
    k,
    chunk,
    SCORE: tl.constexpr,
    TOKENS: tl.constexpr,
    EXPERTS: tl.constexpr,
):
    """``mask`` may be None, and ``kept`` if nothing was dropped."""
    program, experts = tl.program_id(0), tl.arange(0, EXPERTS)
    start = program * chunk
    stop = tl.minimum(start + chunk, num_tokens)
    probs = tl.zeros((TOKENS, EXPERTS), tl.float32)
    squares, reals = tl.zeros((TOKENS, 1), tl.float32), tl.zeros((TOKENS, 1), tl.float32)
    before, after = tl.zeros((TOKENS, EXPERTS), tl.int32), tl.zeros((TOKENS, EXPERTS), tl.int32)
    for first in range(start, stop, TOKENS):
        tokens = first + tl.arange(0, TOKENS)[:, None]
        row, real = load_logits(logits, mask, tokens, stop, num_experts, EXPERTS)
        probs += softmax(log_score(row, SCORE))[0]
        size = softmax(row)[1]
        squares += size * size
        reals += real.to(tl.float32)
        for slot in range(k):
            before += _is_at(chosen, tokens, k, slot, real, experts)
            if kept is not None:
                after += _is_at(kept, tokens, k, slot, real, experts)
    counts += program * 2 * EXPERTS + experts
    tl.store(counts, tl.sum(before, 0))
    tl.store(counts + EXPERTS, tl.sum(before if kept is None else after, 0))
    sums += program * (EXPERTS + 2)
    tl.store(sums + experts, tl.sum(probs, 0))
    tl.store(sums + EXPERTS, tl.sum(squares))
    tl.store(sums + EXPERTS + 1, tl.sum(reals))


@triton.jit
def _is_at(indices, tokens, k, slot, real, experts):
    expert = tl.load(indices + tokens.to(tl.int64) * k + slot, mask=real, other=-1)
    return (expert == experts[None, :]).to(tl.int32)


@triton.jit(do_not_specialize=["chunks"])
def add_chunks(
    counts,
    sums,
    slots,
    values,
    loss,
    slopes,
    chunks,
    num_experts,
    balance_coef,
    z_coef,
    BALANCE: tl.constexpr,
    Z: tl.constexpr,
    CHUNKS: tl.constexpr,
    EXPERTS: tl.constexpr,
):
    """One program writes a ledger's ``slots`` and ``values``, and the weighted ``loss``.

    ``slopes`` are the loss's along a token's normalised scores, and then along its square.
    """
    experts = tl.arange(0, EXPERTS)
    before, after = tl.zeros((EXPERTS,), tl.int32), tl.zeros((EXPERTS,), tl.int32)
    probs = tl.zeros((EXPERTS,), tl.float32)
    squares, reals = tl.zeros((CHUNKS, 1), tl.float32), tl.zeros((CHUNKS, 1), tl.float32)
    for first in range(0, chunks, CHUNKS):
        some = first + tl.arange(0, CHUNKS)[:, None]
        inside, of_counts, of_sums = some < chunks, some * 2 * EXPERTS, some * (EXPERTS + 2)
        before += tl.sum(tl.load(counts + of_counts + experts, mask=inside, other=0), 0)
        after += tl.sum(tl.load(counts + of_counts + EXPERTS + experts, mask=inside, other=0), 0)
        probs += tl.sum(tl.load(sums + of_sums + experts, mask=inside, other=0.0), 0)
        squares += tl.load(sums + of_sums + EXPERTS, mask=inside, other=0.0)
        reals += tl.load(sums + of_sums + EXPERTS + 1, mask=inside, other=0.0)
    exists, tokens = experts < num_experts, tl.maximum(tl.sum(reals), 1.0)
    for window in tl.static_range(4):
        tl.store(slots + window * num_experts + experts, after if window == 3 else before, exists)
    load = before.to(tl.float32) * num_experts / tl.maximum(tl.sum(before), 1).to(tl.float32)
    balance = tl.sum(load * probs) / tokens if BALANCE else 0.0
    z = tl.sum(squares) / tokens if Z else 0.0
    tl.store(values, balance)
    tl.store(values + 1, z)
    tl.store(values + 2, 1.0)
    tl.store(loss, balance_coef * balance + z_coef * z)
    tl.store(slopes + experts, balance_coef * load / tokens, mask=exists)
    tl.store(slopes + num_experts, z_coef / tokens)


@triton.jit(do_not_specialize=["num_tokens"])
def differentiate_losses(
    logits,
    mask,
    slopes,
    grad,
    out,
    num_tokens,
    num_experts,
    SCORE: tl.constexpr,
    BALANCE: tl.constexpr,
    Z: tl.constexpr,
    TOKENS: tl.constexpr,
    EXPERTS: tl.constexpr,
):
    """The logits' gradient, for the loss's ``grad``."""
    tokens = tl.program_id(0) * TOKENS + tl.arange(0, TOKENS)[:, None]
    experts = tl.arange(0, EXPERTS)[None, :]
    row, _ = load_logits(logits, mask, tokens, num_tokens, num_experts, EXPERTS)
    total = tl.zeros((TOKENS, EXPERTS), tl.float32)
    if BALANCE:
        probs = softmax(log_score(row, SCORE))[0]
        slope = tl.load(slopes + experts, mask=experts < num_experts, other=0.0)
        total += probs * (slope - tl.sum(probs * slope, 1, keep_dims=True)) * log_slope(row, SCORE)
    if Z:
        shares, size = softmax(row)
        total += 2 * tl.load(slopes + num_experts) * size * shares
    wanted = (tokens < num_tokens) & (experts < num_experts)
    tl.store(out + tokens.to(tl.int64) * num_experts + experts, tl.load(grad) * total, mask=wanted)
