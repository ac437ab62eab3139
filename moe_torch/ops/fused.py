"""The fused path: a pair of custom operators around a backend's forward and backward.

An operator takes no tuple, and a list with None in it loses its gradients. So the operands travel
as a list of those that are present, and a *layout* that names them.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.flop_counter import register_flop_formula

from moe_core import Routing, checks
from moe_torch import internals
from moe_torch.formats.packed import Packed
from moe_torch.ops.activations import Nonlinearity, activation_of, nonlinearity_of
from moe_torch.ops.backend import Gradients, Operands, RowGradients, Saved
from moe_torch.ops.composed import composed_mlp
from moe_torch.ops.fp8 import refuse_second_derivative
from moe_torch.ops.offload import on_device
from moe_torch.ops.projection import Projection, ProjectionGradients, put_together, take_apart
from moe_torch.ops.selection import select_backend
from moe_torch.ops.spec import Spec
from moe_torch.ops.tensors import no_autocast, rows_needed
from moe_torch.ops.torch_backend import decoding

_FIELDS = (*ProjectionGradients._fields, "scale", "global_scale")
_NAMES = ("x", "weights", *(f"{side}.{field}" for field in _FIELDS for side in ("up", "down")))
_WAY_OUT = "pass fused=False to expert_mlp or MLPExperts, or set layer.experts.fused = False"


def fused_mlp(
    x: Tensor, routing: Routing, up: Projection, down: Projection, spec: Spec, max_rows: int | None
) -> Tensor:
    """Run checked and flattened arguments, in the dtype of ``x``."""
    weights, indices = routing
    step = nonlinearity_of(spec.activation, spec.gated, spec.interleaved, spec.dropout)
    operands = Operands(x, weights, up, down, step, None, spec.fp8)
    if internals.in_forward_mode():
        _refuse_tangents(*_flatten(operands)[0])
    elif spec.backend != "triton" and not spec.fp8 and decoding.suits(operands, indices):
        if max_rows is not None:
            rows_needed(indices, max_rows)  # For its error.
        return decoding.decode(operands, indices)
    rows = rows_needed(indices, max_rows)
    tensors, layout = _flatten(Operands(x, weights, up.to(x.dtype), down.to(x.dtype), step))
    seed = torch.randint(2**62, (), device=x.device) if step.dropout else None
    learning = torch.is_grad_enabled() and any(t.requires_grad for t in tensors)
    formats = take_apart(up.data)[3], take_apart(down.data)[3]
    options = (layout, *formats, up.lora_scale, down.lora_scale, *step, spec.fp8, spec.backend)
    y: Tensor = _forward(tensors, indices, seed, rows, learning and not spec.recompute, *options)[0]
    return y


def _flatten(operands: Operands) -> tuple[list[Tensor], str]:
    pairs = zip(_tensors(operands.up), _tensors(operands.down), strict=True)
    every = [operands.x, operands.weights, *(tensor for pair in pairs for tensor in pair)]
    names = [name for name, tensor in zip(_NAMES, every, strict=True) if tensor is not None]
    return [tensor for tensor in every if tensor is not None], " ".join(names)


def _tensors(p: Projection) -> tuple[Tensor | None, ...]:
    data, scale, global_scale, _ = take_apart(p.data)
    return data, p.bias, p.lora_a, p.lora_b, scale, global_scale


def _unflatten(values: Sequence[Any], layout: str) -> tuple[Any, Any, list[Any], list[Any]]:
    """The values for ``x``, the weights, and each tensor of the two projections."""
    named = dict(zip(layout.split(), values, strict=True))
    x, weights, *rest = map(named.get, _NAMES)
    return x, weights, rest[0::2], rest[1::2]


def _operands(tensors: Sequence[Tensor], seed: Tensor | None, options: Sequence[Any]) -> Operands:
    layout, up_format, down_format, up_scale, down_scale, *step, fp8, _ = options
    x, weights, up, down = _unflatten(tensors, layout)
    projections = _projection(up, up_format, up_scale), _projection(down, down_format, down_scale)
    return Operands(x, weights, *projections, Nonlinearity(*step), seed, fp8)


def _projection(tensors: Sequence[Any], format: str, lora_scale: float) -> Projection:
    data, bias, a, b, scale, global_scale = tensors
    # PEFT's B has no unit stride in any one expert. A copy made here is not saved for backward.
    b = b if b is None else b.contiguous()
    return Projection(put_together(data, scale, global_scale, format), bias, a, b, lora_scale)


_OPTIONS = (
    "str layout, str up_format, str down_format, float up_scale, float down_scale, "
    "str activation, bool gated, bool interleaved, float alpha, float limit, "
    "float dropout, bool fp8, str backend"
)
_FP8, _BACKEND = -2, -1  # Their places in it.


@torch.library.custom_op(
    "moe_torch::expert_mlp",
    mutates_args=(),
    schema=f"(Tensor[] tensors, Tensor indices, Tensor? seed, SymInt rows, bool keep_h, {_OPTIONS})"
    " -> (Tensor, Tensor, Tensor, Tensor)",
)
def _forward(
    tensors: list[Tensor], indices: Tensor, seed: Any, rows: int, keep_h: bool, *options: Any
) -> tuple[Tensor, ...]:
    operands = _operands(on_device(tensors, indices.device, indices), seed, options)
    with no_autocast(operands.x):
        backend = select_backend(options[_BACKEND], operands.x)
        y, saved = backend.mlp_forward(operands, indices, rows, keep_h)
    return y, *saved


@_forward.register_fake
def _(
    tensors: list[Tensor], indices: Tensor, seed: Any, rows: int, keep_h: bool, *options: Any
) -> tuple[Tensor, ...]:
    x, (experts, columns, _depth) = tensors[0], _operands(tensors, seed, options).up.data.shape
    h = x.new_empty(rows if keep_h else 0, columns)
    return x.new_empty(x.shape), h, indices.new_empty(rows), indices.new_empty(experts)


@torch.library.custom_op(
    "moe_torch::expert_mlp_backward",
    mutates_args=(),
    schema=f"(Tensor dy, bool[] needs, Tensor[] tensors, Tensor[] saved, Tensor? seed, {_OPTIONS})"
    " -> Tensor[]",
)
def _backward(
    dy: Tensor, needs: list[bool], tensors: Any, saved: Any, seed: Any, *options: Any
) -> list[Tensor]:
    """``needs`` ends with one for the ``RowGradients``, and ``saved`` with those if known."""
    operands = _operands(on_device(tensors, dy.device), seed, options)
    grads = _destinations(tensors, needs[:-1])
    out, rows = _gradients(grads, options[0]), _row_gradients(operands, saved, needs[-1])
    with no_autocast(dy):
        backend = select_backend(options[_BACKEND], dy)
        if known := saved[3:]:
            backend.mlp_weight_gradients(dy, operands, Saved(*saved[:3]), RowGradients(*known), out)
        else:
            out = out._replace(rows=RowGradients(*rows) if rows else None)
            backend.mlp_backward(dy, operands, Saved(*saved), out)
    return [grad for grad in (*grads, *rows) if grad is not None]


@_backward.register_fake
def _(
    dy: Tensor, needs: list[bool], tensors: Any, saved: Any, seed: Any, *options: Any
) -> list[Tensor]:
    rows = _row_gradients(_operands(tensors, seed, options), saved, needs[-1])
    return [grad for grad in (*_destinations(tensors, needs[:-1]), *rows) if grad is not None]


def _row_gradients(operands: Operands, saved: Sequence[Tensor], wanted: bool) -> list[Tensor]:
    widths = (operands.up.data.shape[1], operands.down.data.shape[2]) if wanted else ()
    return [operands.x.new_empty(saved[1].shape[0], width) for width in widths]


def _destinations(tensors: Sequence[Tensor], needs: Sequence[bool]) -> list[Tensor | None]:
    """A stack of transposed matrices keeps its layout, which spares autograd a copy."""
    return [
        None if not need else torch.empty_like(t) if _is_transposed(t) else t.new_empty(t.shape)
        for t, need in zip(tensors, needs, strict=True)
    ]


def _is_transposed(tensor: Tensor) -> bool:
    return tensor.dim() == 3 and tensor.mT.is_contiguous()


def _gradients(grads: Sequence[Tensor | None], layout: str) -> Gradients:
    x, weights, up, down = _unflatten(grads, layout)
    return Gradients(x, weights, ProjectionGradients(*up[:4]), ProjectionGradients(*down[:4]))


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    tensors, _, seed, _, _, *ctx.options = inputs
    ctx.save_for_backward(seed, *output[1:], *tensors)
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)  # Or backward would be handed zeros the size of h.


def _differentiate(ctx: Any, dy: Tensor | None, *_: Tensor | None) -> tuple[Any, ...]:
    count, rest = len(ctx.needs_input_grad[0]), [None] * (len(ctx.needs_input_grad) - 1)
    needs = internals.wanted_gradients(ctx)[:count]
    if dy is None or not any(needs):
        return [None] * count, *rest
    _refuse_tangents(dy)
    seed, h, order, counts, *tensors = ctx.saved_tensors
    if torch.is_grad_enabled() and "lora" in ctx.options[0] and not ctx.options[_FP8]:
        grads = _differentiable_backward(dy, needs, tensors, [h, order, counts], seed, ctx.options)
    else:
        grads = _backward_in_halves(ctx, dy, needs, tensors, [h, order, counts], seed)
    found = iter(grads)
    return [next(found) if need else None for need in needs], *rest


def _backward_in_halves(
    ctx: Any, dy: Tensor, needs: list[bool], tensors: Any, saved: list[Tensor], seed: Any
) -> Sequence[Tensor]:
    """A pass for the input alone keeps what one for the weights, of the same dy, would repeat."""
    first, ctx.first_half = getattr(ctx, "first_half", None), None
    if first and first[0] is dy and first[1] == internals.version_of(dy) and not any(needs[:2]):
        saved = [*saved, *first[2:]]
    postponed = any(ctx.needs_input_grad[0][2:]) and not any(needs[2:])
    keep = needs[0] and postponed and internals.keeps_graph() and not torch.is_grad_enabled()
    grads: list[Tensor] = _backward(dy, [*needs, keep], tensors, saved, seed, *ctx.options)
    if keep:
        ctx.first_half = (dy, internals.version_of(dy), *grads[-2:])
    return grads


def _differentiable_backward(
    dy: Tensor, needs: list[bool], tensors: Any, kept: Any, seed: Any, options: Sequence[Any]
) -> Sequence[Tensor]:
    """Adapted experts have second derivatives: ``create_graph`` takes the composed path."""
    # Aliases, or the gradient of x would also take in the router's path from x to the weights.
    tensors, saved = [t.view_as(t) for t in tensors], Saved(*kept)
    x, weights, up, down, step, *_ = operands = _operands(tensors, seed, options)
    rows = torch.arange(len(saved.order), device=x.device)
    owners = torch.bucketize(rows, saved.counts.cumsum(0), right=True)
    indices = torch.full((weights.numel(),), -1, device=x.device)
    indices[saved.order] = owners.masked_fill(owners == len(saved.counts), -1)
    spec = Spec(activation_of(step), step.gated, step.interleaved, backend=options[_BACKEND])
    with no_autocast(x):
        with torch.no_grad():
            backend = select_backend(spec.backend, x)
            factors = None if seed is None else backend.dropout_factors(operands, saved)
        routing = Routing(weights, indices.view(weights.shape))
        y = composed_mlp(x, routing, up, down, spec, len(rows), factors)
    wanted = [t for t, need in zip(tensors, needs, strict=True) if need]
    return torch.autograd.grad(y, wanted, dy, create_graph=True)


def _refuse_second_derivative(ctx: Any, *_: Any) -> None:
    if ctx.fp8:
        refuse_second_derivative()
    raise RuntimeError(f"the fused expert_mlp has no second derivative; {_WAY_OUT}")


def _refuse_tangents(*tensors: Tensor) -> None:
    for tensor in tensors if internals.in_forward_mode() else ():
        tangent = torch.autograd.forward_ad.unpack_dual(tensor).tangent
        if tangent is not None or checks.in_transform(tensor):
            raise RuntimeError(f"the fused expert_mlp has no forward-mode derivative; {_WAY_OUT}")


_forward.register_autograd(_differentiate, setup_context=_save)
_backward.register_autograd(
    _refuse_second_derivative,
    setup_context=lambda ctx, inputs, output: setattr(ctx, "fp8", inputs[_FP8]),
)


@register_flop_formula(torch.ops.moe_torch.expert_mlp, get_raw=True)
def _(tensors: Any, indices: Any, seed: Any, rows: int, _: bool, *options: Any, **__: Any) -> int:
    operands = _operands(tensors, seed, options)
    return rows * (_flops(operands.up[:4]) + _flops(operands.down[:4]))


@register_flop_formula(torch.ops.moe_torch.expert_mlp_backward, get_raw=True)
def _(dy: Any, needs: Any, tensors: Any, saved: Any, seed: Any, *options: Any, **_: Any) -> int:
    operands, (h, order, _counts, *known) = _operands(tensors, seed, options), saved
    out = _gradients([t if n else None for t, n in zip(tensors, needs, strict=False)], options[0])
    if known:
        return (_flops(out.up) + _flops(out.down)) * int(order.shape[0])
    needs_dh = out.x is not None or out.up.is_wanted
    up_products = int(out.x is not None) + int(h.shape[0] < order.shape[0])
    flops = _flops(operands.up[:4]) * up_products + _flops(out.up) + _flops(out.down)
    flops += _flops(operands.down[:4]) * int(needs_dh or out.weights is not None)
    return flops * int(order.shape[0])


def _flops(stacks: Sequence[Tensor | Packed | None]) -> int:
    """Of one row's products with these matrices."""
    return sum(2 * t.shape[1] * t.shape[2] for t in stacks if t is not None and len(t.shape) == 3)
