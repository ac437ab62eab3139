"""Starting a kernel: on the tensors' device, with the best tile that is known."""

import functools
import os
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

import torch
import triton
from torch import Tensor

from moe_torch.kernels.tiles import multiply
from moe_torch.ops.triton_backend.settings import Machine, Tile

INTERPRETED = not isinstance(multiply, triton.JITFunction)

# Spelt out, as its default depends on Triton's version.
COMPILER_OPTIONS = {"enable_fp_fusion": True}

_winners: dict[Hashable, Tile] = {}  # What tuning found, in front of Triton's cache on disk.


@dataclass(frozen=True)
class ByTile:
    """An argument that depends on the tile which is chosen."""

    make: Callable[[Tile], Any]


@functools.cache
def machine(device: torch.device) -> Machine:
    if INTERPRETED:
        return Machine(90, 132)  # So that the interpreter walks an H100's tiles.
    properties = torch.cuda.get_device_properties(device)
    if torch.version.hip:
        return Machine(properties.gcnArchName.split(":")[0], properties.multi_processor_count)
    return Machine(10 * properties.major + properties.minor, properties.multi_processor_count)


def all_registers(device: torch.device) -> dict[str, int]:
    """Launch options. Given no limit, ptxas spills a few bytes to fit in one more program."""
    return {"maxnreg": 255} if isinstance(machine(device).arch, int) else {}


def precision(x: Tensor) -> str:
    """How fp32 is multiplied: as ``torch.set_float32_matmul_precision`` says, on NVIDIA's GPUs."""
    if x.dtype != torch.float32 or torch.version.hip:
        return "ieee"
    return "tf32" if torch.backends.cuda.matmul.fp32_precision == "tf32" else "ieee"


def unit_stride(rows: Tensor) -> Tensor:
    """``rows`` with each row dense, as the kernels' wide loads need."""
    return rows if rows.stride(1) == 1 else rows.contiguous()


def as_bytes(mask: Tensor | None) -> Tensor | None:
    return None if mask is None else mask.contiguous().view(torch.int8)


def run(kernel: Any, programs: int, *args: Any, **options: Any) -> None:
    """Launch ``programs`` programs, if any, on the device of the first argument."""
    if programs:
        with torch.cuda.device_of(args[0]):
            kernel[(programs,)](*args, **options, **COMPILER_OPTIONS)


def run_tiled(
    kernel: Any,
    tiles: tuple[Tile, ...],
    programs: Callable[[Tile], int],
    *args: Any,
    indirect: bool = False,
    **options: Any,
) -> None:
    """Launch a matrix kernel with the best of ``tiles``. Any argument can be a ``ByTile``.

    ``indirect`` says that its loop loads indices, and then rows through them.
    """
    tile = tiles[0]
    if len(tiles) > 1 and _may_tune():
        named = dict(zip(kernel.arg_names, args, strict=False)) | options
        sizes = {
            name: value
            for name, value in named.items()
            if name != "num_rows" and (value is None or isinstance(value, (int, str, tuple)))
        }
        key = (kernel, tiles, args[0].device, args[0].dtype, *sizes.items())
        if key not in _winners and not _is_capturing(args[0]):
            with torch.cuda.device_of(args[0]):
                _winners[key] = _tune(kernel, tiles, programs, named, list(sizes), indirect)
        tile = _winners.get(key, tile)
    options = {name: _for_tile(value, tile) for name, value in options.items()}
    options |= _options(tile, indirect, "PERSISTENT" in kernel.arg_names)
    run(kernel, programs(tile), *(_for_tile(value, tile) for value in args), **options)


def _for_tile(value: Any, tile: Tile) -> Any:
    return value.make(tile) if isinstance(value, ByTile) else value


def _tune(
    kernel: Any,
    tiles: tuple[Tile, ...],
    programs: Callable[[Tile], int],
    named: dict[str, Any],
    key: list[str],
    indirect: bool,
) -> Tile:
    configs = [_config(tile, indirect, "PERSISTENT" in kernel.arg_names) for tile in tiles]

    def tile_of(arguments: dict[str, Any]) -> Tile:
        """A grid is not told the warps and stages, on which it does not depend."""
        pairs = ((t, c.all_kwargs().items()) for t, c in zip(tiles, configs, strict=True))
        return next(t for t, items in pairs if all(arguments.get(k, v) == v for k, v in items))

    def maker(value: ByTile) -> Callable[[dict[str, Any]], Any]:
        make = functools.cache(value.make)  # Or the timer would wait for the host.
        return lambda arguments: make(tile_of(arguments))

    makers = {name: maker(value) for name, value in named.items() if isinstance(value, ByTile)}
    tuner = triton.autotune(configs, key, cache_results=True)(triton.heuristics(makers)(kernel))
    tuner[lambda arguments: (programs(tile_of(arguments)),)](**named, **COMPILER_OPTIONS)
    return tiles[configs.index(tuner.best_config)]


def _may_tune() -> bool:
    setting = os.environ.get("MOE_TORCH_TUNE", "1")
    if setting not in ("0", "1"):
        raise ValueError(f"MOE_TORCH_TUNE={setting!r} is not one of '0', '1'")
    # Timings vary, and another tile can round another way.
    return setting == "1" and not INTERPRETED and not torch.are_deterministic_algorithms_enabled()


def _is_capturing(x: Tensor) -> bool:
    with torch.cuda.device_of(x):
        return x.is_cuda and torch.cuda.is_current_stream_capturing()


@functools.cache
def _options(tile: Tile, indirect: bool, has_variants: bool) -> dict[str, int]:
    return _config(tile, indirect, has_variants).all_kwargs()  # type: ignore[no-any-return]


def _config(tile: Tile, indirect: bool, has_variants: bool) -> Any:
    # Triton shares its stages between the indices and the rows, so both need their own.
    stages = 2 * tile.buffers - 1 if indirect else tile.buffers
    blocks = {"BLOCK_M": tile.m, "BLOCK_N": tile.n, "BLOCK_K": tile.k}
    if has_variants:
        blocks |= {"PERSISTENT": tile.persistent, "DESCRIBED": tile.described}
    return triton.Config(blocks, num_warps=tile.warps, num_stages=stages, maxnreg=tile.registers)
