"""Offsets past 2**31 elements. The tensors are 4 GiB, of which a CPU touches only the end."""

import contextlib

import pytest
import torch

from moe_torch.ops.activations import nonlinearity_of
from moe_torch.ops.projection import Projection
from moe_torch.ops.triton_backend import grouped_product, products, slots
from moe_torch.ops.triton_backend.products import Differentiated
from moe_torch.ops.triton_backend.rows import Groups, Rows
from moe_torch.ops.triton_backend.weight_gradients import Schedule, outer
from tests.kernels import interpreter
from tests.kernels.cases import DEVICE, whole_numbers

ROWS, WIDE, NARROW = 524_289, 4096, 16
LAST = ROWS - 1
RELU = nonlinearity_of("relu", False, False, 0.0)


def small(*shape, seed=0):
    return whole_numbers(*shape, dtype=torch.bfloat16, seed=seed)


def ending_in(last, length=ROWS):
    tensor = last.new_empty(length, *last.shape)
    tensor[-1] = last
    return tensor


def integers(values, dtype=torch.int32):
    return torch.tensor(values, dtype=dtype, device=DEVICE)


def last_programs(count):
    if DEVICE != "cpu":
        return contextlib.nullcontext()
    return interpreter.only_programs(lambda index, size: index >= size - count)


def times(left, right):
    return (left.double() @ right.double()).bfloat16()


# The last row is alone in its expert, so that its tile touches no other.
COUNTS = integers([LAST, 1], torch.int64)
LIKE = torch.ones(0, dtype=torch.bfloat16, device=DEVICE)
GROUPS = Groups(COUNTS, ROWS, LIKE)
ONE_ROW = Groups(COUNTS[1:], 1, LIKE)


@pytest.mark.parametrize(("depth", "width"), [(WIDE, NARROW), (NARROW, WIDE)])
def test_the_last_of_524289_rows_is_intact(depth, width):
    row, weight = small(depth), small(2, width, depth, seed=1)
    with last_programs(3 * -(-width // 128)):
        out = grouped_product(ending_in(row), weight, COUNTS, None)
    assert torch.equal(out[-1], times(weight[1], row))


def test_the_epilogues_reach_the_last_row():
    x, weight = small(1, NARROW), small(2, WIDE, NARROW, seed=1)
    tokens, scales = integers([0]).repeat(ROWS), torch.ones(ROWS, device=DEVICE)
    h, a = x.new_empty(ROWS, WIDE), x.new_empty(ROWS, WIDE)
    expected = times(weight[1], x[0])
    with last_programs(3 * WIDE // 128):
        products.project_and_activate(Rows(x, tokens), Projection(weight), GROUPS, RELU, None, h, a)
        assert torch.equal(h[-1], expected)
        assert torch.equal(a[-1], expected.relu())
        arguments = (Rows(-x, tokens), scales, Projection(weight), GROUPS, RELU, None, h)
        products.project_and_differentiate(*arguments, Differentiated(a, None, None))
        assert torch.equal(a[-1], -expected.relu())


def test_the_last_token_is_gathered_and_combined():
    row, weight, last = small(WIDE), small(1, NARROW, WIDE, seed=1), integers([LAST])
    x, h = ending_in(row), row.new_empty(1, NARROW)
    products.project_and_activate(Rows(x, last), Projection(weight), ONE_ROW, RELU, None, h, None)
    assert torch.equal(h[0], times(weight[0], row))
    with last_programs(WIDE // 512):
        y = slots.combine(x, last.repeat(ROWS, 1), None, torch.empty_like(x))
    assert torch.equal(y[-1], row)


@pytest.mark.parametrize("gathered", [False, True])
def test_a_weight_gradient_sums_the_last_row(gathered):
    left, right = small(WIDE), small(NARROW, seed=1)
    tokens = integers([LAST]).repeat(ROWS) if gathered else None
    plan = Schedule(integers([[0, LAST, ROWS, 1]]), 0, ONE_ROW)
    out = left.new_empty(1, WIDE, NARROW)
    outer(plan, Rows(ending_in(left), tokens), Rows(ending_in(right)), out)
    assert torch.equal(out[0], left[:, None] * right)


def test_expert_512_of_2048_by_2048_equals_a_plain_matmul():
    rows, matrix = small(2, 2048), small(2048, 2048, seed=1)
    weight, counts = ending_in(matrix, 513), integers([0] * 512 + [2], torch.int64)
    expected = times(rows, matrix.T)
    assert torch.equal(grouped_product(rows, weight, counts, None), expected)

    # A corner of each matrix has the same offsets for less work.
    weight, rows, matrix = weight[:, :32, :32], rows[:, :32], matrix[:32, :32]
    tokens, h, dh = integers([0, 1]), rows.new_empty(2, 32), rows.new_empty(2, 32)
    products.project_and_activate(
        Rows(rows, tokens), Projection(weight), Groups(counts, 2, LIKE), RELU, None, h, None
    )
    assert torch.equal(h, times(rows, matrix.T))
    scales = torch.ones(2, device=DEVICE)
    arguments = (
        Rows(rows, tokens),
        scales,
        Projection(weight.mT),
        Groups(counts, 2, LIKE),
        RELU,
        None,
        h,
    )
    products.project_and_differentiate(*arguments, Differentiated(dh, None, None))
    assert torch.equal(dh, times(rows, matrix) * (h > 0))
    for pieces in ([[512, 0, 2, 1]], [[512, 0, 1, 2], [512, 1, 2, 0]]):
        weight[512] = 0
        outer(Schedule(integers(pieces), 2 * len(pieces) - 2, ONE_ROW), Rows(h), Rows(rows), weight)
        assert torch.equal(weight[512], times(h.T, rows))
