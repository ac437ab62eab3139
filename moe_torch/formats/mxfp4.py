"""e2m1, with a power of two for each 32 inputs.

``values[N, K / 32, 16]``, and ``scale[N, K / 32]``: uint8 exponents plus 127. GPT-OSS's files hold
just these.
"""

import torch
from torch import Tensor

from moe_torch.formats.elements import Matrix, divided, from_e2m1, largest, nearest_e2m1, to_e2m1
from moe_torch.formats.scratch import Scratch

MULTIPLES = 1, 32


def pack(weight: Tensor) -> Matrix:
    scale = _exponents(largest(weight, *MULTIPLES))
    return Matrix(encode(divided(weight, powers(scale))), scale)


def encode(scaled: Tensor) -> Tensor:
    return torch.unflatten(to_e2m1(scaled), 1, (-1, 16))


def factors_for(sizes: Tensor) -> Tensor:
    return powers(_exponents(sizes))


def nearest(scaled: Tensor, spare: Tensor) -> Tensor:
    return nearest_e2m1(scaled, spare)


def shape(values: torch.Size) -> tuple[int, int]:
    return values[0], values[1] * 32


def decode(values: Tensor, dtype: torch.dtype, scratch: Scratch) -> Tensor:
    return from_e2m1(values, dtype, scratch)


def factors(matrix: Matrix) -> Tensor:
    return powers(matrix.scale)


def powers(exponents: Tensor) -> Tensor:
    """bf16 has the same exponent field, but for the least power, which is subnormal in it."""
    return (exponents.to(torch.int16) << 7).clamp_(min=1 << 6).view(torch.bfloat16)


def _exponents(sizes: Tensor) -> Tensor:
    # The largest value lands in [3.5, 7), so that it rounds to 4 or to 6.
    return (((sizes.view(torch.int32) + (1 << 21)) >> 23) - 2).clamp_(0, 252).to(torch.uint8)
