# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators
"""Weight gradients: grouped products that sum over each expert's rows.

A tile's cost follows its expert's load. So the work is listed heaviest first, and an expert that
would outlast the rest is cut into pieces, whose fp32 results are then added in order.

The list has a row ``(expert, start, stop, parts)`` for each piece. ``parts`` is the expert's
number of pieces on its first, 0 on its others, and -1 on a row that is not used.
"""

import triton
import triton.language as tl

from moe_torch.kernels.tiles import banded, dot, load_counts


@triton.jit(do_not_specialize=["num_rows", "num_experts", "num_pieces", "most_rows"])
def list_pieces(
    counts,
    pieces,
    num_rows,
    num_experts,
    num_pieces,
    most_rows,
    EXPERTS: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """Fill the list, with at most ``most_rows`` to a piece. A program places ``BLOCK`` experts."""
    everyone = tl.arange(0, EXPERTS)
    all_sizes = load_counts(counts, num_experts, num_rows, EXPERTS)
    all_stops = tl.cumsum(all_sizes.to(tl.int64), 0)
    all_starts = tl.minimum(all_stops - all_sizes, num_rows).to(tl.int32)
    all_sizes = tl.minimum(all_stops, num_rows).to(tl.int32) - all_starts
    all_parts = tl.where(everyone < num_experts, tl.maximum(tl.cdiv(all_sizes, most_rows), 1), 0)

    experts = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    same = everyone[None, :] == experts[:, None]
    start = tl.sum(tl.where(same, all_starts[None, :], 0), 1)
    size = tl.sum(tl.where(same, all_sizes[None, :], 0), 1)
    parts = tl.sum(tl.where(same, all_parts[None, :], 0), 1)
    tied = (all_sizes[None, :] == size[:, None]) & (everyone[None, :] < experts[:, None])
    place = tl.sum(tl.where((all_sizes[None, :] > size[:, None]) | tied, all_parts[None, :], 0), 1)
    length = tl.cdiv(size, tl.maximum(parts, 1))
    for part in range(tl.max(parts)):
        entry = pieces + (place + part) * 4
        tl.store(entry, experts, mask=part < parts)
        tl.store(entry + 1, start + part * length, mask=part < parts)
        tl.store(entry + 2, start + tl.minimum((part + 1) * length, size), mask=part < parts)
        tl.store(entry + 3, tl.where(part == 0, parts, 0), mask=part < parts)
    if tl.program_id(0) == 0:
        for first in range(tl.sum(all_parts) * 4, num_pieces * 4, 128):
            cells = first + tl.arange(0, 128)
            tl.store(pieces + cells, -1, mask=cells < num_pieces * 4)


@triton.jit
def outer(
    left,
    left_tokens,
    right,
    right_tokens,
    pieces,
    partials,
    out,
    height,
    width,
    left_stride,
    right_stride,
    expert_stride,
    height_stride,
    width_stride,
    PRECISION: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
):
    """``left[left_tokens].T @ right[right_tokens]`` over a piece's rows; tokens may be None.

    A whole expert goes to ``out[expert]``, and a part of one to ``partials[piece]``.
    """
    down, across = tl.cdiv(height, BLOCK_M), tl.cdiv(width, BLOCK_N)
    piece = tl.program_id(0) // (down * across)
    expert = tl.load(pieces + piece * 4)
    start = tl.load(pieces + piece * 4 + 1)
    stop = tl.load(pieces + piece * 4 + 2)
    parts = tl.load(pieces + piece * 4 + 3)
    if parts < 0:
        return
    row, column = banded(tl.program_id(0) % (down * across), down, across)
    ms = row * BLOCK_M + tl.arange(0, BLOCK_M)
    ns = column * BLOCK_N + tl.arange(0, BLOCK_N)

    total = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for first in range(start, stop, BLOCK_K):
        rows = first + tl.arange(0, BLOCK_K)
        # Loaded transposed, as sm_80 does not pipeline a load that goes through tl.trans.
        a = _gather(left, left_stride, left_tokens, rows, stop, ms[:, None], height, 0)
        b = _gather(right, right_stride, right_tokens, rows, stop, ns[None, :], width, 1)
        total = dot(a, b, total, PRECISION)

    wanted = (ms < height)[:, None] & (ns < width)[None, :]
    if parts == 1:
        cells = ms.to(tl.int64)[:, None] * height_stride + ns.to(tl.int64)[None, :] * width_stride
        tl.store(out + expert.to(tl.int64) * expert_stride + cells, total, mask=wanted)
    else:
        cells = (piece.to(tl.int64) * height + ms)[:, None] * width + ns[None, :]
        tl.store(partials + cells, total, mask=wanted)


@triton.jit
def add_pieces(
    pieces,
    partials,
    out,
    height,
    width,
    expert_stride,
    height_stride,
    width_stride,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
):
    """Write the sum of each cut expert's ``partials`` to ``out``."""
    across = tl.cdiv(width, BLOCK_N)
    tiles = tl.cdiv(height, BLOCK_M) * across
    piece, tile = tl.program_id(0) // tiles, tl.program_id(0) % tiles
    parts = tl.load(pieces + piece * 4 + 3)
    if parts < 2:
        return
    ms = (tile // across * BLOCK_M + tl.arange(0, BLOCK_M)).to(tl.int64)[:, None]
    ns = (tile % across * BLOCK_N + tl.arange(0, BLOCK_N)).to(tl.int64)[None, :]
    wanted = (ms < height) & (ns < width)
    total = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for part in range(parts):
        top = (piece + part).to(tl.int64) * height
        total += tl.load(partials + (top + ms) * width + ns, mask=wanted, other=0.0)
    out += tl.load(pieces + piece * 4).to(tl.int64) * expert_stride
    tl.store(out + ms * height_stride + ns * width_stride, total, mask=wanted)


@triton.jit
def _gather(matrix, stride, tokens, rows, stop, columns, width, AXIS: tl.constexpr):
    """A tile of ``matrix[tokens[rows]]`` whose columns run along ``AXIS``."""
    inside = rows < stop
    if tokens is not None:
        rows = tl.load(tokens + rows, mask=inside, other=0)
    pointers = matrix + tl.expand_dims(rows.to(tl.int64), AXIS) * stride + columns
    return tl.load(pointers, mask=tl.expand_dims(inside, AXIS) & (columns < width), other=0.0)
