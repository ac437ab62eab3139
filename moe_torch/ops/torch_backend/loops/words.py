"""Packed weights as 32-bit words, and the arithmetic that takes numbers out of those.

Words are loaded as fp32 and only then seen as integers, because torch loads a vector of integers
by way of the stack, which takes a loop three times as long.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from moe_torch.formats import mxfp4
from moe_torch.formats.elements import E4M3
from moe_torch.formats.packed import Packed

# "bf16" stands for dense weights.
BITS = {"bf16": 16, "int8": 8, "fp8": 8, "int4": 4, "mxfp4": 4, "nvfp4": 4}
_SIGN = -(1 << 31)


class Layout(NamedTuple):
    """All that a loop over a stack is compiled for."""

    format: str
    outputs: int
    inputs: int
    block: tuple[int, int] = (1, 1)  # The outputs and inputs that share a scale.
    scale_dtype: torch.dtype = torch.float32
    bands: int = 0  # Of rows, each with a global scale.

    @property
    def per_word(self) -> int:
        return 32 // BITS[self.format]

    def __str__(self) -> str:
        return f"{self.format} experts of {self.outputs} by {self.inputs}"


def operands_of(stack: Tensor | Packed) -> tuple[Layout, list[Tensor]] | None:
    """The words and the scales, each with a row for an expert. None if they lie otherwise."""
    if isinstance(stack, Tensor):
        layout, tensors = Layout("bf16", *stack.shape[1:]), [stack]
        if stack.dtype != torch.bfloat16:
            return None
    else:
        _, *sizes = (stack.mT if stack.transposed else stack).shape
        bands = 0 if stack.global_scale is None else stack.global_scale.shape[1]
        layout = Layout(stack.format, sizes[0], sizes[1], stack.block, stack.scale.dtype, bands)
        tensors = [tensor for tensor in stack[:3] if isinstance(tensor, Tensor)]
    is_aligned = tensors[0].storage_offset() * tensors[0].itemsize % 4 == 0
    if layout.inputs % 8 or not (is_aligned and all(t.is_contiguous() for t in tensors)):
        return None
    words, *scales = (tensor.detach().flatten(1) for tensor in tensors)
    return layout, [words.view(torch.float32), *scales]


def random_operands(layout: Layout, experts: int, generator: torch.Generator) -> list[Tensor]:
    """Like those of ``operands_of``."""

    def draw(low: int, high: int, count: int) -> Tensor:
        return torch.randint(low, high, (experts, count), generator=generator, device="cpu")

    size = layout.outputs * layout.inputs
    if layout.format == "bf16":
        return [draw(-99, 99, size).bfloat16().view(torch.float32)]
    words = draw(_SIGN, -_SIGN, size // layout.per_word).int().view(torch.float32)
    scales = draw(120, 127, size // layout.block[0] // layout.block[1]).to(layout.scale_dtype)
    return [words, scales, *([draw(1, 9, layout.bands).float()] if layout.bands else [])]


@functools.cache
def scale_table(format: str) -> tuple[Tensor, ...]:
    """The value of each byte, for the formats whose scales are bytes."""
    codes = torch.arange(256, dtype=torch.uint8, device="cpu")
    tables = {"mxfp4": mxfp4.powers(codes), "nvfp4": codes.view(E4M3)}
    return (tables[format].float(),) if format in tables else ()


def small_float(top: Tensor, format: str) -> Tensor:
    """The e4m3 or e2m1 in the top bits of each word.

    No step makes a subnormal fp32, which is slow on some CPUs and is zero under some settings.
    """
    exponent, mantissa = (4, 3) if format == "fp8" else (2, 1)
    bias, field = (1 << exponent - 1) - 1, ((1 << exponent + mantissa) - 1) << 23 - mantissa
    normal = ((top >> 8 - exponent) & field) + (127 - bias << 23)
    # This is the value of a subnormal code, and for any other it is too large.
    subnormal = normal.view(torch.float32) * 2 - 2.0 ** (1 - bias)
    size = torch.minimum(normal, subnormal.view(torch.int32))
    return (size | top & _SIGN).view(torch.float32)


def spread(values: Sequence[Tensor], lanes: int) -> Tensor:
    """Each of ``values[i][..., 1]`` in an equal run of the lanes. An index would be a gather."""
    lane, result = torch.arange(lanes, dtype=torch.int32, device="cpu"), values[0]
    for i, value in enumerate(values[1:], 1):
        result = torch.where(lane < i * lanes // len(values), result, value)
    return result


def scales_by_span(scales: Tensor, layout: Layout, span: int) -> Sequence[Tensor]:
    """The scales within each ``span`` inputs, each as ``[..., outputs, spans, 1]``."""
    down, across = layout.block
    grid = scales.unflatten(-1, (layout.outputs // down, 1, layout.inputs // across, 1))
    grid = grid.expand(*grid.shape[:-3], down, -1, max(across // span, 1))
    grid = grid.reshape(*scales.shape[:-1], layout.outputs, layout.inputs // span, -1)
    return torch.split(grid, 1, -1)


def fits_span(layout: Layout, span: int) -> bool:
    across = layout.block[1]
    return layout.inputs % span == 0 and (across % span == 0 or span % across == 0)
