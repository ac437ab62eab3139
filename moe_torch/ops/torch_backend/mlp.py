"""The fused MLP, one block of experts at a time, from gather to output while it is in cache."""

import torch
from torch import Tensor

from moe_core import sort_by_expert
from moe_torch.formats.fp8_training import rounded
from moe_torch.ops.backend import Gradients, Operands, RowGradients, Saved
from moe_torch.ops.projection import Projection
from moe_torch.ops.tensors import without_autocast
from moe_torch.ops.torch_backend import emulation, layouts, nonlinearity
from moe_torch.ops.torch_backend.blocks import Block, plan_blocks, zero_idle
from moe_torch.ops.torch_backend.loops import activation
from moe_torch.ops.torch_backend.loops.compiling import suits_loops
from moe_torch.ops.torch_backend.nonlinearity import DropoutMasks
from moe_torch.ops.torch_backend.projections import accumulate, dot_bias, project

_DOT_ELEMENTS = 1 << 17


class _Pass:
    """What forward and backward share: the blocks, each row's token and weight, and scratch."""

    def __init__(self, operands: Operands, saved: Saved) -> None:
        x, weights, up, _, step, seed, self.fp8 = operands
        self.sizes: list[int] = saved.counts.tolist()
        filled, rows = sum(self.sizes), saved.order.shape[0]
        if filled > rows:
            raise ValueError(f"{filled} slots are filled, but max_rows leaves only {rows} rows")
        self.x, self.step = x, step
        in_loops = suits_loops(x, up.data)
        self.blocks = plan_blocks(self.sizes, x, up.data.shape[1], in_loops)
        is_plain = not (self.fp8 or step.dropout or step.interleaved)
        self.activates_in_loops = in_loops and is_plain and weights.dtype == torch.float32
        self.slots = saved.order[:filled]
        self.tokens = self.slots // max(weights.shape[1], 1)
        self.scales = weights.reshape(-1)[self.slots, None]
        # For the activation's side. Mixed dtypes cost three passes, and bf16 has fp32's range.
        self.inner_scales = self.scales.to(x.dtype) if x.dtype == torch.bfloat16 else self.scales
        self.masks = None if seed is None else DropoutMasks(seed, step.dropout)
        most = max((block.stop - block.start for block in self.blocks), default=0)
        self._most_rows = layouts.bucket(most)
        self._scratch: dict[str, Tensor] = {}

    def scratch(self, name: str, block: Block, width: int) -> Tensor:
        """The block's rows of a buffer that every block reuses."""
        if name not in self._scratch:
            self._scratch[name] = self.x.new_empty(self._most_rows, width)
        return self._scratch[name][: block.stop - block.start]

    def gather(self, name: str, block: Block, source: Tensor) -> Tensor:
        out = self.scratch(name, block, source.shape[1])
        torch.index_select(source, 0, self.tokens[block.span], out=out)
        return out.copy_(rounded(out)) if self.fp8 else out

    def projections(self, operands: Operands) -> tuple[Projection, Projection]:
        pair = (emulation.with_rounded_weights(operands, self.sizes) if self.fp8 else operands)[2:4]
        # PEFT's B has no unit stride in any one expert. A copy made here is not saved for backward.
        up, down = (
            p if p.lora_b is None else p._replace(lora_b=p.lora_b.contiguous()) for p in pair
        )
        return up, down

    def activate(self, h: Tensor, out: Tensor) -> Tensor | None:
        """Write the activation to ``out``, and return the dropout mask that is in it."""
        mask = None if self.masks is None else self.masks.draw(out)
        if self.fp8:
            emulation.activate(h, self.step, mask, out)
        else:
            nonlinearity.forward(h, self.step, out)
            if mask is not None:
                out.mul_(mask)
        return mask

    def differentiate(
        self, block: Block, h: Tensor, g: Tensor, mask: Tensor | None, out: Tensor
    ) -> None:
        """Write ``dh`` to ``out``. Overwrites ``g`` and ``mask``."""
        scales = (self.scales if self.fp8 else self.inner_scales)[block.span]
        factors = scales if mask is None else mask.mul_(scales)
        if self.fp8:
            emulation.differentiate(h, g, factors, self.step, out)
        else:
            nonlinearity.backward(h, g.mul_(factors), self.step, out)

    def add_to_tokens(self, block: Block, rows: Tensor, total: Tensor) -> None:
        tokens, rows = self.tokens[block.span], rows.to(total.dtype)
        if total.is_cpu:
            total.index_add_(0, tokens, rows)
        else:  # On a GPU index_add_ uses atomics, whose order varies.
            total.index_put_((tokens,), rows, accumulate=True)


@without_autocast
def mlp_forward(
    operands: Operands, indices: Tensor, rows: int, keep_h: bool
) -> tuple[Tensor, Saved]:
    x, weights, up, down = operands[:4]
    (experts, columns, hidden), width = up.data.shape, down.data.shape[2]
    order, _inverse, counts = sort_by_expert(indices, experts)
    saved = Saved(x.new_empty(rows * keep_h, columns), order[:rows].clone(), counts.clone())
    run = _Pass(operands, saved)
    up, down = run.projections(operands)
    y = weights.new_zeros(x.shape)
    loop = activation.forward_loop(run.step, width, x.dtype) if run.activates_in_loops else None
    # The slot's weight goes on whichever side is cheaper and still right.
    early = down.bias is None and (loop is not None or width <= hidden) and not run.fp8

    for block in run.blocks:
        span = block.span
        gathered = run.gather("x", block, x)
        h = saved.h[span] if keep_h else run.scratch("h", block, columns)
        h = project(gathered, up, block, h, keep_h).out
        a, scales = run.scratch("a", block, width), run.scales[span]
        if loop is not None:
            loop(h, scales if early else torch.ones_like(scales), a)
        else:
            run.activate(h, a)
            if early:
                a.mul_(run.inner_scales[span])
        out = project(a, down, block, gathered).out
        run.add_to_tokens(block, out if early else out.to(y.dtype).mul_(scales), y)
    saved.h[len(run.slots) :].zero_()
    return y.to(x.dtype), saved


