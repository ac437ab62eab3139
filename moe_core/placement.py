"""Planning which rank should hold which expert. This runs on the host, between steps."""

from collections.abc import Iterator
from itertools import chain, combinations, islice
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from moe_core import checks

_Ints = NDArray[np.int64]
_Floats = NDArray[np.float64]

# Rounds without progress before the search ends. A way out of a local best can first go uphill.
_PATIENCE = 12
# Each round tries every swap for the worst ranks: one, or as many as hold this many slots.
_SLOTS_TRIED = 16
# Further searches, where groups straddle ranks.
_RESTARTS = 10
# Where the tolerance is out of reach, a gain below this share is not worth further moves.
_SMALL_GAIN = 0.005
_ROUNDING = 1e-12


def plan_placement(
    loads: Tensor,
    num_ranks: int,
    *,
    tolerance: float = 0.1,
    beam_width: int = 8,
    group_swap_factor: float = 0.4,
    num_groups: int | None = None,
) -> Tensor:
    """Plan a few swaps that even out the ranks' loads; return the expert for each slot.

    Expert ``e`` is now in slot ``e``, and each rank holds ``experts / num_ranks`` consecutive
    slots, so ``loads[result]`` is the new load of each slot. A beam search adds one swap a round,
    and stops once every rank is within ``tolerance`` of the mean. Where it finds no such plan, it
    only relieves the busiest rank, which sets the time of a step. That rank's load never rises.

    In the tests, with up to 16 experts, the busiest rank ends within the tolerance or within 2% of
    the optimum.

    Args:
        loads: ``[experts]``, counts or averages.
        num_ranks: Must divide the number of experts.
        tolerance: A share of the mean load.
        beam_width: Plans kept in each round.
        group_swap_factor: Penalises using a rank again: a swap's gain is divided by
            ``1 + group_swap_factor`` for each of its ranks that an earlier swap used.
        num_groups: Keep the groups of ``route(groups=(num_groups, ...))`` intact: only whole
            groups swap, and experts within a group.

    Example:
        >>> plan_placement(torch.tensor([8, 6, 3, 1]), 2)
        tensor([2, 1, 0, 3])
    """
    checks.check_tensor("loads", loads)
    on_host = loads.detach().cpu()
    checks.check_counts("loads", on_host)
    num_experts = loads.shape[0]
    num_groups = 1 if num_groups is None else num_groups
    for name, parts in (("num_ranks", num_ranks), ("num_groups", num_groups)):
        checks.check_int(name, parts)
        if num_experts % parts:
            raise ValueError(f"{name}={parts} does not divide the {num_experts} experts in loads")
    checks.check_number("tolerance", tolerance, 0)
    checks.check_int("beam_width", beam_width)
    checks.check_number("group_swap_factor", group_swap_factor, 0)
    values = on_host.double().numpy()
    if not values.any():
        return torch.arange(num_experts, device=loads.device)

    # Groups that never straddle two ranks move as single experts would.
    unit = num_experts // num_groups if num_groups % num_ranks == 0 else 1
    values = (values / values.max()).reshape(-1, unit).sum(1)
    search = _Search(values, num_ranks, 1 if unit > 1 else num_groups, tolerance)
    units = search.settle(search.run(beam_width, group_swap_factor))
    return torch.as_tensor((units[:, None] * unit + np.arange(unit)).ravel(), device=loads.device)


class _Plan(NamedTuple):
    experts: _Ints  # Of each slot.
    totals: _Floats  # Of each rank, over the mean.
    used: NDArray[np.bool_]  # The ranks that its swaps touched.


