"""``plan_replicas``: its twin, its invariants, and how even it makes a load."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from moe_core import plan_replicas, reference
from property_tests.support import quick


@st.composite
def problems(draw):
    ranks, held = draw(st.integers(1, 6)), draw(st.integers(1, 4))
    rng = np.random.default_rng(draw(st.integers(0, 2**16)))
    shares = rng.dirichlet(np.full(ranks * held, draw(st.sampled_from([0.05, 0.5, 20]))))
    sizes = rng.integers(0, draw(st.sampled_from([1, 8, 600])), ranks)
    counts = np.stack([rng.multinomial(size, shares) for size in sizes])
    options = {"cost": draw(st.sampled_from([0, 0, 1, 20])), "tolerance": draw(st.floats(0, 0.3))}
    return counts, draw(st.integers(0, min(3, ranks * held))), options


def outcome(counts, plan):
    """What is left for the owners, each rank's slots, and the loans that it has a part in."""
    (borrowed, slots), ranks = (part.numpy() for part in plan), len(counts)
    left, loans = counts.copy(), (borrowed >= 0).sum(1)
    for rank, spare in np.argwhere(borrowed >= 0):
        left[:, borrowed[rank, spare]] -= slots[:, rank, spare]
        loans[borrowed[rank, spare] // (counts.shape[1] // ranks)] += 1
    return left, left.sum(0).reshape(ranks, -1).sum(1) + slots.sum((0, 2)), loans


@quick
@given(problems())
def test_it_equals_its_twin(problem):
    counts, spares, options = problem
    given = torch.tensor(counts)
    expected = reference.plan_replicas(counts, spares, **options)
    for ours, theirs in zip(plan_replicas(given, spares, **options), expected, strict=True):
        np.testing.assert_array_equal(ours.numpy(), theirs, strict=True)
    np.testing.assert_array_equal(given.numpy(), counts)


@quick
@given(problems())
def test_every_slot_runs_once_within_the_spares_and_no_rank_is_worse_off(problem):
    counts, spares, options = problem
    plan, ranks = plan_replicas(torch.tensor(counts), spares, **options), len(counts)
    left, rows, loans = outcome(counts, plan)
    assert plan.borrowed.shape == (ranks, spares)
    assert min(plan.slots.numpy().min(initial=0), left.min()) >= 0
    assert rows.sum() == counts.sum()
    assert ((plan.slots.sum(0) > options["cost"]) == (plan.borrowed >= 0)).all()
    assert not plan.slots[:, plan.borrowed < 0].any()
    for rank, experts in enumerate(plan.borrowed.tolist()):
        real = [expert for expert in experts if expert >= 0]
        assert experts[: len(real)] == real
        assert len(set(real)) == len(real)
        assert all(expert // (counts.shape[1] // ranks) != rank for expert in real)
    before = counts.sum(0).reshape(ranks, -1).sum(1)
    assert not loans.any() or (rows + options["cost"] * loans).max() < before.max()
    if before.max() * ranks <= (1 + options["tolerance"]) * before.sum():
        assert not loans.any()


def hot(ranks, slots=8192):
    shares = np.full(64, 0.6 / 63)
    shares[5] = 0.4
    return np.random.default_rng(0).multinomial(slots, shares, ranks)


@pytest.mark.parametrize(("ranks", "before", "after"), [(4, 2.1, 1.1), (64, 25, 1.25)])
@pytest.mark.parametrize("cost", [0, 80])
def test_one_spare_evens_out_an_expert_with_two_fifths_of_the_slots(ranks, before, after, cost):
    counts = hot(ranks)
    assert counts.sum(0).reshape(ranks, -1).sum(1).max() > before * 8192
    _, rows, _ = outcome(counts, plan_replicas(torch.tensor(counts), 1, cost=cost))
    assert rows.max() <= after * 8192


def test_an_expert_that_costs_more_than_it_saves_stays_at_home():
    counts = torch.tensor([[100, 0], [100, 0]])
    assert plan_replicas(counts, 1, cost=40).borrowed.tolist() == [[-1], [0]]
    assert plan_replicas(counts, 1, cost=100).borrowed.tolist() == [[-1], [-1]]


def test_an_owner_lends_to_fewer_ranks_where_sending_to_all_would_take_longer():
    counts = hot(64)
    _, rows, loans = outcome(counts, plan_replicas(torch.tensor(counts), 1, cost=600))
    assert loans[5] < 32
    assert (rows + 600 * loans).max() < 63 * 600 / 2
