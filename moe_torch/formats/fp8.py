"""e4m3, with a scale for each 128 by 128 block, or for each of a checkpoint's blocks or rows.

``values[N, 1, K]``, and ``scale[blocks down, blocks across]``.

Reference: DeepSeek-AI, DeepSeek-V3 Technical Report, 2024.
"""

import torch
from torch import Tensor

from moe_torch.formats.elements import E4M3, E4M3_MAX, Matrix, blocks, from_e4m3, largest
from moe_torch.formats.scratch import Scratch

MULTIPLES = 128, 128


def pack(weight: Tensor) -> Matrix:
    # The weight is multiplied by the inverse, so that it rounds as transformers does.
    inverse = (E4M3_MAX / largest(weight, *MULTIPLES)).nan_to_num(posinf=1.0)
    scaled = (blocks(weight, *MULTIPLES) * inverse[:, None, :, None]).reshape(weight.shape)
    return Matrix(encode(scaled), inverse.reciprocal())


def encode(scaled: Tensor) -> Tensor:
    return scaled.clamp_(-E4M3_MAX, E4M3_MAX).to(E4M3).view(torch.uint8)[:, None]


def shape(values: torch.Size) -> tuple[int, int]:
    return values[0], values[2]


def decode(values: Tensor, dtype: torch.dtype, scratch: Scratch) -> Tensor:
    if values.shape[2] % 2:  # The table takes pairs.
        return values[:, 0].view(E4M3).to(dtype)
    return from_e4m3(values, dtype, scratch)


def factors(matrix: Matrix) -> Tensor:
    return matrix.scale
