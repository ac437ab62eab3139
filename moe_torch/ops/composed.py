"""The composed path: the experts' steps as separate differentiable operations."""

from functools import partial

from torch import Tensor
from torch.nn import functional

from moe_core import combine, permute, sort_by_expert
from moe_torch.formats.rounded import Rounded
from moe_torch.ops.activations import activate
from moe_torch.ops.fp8 import round_gradient, round_value
from moe_torch.ops.frozen import frozen_product
from moe_torch.ops.grouped import grouped_linear
from moe_torch.ops.projection import Projection
from moe_torch.ops.rounding import rounded_product
from moe_torch.ops.spec import Spec
from moe_torch.ops.tensors import checkpointed


def composed_mlp(
    x: Tensor,
    weights: Tensor,
    indices: Tensor,
    up: Projection,
    down: Projection,
    spec: Spec,
    rows: int,
    dropout_factors: Tensor | None = None,
) -> Tensor:
    """Permute, project, activate, project and combine. ``dropout_factors`` replaces the draw."""
    up, down = up.to(x.dtype, spec.offloaded), down.to(x.dtype, spec.offloaded)
    value, gradient = (round_value, round_gradient) if spec.fp8 else (_unchanged, _unchanged)

    def stack(p: Projection) -> Projection:
        return p._replace(data=value(p.data)) if isinstance(p.data, Tensor) else p

    def run(x: Tensor, weights: Tensor, indices: Tensor) -> Tensor:
        permutation = sort_by_expert(indices, up.data.shape[0])
        project = partial(_project, counts=permutation.counts, backend=spec.backend)
        h = project(permute(value(x), permutation, max_rows=rows), stack(up))
        a = activate(gradient(h), spec.activation, spec.gated, spec.interleaved)
        if dropout_factors is None:
            a = functional.dropout(a, spec.dropout)
        else:
            a = (a * dropout_factors).to(a.dtype)
        out = project(value(a), stack(down))
        if spec.epilogue is not None:
            out = spec.epilogue(out, permutation.counts)
        return gradient(combine(out, permutation, weights))

    return checkpointed(run, x, weights, indices) if spec.recompute else run(x, weights, indices)


def _unchanged(tensor: Tensor) -> Tensor:
    return tensor


def _project(rows: Tensor, p: Projection, counts: Tensor, backend: str) -> Tensor:
    if isinstance(p.data, Rounded):
        return rounded_product(rows, p.data, counts, p.bias, backend)
    if isinstance(p.data, Tensor) and (p.data.device, p.data.dtype) == (rows.device, rows.dtype):
        out = grouped_linear(rows, p.data, counts, p.bias, backend=backend)
    else:
        out = frozen_product(rows, p.data, counts, backend)
        if p.bias is not None:  # A bias is a weight whose input is always 1.
            ones = rows.new_ones(rows.shape[0], 1)
            out = out + grouped_linear(ones, p.bias[:, :, None], counts, backend=backend)
    if p.lora_a is None or p.lora_b is None:
        return out
    low = grouped_linear(rows, p.lora_a, counts, backend=backend) * p.lora_scale
    return out + grouped_linear(low, p.lora_b, counts, backend=backend)
