"""The steps of FP8 training, as ordinary arithmetic on rounded values.

A last bit can tip a rounding to FP8, so these round just where the kernels do.
"""

import torch
from torch import Tensor

from moe_core import checks
from moe_torch.formats.fp8_training import TILE, rounded
from moe_torch.ops.activations import Nonlinearity
from moe_torch.ops.backend import Operands
from moe_torch.ops.projection import Projection
from moe_torch.ops.torch_backend import nonlinearity


def with_rounded_weights(operands: Operands, sizes: list[int]) -> Operands:
    """Those of an idle expert are left as zeros."""

    def copy(p: Projection) -> Projection:
        if not isinstance(p.data, Tensor):
            raise TypeError("packed experts cannot run with precision='fp8'")
        data = torch.zeros_like(p.data)
        for expert in (e for e, size in enumerate(sizes) if size):
            data[expert] = rounded(p.data[expert], TILE)
        return p._replace(data=data)

    return operands._replace(up=copy(operands.up), down=copy(operands.down))


def activate(h: Tensor, step: Nonlinearity, mask: Tensor | None, out: Tensor) -> Tensor:
    wide = h.to(checks.wide_dtype(h.dtype))
    a = nonlinearity.forward(wide, step, wide.new_empty(out.shape))
    return out.copy_(rounded(out.copy_(a if mask is None else a.mul_(mask))))


def differentiate(h: Tensor, g: Tensor, factors: Tensor, step: Nonlinearity, out: Tensor) -> None:
    """Write ``act'(h) * factors * g`` to ``out``."""
    wide = h.to(factors.dtype)
    out.copy_(nonlinearity.backward(wide, g * factors, step, torch.empty_like(wide)))
    out.copy_(rounded(out))
