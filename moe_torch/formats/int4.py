"""Symmetric int4, with a scale for each 32 inputs, or for each of a checkpoint's groups.

``values[N / 64, K, 32]``: byte ``d`` of a tile holds output ``d`` in its low nibble and ``d + 32``
in its high one, each plus 8. ``scale[groups, N]``. Files have another order; this one is what
torch's int4 product reads with AVX-512, so that decoding needs no second copy.
"""

import itertools

import torch
from torch import Tensor

from moe_torch.formats.elements import Matrix, divided, integer_scale, largest, nearest_integers
from moe_torch.formats.scratch import Scratch

TILE = 64
MULTIPLES = TILE, 32


def pack(weight: Tensor) -> Matrix:
    scale = integer_scale(largest(weight, 1, MULTIPLES[1]), 4)
    return Matrix(encode(divided(weight, scale)), scale.T.contiguous())


def encode(scaled: Tensor) -> Tensor:
    codes = nearest_integers(scaled, 4).add_(8).to(torch.int8).view(torch.uint8)
    return from_rows(codes[:, 0::2] | codes[:, 1::2] << 4)


def factors_for(sizes: Tensor) -> Tensor:
    return integer_scale(sizes, 4)


def nearest(scaled: Tensor, spare: Tensor) -> Tensor:
    return nearest_integers(scaled, 4)


def shape(values: torch.Size) -> tuple[int, int]:
    return values[0] * TILE, values[1]


def decode(values: Tensor, dtype: torch.dtype, scratch: Scratch) -> Tensor:
    tiles, inputs, half = values.shape
    nibbles = scratch.get("nibbles", torch.uint8, 2, *values.shape)
    torch.bitwise_and(values, 15, out=nibbles[0])
    torch.bitwise_right_shift(values, 4, out=nibbles[1])
    ordered = scratch.get("ordered", torch.uint8, inputs, tiles, 2, half)
    # 16 bytes move as one element, and a copy's innermost loop must be long.
    source, target = nibbles.view(torch.complex128), ordered.view(torch.complex128)
    for side, part in itertools.product(range(2), repeat=2):
        target[:, :, side, part].copy_(source[side, :, :, part].T)
    integers = ordered.view(torch.int8).view(inputs, -1).sub_(8)
    return scratch.get("weight", dtype, *integers.shape).copy_(integers).T


def factors(matrix: Matrix) -> Tensor:
    return matrix.scale.T


def from_rows(data: Tensor) -> Tensor:
    """``values`` from a file's bytes ``[N, K / 2]``, where the even input is the low nibble."""
    first, second = data.unflatten(0, (-1, 2, TILE // 2)).unbind(1)
    return torch.stack([part.mT for part in _exchange(first, second)], 2).flatten(1, 2)


def to_rows(values: Tensor) -> Tensor:
    """The reverse of ``from_rows``."""
    even, odd = values.unflatten(1, (-1, 2)).unbind(2)
    return torch.stack([part.mT for part in _exchange(even, odd)], 1).flatten(0, 2)


def _exchange(first: Tensor, second: Tensor) -> tuple[Tensor, Tensor]:
    """Both low nibbles in one byte, and both high ones in another."""
    return first & 15 | second << 4, first >> 4 | second & 0xF0
