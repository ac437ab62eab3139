"""Packed weights of random bytes, with every kind of block that a checkpoint can have."""

import torch
from hypothesis import strategies as st

from moe_torch.formats.packed import Packed
from property_tests import formats_reference

FORMATS = ["int8", "fp8", "int4", "mxfp4", "nvfp4"]


@st.composite
def schemes(draw):
    """A format, a block in which None is a whole row, a scale's dtype, and what widths need."""
    format = draw(st.sampled_from(FORMATS))
    dtype = draw(st.sampled_from([torch.bfloat16, torch.float16, torch.float32]))
    blocks = {
        "int8": [(1, None), (1, 8)],
        "fp8": [(1, None), (16, 16), (4, 24)],
        "int4": [(1, 32), (1, 16), (1, 64), (1, None)],
        "mxfp4": [(1, 32)],
        "nvfp4": [(1, 16)],
    }
    block = draw(st.sampled_from(blocks[format]))
    multiple = max(block[1] or 1, 64 if format == "int4" else 1)
    return format, block, dtype, multiple


def random_stack(count, outputs, inputs, format, block=(1, None), dtype=torch.bfloat16, seed=0):
    """Of about unit variance after the product."""
    generator = torch.Generator().manual_seed(seed)

    def integers(low, high, *shape):
        return torch.randint(low, high, (count, *shape), generator=generator).to(torch.uint8)

    grid, whole = (outputs // block[0], inputs // (block[1] or inputs)), None
    size = {"int8": 70, "fp8": 100, "int4": 4}.get(format, 3) * inputs**0.5
    scale = (torch.randn(count, *grid, generator=generator) / size).to(dtype)
    if format == "int4":
        values, scale = integers(0, 256, outputs // 64, inputs, 32), scale.mT.contiguous()
    elif format in ("int8", "fp8"):
        values = integers(0, 256, outputs, 1, inputs)
        values = values.masked_fill(values % 128 == 127, 3) if format == "fp8" else values
    else:
        values = integers(0, 256, *grid, block[1] // 2)
        scale = integers(120, 124, *grid) if format == "mxfp4" else integers(0, 127, *grid)
    if format == "nvfp4":
        whole = (torch.rand(count, 2 - outputs % 2, generator=generator) + 0.5) * 100 * size
    return Packed(values, scale, whole, format)


def dense(stack):
    """By the NumPy reference."""

    def array(tensor):
        return (
            None if tensor is None else (tensor.float() if tensor.itemsize > 1 else tensor).numpy()
        )

    matrices = (map(array, stack.matrix(e)) for e in range(len(stack.values)))
    unpacked = (formats_reference.unpacked(*matrix, stack.format) for matrix in matrices)
    return torch.stack([torch.from_numpy(weight) for weight in unpacked])


def moved(stack, device):
    return Packed(*(t if t is None else t.to(device) for t in stack[:3]), *stack[3:])
