"""Several experts' products in one call, for so few rows that a call costs as much as the work."""

import math
from typing import Literal

import torch
from torch import Tensor
from torch.nn import functional

from moe_torch.internals import gathered_dots
from moe_torch.ops.projection import Stack
from moe_torch.ops.torch_backend import blas, cpu

# One call for all experts: a grouped product with the tokens as rows or as columns, or one dot
# product for each element of the result.
Grouping = Literal["rows", "columns", "dots"]

# Dot products read a weight once for each row, but unlike oneDNN they never repack it.
_MOST_DOT_ROWS = 1.6
# A grouped product passes over this many experts in the time that Python takes for one call.
_EXPERTS_PER_CALL = 6


def batched_linear(rows: Tensor, weight: Tensor) -> Tensor:
    """``blas.linear`` for equal shares of ``rows[B * M, K]`` and ``weight[B, N, K]``."""
    rows = rows.unflatten(0, (weight.shape[0], -1))
    if blas.suits_left_weight(rows, rows.shape[1], weight):
        return torch.bmm(weight, rows.mT).mT.flatten(0, 1)
    return torch.bmm(rows, weight.mT).flatten(0, 1)


def most_batched_rows(like: Tensor) -> int:
    """Up to this many rows, the time goes to reading the weight, so padding is free."""
    if blas.is_widened(like):
        return 0  # torch batches these in its plain loops.
    if like.element_size() == 2:
        return 16
    return 8 if cpu.is_amd() else 0  # MKL's code for Intel's CPUs gains nothing from a batch.


def suits_dots(like: Tensor, mean_rows: float, *stacks: Stack) -> bool:
    """Not where ``blas.linear`` takes dot products itself, or MKL has tuned code for one row."""
    faster = not blas.is_widened(like) if like.element_size() == 2 else cpu.is_amd()
    return (faster and mean_rows <= _MOST_DOT_ROWS) and all(
        isinstance(stack, Tensor) and stack.dtype == like.dtype and stack.is_contiguous()
        for stack in stacks
    )


def grouping(like: Tensor, mean_rows: float, calls: int, *stacks: Stack) -> Grouping | None:
    """How torch's grouped product runs fastest on these, or None if so many ``calls`` beat it."""
    if calls * _EXPERTS_PER_CALL < stacks[0].shape[0] or blas.is_widened(like):
        return None
    if not all(_suits_grouped_mm(like, stack) for stack in stacks):
        return None
    size = math.prod(stacks[0].shape[1:])
    left = all(isinstance(stack, Tensor) and stack.stride(2) == 1 for stack in stacks)
    if like.element_size() == 2:
        return "columns" if left and cpu.has_amx(like.dtype) else "rows"
    if cpu.is_amd():  # Bands or oneDNN win, unless a call to them costs more than the work.
        small = size <= (1 << 18 if cpu.onednn_beats_blas() else 1 << 20)
        return "rows" if small and mean_rows >= 6 else None
    return "columns" if left and size >= blas.LEFT_WEIGHT and 8 <= mean_rows <= 48 else "rows"


def grouped_linear(
    rows: Tensor, stack: Tensor, ends: Tensor, experts: Tensor, grouping: Grouping
) -> Tensor:
    """``blas.linear`` for each expert's rows. As columns, the result is a transposed matrix."""
    if grouping == "rows":
        return functional.grouped_mm(rows, stack.mT, offs=ends)
    if grouping == "columns":
        return functional.grouped_mm(stack, rows.T, offs=ends).T
    count, outputs = rows.shape[0], stack.shape[1]
    left = torch.arange(count, device="cpu")[:, None].expand(count, outputs).flatten()
    right = torch.arange(outputs, device="cpu").add(experts[:, None], alpha=outputs).flatten()
    return gathered_dots(rows, stack.flatten(0, 1), left, right).view(count, outputs)


def _suits_grouped_mm(like: Tensor, stack: Stack) -> bool:
    """It has no fp64, and needs strides of a multiple of 16 bytes."""
    return (
        (isinstance(stack, Tensor) and stack.dtype == like.dtype != torch.float64)
        and blas.is_dense(stack)
        and stack.shape[1] % 8 == stack.shape[2] % 8 == 0
    )