class _Search:
    """A beam search that draws the ranks' totals into the band ``low..high``."""

    def __init__(self, loads: _Floats, num_ranks: int, num_groups: int, tolerance: float) -> None:
        slots = np.arange(len(loads))
        self.num_ranks, self.per_rank = num_ranks, len(loads) // num_ranks
        self.groups = slots.reshape(1 if num_groups == len(loads) else num_groups, -1)
        self.rank_of, self.group_of = slots // self.per_rank, slots // self.groups.shape[1]
        self.loads = loads * (num_ranks / loads.sum())
        self.start = self._plan(slots, np.zeros(num_ranks, dtype=bool))
        self.small_gain = min(tolerance, _SMALL_GAIN)
        # At best, the hottest expert shares its rank with the coldest ones.
        floor = self.loads.max() + np.sort(self.loads)[: self.per_rank - 1].sum()
        self.low, self.high = 1 - tolerance - _ROUNDING, 1 + tolerance + _ROUNDING
        if floor > self.high:
            self.low, self.high = 0.0, floor * (1 + self.small_gain) + _ROUNDING
        self.high = min(self.high, self.start.totals.max() + _ROUNDING)

    def run(self, beam_width: int, penalty: float) -> _Ints:
        """The first plan inside the band, or else the first that is nearly the best."""
        leaders = []
        for start, swap_groups in self._starts():
            for plan in self._explore(start, beam_width, penalty, swap_groups):
                if not self._cost(plan.totals).any():
                    return plan.experts
                leaders.append(plan)
        best = min(plan.totals.max() for plan in leaders)
        enough = self.high if best <= self.high else best * (1 + self.small_gain) + _ROUNDING
        return next(plan.experts for plan in leaders if plan.totals.max() <= enough)

    def settle(self, experts: _Ints) -> _Ints:
        """Put an expert that left its rank and came back into its old slot."""
        experts = experts.copy()
        for slot in range(len(experts)):
            while (home := experts[slot]) != slot and (
                self.rank_of[home] == self.rank_of[slot]
                and self.group_of[home] == self.group_of[slot]
            ):
                experts[[slot, home]] = experts[[home, slot]]
        return experts

    def _starts(self) -> Iterator[tuple[_Plan, bool]]:
        """Plans to search from, and whether that search may swap whole groups."""
        yield self.start, False
        # Groups that fill whole ranks would only trade names.
        if self.groups.shape[1] % self.per_rank == 0:
            return
        yield self.start, True
        # A swap of groups may pay only after several swaps within them, which a beam cannot see.
        heaviest = self.groups[np.argsort(-self.loads[self.groups].sum(1), kind="stable")]
        triples = (t for a, b, c in combinations(heaviest, 3) for t in ((a, b, c), (a, c, b)))
        for first, *others in islice(chain(combinations(heaviest, 2), triples), _RESTARTS):
            plan = self.start
            for second in others:
                plan = self._swapped(plan, first, second)
            yield plan, False

    def _explore(
        self, start: _Plan, width: int, penalty: float, swap_groups: bool
    ) -> Iterator[_Plan]:
        """The beam's plans, round by round, until it stalls."""
        beam, seen = [start], {self._identity(start)}
        lowest, stalled = np.inf, 0
        while beam and stalled < _PATIENCE:
            yield from beam
            costs = [self._cost(plan.totals).sum() for plan in beam]
            stalled = 0 if min(costs) < lowest * 0.999 else stalled + 1
            lowest = min(lowest, *costs)
            options = []
            for plan, cost in zip(beam, costs, strict=True):
                for first, second, gain, reused in self._swaps(plan, swap_groups):
                    left = cost - np.minimum(gain, gain / (1 + penalty) ** reused)
                    best = _smallest(left, 4 * width)
                    options += [(left[i], plan, first[i], second[i]) for i in best]
            beam = []
            for _, plan, first, second in sorted(options, key=lambda option: option[0]):
                child = self._swapped(plan, first, second)
                if (identity := self._identity(child)) not in seen:
                    seen.add(identity)
                    beam.append(child)
                    if len(beam) == width:
                        break

    def _swaps(
        self, plan: _Plan, swap_groups: bool
    ) -> Iterator[tuple[_Ints, _Ints, _Floats, _Ints]]:
        """For each kind of swap: both sides' slots, the fall in cost, and the ranks used again."""
        loads, totals, cost = self.loads[plan.experts], plan.totals, self._cost(plan.totals)
        worst = np.argsort(-cost, kind="stable")[: max(_SLOTS_TRIED // self.per_rank, 1)]
        tried = np.zeros(self.num_ranks, dtype=bool)
        tried[worst] = True

        slots = np.flatnonzero(tried[self.rank_of])
        rank, group = self.rank_of[slots, None], self.group_of[slots, None]
        once = (rank < self.rank_of) | ~tried[self.rank_of]
        rows, second = np.nonzero(once & (group == self.group_of))
        first = slots[rows]
        a, b, shift = self.rank_of[first], self.rank_of[second], loads[second] - loads[first]
        gain = cost[a] + cost[b] - self._cost(totals[a] + shift) - self._cost(totals[b] - shift)
        yield first, second, gain, plan.used[a].astype(np.int64) + plan.used[b]

        if not swap_groups:
            return
        involved = np.asarray(tried[self.rank_of[self.groups]].any(1))
        ids = np.arange(len(self.groups))
        a, b = np.nonzero(involved[:, None] & ((ids[:, None] < ids) | ~involved))
        # Like replaces like, which keeps what earlier swaps within the two groups achieved.
        by_load = np.take_along_axis(self.groups, loads[self.groups].argsort(1, kind="stable"), 1)
        first, second = by_load[a], by_load[b]
        shift, change = loads[second] - loads[first], np.zeros((len(a), self.num_ranks))
        np.add.at(change, (np.arange(len(a))[:, None], self.rank_of[first]), shift)
        np.add.at(change, (np.arange(len(a))[:, None], self.rank_of[second]), -shift)
        gain = cost.sum() - self._cost(totals + change).sum(1)
        yield first, second, gain, ((change != 0) & plan.used).sum(1)

    def _cost(self, totals: _Floats) -> _Floats:
        """How far each rank is outside the band. Overload counts more, as it costs time."""
        over, under = np.maximum(totals - self.high, 0), np.maximum(self.low - totals, 0)
        cost: _Floats = over**2 + 1e-4 * under**2
        return cost

    def _swapped(self, plan: _Plan, first: _Ints, second: _Ints) -> _Plan:
        experts, used = plan.experts.copy(), plan.used.copy()
        experts[first], experts[second] = plan.experts[second], plan.experts[first]
        used[self.rank_of[first]] = used[self.rank_of[second]] = True
        return self._plan(experts, used)

    def _plan(self, experts: _Ints, used: NDArray[np.bool_]) -> _Plan:
        return _Plan(experts, self.loads[experts].reshape(self.num_ranks, -1).sum(1), used)

    def _identity(self, plan: _Plan) -> bytes:
        """The same for plans that differ only in the names of ranks, or of equal experts."""
        return np.sort(plan.totals).round(11).tobytes()


def _smallest(values: _Floats, count: int) -> _Ints:
    """Positions of the smallest values, ties to the first, so that every host plans the same."""
    limit = np.partition(values, count)[count] if len(values) > count else np.inf
    near = np.flatnonzero(values <= limit)
    return near[np.argsort(values[near], kind="stable")[:count]]
