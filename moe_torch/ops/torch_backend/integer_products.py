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

# Multiplies each part by the matrix of its expert.
_Product = Callable[[Sequence[Tensor], Packed, Sequence[int]], Tensor]


def packed_linear(
    rows: Tensor, sizes: list[int], stack: Packed, experts: list[int], in_loops: bool
) -> Tensor:
    """The product of each expert's matrix with the next ``sizes[i]`` rows."""
    parts = rows.contiguous().split_with_sizes(sizes)
    if max(sizes) <= _MOST_ROWS and (product := _integer_product(rows, stack)) is not None:
        return product(parts, stack, experts)
    unpack, pairs = Unpacker(rows, in_loops), zip(parts, experts, strict=True)
    return torch.cat([blas.linear(part, unpack(stack, expert)) for part, expert in pairs])


def reads_int4_as_stored() -> bool:
    return _int4_product() is _int4


def _integer_product(rows: Tensor, stack: Packed) -> _Product | None:
    """They are vectorised for bf16 alone, and have no code for a ragged end."""
    if not (rows.dtype == stack.scale.dtype == torch.bfloat16 and stack.values.is_contiguous()):
        return None
    (_, outputs, inputs), group = stack.shape, stack.block[1]
    if stack.format == "int8" and group == inputs and inputs % 32 == outputs % 4 == 0:
        return _int8 if stack.values.data_ptr() % 64 == 0 else None
    if stack.format == "int4" and group in _INT4_GROUPS:
        return _int4_product()
    return None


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
    halves = _half_tiles(int4.from_rows(_quarters(data, 0).flatten(0, 3)), torch.empty_like(data))
    return _int4_in_halves if torch.equal(theirs, halves.flatten()) else None


def _int4(parts: Sequence[Tensor], stack: Packed, experts: Sequence[int]) -> Tensor:
    """AVX-512, whose layout is ours."""
    data, scale = stack.values.view(*stack.shape[:2], -1), stack.scale.view(torch.uint16)
    return _int4_products(parts, ((data[e], scale[e]) for e in experts), stack)


def _int4_in_halves(parts: Sequence[Tensor], stack: Packed, experts: Sequence[int]) -> Tensor:
    """AVX2, whose tile is half of ours. So the middle quarters of each 64 outputs change places."""
    _, outputs, inputs = stack.shape
    scratch = stack.values.new_empty(outputs, inputs // 2)
    scale = _quarters(stack.scale.view(torch.uint16), 2)
    weights = ((_half_tiles(stack.values[e], scratch), scale[e]) for e in experts)
    return _quarters(_int4_products(parts, weights, stack), 1).flatten(1)


def _int4_products(
    parts: Sequence[Tensor], weights: Iterable[tuple[Tensor, Tensor]], stack: Packed
) -> Tensor:
    """``weights`` are each expert's bytes, and the bits of its scales in any shape."""
    groups, outputs = stack.scale.shape[1:]
    pairs, wide, results = stack.scale.new_empty(groups, outputs, 2), None, []
    group = parts[0].shape[1] // groups
    for part, (data, scale) in zip(parts, weights, strict=True):
        wide = pairs.view(torch.int32).view(scale.shape) if wide is None else wide
        wide.copy_(scale)  # Widening puts a zero point of 0 behind each scale.
        results.append(internals.int4_linear(part, data, group, pairs))
    return torch.cat(results)


def _half_tiles(values: Tensor, out: Tensor) -> Tensor:
    wide = values.view(torch.complex128).mT  # 16 bytes move as one element.
    out.view(torch.complex128).view(wide.shape).copy_(wide)
    return out


def _quarters(tensor: Tensor, dim: int) -> Tensor:
    """A view with ``dim`` split in four, and the second and the third 16 of every 64 exchanged."""
    return torch.unflatten(tensor, dim, (-1, 2, 2, 16)).transpose(dim + 1, dim + 2)
