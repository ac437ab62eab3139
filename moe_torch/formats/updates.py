"""Adding a low-rank update to weights, with one result wherever that is done."""

import torch
from torch import Tensor

from moe_torch.formats.scratch import Scratch

# So many elements are widened at a time: on a CPU they stay in cache, and a GPU needs few launches.
CPU_ELEMENTS, GPU_ELEMENTS = 1 << 20, 1 << 25


def merged(
    weight: Tensor, a: Tensor, b: Tensor, scale: float, out: Tensor, scratch: Scratch
) -> Tensor:
    """Write ``weight + scale * b @ a`` to ``out``, for matrices or for stacks of them.

    The sum is in fp64. In fp32 its last bit would depend on the device, the strides and TF32, and
    a last bit can tip a rounding to four bits. ``out`` may be ``weight``.
    """
    wide = torch.float32 if out.is_mps else torch.float64
    a, b = a.to(out.device, wide), b.to(out.device, wide)
    height = max((CPU_ELEMENTS if out.is_cpu else GPU_ELEMENTS) // out[..., 0, :].numel(), 1)
    for rows, left, target in zip(*(t.split(height, -2) for t in (weight, b, out)), strict=True):
        total = scratch.get("sum", wide, *rows.shape).copy_(rows)
        target.copy_((total.addmm_ if out.dim() == 2 else total.baddbmm_)(left, a, alpha=scale))
    return out
