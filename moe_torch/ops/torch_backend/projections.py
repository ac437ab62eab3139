"""A block's products with a ``Projection``."""

from typing import NamedTuple

import torch
from torch import Tensor

from moe_torch.formats.rounded import Rounded
from moe_torch.ops.projection import Projection, ProjectionGradients
from moe_torch.ops.torch_backend.blocks import Block


class Projected(NamedTuple):
    out: Tensor
    low: Tensor | None  # An adapter's rank-wide intermediate, scaled.


def project(
    rows: Tensor, p: Projection, block: Block, out: Tensor, keep: bool = False
) -> Projected:
    """Apply ``p`` to the block's rows: in ``out``, or without ``keep`` wherever is cheapest."""
    low = None if type(p.data) is Rounded else _low(rows, p, block)
    out = block.project(rows, p.data, p.bias, out, scratch=not keep)
    if low is not None and p.lora_b is not None:
        block.add_product(low, p.lora_b, out)
    return Projected(out, low)


def accumulate(
    grad: Tensor,
    rows: Tensor,
    p: Projection,
    block: Block,
    out: ProjectionGradients,
    grad_low: Tensor | None = None,
) -> None:
    """Write the gradients of ``p``'s matrices for the block's experts.

    ``grad_low`` is the intermediate of ``p.transposed()`` on ``grad``, where that is at hand.
    """
    if out.data is not None:
        block.outer(grad, rows, out.data)
    if out.lora_b is not None and (low := _low(rows, p, block)) is not None:
        block.outer(low, grad, out.lora_b.mT)
    if out.lora_a is not None:
        grad_low = _low(grad, p.transposed(), block) if grad_low is None else grad_low
        if grad_low is not None:
            block.outer(grad_low, rows, out.lora_a)


def dot_bias(rows: Tensor, bias: Tensor, block: Block) -> Tensor:
    """Each row's product with its expert's bias."""
    parts = zip(block.experts, rows.split(block.sizes), strict=True)
    return torch.cat([part @ bias[expert].to(part.dtype) for expert, part in parts])


def _low(rows: Tensor, p: Projection, block: Block) -> Tensor | None:
    if p.lora_a is None:
        return None
    low = rows.new_empty(rows.shape[0], p.lora_a.shape[1])
    return block.project(rows, p.lora_a, None, low).mul_(p.lora_scale)
