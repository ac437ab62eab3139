"""Launches of the grouped products that sum over each expert's rows."""

from typing import NamedTuple

import torch
from torch import Tensor

from moe_torch.kernels import outer as kernels
from moe_torch.ops.projection import Projection, ProjectionGradients
from moe_torch.ops.tensors import power_of_two
from moe_torch.ops.triton_backend import launch, settings
from moe_torch.ops.triton_backend.products import low_rank
from moe_torch.ops.triton_backend.rows import Groups, Rows, expert_lanes
from moe_torch.ops.triton_backend.settings import ceil_div

# Below this, a piece's fp32 partial costs more traffic than the cut saves time.
_LEAST_PIECE = 2048


class Schedule(NamedTuple):
    pieces: Tensor  # [pieces, 4] int32, heaviest expert first
    cut: int  # A bound on the pieces of experts that were cut. They come first.
    load: float  # The mean rows of an expert, at most.


def grouped_outer(left: Tensor, right: Tensor, counts: Tensor) -> Tensor:
    out = left.new_empty(counts.shape[0], left.shape[1], right.shape[1])
    plan = schedule(counts.contiguous(), left.shape[0], *out.shape[1:])
    outer(plan, Rows(launch.unit_stride(left)), Rows(launch.unit_stride(right)), out)
    return out


def accumulate(
    grad: Rows,
    rows: Rows,
    p: Projection,
    groups: Groups,
    plan: Schedule,
    out: ProjectionGradients,
    grad_low: Tensor | None = None,
) -> None:
    """Write the gradients of ``p``'s matrices.

    ``grad_low`` is ``low_rank`` of ``grad`` under ``p.transposed()``, where that is at hand.
    """
    if out.data is not None:
        outer(plan, grad, rows, out.data)
    if out.lora_b is not None and (low := low_rank(rows, p, groups)) is not None:
        outer(plan, grad, Rows(low), out.lora_b)
    if out.lora_a is not None:
        grad_low = low_rank(grad, p.transposed(), groups) if grad_low is None else grad_low
        if grad_low is not None:
            outer(plan, Rows(grad_low), rows, out.lora_a)


def schedule(counts: Tensor, rows: int, height: int, width: int) -> Schedule:
    """List the work for gradients of about ``[height, width]`` an expert."""
    num_experts = counts.shape[0]
    # Heaviest first is even enough once no tile exceeds half of a processor's share of the work.
    tiles = ceil_div(height, 128) * ceil_div(width, 256)
    shares = ceil_div(2 * launch.machine(counts.device).processors, max(tiles, 1))
    most_rows = max(ceil_div(rows, shares), _LEAST_PIECE)
    extra = max(rows - 1, 0) // most_rows
    pieces = counts.new_empty(num_experts + extra, 4, dtype=torch.int32)
    lanes = expert_lanes(num_experts)
    block = max(min(4096 // lanes, 32), 1)
    sizes = (rows, num_experts, pieces.shape[0], most_rows)
    programs = ceil_div(num_experts, block)
    launch.run(kernels.list_pieces, programs, counts, pieces, *sizes, EXPERTS=lanes, BLOCK=block)
    return Schedule(pieces, extra + min(extra, num_experts), rows / num_experts)


def outer(plan: Schedule, left: Rows, right: Rows, out: Tensor) -> None:
    """Write ``left.T @ right`` over each expert's rows to ``out[e]``, which has any strides."""
    if out.stride(2) != 1 and out.stride(1) == 1:
        left, right, out = right, left, out.mT
    _, height, width = out.shape
    partials = out.new_empty(plan.cut, height, width, dtype=torch.float32)
    arch = launch.machine(out.device).arch
    gathers = left.tokens is not None or right.tokens is not None
    launch.run_tiled(
        kernels.outer,
        settings.outer_tiles(arch, out.element_size(), plan.load, height, width),
        lambda t: plan.pieces.shape[0] * ceil_div(height, t.m) * ceil_div(width, t.n),
        *(*left[:2], *right[:2], plan.pieces, partials, out, height, width),
        *(left.matrix.stride(0), right.matrix.stride(0), *out.stride()),
        indirect=gathers and _loads_are_wide(left.matrix) and _loads_are_wide(right.matrix),
        PRECISION=launch.precision(out),
    )
    n = min(power_of_two(width), 256)
    m = 4096 // n
    programs = plan.cut * ceil_div(height, m) * ceil_div(width, n)
    arguments = (plan.pieces, partials, out, height, width, *out.stride())
    launch.run(kernels.add_pieces, programs, *arguments, BLOCK_M=m, BLOCK_N=n)


def _loads_are_wide(matrix: Tensor) -> bool:
    """Triton pipelines only such loads. Given twice the stages, the other side would take all."""
    return not (matrix.data_ptr() % 16 or matrix.stride(0) % 16 or matrix.shape[1] % 16)
