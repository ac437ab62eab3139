"""Decoding over packed weights, through torch's integer products where they beat unpacking."""

import functools
from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor

from moe_torch import internals
from moe_torch.formats import int4
from moe_torch.formats.packed import Packed
from moe_torch.ops.torch_backend import blas
from moe_torch.ops.torch_backend.unpacking import Unpacker

_MOST_ROWS = 32
_INT4_GROUPS = (32, 64, 128, 256)
_WIDEST_TILE = 64


# Multiplies each part by the matrix of its expert.
_Product = Callable[[Sequence[Tensor], Packed, Sequence[int]], Tensor]


def packed_linear(rows: Tensor, sizes: list[int], stack: Packed, experts: list[int]) -> Tensor:
    """The product of each expert's matrix with the next ``sizes[i]`` rows."""
    product = _integer_product(rows, stack) if max(sizes) <= _MOST_ROWS else None
    return (product or _unpacking)(rows.contiguous().split_with_sizes(sizes), stack, experts)


def _integer_product(rows: Tensor, stack: Packed) -> _Product | None:
    """They are vectorised for bf16 alone, and have no code for a ragged end."""
    if not (rows.dtype == stack.scale.dtype == torch.bfloat16 and stack.values.is_contiguous()):
        return None
    (_, outputs, inputs), group = stack.shape, stack.block[1]
    if stack.format == "int8" and group == inputs and inputs % 32 == outputs % 4 == 0:
        return _int8 if stack.values.data_ptr() % 64 == 0 else None
    if stack.format == "int4" and group in _INT4_GROUPS and outputs % _WIDEST_TILE == 0:
        return _int4_product()
    return None


def _unpacking(parts: Sequence[Tensor], stack: Packed, experts: Sequence[int]) -> Tensor:
    unpack, pairs = Unpacker(parts[0]), zip(parts, experts, strict=True)
    return torch.cat([blas.linear(part, unpack(stack, expert)) for part, expert in pairs])


def _int8(parts: Sequence[Tensor], stack: Packed, experts: Sequence[int]) -> Tensor:
    data, scale = stack.values[:, :, 0].view(torch.int8), stack.scale[:, :, 0]
    pairs = zip(parts, experts, strict=True)
    return torch.cat([internals.int8_linear(part, data[e], scale[e]) for part, e in pairs])


@functools.cache
def _int4_product() -> _Product | None:
    """The one that suits the layout in which torch packs on this CPU, if any does."""
    generator = torch.Generator().manual_seed(0)
    codes = torch.randint(16, (128, 32), generator=generator, dtype=torch.uint8, device="cpu")
    theirs, data = (
        internals.int4_layout(codes.int()).flatten(),
        codes[:, 0::2] | codes[:, 1::2] << 4,
    )
    if torch.equal(theirs, int4.from_rows(data).flatten()):
        return _int4
    paired = _paired_tiles(int4.from_rows(_swapped(data, 0)))
    return _int4_in_pairs if torch.equal(theirs, paired.flatten()) else None


def _int4(parts: Sequence[Tensor], stack: Packed, experts: Sequence[int]) -> Tensor:
    """AVX2, whose layout is ours."""
    data = stack.values.view(*stack.shape[:2], -1)
    return _int4_products(parts, (data[e] for e in experts), _scales(stack, experts))


def _int4_in_pairs(parts: Sequence[Tensor], stack: Packed, experts: Sequence[int]) -> Tensor:
    """AVX-512, whose tile is two of ours side by side, with its middle quarters exchanged."""
    data = (_paired_tiles(stack.values[e]).view(stack.shape[1], -1) for e in experts)
    return _swapped(_int4_products(parts, data, _swapped(_scales(stack, experts), 2)), 1)


def _scales(stack: Packed, experts: Sequence[int]) -> Tensor:
    return stack.scale.index_select(0, torch.tensor(experts, device="cpu"))


def _int4_products(parts: Sequence[Tensor], data: Iterable[Tensor], scales: Tensor) -> Tensor:
    # Widening puts a zero point of 0 behind each scale.
    pairs = scales.view(torch.uint16).to(torch.int32)[..., None].view(torch.bfloat16).unbind()
    group = parts[0].shape[1] // scales.shape[1]
    operands = zip(parts, data, pairs, strict=True)
    return torch.cat([internals.int4_linear(x, w, group, s) for x, w, s in operands])


def _paired_tiles(values: Tensor) -> Tensor:
    wide = torch.unflatten(values.view(torch.complex128), 0, (-1, 2))
    return wide.transpose(1, 2).contiguous().view(torch.uint8)


def _swapped(tensor: Tensor, dim: int) -> Tensor:
    """Exchange the second and the third 16 of every 64."""
    quarters = torch.unflatten(tensor, dim, (-1, 2, 2, 16))
    return quarters.transpose(dim + 1, dim + 2).flatten(dim, dim + 3)
