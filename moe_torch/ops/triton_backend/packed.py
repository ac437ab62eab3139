"""Packed weights as the kernels take them: in a product's loop, or unpacked to scratch."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from moe_torch.formats.packed import Packed
from moe_torch.kernels import unpacking
from moe_torch.kernels.pairs import NVFP4_FACTOR
from moe_torch.ops.triton_backend import launch
from moe_torch.ops.triton_backend.settings import Tile, ceil_div
from moe_torch.ops.triton_backend.tuning import Launch

SCRATCH_BYTES = 1 << 28  # Unless one expert is larger.
_OUTS, _INS = 64, 128


def packing_of(weight: Packed, shape: tuple[int, ...]) -> tuple[Any, ...]:
    """The kernels' ``PACKING``, for a weight of this ``shape``."""
    _, _, global_scale, format, transposed = weight
    outputs, inputs = shape[:0:-1] if transposed else shape[1:]
    bands = 1 if global_scale is None else global_scale.shape[1]
    return (format, transposed, outputs, inputs, *weight.block, outputs // bands)


def pointers(weight: Packed, tile: Tile, dtype: torch.dtype) -> tuple[Tensor, Tensor, Tensor]:
    """The kernels' ``tensors``, for products in ``dtype``."""
    values, scale = weight.values.contiguous(), weight.scale.contiguous()
    if (whole := weight.global_scale) is None:
        return values, scale, scale  # A kernel's tuple cannot hold None.
    table = whole.new_empty(whole.numel(), 256)
    factor = NVFP4_FACTOR if tile.paired and dtype == torch.bfloat16 else 1.0
    launch.run(unpacking.divide_scales, len(table), whole.contiguous(), table, factor)
    return values, scale, table


def group_size(shape: tuple[int, ...], dtype: torch.dtype) -> int:
    """The experts that scratch holds, in groups as even as can be."""
    most = max(SCRATCH_BYTES // (shape[1] * shape[2] * dtype.itemsize), 1)
    return ceil_div(shape[0], ceil_div(shape[0], most))


def unpacked_groups(
    tensors: tuple[Tensor, ...], packing: tuple[Any, ...], counts: Tensor, scratch: Tensor
) -> Iterator[tuple[int, Launch]]:
    """Each group's first expert, and the launch that fills ``scratch[experts, N, K]`` with it."""
    group, outputs, inputs = scratch.shape
    options = {"PACKING": packing, "OUTS": _OUTS, "INS": _INS, "num_warps": 8}
    for first in range(0, len(counts), group):
        tiles = min(group, len(counts) - first) * ceil_div(outputs, _OUTS) * ceil_div(inputs, _INS)
        yield first, Launch(unpacking.unpack, tiles, (*tensors, counts, scratch, first), options)
