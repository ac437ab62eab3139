"""The plans of the grouped products whose rows are split among the experts."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
import triton.language as tl

from moe_torch.kernels import projections
from moe_torch.ops.activations import clamp_has_slope_at_bound
from moe_torch.ops.triton_backend import launch, settings
from moe_torch.ops.triton_backend.launch import Conditions, Plan
from moe_torch.ops.triton_backend.packed import group_size
from moe_torch.ops.triton_backend.rows import expert_lanes
from moe_torch.ops.triton_backend.settings import Tile, ceil_div

_DTYPES = {torch.float32: tl.float32, torch.bfloat16: tl.bfloat16, torch.float16: tl.float16}

# What follows a product: the activation's name, whether it is gated and interleaved, and whether
# it has dropout. It is a plain tuple, as every launch makes one.
Epilogue = tuple[str, bool, bool, bool]
NO_EPILOGUE: Epilogue = ("", False, False, False)


@dataclass(frozen=True, eq=False)
class ProductPlan(Plan):
    """The plan of a kernel in ``projections``.

    Attributes:
        across: For each tile, how many cover the outputs.
        halves: Whether the weight's outputs are the gate's half and then the rest.
        results: The positions of the arguments that some tile stores through a descriptor.
        blocks: For each such tile, the shape in which it stores each of those.
    """

    across: Mapping[Tile, int]
    halves: bool
    results: tuple[int, ...]
    blocks: Mapping[Tile, tuple[tuple[int, int], ...]]


@functools.cache
def plan_product(
    kernel: Any,
    conditions: Conditions,
    shape: tuple[int, int, int],
    strides: tuple[int | None, ...],
    packing: tuple[Any, ...] | None,
    rank: int,
    gathers: bool,
    in_fp8: bool,
    epilogue: Epilogue,
    aligned: bool,
) -> ProductPlan:
    """For a stack of this ``shape``. Only ``aligned`` tensors can have descriptors.

    The ``strides``, and whether the kernel ``gathers`` its rows, decide only which tile wins.
    """
    (num_experts, columns, _), (name, gated, interleaved, drops) = shape, epilogue
    arch, derivative = conditions.machine.arch, kernel is projections.project_and_differentiate
    halves = gated and not interleaved and not derivative
    units = columns if derivative else columns // (1 + gated)
    # A byte of int4 holds outputs that are 32 apart, so a run of a tile's columns must be 64 long.
    parts_int4 = packing is not None and packing[0] == "int4" and halves
    can_pair = packing is not None and packing[3] % 2 == 0 and not (parts_int4 and units % 64)
    tiles = row_tiles(conditions, shape, None if packing is None else can_pair, in_fp8, derivative)
    if parts_int4:
        tiles = tuple(t._replace(n=128, warps=8) if t.paired and t.n < 128 else t for t in tiles)
    if rank:
        tiles = settings.for_adapter(arch, tiles)
    if interleaved:
        tiles = settings.for_interleaving(tiles)
    # A descriptor cannot cut a tile off where the gate's columns end and the others begin.
    if not aligned or (gated and not interleaved and units % 128):
        tiles = settings.without_descriptors(tiles)

    constants: dict[str, Any] = {"RANK": rank}
    constants |= {"EXPERTS": expert_lanes(num_experts), "PRECISION": conditions.precision}
    if kernel is not projections.product:
        is_open = name == "clamped_swiglu" and not clamp_has_slope_at_bound()
        name = "clamped_swiglu_open" if is_open else name
        constants |= {"ACTIVATION": name, "GATED": gated, "INTERLEAVED": interleaved}
    if kernel is projections.project_and_activate:
        constants["DTYPE"] = _DTYPES[conditions.dtype]

    options, blocks, stored = {}, {}, {}
    for tile in tiles:
        options[tile] = launch.tile_options(tile)
        options[tile] |= {"PERSISTENT": tile.persistent, "DESCRIBED": tile.described}
        options[tile] |= {"PACKING": None if tile.unpacked else packing, "PAIRS": tile.paired}
        options[tile]["GROUP"] = group_size(shape, conditions.dtype) if tile.unpacked else 0
        height = tile.m
        if derivative:  # Its epilogue takes as many rows at a time as the registers hold.
            is_heavy = interleaved or drops or in_fp8
            height = min(tile.m, (256 if is_heavy else 512) * tile.warps // tile.n)
            options[tile]["BAND"] = height
        if tile.described:
            stored = _stored_widths(kernel, tile, gated, interleaved)
            blocks[tile] = tuple((height, width) for width in stored.values())
    across = {tile: ceil_div(columns, tile.n) for tile in tiles}
    results = tuple(map(kernel.arg_names.index, stored))
    details = (strides, packing, rank, gathers, in_fp8, epilogue)
    tuning = launch.tuning_of(kernel, tiles, conditions, shape, *details)
    return ProductPlan(kernel, tiles, options, constants, tuning, across, halves, results, blocks)


@functools.cache
def row_tiles(
    conditions: Conditions,
    shape: tuple[int, int, int],
    can_pair: bool | None,
    in_fp8: bool,
    derivative: bool,
) -> tuple[Tile, ...]:
    """``can_pair`` is None for dense weights, and else whether packed ones suit ``pairs.py``."""
    itemsize = 1 if in_fp8 else conditions.dtype.itemsize
    arch, load = conditions.machine.arch, conditions.load
    tiles = settings.row_tiles(arch, itemsize, load, shape[1], shape[2], derivative)
    if can_pair is not None:
        tiles = settings.for_unpacking(arch, load, tiles, can_pair and itemsize == 2, *shape[1:])
    return settings.as_wide(tiles) if derivative else tiles


def _stored_widths(kernel: Any, tile: Tile, gated: bool, interleaved: bool) -> dict[str, int]:
    """The columns that one store writes to each of a kernel's wide results."""
    if kernel is projections.product:
        return {"out": min(tile.n, 64)}
    if kernel is projections.project_and_differentiate:
        return {"dh": tile.n << interleaved, "scaled_a": tile.n}
    strip = min(tile.n // (1 + gated), 64)
    return {"h": strip << interleaved, "a": strip}
