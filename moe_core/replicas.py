"""Planning which ranks borrow a hot expert for one batch. This runs on the host."""

import heapq
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from moe_core import checks

_MAX_RANKS = 1024  # The plan has an entry for each pair of them.


class ReplicaPlan(NamedTuple):
    """Who borrows which expert, and whose slots go there. All other slots go to the owner.

    Attributes:
        borrowed: ``[ranks, spare_experts]``: the experts that each rank borrows, and then -1.
        slots: ``[ranks, ranks, spare_experts]``: rank ``s`` sends ``slots[s, r, j]`` of its slots
            of the expert ``borrowed[r, j]`` to rank ``r``.
    """

    borrowed: Tensor
    slots: Tensor


class _Loan(NamedTuple):
    borrower: int
    spare: int
    expert: int
    slots: int


def plan_replicas(
    counts: Tensor, spare_experts: int, *, cost: int = 0, tolerance: float = 0.05
) -> ReplicaPlan:
    """Plan copies of hot experts on idle ranks, so that the busiest rank has less to do.

    A rank's work is its slots, plus ``cost`` for each expert that it lends or borrows. For a limit
    on that, the ranks above it lend their hottest experts to those with the most room. Bisection
    finds the lowest such limit, to a hundredth of the mean. A borrower takes its own slots first,
    and the owner's last, as those need not travel.

    Every slot runs exactly once, and no rank ends with more work than the busiest one had.

    Args:
        counts: ``[ranks, experts]``, the slots that each rank's tokens give to each expert. Each
            rank owns ``experts / ranks`` consecutive experts. At most 1,024 ranks.
        spare_experts: The most that a rank may borrow.
        cost: The time of moving one expert, in slots.
        tolerance: Nothing is borrowed while the busiest rank is within this share of the mean.

    Example:
        >>> plan = plan_replicas(torch.tensor([[9, 1], [5, 1]]), 1)
        >>> plan.borrowed.tolist(), plan.slots[:, 1].tolist()
        ([[-1], [0]], [[1], [5]])

    Reference: He et al., FasterMoE, 2022; Least-Loaded Expert Parallelism, arXiv:2601.17111.
    """
    table = _checked(counts, spare_experts, cost, tolerance)
    ranks, totals = len(table), table.sum(0).reshape(len(table), -1)
    loads, loans = totals.sum(1).tolist(), []
    low, high = (sum(loads) - 1) // ranks, max(loads)  # Out of reach, and reached.
    if high * ranks > (1 + tolerance) * sum(loads):
        experts = totals.tolist()
        while high - low > max(1, sum(loads) // (100 * ranks)):
            limit = (low + high) // 2
            if (found := _loans_for(limit, experts, loads, spare_experts, cost)) is None:
                low = limit
            else:
                high, loans = limit, found
    arrays = _as_arrays(loans, table, spare_experts)
    return ReplicaPlan(*(torch.as_tensor(array, device=counts.device) for array in arrays))


def _checked(counts: Tensor, spare_experts: int, cost: int, tolerance: float) -> NDArray[np.int64]:
    """A copy of ``counts``."""
    checks.check_integer("counts", counts)
    if counts.dim() != 2 or not counts.numel() or counts.shape[1] % counts.shape[0]:
        raise ValueError(
            f"counts has shape {tuple(counts.shape)}; expected [ranks, experts], with as many "
            "experts on each rank"
        )
    if len(counts) > _MAX_RANKS:
        raise ValueError(f"counts has {len(counts)} ranks; plan for at most {_MAX_RANKS} at a time")
    checks.check_int("spare_experts", spare_experts, 0)
    if spare_experts > counts.shape[1]:
        raise ValueError(
            f"spare_experts={spare_experts} is more than the {counts.shape[1]} experts in counts"
        )
    checks.check_int("cost", cost, 0)
    checks.check_number("tolerance", tolerance, 0)
    table = counts.cpu().numpy().astype(np.int64)
    if table.min() < 0:
        raise ValueError(f"counts holds {table.min()}; expected no negative number")
    return table


def _loans_for(
    limit: int, experts: list[list[int]], loads: list[int], spares: int, cost: int
) -> list[_Loan] | None:
    """Loans that bring every rank's work to ``limit`` or less, if the greedy choice finds any."""
    idle = [(load, rank, 0) for rank, load in enumerate(loads) if load < limit and spares]
    heapq.heapify(idle)
    loans = []
    for owner in sorted(range(len(loads)), key=lambda rank: -loads[rank]):
        if (work := loads[owner]) <= limit:
            break
        left = [(-n, e) for e, n in enumerate(experts[owner], owner * len(experts[owner]))]
        heapq.heapify(left)
        while work > limit:
            if not idle:
                return None
            (load, borrower, spare), (negative, expert) = heapq.heappop(idle), left[0]
            moved = min(-negative, limit - load - cost, work + cost - limit)
            if moved <= cost:
                return None
            loans.append(_Loan(borrower, spare, expert, moved))
            work += cost - moved
            heapq.heapreplace(left, (negative + moved, expert))
            if spare + 1 < spares:
                heapq.heappush(idle, (load + moved + cost, borrower, spare + 1))
    return loans


def _as_arrays(
    loans: list[_Loan], left: NDArray[np.int64], spares: int
) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    ranks, held = len(left), left.shape[1] // len(left)
    borrowed = np.full((ranks, spares), -1, dtype=np.int64)
    slots = np.zeros((ranks, ranks, spares), dtype=np.int64)
    for borrower, spare, expert, moved in loans:
        borrowed[borrower, spare] = expert
        slots[borrower, borrower, spare] = own = min(moved, left[borrower, expert])
        left[borrower, expert] -= own
    for borrower, spare, expert, moved in loans:
        sources = (np.arange(ranks) + expert // held + 1) % ranks
        wanted, offered = moved - slots[borrower, borrower, spare], left[sources, expert]
        taken = np.clip(wanted - (offered.cumsum() - offered), 0, offered)
        slots[sources, borrower, spare] += taken
        left[sources, expert] -= taken
    return borrowed, slots
