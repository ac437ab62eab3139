"""One expert's packed weights as a dense matrix, in one pass and with the formats' own bits."""

import functools

import torch
from torch import Tensor

from moe_torch.formats import int4
from moe_torch.formats.packed import Packed
from moe_torch.formats.scratch import Scratch
from moe_torch.internals import Loop
from moe_torch.ops.torch_backend.loops import compiling, words
from moe_torch.ops.torch_backend.loops.words import Layout


def unpack(stack: Packed, expert: int, dtype: torch.dtype, scratch: Scratch) -> Tensor | None:
    """As ``Packed.unpack``, or None if no loop serves."""
    if (found := words.operands_of(stack)) is None or (loop := _loop(found[0], dtype)) is None:
        return None
    layout, operands = found
    out = scratch.get("weight", dtype, *_shape(layout))
    loop(out, *(operand[expert] for operand in operands), *words.scale_table(layout.format))
    is_turned = layout.format == "int4"
    matrix = out.view(layout.inputs if is_turned else layout.outputs, -1)
    return matrix.T if is_turned != stack.transposed else matrix


def _shape(layout: Layout) -> tuple[int, ...]:
    """Inductor vectorises only a last dimension that no index divides."""
    lanes = compiling.lanes()
    if layout.format != "int4":
        return layout.outputs, layout.inputs // lanes, lanes
    group, tiles = layout.block[1], layout.outputs // int4.TILE
    return layout.inputs // group, group, tiles, 2, int4.TILE // 2 // lanes, lanes


@functools.cache
def _loop(layout: Layout, dtype: torch.dtype) -> Loop | None:
    lanes = compiling.lanes()
    if layout.format != "int4" and not words.fits_span(layout, lanes):
        return None

    def examples(generator: torch.Generator) -> list[Tensor]:
        out = torch.zeros(_shape(layout), dtype=dtype, device="cpu")
        operands = (operand[0] for operand in words.random_operands(layout, 1, generator))
        return [out, *operands, *words.scale_table(layout.format)]

    function = functools.partial(_tiles if layout.format == "int4" else _rows, layout, lanes)
    return compiling.compiled(f"unpacking {layout}", function, examples, 0)


def _rows(layout: Layout, lanes: int, out: Tensor, matrix: Tensor, *scales: Tensor) -> tuple[()]:
    """Each lane takes a copy of its word, and shifts its own number to the top."""
    codes = matrix.view(layout.outputs, layout.inputs // lanes, -1).view(torch.int32)
    place = torch.arange(lanes, dtype=torch.int32, device="cpu") & layout.per_word - 1
    top = words.spread(codes.split(1, 2), lanes) << 32 - words.BITS[layout.format] * (place + 1)
    values = (
        (top >> 24).float() if layout.format == "int8" else words.small_float(top, layout.format)
    )
    own = words.scales_by_span(scales[0], layout, lanes)
    is_byte = layout.scale_dtype == torch.uint8
    factor = words.spread([scales[-1][s.long()] if is_byte else s.float() for s in own], lanes)
    if layout.bands:
        factor = (factor.unflatten(0, (layout.bands, -1)) / scales[1].view(-1, 1, 1, 1)).flatten(
            0, 1
        )
    out.copy_(values * factor)
    return ()


def _tiles(layout: Layout, lanes: int, out: Tensor, matrix: Tensor, scales: Tensor) -> tuple[()]:
    """int4, whose matrix is written transposed."""
    tiles, group = layout.outputs // int4.TILE, layout.block[1]
    shape = (layout.inputs // group, group, 1, int4.TILE // 2 // lanes, lanes // 4)
    codes = matrix.view(tiles, *shape).view(torch.int32).movedim(0, 2)
    place = torch.arange(lanes, dtype=torch.int32, device="cpu") & 3
    side = torch.arange(2, dtype=torch.int32, device="cpu").view(2, 1, 1)
    values = ((words.spread(codes.split(1, 5), lanes) >> 8 * place + 4 * side) & 15) - 8
    # Stacking stores the widened scales, which a loop loads much faster than 16-bit ones.
    sides = scales.view(shape[0], 1, *values.shape[2:]).float().unbind(3)
    factors = torch.stack(sides, 3)
    out.copy_(values.float() * factors)
    return ()
