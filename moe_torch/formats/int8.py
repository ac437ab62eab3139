"""int8, with a scale for each output row, or for each of a checkpoint's groups.

``values[N, 1, K]`` in two's complement, and ``scale[N, groups]``.
"""

import torch
from torch import Tensor

from moe_torch.formats.elements import Matrix, divided, integer_scale, largest, nearest_integers
from moe_torch.formats.scratch import Scratch

MULTIPLES = 1, 1


def pack(weight: Tensor) -> Matrix:
    scale = integer_scale(largest(weight, 1, weight.shape[1]), 8)
    return Matrix(encode(divided(weight, scale)), scale)


def encode(scaled: Tensor) -> Tensor:
    return nearest_integers(scaled, 8).to(torch.int8).view(torch.uint8)[:, None]


def factors_for(sizes: Tensor) -> Tensor:
    return integer_scale(sizes, 8)


def nearest(scaled: Tensor, spare: Tensor) -> Tensor:
    return nearest_integers(scaled, 8)


def shape(values: torch.Size) -> tuple[int, int]:
    return values[0], values[2]


def decode(values: Tensor, dtype: torch.dtype, scratch: Scratch) -> Tensor:
    return scratch.get("weight", dtype, *shape(values.shape)).copy_(values[:, 0].view(torch.int8))


def factors(matrix: Matrix) -> Tensor:
    return matrix.scale
