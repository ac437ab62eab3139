"""``Rounded`` gives, bit for bit, what merging, packing and unpacking do."""

from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from moe_torch.formats import packed, updates
from moe_torch.formats.rounded import ROUNDINGS, Rounded
from moe_torch.formats.scratch import Scratch
from tests.formats.cases import dense

DTYPES = st.sampled_from([torch.float32, torch.bfloat16, torch.float16, torch.float64])
CPU = torch.device("cpu")


def assert_equal(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@pytest.mark.parametrize("format", ROUNDINGS)
@settings(max_examples=30, deadline=None, derandomize=True, database=None)
@given(DTYPES, DTYPES, st.integers(-20, 8), st.booleans(), st.booleans(), st.booleans())
def test_it_equals_the_packed_sum(format, stored, dtype, power, has_ties, adapted, transposed):
    torch.manual_seed(power)
    weight = torch.randn(3, 64, 96) * torch.rand(3, 64, 1) * torch.tensor([1, 7, 0])[:, None, None]
    weight = ((weight * 4).round() if has_ties else weight).mul(2.0**power).to(stored)
    weight = weight.mT.contiguous().mT if transposed else weight
    a, b = (torch.randn(3, 2, 96), torch.randn(3, 64, 2) * 2.0**power) if adapted else (None, None)
    total = (weight.double() + 0.5 * b.double() @ a.double()).to(stored) if adapted else weight
    stack = packed.stack((packed.pack(matrix, format) for matrix in total), 3, format)
    rounded, expected = Rounded(weight, a, b, 0.5, format), dense(stack).to(dtype)
    assert_equal(rounded.dense(dtype), expected)
    assert_equal(rounded.mT.unpack(1, dtype, Scratch(CPU)), expected[1].T)
    assert_equal(rounded.pack([0, 1, 2])[:3], stack[:3])
    # A GPU rounds several experts in one go.
    assert_equal(rounded._rounded(slice(3), Scratch(CPU)).to(dtype), expected)
    ours, theirs = (each.unpack(0, dtype, Scratch(CPU)) for each in (rounded, stack))
    assert_equal(ours, theirs)
    assert ours.stride() == theirs.stride()


@pytest.mark.parametrize("format", ROUNDINGS)
def test_a_weight_that_has_diverged_shows(format):
    weight = torch.randn(1, 64, 32)
    weight[0, 3, 5] = torch.nan
    assert Rounded(weight, None, None, 1.0, format).dense(torch.float32)[0, 3, 5].isnan()


def test_a_sum_does_not_depend_on_strides_or_on_how_it_is_cut():
    weight, a, b = torch.randn(200, 96), torch.randn(8, 96), torch.randn(200, 8)
    expected = (weight.double() + 3 * b.double() @ a.double()).float()
    with mock.patch.object(updates, "CPU_ELEMENTS", 1000), torch.autocast("cpu"):
        weight, a, b = (t.T.contiguous().T for t in (weight, a, b))
        assert_equal(updates.merged(weight, a, b, 3, weight, Scratch(CPU)), expected)
