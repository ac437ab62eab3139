"""Starting a kernel: on the tensors' device, with the best tile that is known.

What a launch needs beside its tensors is worked out once, as a ``Plan``. Plans are cached by the
values that they are made from, and belong to no layer, so no change to a layer can leave one stale.
"""

import functools
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor

from moe_torch.kernels.tiles import multiply
from moe_torch.ops.triton_backend import settings
from moe_torch.ops.triton_backend.settings import Load, Machine, Tile

INTERPRETED = not isinstance(multiply, triton.JITFunction)

# This is spelt out, as its default depends on Triton's version.
COMPILER_OPTIONS = {"enable_fp_fusion": True}

# For a tile, it gives the number of programs and the kernel's positional arguments.
Bind = Callable[[Tile], tuple[int, Sequence[Any]]]


class Conditions(NamedTuple):
    """What the plans of one forward or backward pass depend on, beside their weights."""

    device: torch.device
    machine: Machine
    dtype: torch.dtype
    precision: str  # How fp32 is multiplied.
    load: Load
    may_tune: bool


@dataclass(frozen=True, eq=False)
class Plan:
    """A matrix kernel and its candidate tiles.

    Attributes:
        tiles: The first is the default.
        options: For each tile, the arguments and the compiler's options that follow from it.
        constants: The kernel's other constant arguments.
        may_tune: Whether the first launch times the tiles.
    """

    kernel: Any
    tiles: tuple[Tile, ...]
    options: Mapping[Tile, Mapping[str, Any]]
    constants: Mapping[str, Any]
    may_tune: bool


_winners: dict[Plan, Tile] = {}  # This holds what tuning found, in front of Triton's cache on disk.


@functools.cache
def machine(device: torch.device) -> Machine:
    if INTERPRETED:
        return Machine(90, 132)  # The interpreter then walks an H100's tiles.
    properties = torch.cuda.get_device_properties(device)
    if torch.version.hip:
        return Machine(properties.gcnArchName.split(":")[0], properties.multi_processor_count)
    return Machine(10 * properties.major + properties.minor, properties.multi_processor_count)


def conditions(like: Tensor, mean_rows: float) -> Conditions:
    """Read the process's switches once for a pass, in which an expert has ``mean_rows`` rows."""
    load, precision = settings.load_of(mean_rows), "ieee"
    if like.dtype == torch.float32 and not torch.version.hip:
        precision = "tf32" if torch.backends.cuda.matmul.fp32_precision == "tf32" else "ieee"
    may_tune = load == "tuned" and _may_tune()
    return Conditions(like.device, machine(like.device), like.dtype, precision, load, may_tune)


def all_registers(gpu: Machine) -> dict[str, int]:
    """Launch options. Given no limit, ptxas spills a few bytes to fit in one more program."""
    return {"maxnreg": 255} if isinstance(gpu.arch, int) else {}


def tile_options(tile: Tile, indirect: bool = False) -> dict[str, Any]:
    """A tile as a kernel takes it. An ``indirect`` loop loads indices, and then rows by them."""
    # Triton shares its stages between the indices and the rows, so both need their own.
    stages = 2 * tile.buffers - 1 if indirect else tile.buffers
    options = {"BLOCK_M": tile.m, "BLOCK_N": tile.n, "BLOCK_K": tile.k}
    options |= {"num_warps": tile.warps, "num_ctas": 1, "num_stages": stages}
    return options if tile.registers is None else options | {"maxnreg": tile.registers}


def unit_stride(rows: Tensor) -> Tensor:
    """``rows`` with each row dense, as the kernels' wide loads need."""
    return rows if rows.stride(1) == 1 else rows.contiguous()


def as_bytes(mask: Tensor) -> Tensor:
    return mask.contiguous().view(torch.int8)


def run(kernel: Any, programs: int, *args: Any, **options: Any) -> None:
    """Launch ``programs`` programs, if any, on the device of the first argument."""
    if not programs:
        return
    if args[0].is_cuda and args[0].get_device() != torch.accelerator.current_device_index():
        with torch.cuda.device_of(args[0]):
            kernel.run(*args, grid=(programs,), warmup=False, **options, **COMPILER_OPTIONS)
    else:
        kernel.run(*args, grid=(programs,), warmup=False, **options, **COMPILER_OPTIONS)


def run_tiled(plan: Plan, bind: Bind) -> None:
    """Launch a matrix kernel with the best of its plan's tiles."""
    tile = (_winners.get(plan) or _tune(plan, bind)) if plan.may_tune else plan.tiles[0]
    programs, args = bind(tile)
    run(plan.kernel, programs, *args, **plan.constants, **plan.options[tile])


def _tune(plan: Plan, bind: Bind) -> Tile:
    """Time the candidates, unless a CUDA graph is being captured or Triton's cache has the best."""
    kernel, tiles = plan.kernel, plan.tiles
    first = bind(tiles[0])[1]
    if _is_capturing(first[0]):
        return tiles[0]
    bound = {tile: bind(tile) for tile in tiles}  # The timer must not wait for the host.
    configs = [_config(plan.options[tile]) for tile in tiles]

    def tile_of(arguments: dict[str, Any]) -> Tile:
        """A grid is not told the warps and stages, on which it does not depend."""
        pairs = ((t, plan.options[t].items()) for t in tiles)
        return next(t for t, items in pairs if all(arguments.get(k, v) == v for k, v in items))

    def argument(position: int) -> Callable[[dict[str, Any]], Any]:
        return lambda arguments: bound[tile_of(arguments)][1][position]

    named = dict(zip(kernel.arg_names, first, strict=False))
    # Descriptors and the table of tiles differ between the candidates.
    makers = {
        name: argument(position)
        for position, name in enumerate(named)
        if any(type(args[position]) is not type(first[position]) for _, args in bound.values())
    }
    named |= plan.constants
    simple = (int, str, tuple, type(None))
    key = [name for name, value in named.items() if isinstance(value, simple)]
    key = [name for name in key if name != "num_rows" and name not in makers]
    tuner = triton.autotune(configs, key, cache_results=True)(triton.heuristics(makers)(kernel))
    with torch.cuda.device_of(first[0]):
        tuner[lambda arguments: (bound[tile_of(arguments)][0],)](**named, **COMPILER_OPTIONS)
    _winners[plan] = tiles[configs.index(tuner.best_config)]
    return _winners[plan]


def _config(options: Mapping[str, Any]) -> Any:
    launch = {k: v for k, v in options.items() if k.startswith("num_") or k == "maxnreg"}
    return triton.Config({k: v for k, v in options.items() if k not in launch}, **launch)


def _may_tune() -> bool:
    setting = os.environ.get("MOE_TORCH_TUNE", "1")
    if setting not in ("0", "1"):
        raise ValueError(f"MOE_TORCH_TUNE={setting!r} is not one of '0', '1'")
    # Timings vary, and another tile can round another way.
    return setting == "1" and not INTERPRETED and not torch.are_deterministic_algorithms_enabled()


def _is_capturing(x: Tensor) -> bool:
    with torch.cuda.device_of(x):
        return x.is_cuda and torch.cuda.is_current_stream_capturing()
