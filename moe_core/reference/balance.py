"""Losses and load statistics, as sums over tokens."""

import math
from fractions import Fraction

import numpy as np
from numpy.typing import ArrayLike

from moe_core.reference.tokens import Array, allowed, floats, normalized_scores, tokens_of


def balance_loss(
    logits: ArrayLike,
    indices: ArrayLike,
    *,
    score: str = "softmax",
    mask: ArrayLike | None = None,
    counts: ArrayLike | None = None,
    per_sequence: bool = False,
    sequence_ids: ArrayLike | None = None,
) -> float:
    """Return ``E * sum(f * P)``."""
    values, choices = floats(logits), np.asarray(indices)
    num_experts = values.shape[-1]
    batches: dict[tuple[int, ...], list[tuple[int, ...]]] = {}
    for token in _real_tokens(values, mask):
        document = 0 if sequence_ids is None else int(np.asarray(sequence_ids)[token])
        batches.setdefault((*token[:-1], document) if per_sequence else (), []).append(token)
    loss = 0.0
    for tokens in batches.values():
        slots = [e for token in tokens for e in choices[token].tolist()]
        load = [slots.count(e) for e in range(num_experts)]
        load = load if counts is None else floats(counts).tolist()
        for token in tokens:
            for e, p in enumerate(normalized_scores(values[token].tolist(), score)):
                f = load[e] / (sum(load) or 1)
                loss += num_experts * f * p / len(tokens) / len(batches)
    return loss


def z_loss(logits: ArrayLike, *, mask: ArrayLike | None = None) -> float:
    """Return the mean of ``logsumexp ** 2``."""
    values = floats(logits)
    tokens, loss = _real_tokens(values, mask), 0.0
    for token in tokens:
        if allowed(row := values[token].tolist()):
            size = max(row) + math.log(sum(math.exp(x - max(row)) for x in row))
            loss += size * size / len(tokens)
    return loss


def bias_update(bias: ArrayLike, counts: ArrayLike, rate: float) -> Array:
    """Return the new bias."""
    result, load = floats(bias), [Fraction(count) for count in np.asarray(counts).tolist()]
    mean = sum(load) / len(load)
    for e, count in enumerate(load):
        if count != mean:
            result[e] += rate if count < mean else -rate
    return result


def load_stats(
    counts: ArrayLike, *, kept: ArrayLike | None = None
) -> tuple[float, float, int, float]:
    """Return ``(max_over_mean, entropy, idle_experts, dropped_share)``."""
    load = floats(counts).tolist()
    total = sum(load)
    if total == 0:
        return 0.0, 0.0, len(load), 0.0
    entropy = -sum(count / total * math.log(count / total) for count in load if count)
    dropped = 0.0 if kept is None else total - sum(floats(kept).tolist())
    return max(load) / (total / len(load)), entropy, load.count(0), dropped / total


def _real_tokens(logits: Array, mask: ArrayLike | None) -> list[tuple[int, ...]]:
    return [token for token in tokens_of(logits) if mask is None or np.asarray(mask)[token]]
