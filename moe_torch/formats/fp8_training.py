"""The rounding of FP8 training: e4m3, in tiles of 1 by 128 and weight blocks of 128 by 128.

A scale is the least power of two that brings its block within e4m3's range. So a rounded value is
exact in its own dtype, and rounding it again changes nothing. ``kernels/fp8.py`` does the same.

Reference: DeepSeek-AI, DeepSeek-V3 Technical Report, 2024, section 3.3.
"""

import torch
from torch import Tensor

from moe_torch.formats.elements import E4M3, blocks, divided, largest

TILE = 128
_LEAST_EXPONENT = 27  # 2 ** -100, as fp32 stores it: far from the subnormals, which GPUs flush.


def quantize(matrix: Tensor, height: int = 1) -> tuple[Tensor, Tensor]:
    """e4m3 values, and an fp32 scale for each block of ``height`` rows; NaN if not finite."""
    top = largest(matrix, height, TILE).float()
    # 448 is 1.75 * 2 ** 8, so a mantissa above 1.75 must carry into the exponent.
    exponent = (top.view(torch.int32) + 0x1FFFFF >> 23) - 8
    scale = (exponent.clamp_(min=_LEAST_EXPONENT) << 23).view(torch.float32)
    scale.masked_fill_(~top.isfinite(), torch.nan)
    return (divided(matrix, scale) if len(matrix) else matrix).to(E4M3), scale


def dequantize(values: Tensor, scale: Tensor, dtype: torch.dtype, height: int = 1) -> Tensor:
    wide = blocks(values.float(), height, TILE).mul_(scale[:, None, :, None])
    return wide.reshape(values.shape).to(dtype)


def rounded(matrix: Tensor, height: int = 1) -> Tensor:
    """The values that an FP8 product sees, in the dtype of ``matrix``."""
    return dequantize(*quantize(matrix, height), matrix.dtype, height)
