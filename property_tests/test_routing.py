import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import moe_core
from moe_core import reference
from moe_core.ranking import _top_without_branches, ranked_positions, top_indices
from moe_core.testing import strategies
from property_tests.support import (
    ANY_DTYPE,
    SCORES,
    assert_gradient,
    assert_same,
    batches,
    normal,
    quick,
    routings,
    twin,
)

WEIGHING = st.fixed_dictionaries(
    {
        "score": SCORES,
        "normalize": st.sampled_from([None, True, False]),
        "scale": st.sampled_from([1.0, 2.5]),
    }
)


@quick
@given(batches(ANY_DTYPE), WEIGHING, st.data())
def test_route_equals_its_twin(batch, options, data):
    logits, mask = batch
    k, before = data.draw(st.integers(1, logits.shape[-1])), logits.clone()
    got = moe_core.route(logits, k, mask=mask, **options)
    assert_same(got, twin(reference.route, logits, k, mask=mask, **options))
    assert got.weights.dtype == torch.promote_types(logits.dtype, torch.float32)
    torch.testing.assert_close(logits, before, rtol=0, atol=0, equal_nan=True)


@quick
@given(batches(num_experts=12, extremes=False), WEIGHING, st.data())
def test_route_with_a_bias_and_groups_equals_its_twin(batch, options, data):
    logits, mask = batch
    groups = data.draw(st.sampled_from([None, (1, 1), (2, 1), (3, 2), (4, 2), (6, 3), (12, 5)]))
    k = data.draw(st.integers(1, 12 if groups is None else 12 // groups[0] * groups[1]))
    bias = data.draw(st.sampled_from([None, torch.zeros(12), normal(12) / 4, normal(12) - 5]))
    group_score = data.draw(st.sampled_from(["top2_sum", "max"]))
    if groups is not None and group_score == "top2_sum":
        # sigmoid(x) + sigmoid(-x) is 1 for every x, a tie that only rounding would break.
        logits = logits + 0.1
    options = {**options, "mask": mask, "bias": bias, "groups": groups, "group_score": group_score}
    assert_same(moe_core.route(logits, k, **options), twin(reference.route, logits, k, **options))


@quick
@given(batches(ANY_DTYPE), WEIGHING, st.data())
def test_replayed_choices_equal_the_twin(batch, options, data):
    logits, mask = batch
    drawn = strategies.routings(math.prod(logits.shape[:-1]), logits.shape[-1])
    indices = data.draw(drawn)[0].indices
    k = indices.shape[-1]
    options = {**options, "mask": mask, "indices": indices.reshape(*logits.shape[:-1], k)}
    assert_same(moe_core.route(logits, k, **options), twin(reference.route, logits, k, **options))


@pytest.mark.parametrize("router", [moe_core.route, moe_core.sinkhorn_route])
@quick
@given(batches(extremes=False), WEIGHING, st.sampled_from([0, -45, 30]), st.data())
def test_gradients_follow_the_chosen_weights(router, batch, options, shift, data):
    logits, options = batch[0] + shift, {**options, "mask": batch[1]}
    k = data.draw(st.integers(1, logits.shape[-1]))
    choices = router(logits, k, **options).indices
    assert_gradient(
        lambda x: router(x, k, **options).weights,
        lambda x: twin(reference.route, x, k, indices=choices, **options)[0],
        logits,
    )


@quick
@given(strategies.logits(70, 37, dtypes=ANY_DTYPE), st.integers(1, 37), st.booleans())
def test_every_way_of_ranking_gives_one_order(logits, k, with_nan):
    keys = logits if logits.dtype == torch.float64 else logits.float()
    if with_nan:
        keys[::3, 5::7], keys[::2, 3], keys[::5, 1], keys[::5, 0] = math.nan, -math.nan, 0.0, -0.0
    expected = [reference.tokens.ranked(row, range(37))[:k] for row in keys.tolist()]
    assert top_indices(keys, k).tolist() == expected
    assert top_indices(keys[:9], k).tolist() == expected[:9]
    assert _top_without_branches(keys, k).tolist() == expected
    assert ranked_positions(keys)[:, :k].tolist() == expected
    assert torch.vmap(lambda row: top_indices(row, k))(keys).tolist() == expected


@quick
@given(routings())
def test_the_routing_map_and_its_inverse_equal_their_twins(pair):
    (weights, indices), experts = pair
    dense = moe_core.routing_map(pair[0], experts)
    assert_same(dense, twin(reference.routing_map, *pair))
    for k in (None, indices.shape[-1]):
        back = moe_core.from_routing_map(*dense, k)
        assert_same(back, twin(reference.from_routing_map, *dense, k))
        assert_same(moe_core.routing_map(back, experts), dense)
    assert_gradient(
        lambda w: moe_core.routing_map((w, indices), experts)[0],
        lambda w: twin(reference.routing_map, (w, indices), experts)[0],
        weights,
    )
    assert_gradient(
        lambda p: moe_core.from_routing_map(p, dense[1]).weights,
        lambda p: twin(reference.from_routing_map, p, dense[1])[0],
        normal(dense[0].shape, seed=3),
    )


@quick
@given(
    batches(ANY_DTYPE, extremes=False),
    st.sampled_from(["jitter", "Jitter", "GAUSSIAN"]),
    st.sampled_from([None, 0.5]),
)
def test_noise_equals_its_twin(batch, policy, std):
    def noisy(x):
        return moe_core.add_noise(
            x, policy, eps=0.2, std=std, generator=torch.Generator().manual_seed(5)
        )

    logits, state = batch[0], torch.get_rng_state()
    got = noisy(logits)
    draw = torch.randn if policy == "GAUSSIAN" else torch.rand
    draws = draw(logits.shape, dtype=got.dtype, generator=torch.Generator().manual_seed(5))
    assert_same(got, twin(reference.add_noise, logits, policy, eps=0.2, std=std, draws=draws))
    assert torch.equal(state, torch.get_rng_state())
    if logits.dtype == torch.float64:
        assert_gradient(
            noisy,
            lambda x: twin(reference.add_noise, x, policy, eps=0.2, std=std, draws=draws),
            normal(logits.shape),
        )
