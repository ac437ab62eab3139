"""Each expert's use, and the choice among experts."""

import torch
from hypothesis import given
from hypothesis import strategies as st

from moe_core import Routing, expert_usage, reference, select_experts
from moe_core.testing import strategies
from property_tests.support import assert_same, normal, quick, routings, twin

# Few values, so that there are ties and zeros.
SCORES = st.lists(st.sampled_from([0.0, 0.25, 1.0, 1.5, 7.0]), min_size=1, max_size=12)
SHARES = st.sampled_from([0.01, 0.2, 0.5, 0.9, 1.0])


@quick
@given(routings(), st.data())
def test_usage_equals_its_twin_whatever_empty_slots_and_padding_hold(drawn, data):
    (weights, indices), experts = drawn
    mask = data.draw(st.none() | strategies.masks(indices.shape[:-1]))
    unused = indices < 0 if mask is None else (indices < 0) | ~mask[..., None]
    norms = normal(indices.shape).abs().masked_fill(unused, torch.nan)
    arguments = Routing((weights - 0.3).masked_fill(unused, torch.nan), indices), norms, experts
    usage = expert_usage(*arguments, mask=mask)
    assert_same(usage, twin(reference.expert_usage, *arguments, mask=mask))
    assert usage.saliency.isfinite().all()


@quick
@given(routings(), st.integers(0, 7))
def test_the_usage_of_two_batches_adds_up_to_that_of_both(drawn, cut):
    routing, experts = drawn
    flat = [t.reshape(-1, t.shape[-1]) for t in (*routing, normal(routing.indices.shape).abs())]

    def totals(rows):
        counts, weight, saliency = expert_usage(
            (flat[0][rows], flat[1][rows]), flat[2][rows], experts
        )
        return torch.stack([counts, weight, saliency * counts])

    assert_same(totals(slice(cut)) + totals(slice(cut, None)), totals(slice(None)))


@quick
@given(SCORES, st.integers(1, 3), st.data())
def test_keeping_takes_the_best_of_each_group(scores, groups, data):
    size, each = len(scores), data.draw(st.integers(1, len(scores)))
    scores = torch.tensor([data.draw(st.permutations(scores)) for _ in range(groups)]).flatten()
    options = {"keep": each * groups, "groups": groups}
    chosen = select_experts(scores, **options)
    assert_same(chosen, twin(reference.select_experts, scores, **options))
    is_kept = torch.zeros(groups * size, dtype=torch.bool).index_fill(0, chosen, True)
    for own, kept in zip(scores.view(groups, -1), is_kept.view(groups, -1), strict=True):
        assert kept.sum() == each
        assert (own[~kept] <= own[kept].min()).all()


@quick
@given(SCORES, SHARES)
def test_a_share_is_reached_by_the_fewest_experts(scores, share):
    scores = torch.tensor(scores, dtype=torch.float64)
    chosen = select_experts(scores, share=share)
    assert_same(chosen, twin(reference.select_experts, scores, share=share))
    assert scores[chosen].sum() >= share * scores.sum()
    if len(chosen):
        assert scores.topk(len(chosen) - 1).values.sum() < share * scores.sum()
