"""The grouped product with rounded weights, as separate differentiable operations."""

import torch
from torch import Tensor

from moe_torch.formats.rounded import Rounded
from moe_torch.ops.graphs import UNSAFE
from moe_torch.ops.grouped import grouped_linear
from moe_torch.ops.offload import on_device
from moe_torch.ops.tensors import checkpointed


def rounded_product(
    rows: Tensor, stack: Rounded, counts: Tensor, bias: Tensor | None, backend: str
) -> Tensor:
    """As ``grouped_linear``. Backward rounds again, so that no rounded stack is saved."""

    def run(rows: Tensor, weight: Tensor, a: Tensor | None, b: Tensor | None) -> Tensor:
        factors = (None if factor is None else factor.detach() for factor in (a, b))
        value = _round_op(rows.detach(), weight.detach(), *factors, stack.scale, stack.format)
        # Each term is zero, and has the derivatives of a part of the sum before it was rounded.
        if weight.device == rows.device:  # An offloaded one is frozen.
            value = value + (weight - weight.detach()).to(value.dtype)
        if a is not None and b is not None:
            update = (b * stack.scale).to(value.dtype) @ a.to(value.dtype)
            value = value + (update - update.detach())
        return grouped_linear(rows, value, counts, bias, backend=backend)

    return checkpointed(run, rows, stack.weight, stack.a, stack.b)


@torch.library.custom_op("moe_torch::round_to_format", mutates_args=(), tags=UNSAFE)
def _round_op(
    like: Tensor, weight: Tensor, a: Tensor | None, b: Tensor | None, scale: float, format: str
) -> Tensor:
    return Rounded(on_device([weight], like.device)[0], a, b, scale, format).dense(like.dtype)


@_round_op.register_fake
def _(like: Tensor, weight: Tensor, *_: object) -> Tensor:
    return like.new_empty(weight.shape)
