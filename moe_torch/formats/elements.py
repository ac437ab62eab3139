"""What the formats share: blocks of a matrix, and the small floating-point types.

Reference: Open Compute Project, Microscaling Formats Specification 1.0, 2023.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from moe_torch.formats.scratch import Scratch

E4M3, E4M3_MAX, E2M1_MAX = torch.float8_e4m3fn, 448.0, 6.0
_E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
_EXPONENT, _SHIFT = 0x7F800000, 1.5 * 2**22
# A dtype of each size, so that a table's entry moves as one element.
_CARRIERS = {4: torch.int32, 8: torch.int64, 16: torch.complex128}


class Matrix(NamedTuple):
    """One expert's ``[N, K]`` weight, packed."""

    values: Tensor  # uint8, in three dimensions that the format chooses
    scale: Tensor  # One for each block
    global_scale: Tensor | None = None  # fp32, one for each equal band of rows


def blocks(matrix: Tensor, rows: int, columns: int) -> Tensor:
    """A view as ``[N / rows, rows, K / columns, columns]``."""
    return torch.unflatten(matrix.unflatten(1, (-1, columns)), 0, (-1, rows))


def largest(matrix: Tensor, rows: int, columns: int) -> Tensor:
    """The largest magnitude in each block."""
    return blocks(matrix, rows, columns).abs().amax((1, 3))


def over(tensor: Tensor, number: float) -> Tensor:
    """A GPU would multiply by a Python number's inverse, and so round otherwise than a CPU."""
    return tensor / tensor.new_full((), number)


def divided(matrix: Tensor, scale: Tensor) -> Tensor:
    """Each block over its scale, in fp32."""
    rows, columns = (size // count for size, count in zip(matrix.shape, scale.shape, strict=True))
    return (blocks(matrix, rows, columns) / scale.float()[:, None, :, None]).reshape(matrix.shape)


def integer_scale(sizes: Tensor, bits: int) -> Tensor:
    """The bf16 scales for blocks with these largest sizes, as compressed-tensors chooses them."""
    scale = over(sizes, (1 << (bits - 1)) - 0.5).bfloat16()
    return scale.masked_fill_(scale == 0, torch.finfo(torch.bfloat16).eps)


def nearest_integers(scaled: Tensor, bits: int) -> Tensor:
    """Round to integers of so many bits, in place."""
    half = 1 << (bits - 1)
    return scaled.round_().clamp_(-half, half - 1)


def nearest_e2m1(scaled: Tensor, spare: Tensor) -> Tensor:
    """Round fp32 values in place, with ties to even. It overwrites ``spare``, of their size."""
    bits = scaled.clamp_(-E2M1_MAX, E2M1_MAX).view(torch.int32)
    torch.bitwise_and(bits, _EXPONENT, out=spare.view(torch.int32))
    # The last bit of this sum is half of the value's power of two, which is e2m1's step there.
    powers = spare.clamp_(min=1)
    return scaled.add_(powers, alpha=_SHIFT).sub_(powers, alpha=_SHIFT)


def to_e2m1(values: Tensor) -> Tensor:
    """Round to nearest, and put two in a byte with the first in the low nibble. It overwrites."""
    signs = values.signbit().view(torch.uint8)
    sizes = nearest_e2m1(values.abs_(), torch.empty_like(values))
    # This moves e2m1's least normal value to fp16's, whose bits then hold the code.
    codes = (sizes.mul_(2**-14).half().view(torch.int16) >> 9).to(torch.uint8).add_(signs, alpha=8)
    return codes[..., 0::2] | codes[..., 1::2] << 4


def from_e2m1(values: Tensor, dtype: torch.dtype, scratch: Scratch) -> Tensor:
    return _look_up(values, _table(_e2m1_of, dtype, values.device), scratch)


def from_e4m3(values: Tensor, dtype: torch.dtype, scratch: Scratch) -> Tensor:
    """torch's own cast is several times slower on a CPU."""
    return _look_up(values, _table(_e4m3_of, dtype, values.device), scratch)


def _e2m1_of(data: Tensor) -> Tensor:
    sizes = torch.tensor(_E2M1, dtype=torch.float32, device=data.device)
    nibbles = torch.stack([data & 15, data >> 4], -1).flatten(-2)
    return torch.cat([sizes, -sizes])[nibbles.long()]


def _e4m3_of(data: Tensor) -> Tensor:
    return data.view(E4M3).float()


@functools.cache
def _table(decode: Callable[[Tensor], Tensor], dtype: torch.dtype, device: torch.device) -> Tensor:
    """The values of every pair of bytes."""
    pairs = torch.arange(1 << 16, device="cpu").to(torch.uint16)
    return decode(pairs[:, None].view(torch.uint8)).to(device, dtype)


def _look_up(values: Tensor, table: Tensor, scratch: Scratch) -> Tensor:
    pairs = values.flatten(1).view(torch.uint16)
    index = scratch.get("index", torch.int64, *pairs.shape).copy_(pairs)
    out = scratch.get("weight", table.dtype, len(pairs), pairs.shape[1] * table.shape[1])
    carrier = _CARRIERS[table.shape[1] * table.element_size()]
    torch.gather(table.view(carrier).T.expand(len(pairs), -1), 1, index, out=out.view(carrier))
    return out
