import math

import torch
from hypothesis import given
from hypothesis import strategies as st

import moe_core
from moe_core import reference
from moe_core.testing import strategies
from property_tests.support import (
    ANY_DTYPE,
    SCORES,
    assert_gradient,
    assert_same,
    batches,
    normal,
    quick,
    twin,
)

COUNTS = st.lists(st.integers(0, 5) | st.integers(0, 2**40), min_size=1, max_size=9)


@st.composite
def loss_cases(draw, **kinds):
    logits, mask = draw(batches(**kinds))
    tokens, experts = math.prod(logits.shape[:-1]), logits.shape[-1]
    indices = draw(strategies.routings(tokens, experts))[0].indices
    scopes = [{}, {"counts": torch.arange(experts) % 3}, {"per_sequence": logits.dim() > 1}]
    if logits.dim() > 1:
        ids = draw(st.lists(st.sampled_from([-7, 0, 1, 2**40]), min_size=tokens, max_size=tokens))
        ids = torch.tensor(ids, dtype=torch.int64).view(logits.shape[:-1])
        scopes.append({"per_sequence": True, "sequence_ids": ids})
    options = {"score": draw(SCORES), "mask": mask, **draw(st.sampled_from(scopes))}
    return logits, indices.reshape(*logits.shape[:-1], indices.shape[-1]), options


@quick
@given(loss_cases(dtypes=ANY_DTYPE))
def test_the_balance_loss_equals_its_twin(case):
    logits, indices, options = case
    loss = moe_core.balance_loss(logits.requires_grad_(), indices, **options)
    assert_same(loss, twin(reference.balance_loss, logits, indices, **options))
    assert torch.autograd.grad(loss, logits)[0].isfinite().all()


@quick
@given(loss_cases(extremes=False))
def test_the_balance_loss_has_its_twins_gradient(case):
    logits, indices, options = case
    assert_gradient(
        lambda x: moe_core.balance_loss(x, indices, **options),
        lambda x: twin(reference.balance_loss, x, indices, **options),
        logits,
    )


@quick
@given(batches(ANY_DTYPE, extremes=False), st.sampled_from([1, 100]))
def test_the_z_loss_equals_its_twin(batch, size):
    logits, mask = batch
    scaled = logits * size
    assert_same(moe_core.z_loss(scaled, mask=mask), twin(reference.z_loss, scaled, mask=mask))
    assert_gradient(
        lambda x: moe_core.z_loss(x, mask=mask),
        lambda x: twin(reference.z_loss, x, mask=mask),
        logits.double(),
    )


@quick
@given(COUNTS, st.sampled_from([0, 2**50]), st.sampled_from(ANY_DTYPE))
def test_the_bias_update_equals_its_twin(counts, base, dtype):
    bias, counts = normal(len(counts)).to(dtype), torch.tensor(counts) + base
    expected = twin(reference.bias_update, bias, counts, 0.001)
    assert_same(moe_core.bias_update(bias, counts, 0.001), expected)


@quick
@given(COUNTS, st.sampled_from([None, 0, 3]), st.sampled_from([torch.int64, torch.float64]))
def test_load_statistics_equal_their_twin(counts, capacity, dtype):
    counts = torch.tensor(counts, dtype=dtype)
    kept = None if capacity is None else counts.clamp(max=capacity)
    expected = twin(reference.load_stats, counts, kept=kept)
    got = moe_core.load_stats(counts, kept=kept)
    assert got.idle_experts == expected[2]
    tolerance = 1e-12 if dtype == torch.float64 else 1e-6
    for value, wanted in zip(got, expected, strict=True):
        assert math.isclose(value, wanted, rel_tol=tolerance, abs_tol=tolerance)


@quick
@given(batches((torch.float64,), extremes=False), SCORES, st.integers(1, 9), st.floats(0, 1))
def test_the_quantile_rule_equals_its_twin(batch, score, k, rate):
    logits, mask = batch
    k, bias = min(k, logits.shape[-1]), normal(logits.shape[-1]).double() / 5
    histogram = moe_core.quantile_histogram(logits, k, bias, score=score, mask=mask)
    expected = twin(reference.quantile_histogram, logits, k, bias, score=score, mask=mask)
    assert histogram.tolist() == expected.tolist()
    updated = moe_core.quantile_update(bias, histogram, k, rate)
    assert_same(updated, twin(reference.quantile_update, bias, histogram, k, rate))