@without_autocast
def mlp_backward(dy: Tensor, operands: Operands, saved: Saved, out: Gradients) -> None:
    x, weights, step, run = operands.x, operands.weights, operands.step, _Pass(operands, saved)
    up, down = run.projections(operands)
    up_back, down_back = up.transposed(), down.transposed()
    columns, width = up.data.shape[1], down.data.shape[2]
    wide = weights.dtype
    kept = saved.h.shape[0] > 0
    needs_dh = out.x is not None or out.up.is_wanted
    dy = dy.contiguous()
    dx = out.x
    if dx is not None:
        dx = dx.zero_() if dx.dtype == wide else weights.new_zeros(x.shape)
    d_scales = weights.new_empty(len(run.slots))
    needs_g, loop = needs_dh or out.weights is not None, None
    if needs_g and run.activates_in_loops:
        loop = activation.backward_loop(step, width, x.dtype)

    for block in run.blocks:
        span = block.span
        scales, d_out = run.inner_scales[span], run.gather("dy", block, dy)
        gathered = run.gather("x", block, x) if out.up.needs_input or not kept else x
        if kept:
            h = saved.h[span]
        else:
            h = project(gathered, up, block, run.scratch("h", block, columns)).out
        dh = run.scratch("dh", block, columns)
        low = None
        if needs_g:
            g, low = project(d_out, down_back, block, run.scratch("g", block, width))
        if loop is not None:
            a = run.scratch("a", block, width)
            d_scales[span] = loop(h, run.scales[span], g, a, *dh.split(width, 1))[0]
        else:
            # The activation is done with before dh is written, so it can borrow that memory.
            mask = run.activate(h, a := dh.view(-1, width)[: len(dh)])
            if out.weights is not None:
                spare = dh.view(-1, width)[len(dh) :] if step.gated and dh.dtype == wide else None
                _row_dots(g, a, spare, d_scales[span])
            if out.rows is not None or out.down.needs_input:
                a.mul_(scales)
        if out.weights is not None and down.bias is not None:
            d_scales[span] += dot_bias(d_out.to(wide), down.bias, block)
        if out.rows is not None:
            out.rows.scaled_a[span] = a
        if out.down.needs_input:
            accumulate(d_out, a, down, block, out.down, low)
        if out.down.bias is not None:
            block.sum(d_out * scales, out.down.bias)
        if not needs_dh:
            continue

        if loop is None:
            run.differentiate(block, h, g, mask, dh)
        if out.rows is not None:
            out.rows.dh[span] = dh
        low = None
        if dx is not None:
            dx_rows, low = project(dh, up_back, block, d_out)
            run.add_to_tokens(block, dx_rows, dx)
        accumulate(dh, gathered, up, block, out.up, low)
        if out.up.bias is not None:
            block.sum(dh, out.up.bias)

    if out.x is not None and dx is not None and dx is not out.x:
        out.x.copy_(dx)
    if out.weights is not None:
        out.weights.zero_().view(-1)[run.slots] = d_scales
    _zero_idle(run, out)


def _row_dots(left: Tensor, right: Tensor, spare: Tensor | None, out: Tensor) -> None:
    """In the dtype of ``out``. On a CPU, a few rows at a time, so that wider copies stay small."""
    if spare is not None or not out.is_cpu:
        torch.sum(torch.mul(left.to(out.dtype), right, out=spare), 1, out=out)
        return
    height = max(_DOT_ELEMENTS // left.shape[1], 1)
    for first, second, target in zip(*(t.split(height) for t in (left, right, out)), strict=True):
        torch.sum(first.to(out.dtype) * second, 1, out=target)


@without_autocast
def mlp_weight_gradients(
    dy: Tensor, operands: Operands, saved: Saved, rows: RowGradients, out: Gradients
) -> None:
    run, dy = _Pass(operands, saved), dy.contiguous()
    for block in run.blocks:
        dh, scaled_a = (tensor[block.span] for tensor in rows)
        d_out = run.gather("dy", block, dy)
        accumulate(d_out, scaled_a, operands.down, block, out.down, None)
        accumulate(dh, run.gather("x", block, operands.x), operands.up, block, out.up, None)
        if out.down.bias is not None:
            block.sum(d_out * run.inner_scales[block.span], out.down.bias)
        if out.up.bias is not None:
            block.sum(dh, out.up.bias)
    _zero_idle(run, out)


def _zero_idle(run: _Pass, out: Gradients) -> None:
    for grad in (*out.up, *out.down):
        if grad is not None:
            zero_idle(run.sizes, grad)


@without_autocast
def dropout_factors(operands: Operands, saved: Saved) -> Tensor:
    run = _Pass(operands, saved)
    factors = operands.weights.new_ones(len(saved.order), operands.down.data.shape[2])
    if run.masks is not None:
        for block in run.blocks:
            factors[block.span] = run.masks.draw(factors[block.span])
    return factors
