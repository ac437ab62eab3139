"""Each expert's use, one slot at a time, and the choice among experts."""

import numpy as np
from numpy.typing import ArrayLike

from moe_core.reference.tokens import Array, floats


def expert_usage(
    routing: tuple[ArrayLike, ArrayLike],
    norms: ArrayLike,
    num_experts: int,
    *,
    mask: ArrayLike | None = None,
) -> tuple[Array, Array, Array]:
    """Return ``(counts, weight, saliency)``."""
    weights, indices, norms = floats(routing[0]), np.asarray(routing[1]), floats(norms)
    slots: list[list[tuple[int, ...]]] = [[] for _ in range(num_experts)]
    for slot in np.ndindex(indices.shape):
        if indices[slot] >= 0 and (mask is None or np.asarray(mask)[slot[:-1]]):
            slots[indices[slot]].append(slot)
    sizes = [[abs(weights[slot]) * norms[slot] for slot in own] for own in slots]
    return (
        np.array([len(own) for own in slots], dtype=np.int64),
        floats([sum(weights[slot] for slot in own) for own in slots]),
        floats([np.mean(own) if own else 0.0 for own in sizes]),
    )


def select_experts(
    scores: ArrayLike, *, keep: int | None = None, share: float | None = None, groups: int = 1
) -> Array:
    """Return the selected experts, ascending."""
    values = floats(scores).tolist()
    ranked = sorted(range(len(values)), key=lambda expert: -values[expert])
    size, chosen = len(values) // groups, list[int]()
    for expert in ranked:
        if keep is not None:
            is_wanted = sum(other // size == expert // size for other in chosen) < keep // groups
        else:
            total = sum(values[other] for other in ranked)
            is_wanted = sum(values[other] for other in chosen) < (share or 0) * total
        chosen += [expert] * is_wanted
    return np.array(sorted(chosen), dtype=np.int64)
