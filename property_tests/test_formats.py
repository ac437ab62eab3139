"""Packing and unpacking, against the NumPy reference."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from moe_torch.formats import int4, packed
from moe_torch.formats.scratch import Scratch
from property_tests import formats_reference as reference
from property_tests.support import ANY_DTYPE, quick
from tests.formats.cases import FORMATS, dense, random_stack, schemes

CPU = torch.device("cpu")


@st.composite
def weights(draw, format):
    rows, columns = (n * draw(st.integers(1, 2)) for n in packed.FORMATS[format].MULTIPLES)
    columns *= draw(st.sampled_from([1, 7])) if format == "int8" else 1
    generator = torch.Generator().manual_seed(draw(st.integers(0, 1000)))
    weight = torch.randn(rows, columns, generator=generator)
    kind = draw(st.sampled_from(["normal", "ties", "outlier", "zero block", "zero"]))
    if kind == "ties":
        weight = (weight * 12).round().clamp(-24, 24) / 4
    elif kind == "outlier":
        weight[0, 0] = -1e5
    elif kind == "zero block":
        weight[:128, :32] = 0
    return weight * (kind != "zero") * 2.0 ** draw(st.sampled_from([-140, -100, -6, 0, 9, 100]))


@pytest.mark.parametrize("format", FORMATS)
@quick
@given(st.data())
def test_packing_rounds_as_the_reference_does(format, data):
    weight = data.draw(weights(format))
    got = packed.unpack(packed.pack(weight, format), format, torch.float32, Scratch(CPU))
    assert got.isfinite().all()
    np.testing.assert_array_equal(got.numpy(), reference.rounded(weight.numpy(), format))


@quick
@given(
    schemes(), st.integers(1, 3), st.integers(1, 3), st.sampled_from(ANY_DTYPE), st.integers(0, 99)
)
def test_any_bytes_unpack_as_in_the_reference(scheme, down, across, dtype, seed):
    format, block, scale_dtype, multiple = scheme
    stack = random_stack(2, down * multiple, across * multiple, format, block, scale_dtype, seed)
    expected, scratch = dense(stack).to(dtype), Scratch(CPU)
    assert stack.shape == expected.shape
    assert stack.block == (block[0], block[1] or across * multiple)
    for expert in range(2):
        assert torch.equal(stack.unpack(expert, dtype, scratch), expected[expert])
        assert torch.equal(stack.mT.unpack(expert, dtype, scratch), expected[expert].T)


def test_every_exponent_of_mxfp4_unpacks():
    stack = random_stack(1, 253, 32, "mxfp4", (1, 32))
    stack.scale[0, :, 0] = torch.arange(253)
    assert torch.equal(stack.unpack(0, torch.float32, Scratch(CPU)), dense(stack)[0])


@quick
@given(st.integers(1, 3), st.integers(1, 20), st.integers(0, 99))
def test_int4_moves_between_a_files_order_and_ours(tiles, pairs, seed):
    generator = torch.Generator().manual_seed(seed)
    codes = torch.randint(16, (64 * tiles, 2 * pairs), generator=generator, dtype=torch.uint8)
    data = codes[:, 0::2] + 16 * codes[:, 1::2]
    values, ones = int4.from_rows(data), np.ones((1, 1), np.float32)
    np.testing.assert_array_equal(reference.unpacked(values.numpy(), ones, None, "int4") + 8, codes)
    assert torch.equal(int4.to_rows(values), data)
