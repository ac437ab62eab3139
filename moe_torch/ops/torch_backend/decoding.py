"""The fused MLP's schedule for a few tokens, where the count of operations decides the time."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from moe_core import checks
from moe_torch import internals
from moe_torch.formats.packed import Packed
from moe_torch.ops.activations import activate, activation_of
from moe_torch.ops.backend import Operands
from moe_torch.ops.projection import Projection
from moe_torch.ops.torch_backend import blas
from moe_torch.ops.torch_backend.integer_products import packed_linear

# Up to here a plan in Python is cheaper than a sort, and all rows fit in cache.
_MOST_SLOTS = 1024
# Neighbouring experts share a batched product while a call costs as much as reading a weight.
_SMALL_WEIGHT, _LONGEST_RUN = 1 << 20, 16
# Up to this many rows, each takes a copy of its adapter, so that one product serves all.
_MOST_COPIES = 32


class _Run(NamedTuple):
    """Consecutive experts, each padded to the same number of rows."""

    first: int
    experts: int
    rows: int


class _Plan(NamedTuple):
    runs: list[_Run]
    sizes: list[int]  # The rows of each run.
    experts: Tensor  # Each row's expert.


def suits(operands: Operands, indices: Tensor) -> bool:
    """Whether nothing needs the operator: no gradient, compiler or observer."""
    return (
        not (torch.is_grad_enabled() or operands.step.dropout)
        and checks.is_readable(operands.x)
        and checks.is_readable(indices)
        and indices.numel() <= _MOST_SLOTS
        and not internals.in_dispatch_mode()
    )


def decode(operands: Operands, indices: Tensor) -> Tensor:
    """``y[T, H]``, as from ``mlp_forward``. Casts no more of an adapter than it uses."""
    x, weights, up, down, step, *_ = operands
    chosen: list[int] = indices.flatten().tolist()
    slots_of: dict[int, list[int]] = {}
    for slot, expert in enumerate(chosen):
        slots_of.setdefault(expert, []).append(slot)
    slots_of.pop(-1, None)
    if not slots_of:
        return torch.zeros_like(x)
    small = isinstance(up.data, Tensor) and up.data.shape[1] * x.shape[1] <= _SMALL_WEIGHT
    runs = _plan_runs(slots_of, blas.most_batched_rows(x) if small else 0)

    # A padding row repeats its expert's last slot, and is summed into a spare token.
    (count, k), slots, targets = indices.shape, [], []
    for run in runs:
        for expert in range(run.first, run.first + run.experts):
            own = slots_of[expert]
            slots += own + own[-1:] * (run.rows - len(own))
            targets += [slot // k for slot in own] + [count] * (run.rows - len(own))
    columns = [slots, [slot // k for slot in slots], targets, [chosen[slot] for slot in slots]]
    slot_of_row, source, target, experts = torch.from_numpy(np.array(columns, np.int64)).unbind()
    plan = _Plan(runs, [run.experts * run.rows for run in runs], experts)

    h = _project(x.index_select(0, source), up, plan)
    out = _project(activate(h, activation_of(step), step.gated, step.interleaved), down, plan)
    out = out.to(weights.dtype).mul_(weights.take(slot_of_row).unsqueeze(1))
    y = out.new_zeros(count + 1, x.shape[1]).index_add_(0, target, out)
    return y[:count].to(x.dtype, copy=True)


def _project(rows: Tensor, p: Projection, plan: _Plan) -> Tensor:
    out = _multiply(rows, p.data, plan)
    if p.bias is not None:
        out.add_(p.bias.index_select(0, plan.experts).to(rows.dtype))
    if p.lora_a is None or p.lora_b is None:
        return out
    if rows.shape[0] > _MOST_COPIES:
        low = _multiply(rows, p.lora_a, plan)
        return out.add_(_multiply(low, p.lora_b, plan), alpha=p.lora_scale)
    a, b = (factor.index_select(0, plan.experts).to(rows.dtype) for factor in (p.lora_a, p.lora_b))
    out.unsqueeze(1).baddbmm_(torch.bmm(rows.unsqueeze(1), a.mT), b.mT, alpha=p.lora_scale)
    return out


def _multiply(rows: Tensor, stack: Tensor | Packed, plan: _Plan) -> Tensor:
    if isinstance(stack, Packed):
        return packed_linear(rows, plan.sizes, stack, [run.first for run in plan.runs])
    stack = stack if stack.dtype == rows.dtype else stack.to(rows.dtype)
    parts = zip(plan.runs, rows.split_with_sizes(plan.sizes), strict=True)
    return torch.cat(
        [
            blas.linear(part, stack[first])
            if length == 1
            else blas.batched_linear(part, stack[first : first + length])
            for (first, length, _), part in parts
        ]
    )


def _plan_runs(slots_of: dict[int, list[int]], most_rows: int) -> list[_Run]:
    """A batch has a power of two of experts and of rows, so that few shapes ever occur."""
    runs: list[_Run] = []
    done = 0
    for first in sorted(slots_of):
        if first < done:
            continue
        counts = [len(slots_of[first])]
        while counts[0] <= most_rows and len(counts) < _LONGEST_RUN:
            following = len(slots_of.get(first + len(counts), ()))
            if not 0 < following <= most_rows:
                break
            counts.append(following)
        length = 1 << (len(counts).bit_length() - 1)
        rows = counts[0] if length == 1 else 1 << (max(counts[:length]) - 1).bit_length()
        runs.append(_Run(first, length, rows))
        done = first + length
    return runs
