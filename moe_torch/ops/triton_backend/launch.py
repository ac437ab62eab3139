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
from moe_torch.ops.triton_backend.settings import COMPILER_OPTIONS, Load, Machine, Tile
from moe_torch.ops.triton_backend.tuning import Launch, Tuning

INTERPRETED = not isinstance(multiply, triton.JITFunction)

# For a tile, it gives the number of programs and the kernel's positional arguments. A tile that
# unpacks to scratch takes several launches, and gives those.
Bind = Callable[[Tile], tuple[int, Sequence[Any]] | list[Launch]]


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
        tuning: The search for the best of the tiles, unless the default is to run.
    """

    kernel: Any
    tiles: tuple[Tile, ...]
    options: Mapping[Tile, Mapping[str, Any]]
    constants: Mapping[str, Any]
    tuning: Tuning | None


def tuning_of(
    kernel: Any,
    tiles: tuple[Tile, ...],
    conditions: Conditions,
    shape: Sequence[int],
    *details: object,
) -> Tuning | None:
    """The search that a new plan needs, if any. ``details`` are what else the plan follows from."""
    if not conditions.may_tune or len(tiles) == 1:
        return None
    problem = f"{'x'.join(map(str, shape))} at {settings.ROWS_OF[conditions.load]} rows an expert"
    return Tuning(kernel, tiles, problem, (conditions[1:], details))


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
    may_tune = load != "few" and _may_tune()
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
    tile = plan.tiles[0] if plan.tuning is None else plan.tuning.winner
    if tile is None:
        tile = plan.tuning.advance(functools.partial(_launches, plan, bind), _start)  # type: ignore[union-attr]
    if isinstance(bound := bind(tile), list):
        for launch in bound:
            _start(launch)
    else:
        run(plan.kernel, bound[0], *bound[1], **plan.constants, **plan.options[tile])


def _launches(plan: Plan, bind: Bind, tile: Tile) -> list[Launch]:
    if not isinstance(bound := bind(tile), list):
        bound = [Launch(plan.kernel, *bound, {**plan.constants, **plan.options[tile]})]
    return bound


def _start(launch: Launch) -> None:
    run(launch.kernel, launch.programs, *launch.args, **launch.options)


def _may_tune() -> bool:
    setting = os.environ.get("MOE_TORCH_TUNE", "1")
    if setting not in ("0", "1"):
        raise ValueError(f"MOE_TORCH_TUNE={setting!r} is not one of '0', '1'")
    # Timings vary, and another tile can round another way.
    return setting == "1" and not INTERPRETED and not torch.are_deterministic_algorithms_enabled()
