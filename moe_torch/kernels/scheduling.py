# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators
"""Which tiles of the experts' rows a program computes.

Each expert has as many tiles as its rows need, so all cost the same under any skew. Either a
program finds its one tile from the counts, or it is persistent: one to a processor, taking every
``num_programs``-th tile of a table.

The table starts with ``(rows of tiles, filled rows)``. From its second entry on, each row of tiles
has ``(expert, its band's first row, the end of the expert's rows, its band's first row of tiles)``.
"""

import triton
import triton.language as tl

from moe_torch.kernels.tiles import BAND, banded, load_counts


@triton.jit(do_not_specialize=["num_rows", "num_experts"])
def list_tiles(
    counts,
    table,
    num_rows,
    num_experts,
    EXPERTS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """Fill the table. A program places ``BLOCK`` rows of tiles."""
    sizes = load_counts(counts, num_experts, num_rows, EXPERTS)
    stops = tl.cumsum(sizes.to(tl.int64), 0)
    sizes = (tl.minimum(stops, num_rows) - tl.minimum(stops - sizes, num_rows)).to(tl.int32)
    heights = tl.cdiv(sizes, BLOCK_M)
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    before = tl.cumsum(heights, 0)[None, :] <= index[:, None]
    expert = tl.sum(before.to(tl.int32), 1)
    top = tl.sum(tl.where(before, heights[None, :], 0), 1)
    start = tl.sum(tl.where(before, sizes[None, :], 0), 1)
    stop = tl.sum(tl.where(tl.arange(0, EXPERTS)[None, :] <= expert[:, None], sizes[None, :], 0), 1)
    skipped = (index - top) // BAND * BAND
    entry, used = table + 4 * (index + 1), index < tl.sum(heights)
    tl.store(entry, expert, mask=used)
    tl.store(entry + 1, start + skipped * BLOCK_M, mask=used)
    tl.store(entry + 2, stop, mask=used)
    tl.store(entry + 3, top + skipped, mask=used)
    if tl.program_id(0) == 0:
        tl.store(table, tl.sum(heights))
        tl.store(table + 1, tl.sum(sizes))


@triton.jit
def find_work(
    counts,
    table,
    num_experts,
    num_rows,
    across,
    first_expert,
    GROUP: tl.constexpr,
    PERSISTENT: tl.constexpr,
    EXPERTS: tl.constexpr,
    BLOCK_M: tl.constexpr,
):
    """This program's number of tiles, all experts' rows, and what ``take_tile`` needs.

    A row of tiles has ``across`` of them. Given ``first_expert``, programs that are not persistent
    cover only the ``GROUP`` experts from that one on.
    """
    program = tl.program_id(0)
    if PERSISTENT:
        left = tl.maximum(tl.load(table) * across - program, 0)
        turns, filled, found = tl.cdiv(left, tl.num_programs(0)), tl.load(table + 1), (program,)
    else:
        sizes = load_counts(counts, num_experts, num_rows, EXPERTS)
        heights = tl.cdiv(sizes, BLOCK_M)
        if first_expert is not None:
            places = tl.arange(0, EXPERTS) - first_expert
            heights = tl.where((places >= 0) & (places < GROUP), heights, 0)
        before = tl.cumsum(heights, 0) <= program // across
        expert = tl.sum(before.to(tl.int32))
        index = program - tl.sum(tl.where(before, heights, 0)) * across
        start = tl.sum(tl.where(before, sizes, 0))
        size = tl.sum(tl.where(tl.arange(0, EXPERTS) == expert, sizes, 0))
        stop = tl.minimum(start + size, num_rows)
        height = tl.cdiv(stop - start, BLOCK_M)
        row, column = banded(index, height, across)
        turns = ((expert < num_experts) & (index < height * across)).to(tl.int32)
        filled = tl.minimum(tl.sum(sizes.to(tl.int64)), num_rows).to(tl.int32)
        found = expert, start + row * BLOCK_M, stop, column  # type: ignore[assignment]
    return turns, filled, found


@triton.jit
def take_tile(table, found, turn, across, PERSISTENT: tl.constexpr, BLOCK_M: tl.constexpr):
    """``(expert, first row, end of the expert's rows, column of tiles)``."""
    if PERSISTENT:
        index = found[0] + turn * tl.num_programs(0)
        entry = table + 4 * (index // across + 1)
        start, stop = tl.load(entry + 1), tl.load(entry + 2)
        inside = index - tl.load(entry + 3) * across
        height = tl.minimum(tl.cdiv(stop - start, BLOCK_M), BAND)
        tile = tl.load(entry), start + inside % height * BLOCK_M, stop, inside // height
    else:
        tile = found
    return tile


@triton.jit
def zero_rows(matrix, stride, filled, num_rows, width):
    """All programs share the rows that no expert has."""
    for top in range(filled + 8 * tl.program_id(0), num_rows, 8 * tl.num_programs(0)):
        rows = top + tl.arange(0, 8)[:, None]
        for start in range(0, width, 256):
            columns = start + tl.arange(0, 256)[None, :]
            pointers = matrix + rows.to(tl.int64) * stride + columns
            tl.store(pointers, 0.0, mask=(rows < num_rows) & (columns < width))
