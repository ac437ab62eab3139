"""``expert_mlp`` and ``run_experts``: the whole expert computation, from tokens to tokens."""

import math
from typing import Any

import torch
from torch import Tensor

from moe_core import Routing, checks
from moe_torch import internals
from moe_torch.formats.packed import Packed
from moe_torch.ops.activations import FUSABLE, Activation, check_activation
from moe_torch.ops.backend import BACKENDS
from moe_torch.ops.composed import composed_mlp
from moe_torch.ops.fused import fused_mlp
from moe_torch.ops.projection import Projection
from moe_torch.ops.spec import Spec
from moe_torch.ops.tensors import (
    DTYPES,
    check_dtype,
    check_operands,
    check_stack,
    compute_dtype,
    rows_needed,
)


def expert_mlp(
    x: Tensor,
    routing: Routing,
    w_in: Tensor,
    w_out: Tensor,
    *,
    b_in: Tensor | None = None,
    b_out: Tensor | None = None,
    activation: Activation = "silu",
    gated: bool = True,
    interleaved: bool = False,
    dropout: float = 0.0,
    max_rows: int | None = None,
    recompute: bool = False,
    fused: bool = True,
    backend: str = "auto",
) -> Tensor:
    """For each token, sum ``weight * (w_out[e] @ act(w_in[e] @ x + b_in[e]) + b_out[e])``.

    The fused path saves only ``x``, the first projection and the routing for backward, repeats no
    matrix product, and sums in fp32 in a fixed order. Follows autocast.

    Args:
        x: ``[..., hidden]``; the result has this shape.
        routing: ``[..., k]`` weights and indices.
        w_in: ``[experts, 2 * width, hidden]`` with the gate half first, or ``[experts, width,
            hidden]`` without a gate. Any strides, so a transposed view needs no copy.
        w_out: ``[experts, hidden, width]``.
        b_in: ``w_in.shape[:2]``.
        b_out: ``[experts, hidden]``.
        activation: ``"relu"``, ``"gelu"``, ``"gelu_tanh"``, ``"silu"``, ``"relu2"``, ``"swiglu"``,
            a ``ClampedSwiGLU``, or an elementwise callable, which takes the composed path.
        gated: Compute ``act(gate) * up``.
        interleaved: Gate and up alternate in ``w_in``, gate first, as in GPT-OSS.
        dropout: The probability of zeroing an element after the activation. Always applied.
        max_rows: A bound on the filled slots, which sizes the buffers in place of ``T * k``.
        recompute: Save only ``x`` and the routing, and repeat the first projection in backward.
        fused: False takes the composed path, which saves more and has second and forward-mode
            derivatives.
        backend: ``"torch"``, ``"triton"``, or ``"auto"`` for Triton on a GPU that it supports.

    Example:
        >>> import torch
        >>> routing = Routing(torch.tensor([[0.5, 0.5]]), torch.tensor([[0, 1]]))
        >>> w_in, w_out = torch.ones(2, 1, 1), torch.tensor([[[2.0]], [[4.0]]])
        >>> expert_mlp(torch.ones(1, 1), routing, w_in, w_out, activation="relu", gated=False)
        tensor([[3.]])

    Reference: Guo et al., SonicMoE, 2025, for the backward pass.
    """
    check_settings(activation, gated, interleaved, dropout, backend)
    up, down = Projection(w_in, b_in), Projection(w_out, b_out)
    check_projections(x, up, down, gated, ("w_in", "w_out"), bias_names=("b_in", "b_out"))
    spec = Spec(activation, gated, interleaved, dropout, recompute, fused, backend)
    return run_experts(x, routing, up, down, spec, max_rows)


def run_experts(
    x: Tensor,
    routing: Routing,
    up: Projection,
    down: Projection,
    spec: Spec,
    max_rows: int | None = None,
) -> Tensor:
    """The one way to the experts, for projections that are known to suit ``x[..., H]``."""
    weights, indices = _checked_routing(routing, x)
    rows = rows_needed(indices, max_rows, up.data.shape[0])
    tokens = x if x.dim() == 2 else x.reshape(indices.shape[0], x.shape[-1])
    if (dtype := compute_dtype(x)) != x.dtype:
        tokens = tokens.to(dtype)
    fusable = spec.fused and spec.epilogue is None and isinstance(spec.activation, FUSABLE)
    y = (fused_mlp if fusable else composed_mlp)(tokens, weights, indices, up, down, spec, rows)
    # The result is no view, so that a caller may change it in place.
    return y if x.dim() == 2 else internals.reshape_without_view(y, x.shape)


