"""Borrowed experts, one slot at a time."""

import numpy as np
from numpy.typing import ArrayLike

from moe_core.reference.tokens import Array


def plan_replicas(
    counts: ArrayLike, spare_experts: int, *, cost: int = 0, tolerance: float = 0.05
) -> tuple[Array, Array]:
    """Return ``(borrowed, slots)``."""
    left = np.array(counts, dtype=np.int64)
    ranks, total = len(left), int(left.sum())
    owners = np.arange(left.shape[1]) // (left.shape[1] // ranks)
    before = [int(left[:, owners == rank].sum()) for rank in range(ranks)]

    def attempt(limit: int) -> list[tuple[int, int, int]] | None:
        work, unlent = list(before), left.sum(0)
        loans: list[tuple[int, int, int]] = []
        for owner in np.argsort([-n for n in before], kind="stable"):
            while work[owner] > limit:
                free = [
                    rank
                    for rank in range(ranks)
                    if before[rank] < limit and [r for r, _, _ in loans].count(rank) < spare_experts
                ]
                if not free:
                    return None
                rank = min(free, key=lambda rank: work[rank])
                expert = int(np.where(owners == owner, unlent, -1).argmax())
                room, excess = limit - (work[rank] + cost), work[owner] + cost - limit
                if (moved := min(int(unlent[expert]), room, excess)) <= cost:
                    return None
                loans.append((rank, expert, moved))
                unlent[expert] -= moved
                work[rank] += cost + moved
                work[owner] += cost - moved
        return loans

    best: list[tuple[int, int, int]] = []
    low, high = -(-total // ranks) - 1, max(before)
    is_uneven = high * ranks > (1 + tolerance) * total
    while is_uneven and high - low > max(1, total // ranks // 100):
        found = attempt(limit := (low + high) // 2)
        low, high, best = (limit, high, best) if found is None else (low, limit, found)

    borrowed = np.full((ranks, spare_experts), -1, dtype=np.int64)
    slots = np.zeros((ranks, ranks, spare_experts), dtype=np.int64)
    for rank, expert, _ in best:
        borrowed[rank, list(borrowed[rank]).index(-1)] = expert
    for only_own in (True, False):
        for rank, expert, moved in best:
            spare = list(borrowed[rank]).index(expert)
            for source in [rank] if only_own else np.roll(range(ranks), -owners[expert] - 1):
                while left[source, expert] and slots[:, rank, spare].sum() < moved:
                    left[source, expert] -= 1
                    slots[source, rank, spare] += 1
    return borrowed, slots
