"""Quantile balancing, one gap at a time."""

import bisect
import math
from fractions import Fraction

import numpy as np
from numpy.typing import ArrayLike

from moe_core.reference.tokens import Array, allowed, floats, scores, tokens_of

_EDGES = tuple(1e-6 * math.sinh(number / 32) for number in range(-512, 513))


def quantile_histogram(
    logits: ArrayLike,
    k: int,
    bias: ArrayLike,
    *,
    score: str = "softmax",
    mask: ArrayLike | None = None,
) -> Array:
    """Return ``[experts, 1024]`` counts of the (k + 1)-th best biased score less an expert's."""
    values, shifts = floats(logits), floats(bias).tolist()
    histogram = np.zeros((values.shape[-1], len(_EDGES) - 1), dtype=np.int64)
    for token in tokens_of(values):
        if mask is not None and not np.asarray(mask)[token]:
            continue
        row = values[token].tolist()
        keys = {e: scores(row, score)[e] + shifts[e] for e in allowed(row)}
        cutoff = sorted(keys.values(), reverse=True)[k] if len(keys) > k else -math.inf
        for e in range(len(row)):
            gap = cutoff - keys[e] if e in keys else math.inf
            histogram[e, bisect.bisect_right(_EDGES[1:-1], gap)] += 1
    return histogram


def quantile_update(bias: ArrayLike, histogram: ArrayLike, k: int, rate: float = 1.0) -> Array:
    """Return the new bias."""
    rows, steps = np.asarray(histogram).tolist(), []
    for row in rows:
        left, place = Fraction(sum(row) * k, len(rows)), 0
        while place < len(row) - 1 and row[place] <= left:
            left, place = left - row[place], place + 1
        share = float(left / (row[place] or 1))
        steps.append(_EDGES[place] + share * (_EDGES[place + 1] - _EDGES[place]))
    return floats(bias) + rate * (floats(steps) - sum(steps) / len(steps))
