"""The fused path's backward, and both of its passes as custom operators.

An operator takes no tuple, so the operands travel as ``x``, the routing weights and what
``flatten`` gives of the projections, followed by plain *options*.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from moe_core import checks
from moe_torch import internals
from moe_torch.formats.rounded import Rounded
from moe_torch.ops.activations import Nonlinearity, activation_of
from moe_torch.ops.backend import Gradients, Operands, RowGradients, Saved
from moe_torch.ops.composed import composed_mlp
from moe_torch.ops.fp8 import refuse_second_derivative
from moe_torch.ops.graphs import define
from moe_torch.ops.offload import on_device
from moe_torch.ops.projection import ProjectionGradients, Stack, unflatten
from moe_torch.ops.selection import select_backend
from moe_torch.ops.spec import Spec
from moe_torch.ops.tensors import no_autocast

_FIELDS = (*ProjectionGradients._fields, "scale", "global_scale")
_STACKS = [f"Tensor? {side}_{field}" for side in ("up", "down") for field in _FIELDS]
_TENSORS = ", ".join(["Tensor x", "Tensor weights", *_STACKS])
_COUNT = 2 + len(_STACKS)
_OPTIONS = (
    "str up_format, float up_lora_scale, str down_format, float down_lora_scale, "
    "str activation, bool gated, bool interleaved, float alpha, float limit, "
    "float dropout, bool fp8, str backend"
)
_FP8, _BACKEND = -2, -1  # These are their places among the options.
_WAY_OUT = "pass fused=False to expert_mlp or MLPExperts, or set layer.experts.fused = False"


def _operands(tensors: Sequence[Any], seed: Tensor | None, options: Sequence[Any]) -> Operands:
    up, down = unflatten(tensors[2:], options)
    if type(up.data) is Rounded:  # Its factors travel in their own dtype, as the rounding needs.
        up, down = up.to(tensors[0].dtype, False), down.to(tensors[0].dtype, False)
    step = Nonlinearity(*options[4:_FP8])
    return Operands(tensors[0], tensors[1], up, down, step, seed, options[_FP8])


def _run_forward(*inputs: Any) -> tuple[Tensor, ...]:
    x, (indices, seed, rows, keep_h, *options) = inputs[0], inputs[_COUNT:]
    operands = _operands(on_device(inputs[:_COUNT], x.device, indices), seed, options)
    backend = select_backend(options[_BACKEND], x.device, x.dtype)
    y, saved = backend.mlp_forward(operands, indices, rows, keep_h)
    return y, *saved


def _fake_forward(*inputs: Any) -> tuple[Tensor, ...]:
    x, (indices, seed, rows, keep_h, *options) = inputs[0], inputs[_COUNT:]
    experts, columns, _ = _operands(inputs[:_COUNT], seed, options).up.data.shape
    h = x.new_empty(rows if keep_h else 0, columns)
    return x.new_empty(x.shape), h, indices.new_empty(rows), indices.new_empty(experts)


def save(ctx: Any, tensors: Sequence[Any], seed: Tensor | None, saved: Sequence[Tensor]) -> None:
    ctx.save_for_backward(seed, *saved, *tensors)
    ctx.set_materialize_grads(False)  # Backward would otherwise be handed zeros the size of h.
    ctx.first_half, ctx.with_host = None, False


def _setup(with_host: bool, ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    _, seed, _, _, *ctx.options = inputs[_COUNT:]
    save(ctx, inputs[:_COUNT], seed, output[1:])
    ctx.mark_non_differentiable(*output[1:])
    ctx.with_host = with_host


def differentiate(ctx: Any, dy: Tensor | None, *_: Tensor | None) -> tuple[Any, ...]:
    """The gradients of the Function's or the operator's inputs, which both start with the tensors.

    A pass for the input alone keeps what one for the weights, of the same ``dy``, would repeat.
    """
    needs, rest = internals.wanted_gradients(ctx)[:_COUNT], [None] * len(ctx.needs_input_grad)
    if dy is None or not any(needs):
        return tuple(rest)
    seed, h, order, counts, *tensors = ctx.saved_tensors
    saved, options, is_plain = [h, order, counts], ctx.options, internals.is_plain(dy, *tensors)
    if not is_plain:
        refuse_tangents(dy)
    is_adapted = tensors[4] is not None or tensors[10] is not None
    if torch.is_grad_enabled() and is_adapted and not options[_FP8]:
        grads = _differentiable_backward(dy, needs, tensors, Saved(*saved), seed, options)
    else:
        first, ctx.first_half = ctx.first_half, None
        if first and first[0] is dy and first[1] == internals.version_of(dy) and not any(needs[:2]):
            saved += first[2:]
        postponed = needs[0] and any(ctx.needs_input_grad[2:]) and not any(needs[2:])
        keep = postponed and internals.keeps_graph() and not torch.is_grad_enabled()
        # With create_graph, the operator refuses the second derivative when that is asked for.
        run = (
            _run_backward if is_plain and not torch.is_grad_enabled() else _BACKWARD[ctx.with_host]
        )
        grads = run(*tensors, dy, [*needs, keep], saved, seed, *options)
        if keep:
            ctx.first_half = (dy, internals.version_of(dy), *grads[-2:])
    found = iter(grads)
    return *(next(found) if need else None for need in needs), *rest[_COUNT:]


def _run_backward(*inputs: Any) -> list[Tensor]:
    """``needs`` ends with one for the ``RowGradients``, and ``saved`` with those if known."""
    tensors, (dy, needs, saved, seed, *options) = inputs[:_COUNT], inputs[_COUNT:]
    fetched = on_device(tensors[2:], dy.device)
    operands = _operands((*tensors[:2], *fetched), seed, options)
    grads = _destinations(tensors, needs)
    rows = _row_gradients(operands, saved) if needs[-1] else None
    backend = select_backend(options[_BACKEND], dy.device, dy.dtype)
    if known := saved[3:]:
        first_half = RowGradients(*known)
        backend.mlp_weight_gradients(dy, operands, Saved(*saved[:3]), first_half, _gradients(grads))
    else:
        backend.mlp_backward(dy, operands, Saved(*saved), _gradients(grads, rows))
    return [grad for grad in (*grads, *(rows or ())) if grad is not None]


def _fake_backward(*inputs: Any) -> list[Tensor]:
    tensors, (_, needs, saved, seed, *options) = inputs[:_COUNT], inputs[_COUNT:]
    rows = _row_gradients(_operands(tensors, seed, options), saved) if needs[-1] else ()
    return [grad for grad in (*_destinations(tensors, needs), *rows) if grad is not None]


def _row_gradients(operands: Operands, saved: Sequence[Tensor]) -> RowGradients:
    widths = (operands.up.data.shape[1], operands.down.data.shape[2])
    return RowGradients(*(operands.x.new_empty(saved[1].shape[0], width) for width in widths))


def _destinations(tensors: Sequence[Tensor], needs: Sequence[bool]) -> list[Tensor | None]:
    """A stack of transposed matrices keeps its layout, which spares autograd a copy.

    Stacks get the dtype of ``x``. Autograd casts the gradient of a rounded one that has another.
    """
    grads: list[Tensor | None] = []
    for t, need in zip(tensors, needs, strict=False):
        if not need or t.dim() != 3:
            grads.append(t.new_empty(t.shape) if need else None)
        elif t.mT.is_contiguous():
            grads.append(torch.empty_like(t, dtype=tensors[0].dtype))
        else:
            grads.append(tensors[0].new_empty(t.shape))
    return grads


def _gradients(grads: Sequence[Tensor | None], rows: RowGradients | None = None) -> Gradients:
    up, down = ProjectionGradients(*grads[2:6]), ProjectionGradients(*grads[8:12])
    return Gradients(grads[0], grads[1], up, down, rows)


def _differentiable_backward(
    dy: Tensor, needs: list[bool], tensors: Any, saved: Saved, seed: Any, options: Sequence[Any]
) -> Sequence[Tensor]:
    """Adapted experts have second derivatives: ``create_graph`` takes the composed path."""
    # Without aliases, the gradient of x would also take in the router's path from x to the weights.
    tensors = [None if t is None else t.view_as(t) for t in tensors]
    x, weights, up, down, step, *_ = operands = _operands(tensors, seed, options)
    rows = torch.arange(len(saved.order), device=x.device)
    owners = torch.bucketize(rows, saved.counts.cumsum(0), right=True)
    indices = torch.full((weights.numel(),), -1, device=x.device)
    indices[saved.order] = owners.masked_fill(owners == len(saved.counts), -1)
    spec = Spec(activation_of(step), step.gated, step.interleaved, backend=options[_BACKEND])
    with torch.no_grad():
        backend = select_backend(spec.backend, x.device, x.dtype)
        factors = None if seed is None else backend.dropout_factors(operands, saved)
    with no_autocast(x):
        y = composed_mlp(
            x, weights, indices.view(weights.shape), up, down, spec, len(rows), factors
        )
    wanted = [t for t, need in zip(tensors, needs, strict=True) if need]
    return torch.autograd.grad(y, wanted, dy, create_graph=True)


def _refuse_second_derivative(ctx: Any, *_: Any) -> None:
    if ctx.fp8:
        refuse_second_derivative()
    raise RuntimeError(f"the fused expert_mlp has no second derivative; {_WAY_OUT}")


def refuse_tangents(*tensors: Tensor | None) -> None:
    for tensor in tensors if internals.in_forward_mode() else ():
        if tensor is not None and (
            torch.autograd.forward_ad.unpack_dual(tensor).tangent is not None
            or checks.in_transform(tensor)
        ):
            raise RuntimeError(f"the fused expert_mlp has no forward-mode derivative; {_WAY_OUT}")


def _forward_flops(*inputs: Any, **_: Any) -> int:
    _indices, seed, rows, _keep_h, *options = inputs[_COUNT:]
    operands = _operands(inputs[:_COUNT], seed, options)
    flops: int = rows * (_flops(operands.up[:4]) + _flops(operands.down[:4]))
    return flops


def _backward_flops(*inputs: Any, **_: Any) -> int:
    tensors, (_dy, needs, saved, seed, *options) = inputs[:_COUNT], inputs[_COUNT:]
    operands, (h, order, _counts, *known) = _operands(tensors, seed, options), saved
    out = _gradients([t if n else None for t, n in zip(tensors, needs, strict=False)])
    if known:
        return (_flops(out.up) + _flops(out.down)) * int(order.shape[0])
    needs_dh = out.x is not None or out.up.is_wanted
    up_products = int(out.x is not None) + int(h.shape[0] < order.shape[0])
    flops = _flops(operands.up[:4]) * up_products + _flops(out.up) + _flops(out.down)
    flops += _flops(operands.down[:4]) * int(needs_dh or out.weights is not None)
    return flops * int(order.shape[0])


def _flops(stacks: Sequence[Stack | None]) -> int:
    """The FLOPs of one row's products with these matrices."""
    return sum(2 * t.shape[1] * t.shape[2] for t in stacks if t is not None and len(t.shape) == 3)


FORWARD = define(
    "expert_mlp",
    _run_forward,
    _fake_forward,
    _forward_flops,
    f"({_TENSORS}, Tensor indices, Tensor? seed, SymInt rows, bool keep_h, {_OPTIONS})"
    " -> (Tensor, Tensor, Tensor, Tensor)",
)
_BACKWARD = define(
    "expert_mlp_backward",
    _run_backward,
    _fake_backward,
    _backward_flops,
    f"({_TENSORS}, Tensor dy, bool[] needs, Tensor[] saved, Tensor? seed, {_OPTIONS}) -> Tensor[]",
)
for _with_host in (False, True):
    FORWARD[_with_host].register_autograd(differentiate, setup_context=partial(_setup, _with_host))
    _BACKWARD[_with_host].register_autograd(
        _refuse_second_derivative,
        setup_context=lambda ctx, inputs, output: setattr(ctx, "fp8", inputs[_FP8]),
    )
