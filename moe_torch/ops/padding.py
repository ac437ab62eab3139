"""Keeping what a padding token holds out of the gradients."""

import torch
from torch import Tensor

from moe_core import checks


def finite_padding(x: Tensor, mask: Tensor | None) -> Tensor:
    """``x`` with zeros for NaN and infinity in its padding tokens.

    A weight's gradient multiplies those by zero, which would still give NaN.
    """
    if mask is None or (checks.is_readable(x) and x.detach().sum().isfinite()):
        return x
    return torch.where(checks.checked_mask(mask, "x", x)[..., None] | x.isfinite(), x, 0)
