"""Token-choice routing, one token at a time."""

import math

import numpy as np
from numpy.typing import ArrayLike

from moe_core.reference.tokens import (
    Array,
    Pair,
    allowed,
    empty_routing,
    floats,
    normalized_scores,
    ranked,
    real_logits,
    scores,
    tokens_of,
)


def route(
    logits: ArrayLike,
    k: int,
    *,
    score: str = "softmax",
    normalize: bool | None = None,
    scale: float = 1.0,
    bias: ArrayLike | None = None,
    groups: tuple[int, int] | None = None,
    group_score: str = "top2_sum",
    mask: ArrayLike | None = None,
    indices: ArrayLike | None = None,
) -> Pair:
    """Return ``(weights, indices)``."""
    values = real_logits(logits, mask)
    weights, result = empty_routing(values.shape[:-1], k)
    for token in tokens_of(values):
        row = values[token].tolist()
        if indices is None:
            choices = _preferences(row, score, bias, groups, group_score)[:k]
        else:
            choices = np.asarray(indices)[token].tolist()
        filled = [(j, e) for j, e in enumerate(choices) if e >= 0 and row[e] != -math.inf]
        if normalize or (normalize is None and k > 1):
            sizes = normalized_scores([row[e] for _, e in filled], score)
        else:
            every = scores(row, score)
            sizes = [every[e] for _, e in filled]
        for (j, e), size in zip(filled, sizes, strict=True):
            weights[token][j], result[token][j] = scale * size, e
    return weights, result


def routing_map(routing: tuple[ArrayLike, ArrayLike], num_experts: int) -> Pair:
    """Return ``(probs, chosen)``."""
    weights, indices = floats(routing[0]), np.asarray(routing[1])
    probs = np.zeros((*indices.shape[:-1], num_experts))
    chosen = np.zeros(probs.shape, dtype=bool)
    for token in tokens_of(indices):
        for weight, e in zip(weights[token], indices[token], strict=True):
            if e >= 0:
                probs[token][e] += weight
                chosen[token][e] = True
    return probs, chosen


def from_routing_map(probs: ArrayLike, chosen: ArrayLike, k: int | None = None) -> Pair:
    """Return ``(weights, indices)``."""
    values, flags = floats(probs), np.asarray(chosen)
    weights, indices = empty_routing(values.shape[:-1], values.shape[-1] if k is None else k)
    for token in tokens_of(values):
        row = values[token].tolist()
        for j, e in enumerate(ranked(row, np.flatnonzero(flags[token]).tolist())):
            weights[token][j], indices[token][j] = row[e], e
    return weights, indices


def add_noise(
    logits: ArrayLike, policy: str, *, draws: ArrayLike, eps: float = 0.01, std: float | None = None
) -> Array:
    """``draws``, shaped as ``logits``, is uniform in 0..1 for jitter and else standard normal."""
    values, numbers = floats(logits), floats(draws)
    for at in np.ndindex(values.shape):
        if policy.lower() == "jitter":
            values[at] *= 1 - eps + 2 * eps * numbers[at]
        else:
            values[at] += numbers[at] * (values.shape[-1] ** -2 if std is None else std)
    return values


def _preferences(
    row: list[float],
    score: str,
    bias: ArrayLike | None,
    groups: tuple[int, int] | None,
    group_score: str,
) -> list[int]:
    """Every expert that the token may use, best first."""
    if bias is None and groups is None:
        return ranked(row, allowed(row))
    keys = scores(row, score)
    if bias is not None:
        keys = [key + shift for key, shift in zip(keys, floats(bias).tolist(), strict=True)]
    experts = ranked(keys, [e for e in allowed(row) if keys[e] != -math.inf])
    if groups is None:
        return experts
    num_groups, top_groups = groups
    size, merits = len(row) // num_groups, []
    for group in range(num_groups):
        best = [keys[e] for e in experts if e // size == group][: 1 if group_score == "max" else 2]
        merits.append(sum(best) if best else -math.inf)
    kept = ranked(merits, range(num_groups))[:top_groups]
    return [e for e in experts if e // size in kept]
