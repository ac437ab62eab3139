"""The grouped product and the weight gradient, which must be exact on whole numbers."""

from unittest import mock

import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st

from moe_torch.ops.triton_backend import grouped_outer, grouped_product, weight_gradients
from moe_torch.ops.triton_backend.rows import Groups, Rows
from moe_torch.ops.triton_backend.weight_gradients import outer, schedule
from tests.kernels.cases import (
    DEVICE,
    arches,
    dtypes,
    examples,
    layouts,
    relaid,
    seeds,
    tiles_of,
    whole_numbers,
)

loads = st.lists(st.sampled_from([0, 0, 1, 15, 16, 17, 64, 129, 300]), min_size=1, max_size=5)
widths = st.sampled_from([1, 3, 8, 16, 40, 64, 130, 272])
tails = st.sampled_from([0, 1, 140])


def counts_of(sizes):
    return torch.tensor(sizes, device=DEVICE)


@examples(50)
@example([1200, 0, 3], 0, 272, 8, torch.bfloat16, "dense", "dense", False, None)  # Two bands.
@example([130], 1, 272, 520, torch.float16, "dense", "transposed", True, None)  # The widest tile.
@example([1, 0, 2] * 11, 1, 3, 3, torch.float32, "dense", "dense", True, None)
@example([0] * 127 + [2], 20, 3, 3, torch.float32, "dense", "dense", True, None)  # No spare lane.
@given(loads, tails, widths, widths, dtypes, layouts, layouts, st.booleans(), arches)
def test_each_group_meets_its_own_matrix(
    sizes, tail, width, depth, dtype, row_layout, weight_layout, biased, arch
):
    rows = whole_numbers(sum(sizes) + tail, depth, dtype=dtype)
    weight = whole_numbers(len(sizes), width, depth, dtype=dtype, seed=1)
    bias = whole_numbers(len(sizes), width, dtype=dtype, seed=2) * biased
    groups = zip(rows.double().split([*sizes, tail]), weight.double(), bias, strict=False)
    expected = torch.cat([*(r @ w.T + b for r, w, b in groups), rows.new_zeros(tail, width)])
    rows[sum(sizes) :] = torch.nan
    with tiles_of(arch):
        got = grouped_product(
            relaid(rows, row_layout),
            relaid(weight, weight_layout),
            relaid(counts_of(sizes), "stepped"),
            relaid(bias, weight_layout) if biased else None,
        )
    assert torch.equal(got, expected.to(dtype))


@examples(50)
@example([3, 0, 40], 0, 1200, 272, torch.bfloat16, "dense", "left", 2048, None)  # Two bands.
@example([600], 0, 130, 272, torch.float16, "dense", "right", 250, None)  # The widest tile.
@given(
    *(loads, tails, widths, widths, dtypes, layouts),
    *(st.sampled_from(["left", "right", None]), st.sampled_from([50, 2048]), arches),
)
def test_each_expert_sums_its_own_rows(
    sizes, tail, height, width, dtype, layout, gathered, least_piece, arch
):
    total = sum(sizes) + tail
    tokens = (whole_numbers(total, dtype=torch.int32) + 4).int()
    sides, dense = [], []
    for seed, (side, columns) in enumerate([("left", height), ("right", width)]):
        matrix = whole_numbers(9 if side == gathered else total, columns, dtype=dtype, seed=seed)
        if side != gathered:
            matrix[sum(sizes) :] = torch.nan
        sides.append(Rows(relaid(matrix, "sliced"), tokens if side == gathered else None))
        dense.append(
            (matrix[tokens] if side == gathered else matrix).double().split([*sizes, tail])
        )
    expected = torch.stack([left.T @ right for left, right in zip(*dense, strict=True)][:-1])
    out = relaid(torch.full_like(expected, torch.nan, dtype=dtype), layout)
    with tiles_of(arch), mock.patch.object(weight_gradients, "_LEAST_PIECE", least_piece):
        outer(schedule(Groups(counts_of(sizes), total, out), height, width), *sides, out)
    assert torch.equal(out, expected.to(dtype))


@examples(25)
@given(st.sampled_from([1, 8, 33, 130]), st.sampled_from([1, 4, 30]), widths, seeds)
def test_the_schedule_is_heaviest_first_and_covers_each_row_once(experts, skew, height, seed):
    shares = torch.rand(experts, generator=torch.Generator().manual_seed(seed))
    shares = (shares / shares.max()) ** skew  # The largest stays 1, so the sum cannot underflow.
    sizes = (shares / shares.sum() * 100_000).long().tolist()
    plan = schedule(
        Groups(counts_of(sizes), 100_000, torch.ones(0, device=DEVICE)), 16 * height, 512
    )
    pieces = [piece for piece in plan.pieces.tolist() if piece[3] >= 0]
    assert [sizes[e] for e, *_ in pieces] == sorted((sizes[e] for e, *_ in pieces), reverse=True)
    for expert, size in enumerate(sizes):
        places = [i for i, piece in enumerate(pieces) if piece[0] == expert]
        _, starts, stops, parts = zip(*pieces[places[0] : places[-1] + 1], strict=True)
        assert (*starts, sum(sizes[:expert]) + size) == (sum(sizes[:expert]), *stops)
        assert parts == (len(places), *[0] * (len(places) - 1))
        assert len(places) == 1 or places[-1] < plan.cut


def test_an_expert_with_every_token_is_shared_among_the_processors():
    """At the fine benchmark shape, whose gradient has only 12 tiles for an expert."""
    sizes = [24576] + [1354] * 127
    pieces = schedule(
        Groups(counts_of(sizes), 196608, torch.ones(0, device=DEVICE)), 1536, 256
    ).pieces
    assert (pieces[:, 2] - pieces[:, 1]).max() <= 196608 * 12 / 132 / 1.5


@pytest.mark.parametrize(("wild", "meant"), [([3, 2**40, 7], [3, 2, 0]), ([-9, 2, 1], [0, 2, 1])])
def test_counts_that_a_device_cannot_check_stay_inside_the_buffers(wild, meant):
    rows, weight = whole_numbers(5, 4, dtype=torch.half), whole_numbers(3, 2, 4, dtype=torch.half)
    products = [grouped_product(rows, weight, counts_of(c), None) for c in (wild, meant)]
    outers = [grouped_outer(rows, rows, counts_of(c)) for c in (wild, meant)]
    assert torch.equal(*products)
    assert torch.equal(*outers)


def test_tf32_operands_are_rounded_to_the_nearest():
    values = [1 + 3 * 2**-12, -1 - 3 * 2**-12, 1 + 2**-12, torch.inf, 0]
    rows = torch.tensor(values, device=DEVICE)[:, None]
    rows.view(torch.int32)[-1] = 0x7FFFFFFF  # A GPU's own NaN, which a carry would turn into -0.
    matmul = torch.backends.cuda.matmul
    before, matmul.fp32_precision = matmul.fp32_precision, "tf32"
    try:
        got = grouped_product(rows, torch.ones(1, 1, 1, device=DEVICE), counts_of([5]), None)
    finally:
        matmul.fp32_precision = before
    expected = rows.new_tensor([1 + 2**-10, -1 - 2**-10, 1, torch.inf, torch.nan])
    torch.testing.assert_close(got[:, 0], expected, rtol=0, atol=0, equal_nan=True)
