"""The fused MLP as a sequence of launches. Each buffer is dropped once it has been read."""

from torch import Tensor

from moe_core.permutation import check_rows_fit
from moe_torch.ops.activations import nonlinearity_of
from moe_torch.ops.backend import Gradients, Operands, RowGradients, Saved
from moe_torch.ops.projection import Projection
from moe_torch.ops.triton_backend import adapters, fp8, launch, products, slots
from moe_torch.ops.triton_backend.products import Differentiated
from moe_torch.ops.triton_backend.rows import Groups, Rows
from moe_torch.ops.triton_backend.weight_gradients import accumulate, outer, schedule


def mlp_forward(
    operands: Operands, indices: Tensor, rows: int, keep_h: bool
) -> tuple[Tensor, Saved]:
    x, weights, up, down, step, seed, in_fp8 = operands
    num_experts, hidden, width = down.data.shape
    order, counts, tokens, inverse = slots.sort(indices, num_experts, rows)
    if rows < indices.numel():
        check_rows_fit(counts, rows)
    groups, x_rows = Groups(counts, rows, x), Rows(launch.unit_stride(x), tokens)
    if in_fp8:
        x_rows = fp8.quantize_rows(x_rows, small=True, wide=up.lora_a is not None)
    h, a = x.new_empty(rows * keep_h, width * (1 + step.gated)), x.new_empty(rows, width)
    products.project_and_activate(x_rows, up, groups, step, seed, h if keep_h else None, a)
    a_rows = Rows(a)
    if in_fp8:
        a_rows = fp8.quantize_rows(a_rows, small=True, wide=down.lora_a is not None)
    del x_rows, a
    outputs = x.new_empty(rows, hidden)
    products.project(a_rows, down, groups, outputs)
    del a_rows
    return slots.combine(outputs, inverse, weights, x.new_empty(x.shape)), Saved(h, order, counts)


def mlp_backward(
    dy: Tensor, operands: Operands, saved: Saved, out: Gradients, known: RowGradients | None = None
) -> None:
    if not adapters.need_copies(operands.up, operands.down):
        return _launch_backward(dy, operands, saved, known, out)
    up, d_up = adapters.padded(operands.up, out.up)
    down, d_down = adapters.padded(operands.down, out.down)
    padded = out._replace(up=d_up, down=d_down)
    _launch_backward(dy, operands._replace(up=up, down=down), saved, known, padded)
    adapters.unpad(d_up, out.up)
    adapters.unpad(d_down, out.down)


def mlp_weight_gradients(
    dy: Tensor, operands: Operands, saved: Saved, rows: RowGradients, out: Gradients
) -> None:
    mlp_backward(dy, operands, saved, out, rows)


def _launch_backward(
    dy: Tensor, operands: Operands, saved: Saved, known: RowGradients | None, out: Gradients
) -> None:
    x, weights, up, down, step, seed, in_fp8 = operands
    rows, (_, hidden, width) = saved.order.shape[0], down.data.shape
    columns, up_is_wanted = width * (1 + step.gated), out.up.is_wanted
    tokens, inverse, scales = slots.unpack(saved.order, saved.counts, weights)
    groups, recomputes = Groups(saved.counts, rows, x), known is None and saved.h.shape[0] < rows
    up_is_read, down_needs_input = up_is_wanted or up.lora_a is not None, out.down.needs_input
    x_rows, dy_rows = Rows(launch.unit_stride(x), tokens), Rows(launch.unit_stride(dy), tokens)
    if in_fp8:
        down_is_read = out.down.is_wanted or down.lora_a is not None or down.bias is not None
        x_rows = fp8.quantize_rows(x_rows, small=recomputes, wide=up_is_read)
        dy_rows = fp8.quantize_rows(dy_rows, small=known is None, wide=down_is_read)

    dh, scaled_a = known or out.rows or (None, None)
    low = partials = dh_fp8 = None
    if known is None:
        h, back = saved.h, down.transposed()
        if recomputes:
            h = x.new_empty(rows, columns)
            products.project_and_activate(x_rows, up, groups, step, None, h, None)
        if in_fp8 and out.x is not None:
            dh_fp8 = fp8.empty(x, rows, columns)
        if out.rows is None:
            needs_dh = up_is_wanted or (out.x is not None and (up_is_read or not in_fp8))
            dh = x.new_empty(rows, columns) if needs_dh else None
            scaled_a = x.new_empty(rows, width) if down_needs_input else None
        parts = products.count_partials(dy_rows, back, groups) + (down.bias is not None)
        partials = None if out.weights is None else weights.new_empty(rows, parts)
        results = Differentiated(dh, scaled_a, partials, dh_fp8)
        low = products.project_and_differentiate(
            dy_rows, scales, back, groups, step, seed, h, results
        )
        del h, results
    if in_fp8:  # No other product of these two is in FP8.
        x_rows, dy_rows = Rows(*x_rows[:2]), Rows(*dy_rows[:2])

    if out.weights is not None and partials is not None:
        if down.bias is not None:
            products.project(dy_rows, Projection(down.bias[:, None]), groups, partials[:, -1:])
        slots.add_partials(partials, inverse, out.weights)
    if up_is_wanted or out.down.is_wanted:
        work = schedule(groups, hidden, width)
    if scaled_a is not None and down_needs_input:
        accumulate(dy_rows, Rows(scaled_a), down, work, out.down, low)
    if out.down.bias is not None:  # A bias is a weight whose input is always 1.
        outer(work, dy_rows, Rows(scales.to(x.dtype)[:, None]), out.down.bias[:, :, None])
    del scaled_a, partials, dy_rows

    dh, low = fp8.shape_only(x, rows, columns) if dh is None else dh, None
    if out.x is not None:
        dx_rows = x.new_empty(rows, hidden)
        low = products.project(Rows(dh, None, dh_fp8), up.transposed(), groups, dx_rows)
        slots.combine(dx_rows, inverse, None, out.x)
        del dx_rows, dh_fp8
    if out.up.needs_input:
        accumulate(Rows(dh), x_rows, up, work, out.up, low)
    if out.up.bias is not None:
        outer(work, Rows(dh), Rows(x.new_ones(rows, 1)), out.up.bias[:, :, None])


def dropout_factors(operands: Operands, saved: Saved) -> Tensor:
    """The factors are read off experts whose activation is 1 everywhere."""
    (num_experts, _, width), rows = operands.down.data.shape, saved.order.shape[0]
    new_ones = operands.weights.new_ones
    ones = Projection(new_ones(num_experts, width, 1))
    factors, inputs = new_ones(rows, width), Rows(new_ones(rows, 1))
    step = nonlinearity_of("relu", False, False, operands.step.dropout)
    groups = Groups(saved.counts, rows, factors)
    products.project_and_activate(inputs, ones, groups, step, operands.seed, None, factors)
    return factors
