"""The fused MLP for a few tokens, where the count of operations decides the time."""

import torch
from torch import Tensor
from torch.nn import functional

from moe_torch.formats.packed import Packed
from moe_torch.formats.rounded import Rounded
from moe_torch.ops.activations import activate, activation_of
from moe_torch.ops.backend import Operands
from moe_torch.ops.projection import Projection, Stack
from moe_torch.ops.torch_backend import batches, blas, layouts
from moe_torch.ops.torch_backend.decoding_plan import MOST_COPIES, Plan, plan_rows
from moe_torch.ops.torch_backend.integer_products import packed_linear
from moe_torch.ops.torch_backend.loops import products
from moe_torch.ops.torch_backend.loops.combining import combining_loop

# Up to this many slots, all rows fit in cache.
MOST_SLOTS = 1024


def decode(operands: Operands, indices: Tensor) -> Tensor:
    """``y[T, H]``, as from ``mlp_forward``. Casts no more of an adapter than it uses."""
    x, weights, up, down, step, *_ = operands
    if (plan := plan_rows(operands, indices)) is None:
        return torch.zeros_like(x)
    h = _project(x.index_select(0, plan.tokens), up, plan)
    out = _project(activate(h, activation_of(step), step.gated, step.interleaved), down, plan)
    return _combine(out, weights, plan).to(x.dtype)


def _combine(out: Tensor, weights: Tensor, plan: Plan) -> Tensor:
    """Gathers, scales and sums in one pass."""
    rows, k = plan.rows, weights.shape[1]
    widens = out.element_size() == 2 and weights.dtype == torch.float32
    suits_loop = plan.in_loops and widens and out.is_contiguous()
    if suits_loop and (loop := combining_loop(k, out.shape[1], out.dtype)) is not None:
        return loop(out, rows.view(-1, k), weights.contiguous())[0]
    if out.dtype != weights.dtype or not out.is_contiguous():
        out = layouts.copy_across(weights.new_empty(out.shape), out)
    weights = weights.flatten()
    if plan.is_full:
        starts = torch.arange(0, len(rows), k, device="cpu")
    else:
        filled = rows >= 0
        counts = filled.view(-1, k).sum(1)
        starts, rows, weights = counts.cumsum(0) - counts, rows[filled], weights[filled]
    return functional.embedding_bag(rows, out, starts, mode="sum", per_sample_weights=weights)


def _project(rows: Tensor, p: Projection, plan: Plan) -> Tensor:
    out = None
    if plan.grouped and isinstance(p.data, Tensor):
        out = batches.grouped_linear(rows, p.data, plan.ends, plan.experts, plan.grouped)
    elif plan.height:
        out = _in_a_loop(rows, p.data, plan)
    if out is None:
        out = _multiply(rows, p.data, plan)
    if p.bias is not None:
        out.add_(p.bias.index_select(0, plan.experts).to(rows.dtype))
    if p.lora_a is None or p.lora_b is None or type(p.data) is Rounded:
        return out
    if rows.shape[0] > MOST_COPIES:
        low = _multiply(rows, p.lora_a, plan)
        return out.add_(_multiply(low, p.lora_b, plan), alpha=p.lora_scale)
    a, b = (factor.index_select(0, plan.experts).to(rows.dtype) for factor in (p.lora_a, p.lora_b))
    out.unsqueeze(1).baddbmm_(torch.bmm(rows.unsqueeze(1), a.mT), b.mT, alpha=p.lora_scale)
    return out


def _in_a_loop(rows: Tensor, stack: Stack, plan: Plan) -> Tensor | None:
    experts = plan.experts
    if isinstance(stack, Rounded):
        busy, experts = experts.unique_consecutive(return_inverse=True)
        stack = stack.pack(busy.tolist())
    return products.linear(rows, experts, stack, plan.height)


def _multiply(rows: Tensor, stack: Stack, plan: Plan) -> Tensor:
    sizes = [run.experts * run.rows for run in plan.runs]
    if isinstance(stack, Packed):
        return packed_linear(rows, sizes, stack, [run.first for run in plan.runs], plan.in_loops)
    if isinstance(stack, Rounded):  # The integer products round otherwise than the dense ones.
        busy = stack.pack([run.first for run in plan.runs])
        return packed_linear(rows, sizes, busy, list(range(len(sizes))), plan.in_loops)
    parts = zip(plan.runs, rows.split_with_sizes(sizes), strict=True)
    return torch.cat(
        [
            blas.linear(part, stack[first].to(rows.dtype))
            if length == 1
            else batches.batched_linear(part, stack[first : first + length].to(rows.dtype))
            for (first, length, _), part in parts
        ]
    )
