"""The fused MLP as a sequence of launches. Each buffer is dropped once it has been read."""

from torch import Tensor

from moe_core.permutation import check_rows_fit
from moe_torch.ops.activations import describe
from moe_torch.ops.backend import Gradients, Operands, RowGradients, Saved
from moe_torch.ops.projection import Projection
from moe_torch.ops.triton_backend import adapters, launch, products, slots
from moe_torch.ops.triton_backend.products import Differentiated, Rows
from moe_torch.ops.triton_backend.weight_gradients import accumulate, outer, schedule


def mlp_forward(
    operands: Operands, indices: Tensor, rows: int, keep_h: bool
) -> tuple[Tensor, Saved]:
    x, weights, up, down, step, seed, _ = operands
    num_experts, hidden, width = down.data.shape
    x = launch.unit_stride(x)
    order, counts, tokens, inverse = slots.sort(indices, num_experts, rows)
    check_rows_fit(counts, rows)
    h, a = x.new_empty(rows * keep_h, up.data.shape[1]), x.new_empty(rows, width)
    products.project_and_activate(Rows(x, tokens), up, counts, step, seed, h if keep_h else None, a)
    outputs = x.new_empty(rows, hidden)
    products.project(Rows(a), down, counts, outputs)
    del a
    return slots.combine(outputs, inverse, weights, x.new_empty(x.shape)), Saved(h, order, counts)


def mlp_backward(dy: Tensor, operands: Operands, saved: Saved, out: Gradients) -> None:
    _backward(dy, operands, saved, None, out)


def mlp_weight_gradients(
    dy: Tensor, operands: Operands, saved: Saved, rows: RowGradients, out: Gradients
) -> None:
    _backward(dy, operands, saved, rows, out)


def _backward(
    dy: Tensor, operands: Operands, saved: Saved, known: RowGradients | None, out: Gradients
) -> None:
    up, d_up = adapters.padded(operands.up, out.up)
    down, d_down = adapters.padded(operands.down, out.down)
    padded = out._replace(up=d_up, down=d_down)
    _launch_backward(dy, operands._replace(up=up, down=down), saved, known, padded)
    adapters.unpad(d_up, out.up)
    adapters.unpad(d_down, out.down)


def _launch_backward(
    dy: Tensor, operands: Operands, saved: Saved, known: RowGradients | None, out: Gradients
) -> None:
    x, weights, up, down, step, seed, _ = operands
    rows, columns, (hidden, width) = saved.order.shape[0], up.data.shape[1], down.data.shape[1:]
    (_, counts, tokens, inverse), scales = slots.unpack(saved.order, saved.counts, weights)
    x_rows, dy_rows = Rows(launch.unit_stride(x), tokens), Rows(launch.unit_stride(dy), tokens)

    dh, scaled_a = known or out.rows or (None, None)
    low = partials = None
    if known is None:
        h, back = saved.h, down.transposed()
        if h.shape[0] < rows:
            h = x.new_empty(rows, columns)
            products.project_and_activate(x_rows, up, counts, step, None, h, None)
        if out.rows is None:
            dh = x.new_empty(rows, columns) if out.x is not None or out.up.is_wanted else None
            scaled_a = x.new_empty(rows, width) if out.down.needs_input else None
        parts = products.count_partials(dy_rows, back) + (down.bias is not None)
        partials = None if out.weights is None else weights.new_empty(rows, parts)
        low = products.project_and_differentiate(
            dy_rows, scales, back, counts, step, seed, h, Differentiated(dh, scaled_a, partials)
        )
        del h

    if out.weights is not None and partials is not None:
        if down.bias is not None:
            products.project(dy_rows, Projection(down.bias[:, None]), counts, partials[:, -1:])
        slots.add_partials(partials, inverse, out.weights)
    if out.up.is_wanted or out.down.is_wanted:
        plan = schedule(counts, rows, hidden, width)
    if scaled_a is not None and out.down.needs_input:
        accumulate(dy_rows, Rows(scaled_a), down, counts, plan, out.down, low)
    if out.down.bias is not None:  # A bias is a weight whose input is always 1.
        outer(plan, dy_rows, Rows(scales.to(x.dtype)[:, None]), out.down.bias[:, :, None])
    del scaled_a, partials
    if dh is None:
        return

    low = None
    if out.x is not None:
        dx_rows = x.new_empty(rows, hidden)
        low = products.project(Rows(dh), up.transposed(), counts, dx_rows)
        slots.combine(dx_rows, inverse, None, out.x)
        del dx_rows
    if out.up.needs_input:
        accumulate(Rows(dh), x_rows, up, counts, plan, out.up, low)
    if out.up.bias is not None:
        outer(plan, Rows(dh), Rows(x.new_ones(rows, 1)), out.up.bias[:, :, None])


def dropout_factors(operands: Operands, saved: Saved) -> Tensor:
    """Read off experts whose activation is 1 everywhere."""
    (num_experts, _, width), rows = operands.down.data.shape, saved.order.shape[0]
    new_ones = operands.weights.new_ones
    ones = Projection(new_ones(num_experts, width, 1))
    factors, inputs = new_ones(rows, width), Rows(new_ones(rows, 1))
    step = describe("relu", False, False, operands.step.dropout)
    products.project_and_activate(inputs, ones, saved.counts, step, operands.seed, None, factors)
    return factors
