"""The fused path: a backend's forward and backward, joined by an autograd Function.

Where a compiler or a dispatch mode must see them, the operators of ``fused_operators.py`` run the
same two calls. Both ways save the same tensors, so a checkpoint can repeat one by the other.
"""

from typing import Any

import torch
from torch import Tensor

from moe_torch import internals
from moe_torch.ops import fused_operators as operators
from moe_torch.ops import torch_backend
from moe_torch.ops.activations import nonlinearity_of
from moe_torch.ops.backend import Operands
from moe_torch.ops.graphs import needs_host
from moe_torch.ops.projection import Projection, flatten
from moe_torch.ops.selection import select_backend
from moe_torch.ops.spec import Spec
from moe_torch.ops.torch_backend import decoding


def fused_mlp(
    x: Tensor,
    weights: Tensor,
    indices: Tensor,
    up: Projection,
    down: Projection,
    spec: Spec,
    rows: int,
) -> Tensor:
    """Run checked and flattened arguments, in the dtype of ``x``. ``rows`` bounds the slots."""
    step = nonlinearity_of(spec.activation, spec.gated, spec.interleaved, spec.dropout)
    stacks, forms = flatten(up, down)
    is_plain, learning = internals.is_plain(x, weights, indices, *stacks), torch.is_grad_enabled()
    backend = select_backend(spec.backend, x.device, x.dtype) if is_plain else None
    is_few = backend is torch_backend and x.is_cpu and indices.numel() <= decoding.MOST_SLOTS
    if is_few and not (learning or step.dropout or spec.fp8):
        return decoding.decode(Operands(x, weights, up, down, step), indices)

    # The backend casts all but resident, dense weights as it reads them, so that no copy is saved.
    dense = () if spec.offloaded else (up.data, down.data)
    if any(isinstance(t, Tensor) and t.dtype != x.dtype for t in (*dense, *up[1:4], *down[1:4])):
        up, down = up.to(x.dtype, spec.offloaded), down.to(x.dtype, spec.offloaded)
        stacks, forms = flatten(up, down)
    seed = torch.randint(2**62, (), device=x.device) if step.dropout else None
    tensors = (x, weights, *stacks)
    learning = learning and any(t is not None and t.requires_grad for t in tensors)
    keep_h, options = learning and not spec.recompute, (*forms, *step, spec.fp8, spec.backend)
    y: Tensor
    if backend is None or spec.offloaded:
        operators.refuse_tangents(*tensors)
        operator = operators.FORWARD[spec.offloaded or needs_host(spec.backend, x)]
        y = operator(*tensors, indices, seed, rows, keep_h, *options)[0]
    elif learning:
        operands = Operands(x, weights, up, down, step, seed, spec.fp8)
        y = _Experts.apply(*tensors, backend, operands, indices, rows, keep_h, options)  # type: ignore[no-untyped-call]
    else:
        operands = Operands(x, weights, up, down, step, seed, spec.fp8)
        y = backend.mlp_forward(operands, indices, rows, False)[0]
    return y


class _Experts(torch.autograd.Function):
    """The operands come twice: autograd sees only the tensors that are arguments themselves."""

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Tensor:
        *tensors, backend, operands, indices, rows, keep_h, ctx.options = inputs
        y, saved = backend.mlp_forward(operands, indices, rows, keep_h)
        operators.save(ctx, tensors, operands.seed, saved)
        return y  # type: ignore[no-any-return]

    backward = staticmethod(operators.differentiate)
