"""Products of a few rows with bf16 or packed weights, which are decoded in registers."""

import functools
import operator
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from moe_torch.formats import int4
from moe_torch.formats.packed import Packed
from moe_torch.internals import Loop
from moe_torch.ops.torch_backend.loops import compiling, words
from moe_torch.ops.torch_backend.loops.words import Layout

# So many rows of one expert share each decoded weight.
HEIGHTS = (1, 4)
_NIBBLES, _LOW_BITS = 0x0F0F0F0F, 0x11111111
# int4 keeps a sum for each group of each row, and this bounds them.
_MOST_SUMS = 1 << 22


class _Planes(NamedTuple):
    """A word's number ``step * len(values) + i`` is ``values[i][step] * unit[step] - offset``.

    The steps are the last dimension but one. The C++ compiler unrolls them, which takes it far
    less time than Inductor needs for each further plane.
    """

    values: Sequence[Tensor]
    unit: Tensor | float = 1.0
    offset: float = 0.0


def linear(rows: Tensor, experts: Tensor, stack: Tensor | Packed, height: int) -> Tensor | None:
    """``rows[i] @ stack[experts[i]].T``, or None if no loop serves.

    Each run of ``height`` rows has one expert.
    """
    if (found := words.operands_of(stack)) is None or (
        loops := _loops(found[0], rows.dtype)
    ) is None:
        return None
    layout, operands = found
    operands += words.scale_table(layout.format)
    rows, experts = (
        rows.contiguous().view(-1, height, layout.inputs),
        experts[::height].contiguous(),
    )
    most = len(rows)
    if layout.format == "int4":
        most = max(_MOST_SUMS * layout.block[1] // (height * layout.outputs * layout.inputs), 1)
    if most >= len(rows):
        return loops[height](rows, experts, *operands)[0].flatten(0, 1)
    parts = zip(rows.split(most), experts.split(most), strict=True)
    return torch.cat([loops[height](*part, *operands)[0] for part in parts]).flatten(0, 1)


@functools.cache
def _loops(layout: Layout, dtype: torch.dtype) -> dict[int, Loop] | None:
    """Both heights at once, so that another count of tokens never waits for the compiler."""
    fitting = (n for n in (compiling.lanes(), 8) if words.fits_span(layout, n * layout.per_word))
    lanes = 8 if layout.format == "int4" else next(fitting, 0)
    if not lanes or (layout.format in ("int8", "fp8") and layout.block[1] % layout.per_word):
        return None
    table, loops = words.scale_table(layout.format), {}
    for height in HEIGHTS:

        def examples(generator: torch.Generator, height: int = height) -> list[Tensor]:
            x = torch.randn(2, height, layout.inputs, generator=generator, device="cpu").to(dtype)
            experts = torch.tensor([2, 0], device="cpu")
            return [x, experts, *words.random_operands(layout, 3, generator), *table]

        product = _across_outputs if layout.format == "int4" else _along_inputs
        purpose = f"decoding {layout}, {height} at a time"
        varying = 3 + (layout.format != "bf16") + bool(layout.bands)
        function = functools.partial(product, layout, lanes)
        if (loop := compiling.compiled(purpose, function, examples, varying)) is None:
            return None
        loops[height] = loop
    return loops


def _along_inputs(
    layout: Layout, lanes: int, x: Tensor, experts: Tensor, stack: Tensor, *scales: Tensor
) -> tuple[Tensor]:
    """A vector of words holds consecutive inputs of one output."""
    span = lanes * layout.per_word
    shape = (layout.outputs, layout.inputs // span, 1, lanes)
    planes = _planes(stack.view(-1, *shape)[experts].view(torch.int32), layout.format)

    # Stacking stores the inputs in the order in which the planes meet them.
    by_word = x.float().unflatten(2, (shape[1], lanes, -1, len(planes.values)))
    parts = by_word.transpose(3, 4).unbind(5)
    terms = [part * planes.unit for part in parts]
    terms += [_total(parts) * -planes.offset] if planes.offset else []
    laid_out = torch.stack(terms, 4)

    factor = None
    if scales:
        own = [scale[experts] for scale in words.scales_by_span(scales[0], layout, span)]
        is_byte = layout.scale_dtype == torch.uint8
        wide = [scales[-1][scale.long()] if is_byte else scale.float() for scale in own]
        factor = words.spread(wide, lanes)[..., None, :]
    sums = []
    for row in laid_out.unbind(1):
        inputs = row[:, None].unbind(4)
        total = _total([*inputs[len(parts) :], *map(operator.mul, planes.values, inputs)])
        sums.append((total if factor is None else total * factor).sum((2, 3, 4)))
    out = torch.stack(sums, 1)
    if layout.bands:
        out = (out.unflatten(2, (layout.bands, -1)) / scales[1][experts][:, None, :, None]).flatten(
            2
        )
    return (out.to(x.dtype),)


def _across_outputs(
    layout: Layout, lanes: int, x: Tensor, experts: Tensor, stack: Tensor, scales: Tensor
) -> tuple[Tensor]:
    """In int4, a vector of words holds a tile's outputs for one input."""
    tiles, group = layout.outputs // int4.TILE, layout.block[1]
    shape = (tiles, layout.inputs // group, group, lanes)
    codes = stack.view(-1, *shape)[experts].view(torch.int32)
    factors = scales.view(-1, shape[1], tiles, 2, lanes, 4)[experts].transpose(1, 2).float()
    halves, rows = (codes & _NIBBLES, (codes >> 4) & _NIBBLES), []
    planes = [(half & 255 << 8 * byte).float() for half in halves for byte in range(4)]
    for row in x.float().unflatten(2, (1, -1, group, 1)).unbind(1):
        offsets, sums = 8 * row.sum(3), []
        for i, plane in enumerate(planes):
            of_groups = (plane * row).sum(3) * 256.0 ** -(i % 4) - offsets
            sums.append((of_groups * factors[:, :, :, i // 4, :, i % 4]).sum(2))
        rows.append(torch.stack(sums, 2).unflatten(2, (2, 4)).mT.flatten(1))
    return (torch.stack(rows, 1).to(x.dtype),)


def _planes(codes: Tensor, format: str) -> _Planes:
    if format == "bf16":
        return _Planes([t.view(torch.float32) for t in (codes << 16, codes & -(1 << 16))])
    if words.BITS[format] == 8:
        tops = [codes << 24 - 8 * byte for byte in range(4)]
        if format == "int8":
            return _Planes([(top >> 24).float() for top in tops])
        return _Planes([words.small_float(top, format) for top in tops])
    # All eight e2m1 are decoded at once. Doubled, the sizes are 0, 1, 2, 3, 4, 6, 8 and 12.
    low = codes & 0x77777777
    sizes = low + (codes & ((codes >> 2) & _LOW_BITS) * 3) + ((low + _LOW_BITS >> 2) & 0x22222222)
    positive = ((~codes >> 3) & _LOW_BITS) * 15
    # Each byte becomes 15 plus or minus a size.
    flipped = ~(sizes ^ positive)
    pair = [((flipped >> n) & _NIBBLES) + ((positive >> n) & _NIBBLES) for n in (0, 4)]
    ones = torch.ones(4, 1, dtype=torch.int32, device="cpu")
    place = ones << 8 * torch.arange(4, dtype=torch.int32, device="cpu")[:, None]
    return _Planes([(half & 31 * place).float() for half in pair], 0.5 / place.float(), 7.5)


def _total(terms: Iterable[Tensor]) -> Tensor:
    return functools.reduce(operator.add, terms)
