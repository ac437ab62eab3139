"""e2m1, with an e4m3 scale for each 16 inputs, which an fp32 scale of the whole matrix divides.

``values[N, K / 16, 8]``, ``scale[N, K / 16]`` as bytes, and ``global_scale``, of which a checkpoint
has one for the gate and one for the up projection.
"""

import torch
from torch import Tensor

from moe_torch.formats.elements import (
    E2M1_MAX,
    E4M3,
    E4M3_MAX,
    Matrix,
    divided,
    from_e2m1,
    largest,
    nearest_e2m1,
    over,
    to_e2m1,
)
from moe_torch.formats.scratch import Scratch

MULTIPLES = 1, 16
_UNUSED_SCALE = 0x20  # 0.125, where a scale would be 0.


def pack(weight: Tensor) -> Matrix:
    scale, global_scale = _scales(largest(weight, *MULTIPLES)[None])
    return Matrix(encode(divided(weight, _divided_scale(scale, global_scale))), scale, global_scale)


def encode(scaled: Tensor) -> Tensor:
    return torch.unflatten(to_e2m1(scaled), 1, (-1, 8))


def factors_for(sizes: Tensor) -> Tensor:
    return _divided_scale(*_scales(sizes)).view_as(sizes)


def nearest(scaled: Tensor, spare: Tensor) -> Tensor:
    return nearest_e2m1(scaled, spare)


def shape(values: torch.Size) -> tuple[int, int]:
    return values[0], values[1] * 16


def decode(values: Tensor, dtype: torch.dtype, scratch: Scratch) -> Tensor:
    return from_e2m1(values, dtype, scratch)


def factors(matrix: Matrix) -> Tensor:
    if matrix.global_scale is None:
        raise ValueError("nvfp4 weights need a global scale")
    return _divided_scale(matrix.scale, matrix.global_scale)


def _scales(sizes: Tensor) -> tuple[Tensor, Tensor]:
    """For ``[matrices, N, groups]``: all their rows' scales, and each matrix's global one."""
    global_scale = (E4M3_MAX * E2M1_MAX / sizes.amax((1, 2))).nan_to_num(posinf=1.0)
    scale = over(sizes, E2M1_MAX).mul_(global_scale[:, None, None]).clamp_(max=E4M3_MAX)
    scale = scale.to(E4M3).view(torch.uint8).flatten(0, 1)
    return scale.masked_fill_(scale == 0, _UNUSED_SCALE), global_scale


def _divided_scale(scale: Tensor, global_scale: Tensor) -> Tensor:
    bands = torch.unflatten(scale.view(E4M3).float(), 0, (len(global_scale), -1))
    return bands.div_(global_scale[:, None, None]).flatten(0, 1)