def check_settings(
    activation: Activation, gated: bool, interleaved: bool, dropout: float, backend: str
) -> None:
    check_activation(activation, gated, interleaved)
    checks.check_option("backend", backend, BACKENDS)
    checks.check_number("dropout", dropout, 0, 1)


def check_projections(
    x: Tensor,
    up: Projection,
    down: Projection,
    gated: bool,
    names: tuple[str, str],
    offloaded: bool = False,
    bias_names: tuple[str, str] | None = None,
) -> None:
    """Require shapes, dtypes and devices that fit, naming the tensors as the caller knows them.

    Every step comes here, as parameters can be replaced at any time. So each requirement is first
    one comparison, and only a tensor that fails it goes to the check that explains.
    """
    if not isinstance(x, Tensor) or x.dtype not in DTYPES or not x.dim():
        check_operands("x", x)
    (first, second), dtype, device = names, x.dtype, x.device
    last: Any = down.data
    if not isinstance(last, Packed) and not (
        isinstance(last, Tensor) and last.dim() == 3 and last.numel()
    ):
        check_stack(second, last, "[experts, hidden, width]")
    num_experts, hidden, width = last.shape
    columns = 2 * width if gated else width
    for side, p, outputs, inputs in ((0, up, columns, hidden), (1, down, hidden, width)):
        name, data, shape = names[side], p.data, (num_experts, outputs, inputs)
        stored: Any = data.values if (is_packed := isinstance(data, Packed)) else data
        if not is_packed and not (isinstance(data, Tensor) and data.dtype == dtype):
            checks.check_floating(name, stored)
            check_dtype("x", x, name, stored)
        if not offloaded and stored.device != device:
            checks.check_device(name, stored, "x", x)
        if side == 0 and data.shape != shape:
            layout = "2 * width, hidden] with a gate" if gated else "width, hidden]"
            checks.check_size(first, data.shape, shape, f"[experts, {layout}, to match {second}")
        if (bias := p.bias) is not None and not (
            isinstance(bias, Tensor)
            and (bias.dtype, bias.device, bias.shape) == (dtype, device, shape[:2])
        ):
            label = f"{name}_bias" if bias_names is None else bias_names[side]
            check_operands("x", x, **{label: bias})
            checks.check_shape(label, bias, shape[:2], f"as {name}.shape[:2]")
        if p.lora_a is not None and p.lora_b is not None:
            rank = p.lora_a.shape[1]
            for factor, matrix in ((p.lora_a, (rank, inputs)), (p.lora_b, (outputs, rank))):
                if factor.shape != (num_experts, *matrix) or factor.device != device:
                    label = f"{name}'s adapter"
                    checks.check_shape(label, factor, (num_experts, *matrix), "to match it")
                    checks.check_device(label, factor, "x", x)
    if x.shape[-1] != hidden:
        checks.check_shape("x", x, (*x.shape[:-1], hidden), "with the experts' hidden size last")


def is_well_formed(routing: Routing, x: Tensor) -> bool:
    """Whether a routing is as our routers give it for ``x``, and so needs no check and no cast."""
    if type(routing) is not Routing:
        return False
    weights, indices = routing
    return (
        isinstance(weights, Tensor)
        and isinstance(indices, Tensor)
        and weights.dtype == (torch.float64 if x.dtype == torch.float64 else torch.float32)
        and indices.dtype == torch.int64
        and weights.device == indices.device == x.device
        and weights.shape == indices.shape
        and indices.dim() == x.dim()
        and indices.shape[:-1] == x.shape[:-1]
    )


def _checked_routing(routing: Routing, x: Tensor) -> tuple[Tensor, Tensor]:
    """Return the routing of ``x`` as ``[T, k]``, with wide weights and int64 indices."""
    if x.dim() == 2 and is_well_formed(routing, x):
        return routing
    checks.check_routing(routing)
    weights, indices = routing
    flat = (math.prod(x.shape[:-1]), indices.shape[-1])
    if indices.shape != flat:
        checks.check_shape(
            "routing.indices", indices, (*x.shape[:-1], flat[1]), "one row for each token of x"
        )
        weights, indices = weights.reshape(flat), indices.reshape(flat)
    checks.check_device("routing", indices, "x", x)
    return weights.to(checks.wide_dtype(x.dtype)), indices.long()
