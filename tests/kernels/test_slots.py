"""The counting sort, and the sums that bring rows back to tokens."""

from unittest import mock

import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st

from moe_core import sort_by_expert
from moe_torch.ops.triton_backend import slots
from tests.kernels.cases import DEVICE, dtypes, examples, seeds, whole_numbers


def draw_indices(tokens, k, experts, seed):
    """With repeats, empty slots and wild values; and the same with only -1 for those."""
    generator = torch.Generator().manual_seed(seed)
    wild = torch.randint(-2, experts + 1, (tokens, k), generator=generator)
    wild[wild == -2] = 2**32  # Its low half is expert 0.
    return wild.to(DEVICE), wild.masked_fill(wild >= experts, -1)


@examples(40)
@example(tokens=1100, k=8, experts=255, spare=0, most_chunks=256, seed=0)
@example(tokens=40, k=3, experts=2048, spare=1, most_chunks=256, seed=0)
@example(tokens=2200, k=1, experts=2047, spare=1, most_chunks=256, seed=0)
@given(
    tokens=st.sampled_from([0, 1, 7, 64, 129, 600]),
    k=st.sampled_from([1, 2, 3, 8]),
    experts=st.sampled_from([1, 2, 31, 32, 128]),
    spare=st.sampled_from([0, 1, 10**6]),
    most_chunks=st.sampled_from([2, 256]),
    seed=seeds,
)
def test_the_sort_equals_the_cores(tokens, k, experts, spare, most_chunks, seed):
    wild, indices = draw_indices(tokens, k, experts, seed)
    order, inverse, counts = sort_by_expert(indices, experts)
    rows = min(int(counts.sum()) + spare, tokens * k)
    inverse = inverse.view_as(indices).masked_fill(indices < 0, -1)
    weights = whole_numbers(tokens, k, dtype=torch.float32)
    with mock.patch.object(slots, "_MOST_CHUNKS", most_chunks):
        forward = slots.sort(wild, experts, rows)
    tokens, rebuilt, scales = slots.unpack(forward.order, forward.counts, weights)
    backward = forward._replace(tokens=tokens, inverse=rebuilt)
    for got in (forward, backward):
        for part, expected in zip(
            got, (order[:rows], counts, order[:rows] // k, inverse), strict=True
        ):
            assert part.tolist() == expected.tolist()
    assert torch.equal(scales, weights.flatten()[forward.order])


@examples(30)
@given(
    tokens=st.sampled_from([0, 1, 5, 70]),
    k=st.sampled_from([1, 2, 3, 11]),
    width=st.sampled_from([1, 17, 64, 530]),
    weighted=st.booleans(),
    dtype=dtypes,
    seed=seeds,
)
def test_combine_sums_each_tokens_rows(tokens, k, width, weighted, dtype, seed):
    inverse = draw_indices(tokens, k, 9, seed)[1].to(DEVICE, torch.int32)
    rows = whole_numbers(9, width, dtype=dtype, seed=seed) * 31
    weights = whole_numbers(tokens, k, dtype=torch.float32) if weighted else None
    scales = (inverse >= 0) * (weights if weighted else 1.0)
    expected = (rows[inverse] * scales[..., None]).sum(1).to(dtype)
    if weighted:
        weights = weights.masked_fill(inverse < 0, torch.nan)
    got = slots.combine(rows, inverse, weights, rows.new_empty(tokens, width))
    assert torch.equal(got, expected)


@examples(10)
@given(tokens=st.sampled_from([0, 1, 70]), parts=st.sampled_from([1, 8, 19]), seed=seeds)
def test_a_slots_partials_are_summed(tokens, parts, seed):
    inverse = draw_indices(tokens, 3, 9, seed)[1].to(DEVICE, torch.int32)
    partials = whole_numbers(9, parts, dtype=torch.float32, seed=seed)
    slots.add_partials(partials, inverse, out := partials.new_empty(tokens, 3))
    assert torch.equal(out, partials.sum(1)[inverse] * (inverse >= 0))


def test_more_slots_than_32_bits_hold_are_refused():
    indices = torch.zeros(1, 1, dtype=torch.int64, device=DEVICE).expand(2**28, 8)
    with pytest.raises(ValueError, match="2147483648 slots"):
        slots.sort(indices, 4, 1)
