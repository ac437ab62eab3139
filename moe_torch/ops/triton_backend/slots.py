"""Launches of the kernels that go between slots in token order and rows in expert order."""

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from moe_core import sort_by_expert
from moe_torch.kernels import combine as sums
from moe_torch.kernels import sort as sorting
from moe_torch.ops.tensors import power_of_two
from moe_torch.ops.triton_backend import launch
from moe_torch.ops.triton_backend.rows import expert_lanes
from moe_torch.ops.triton_backend.settings import ceil_div

_BLOCK = 128
_LEAST_CHUNK = 512  # So few slots are sorted by one program, in one launch.
_MOST_CHUNKS = 256  # Each program reads every chunk's counts, in place of a third launch.
_MOST_BINS = 2048  # A program holds its bins in registers.
_MOST_SLOTS = 2**30  # Row numbers are 32-bit, and sums of two must not wrap.


class Sorted(NamedTuple):
    order: Tensor  # [rows] int64: each row's slot
    counts: Tensor  # [E] int64
    tokens: Tensor  # [rows] int32: each row's token
    inverse: Tensor  # [T, k] int32: each slot's row, or -1


def sort(indices: Tensor, num_experts: int, rows: int) -> Sorted:
    """``sort_by_expert``, cut to ``rows`` rows. An index out of range is an empty slot."""
    slots, k = indices.numel(), max(indices.shape[1], 1)
    if slots > _MOST_SLOTS:
        raise ValueError(f"routing has {slots} slots; the Triton backend takes up to {_MOST_SLOTS}")
    indices = indices.contiguous()
    bins = expert_lanes(num_experts + 1)
    if bins > _MOST_BINS:
        empty = (indices < 0) | (indices >= num_experts)
        order, inverse, counts = sort_by_expert(indices.masked_fill(empty, -1), num_experts)
        inverse = inverse.view_as(indices).masked_fill(empty, -1).int()
        return Sorted(order[:rows].clone(), counts.clone(), (order[:rows] // k).int(), inverse)

    order, counts = indices.new_empty(rows), indices.new_empty(num_experts)
    tokens = indices.new_empty(rows, dtype=torch.int32)
    inverse = indices.new_empty(indices.shape, dtype=torch.int32)
    chunk, chunks, table = _LEAST_CHUNK, 1, None
    if slots > _LEAST_CHUNK:
        chunk = max(ceil_div(slots, _MOST_CHUNKS * _BLOCK) * _BLOCK, _LEAST_CHUNK)
        chunks = ceil_div(slots, chunk)
        table = tokens.new_empty(chunks, bins)
        arguments = (indices, table, slots, num_experts, chunk)
        launch.run(sorting.count_slots, chunks, *arguments, BINS=bins, BLOCK=_BLOCK)
    launch.run(
        sorting.place_slots,
        chunks,
        *(indices, table, order, tokens, inverse, counts, slots, rows, num_experts, chunk, k),
        BINS=bins,
        BLOCK=_BLOCK,
        TABLE_ROWS=min(8192 // bins, 32),
    )
    return Sorted(order, counts, tokens, inverse)


def unpack(order: Tensor, counts: Tensor, weights: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Rebuild a saved sort's ``tokens`` and ``inverse``, and give each row's weight."""
    rows, num_experts = order.shape[0], counts.shape[0]
    tokens, scales = order.new_empty(rows, dtype=torch.int32), weights.new_empty(rows)
    inverse = tokens.new_empty(weights.shape)
    if rows < inverse.numel():
        inverse.fill_(-1)
    launch.run(
        sorting.unpack_order,
        ceil_div(rows, 1024),
        *(order, counts, weights.contiguous(), tokens, scales, inverse),
        *(rows, num_experts, weights.shape[1]),
        EXPERTS=expert_lanes(num_experts),
        BLOCK=1024,
    )
    return tokens, inverse, scales


def combine(rows: Tensor, inverse: Tensor, weights: Tensor | None, out: Tensor) -> Tensor:
    """Write each token's sum of its rows to ``out``, weighted if ``weights`` are given."""
    (num_tokens, k), width = inverse.shape, out.shape[1]
    across, constants = _plan_combine(width, k)
    launch.run(
        sums.combine,
        -(-num_tokens // constants["BLOCK_M"]) * across,
        *(rows, inverse, None if weights is None else weights.contiguous(), out),
        *(num_tokens, rows.shape[0], k, width),
        **constants,
    )
    return out


@functools.cache
def _plan_combine(width: int, k: int) -> tuple[int, dict[str, int]]:
    """The tiles across a row, and the kernel's constants."""
    n = min(max(power_of_two(width), 16), 512)
    constants = {"BLOCK_M": 1024 // n, "BLOCK_N": n, "UNROLL": min(power_of_two(k), 8)}
    return ceil_div(width, n), constants


def add_partials(partials: Tensor, inverse: Tensor, out: Tensor) -> None:
    """Write the sum of each slot's row of ``partials`` to ``out``."""
    arguments = (partials, inverse, out, out.numel(), partials.shape[1])
    launch.run(sums.add_partials, ceil_div(out.numel(), 128), *arguments, BLOCK_M=128, BLOCK_N=8)
