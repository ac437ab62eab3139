"""``expert_mlp`` and ``run_experts``: the whole expert computation, from tokens to tokens."""

import math

from torch import Tensor

from moe_core import Routing, checks
from moe_torch.formats.packed import Packed
from moe_torch.ops.activations import Activation, check_activation, is_fusable
from moe_torch.ops.backend import BACKENDS
from moe_torch.ops.composed import composed_mlp
from moe_torch.ops.fused import fused_mlp
from moe_torch.ops.projection import Projection, take_apart
from moe_torch.ops.spec import Spec
from moe_torch.ops.tensors import check_dtype, check_operands, check_stack, compute_dtype, shaped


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
    routing = _checked_routing(routing, x, up.data.shape[0])
    dtype, flat = compute_dtype(x), (routing.indices.shape[0], x.shape[-1])
    tokens = (x if x.shape == flat else x.reshape(flat)).to(dtype)
    fusable = spec.fused and is_fusable(spec.activation) and spec.epilogue is None
    path = fused_mlp if fusable else composed_mlp
    return shaped(path(tokens, routing, up, down, spec, max_rows), x.shape)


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
    """Require shapes, dtypes and devices that fit, naming the tensors as the caller knows them."""
    first, second = names
    b_in, b_out = bias_names or (f"{first}_bias", f"{second}_bias")
    if not isinstance(down.data, Packed):
        check_stack(second, down.data, "[experts, hidden, width]")
    check_operands("x", x, **{b_in: up.bias, b_out: down.bias})
    for name, data in ((first, up.data), (second, down.data)):
        if not isinstance(data, Packed):
            checks.check_floating(name, data)
            check_dtype("x", x, name, data)
        if not offloaded:
            checks.check_device(name, take_apart(data)[0], "x", x)
    num_experts, hidden, width = down.data.shape
    columns = 2 * width if gated else width
    layout = "[experts, 2 * width, hidden] with a gate" if gated else "[experts, width, hidden]"
    checks.check_size(
        first, up.data.shape, (num_experts, columns, hidden), f"{layout}, to match {second}"
    )
    checks.check_shape("x", x, (*x.shape[:-1], hidden), "with the experts' hidden size last")
    for name, bias_name, p in ((first, b_in, up), (second, b_out, down)):
        if p.bias is not None:
            checks.check_shape(bias_name, p.bias, p.data.shape[:2], f"as {name}.shape[:2]")
        if p.lora_a is not None and p.lora_b is not None:
            (_, outputs, inputs), rank = p.data.shape, p.lora_a.shape[1]
            for factor, shape in ((p.lora_a, (rank, inputs)), (p.lora_b, (outputs, rank))):
                checks.check_shape(
                    f"{name}'s adapter", factor, (num_experts, *shape), "to match it"
                )
                checks.check_device(f"{name}'s adapter", factor, "x", x)


def _checked_routing(routing: Routing, x: Tensor, num_experts: int) -> Routing:
    """Return the routing of ``x`` as ``[T, k]``, with wide weights and int64 indices."""
    checks.check_routing(routing)
    weights, indices = routing
    flat = (math.prod(x.shape[:-1]), indices.shape[-1])
    if indices.shape != flat:
        checks.check_shape(
            "routing.indices", indices, (*x.shape[:-1], flat[1]), "one row for each token of x"
        )
        weights, indices = weights.reshape(flat), indices.reshape(flat)
    checks.check_device("routing", indices, "x", x)
    if checks.is_readable(indices):  # Elsewhere the sort takes a wild index for an empty slot.
        checks.checked_indices(indices, num_experts, "routing.indices")
    return Routing(weights.to(checks.wide_dtype(x.dtype)), indices.long())
