"""Launches of the grouped products that sum over each expert's rows."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from moe_torch.kernels import outer as kernels
from moe_torch.ops.projection import Projection, ProjectionGradients
from moe_torch.ops.tensors import power_of_two
from moe_torch.ops.triton_backend import launch, settings
from moe_torch.ops.triton_backend.products import low_rank
from moe_torch.ops.triton_backend.rows import Groups, Rows, expert_lanes
from moe_torch.ops.triton_backend.settings import Tile, ceil_div

# Below this, a piece's fp32 partial costs more traffic than the cut saves time.
_LEAST_PIECE = 2048


class Schedule(NamedTuple):
    """The pieces into which a pass cuts its experts' rows."""

    pieces: Tensor  # [pieces, 4] int32, heaviest expert first
    cut: int  # A bound on the pieces of experts that were cut. They come first.
    groups: Groups


def grouped_outer(left: Tensor, right: Tensor, counts: Tensor) -> Tensor:
    out = left.new_empty(counts.shape[0], left.shape[1], right.shape[1])
    work = schedule(Groups(counts.contiguous(), left.shape[0], left), *out.shape[1:])
    outer(work, Rows(launch.unit_stride(left)), Rows(launch.unit_stride(right)), out)
    return out


def accumulate(
    grad: Rows,
    rows: Rows,
    p: Projection,
    work: Schedule,
    out: ProjectionGradients,
    grad_low: Tensor | None = None,
) -> None:
    """Write the gradients of ``p``'s matrices.

    ``grad_low`` is ``low_rank`` of ``grad`` under ``p.transposed()``, where that is at hand.
    """
    if out.data is not None:
        outer(work, grad, rows, out.data)
    if out.lora_b is not None and (low := low_rank(rows, p, work.groups)) is not None:
        outer(work, grad, Rows(low), out.lora_b)
    if out.lora_a is not None:
        grad_low = low_rank(grad, p.transposed(), work.groups) if grad_low is None else grad_low
        if grad_low is not None:
            outer(work, Rows(grad_low), rows, out.lora_a)


def schedule(groups: Groups, height: int, width: int) -> Schedule:
    """List the work for gradients of about ``[height, width]`` an expert."""
    counts, rows, num_experts = groups.counts, groups.rows, groups.num_experts
    # Heaviest first is even enough once no tile exceeds half of a processor's share of the work.
    tiles = ceil_div(height, 128) * ceil_div(width, 256)
    shares = ceil_div(2 * groups.conditions.machine.processors, max(tiles, 1))
    most_rows = max(ceil_div(rows, shares), _LEAST_PIECE)
    extra = max(rows - 1, 0) // most_rows
    pieces = counts.new_empty(num_experts + extra, 4, dtype=torch.int32)
    lanes = expert_lanes(num_experts)
    block = max(min(4096 // lanes, 32), 1)
    sizes = (rows, num_experts, pieces.shape[0], most_rows)
    programs = ceil_div(num_experts, block)
    launch.run(kernels.list_pieces, programs, counts, pieces, *sizes, EXPERTS=lanes, BLOCK=block)
    return Schedule(pieces, extra + min(extra, num_experts), groups)


def outer(work: Schedule, left: Rows, right: Rows, out: Tensor) -> None:
    """Write ``left.T @ right`` over each expert's rows to ``out[e]``, which has any strides."""
    if out.stride(2) != 1 and out.stride(1) == 1:
        left, right, out = right, left, out.mT
    (_, height, width), (pieces, cut, groups) = out.shape, work
    partials = out.new_empty(cut, height, width, dtype=torch.float32)
    gathers = left.tokens is not None, right.tokens is not None
    indirect = any(gathers) and _loads_are_wide(left.matrix, right.matrix)
    is_long = groups.rows > settings.LONG_SUM * groups.num_experts
    plan = _plan_outer(groups.conditions, is_long, height, width, gathers, indirect)
    strides = (left.matrix.stride(0), right.matrix.stride(0), *out.stride())
    args = (*left[:2], *right[:2], pieces, partials, out, height, width, *strides)
    launch.run_tiled(plan, lambda tile: (pieces.shape[0] * plan.tiles_per_piece[tile], args))
    if cut:
        n = min(power_of_two(width), 256)
        m = 4096 // n
        programs = cut * ceil_div(height, m) * ceil_div(width, n)
        arguments = (pieces, partials, out, height, width, *out.stride())
        launch.run(kernels.add_pieces, programs, *arguments, BLOCK_M=m, BLOCK_N=n)


@dataclass(frozen=True, eq=False)
class _OuterPlan(launch.Plan):
    tiles_per_piece: Mapping[Tile, int]


@functools.cache
def _plan_outer(
    conditions: launch.Conditions,
    is_long: bool,
    height: int,
    width: int,
    gathers: tuple[bool, bool],
    indirect: bool,
) -> _OuterPlan:
    """Which side the kernel ``gathers`` decides only which tile wins."""
    arch, itemsize = conditions.machine.arch, conditions.dtype.itemsize
    tiles = settings.outer_tiles(arch, itemsize, conditions.load, is_long, height, width)
    options = {tile: launch.tile_options(tile, indirect) for tile in tiles}
    counts = {tile: ceil_div(height, tile.m) * ceil_div(width, tile.n) for tile in tiles}
    constants = {"PRECISION": conditions.precision}
    tuning = launch.tuning_of(kernels.outer, tiles, conditions, (height, width), gathers, indirect)
    return _OuterPlan(kernels.outer, tiles, options, constants, tuning, counts)


def _loads_are_wide(*matrices: Tensor) -> bool:
    """Triton pipelines only such loads. Given twice the stages, the other side would take all."""
    return not any(m.data_ptr() % 16 or m.stride(0) % 16 or m.shape[1] % 16 for m in matrices)
