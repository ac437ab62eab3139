"""The grouped product with weights that are packed or offloaded, and so have no gradient."""

from typing import Any

import torch
from torch import Tensor
from torch.utils.flop_counter import register_flop_formula

from moe_torch import internals
from moe_torch.formats.packed import Packed
from moe_torch.ops.graphs import UNSAFE
from moe_torch.ops.offload import on_device
from moe_torch.ops.projection import put_together, take_apart
from moe_torch.ops.selection import select_backend


def frozen_product(rows: Tensor, weight: Tensor | Packed, counts: Tensor, backend: str) -> Tensor:
    """As ``grouped_linear``, on checked arguments. Backward unpacks or fetches the weight again."""
    return _product(rows, counts, *take_apart(weight), False, backend)


def _product(*arguments: Any) -> Tensor:
    function: Any = _WithTangent.apply if internals.in_forward_mode() else _product_op
    out: Tensor = function(*arguments)
    return out


@torch.library.custom_op("moe_torch::frozen_product", mutates_args=(), tags=UNSAFE)
def _product_op(
    rows: Tensor,
    counts: Tensor,
    data: Tensor,
    scale: Tensor | None,
    global_scale: Tensor | None,
    format: str,
    transposed: bool,
    backend: str,
) -> Tensor:
    tensors = on_device((data, scale, global_scale), rows.device)
    weight = _weight(*tensors, format, transposed)
    return select_backend(backend, rows.device, rows.dtype).grouped_product(
        rows, weight, counts, None
    )


@_product_op.register_fake
def _(rows: Tensor, counts: Tensor, *rest: Any) -> Tensor:
    return rows.new_empty(rows.shape[0], _weight(*rest[:-1]).shape[1])


def _weight(*arguments: Any) -> Tensor | Packed:
    weight = put_together(*arguments[:-1])
    return weight.mT if arguments[-1] else weight


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[1:5])
    ctx.options = inputs[5:]


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    format, transposed, backend = ctx.options
    return _product(grad, *ctx.saved_tensors, format, not transposed, backend), *[None] * 7


_product_op.register_autograd(_backward, setup_context=_save)


class _WithTangent(torch.autograd.Function):
    """An operator cannot register a forward-mode rule, so a Function around it has that."""

    generate_vmap_rule = True
    backward = staticmethod(_backward)

    @staticmethod
    def forward(*inputs: Any) -> Any:
        return _product_op(*inputs)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        _save(ctx, inputs, output)
        ctx.save_for_forward(*inputs[1:5])

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Tensor:
        return _product(tangents[0], *ctx.saved_tensors, *ctx.options)


@register_flop_formula(torch.ops.moe_torch.frozen_product, get_raw=True)
def _(rows: Tensor, counts: Tensor, *rest: Any, **_: Any) -> int:
    return 2 * rows.numel() * _weight(*rest[:-1]).shape[1]
