"""Timing a plan's tiles at its first launch, and keeping the winner in Triton's cache on disk.

Compiling the candidates takes seconds, and timing them milliseconds. A process that is alone waits
for both. A rank never waits for the compiler, as the others would wait for it in their next
collective: it runs the default tile until threads have compiled the rest.
"""

import dataclasses
import functools
import hashlib
import logging
import math
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
import triton
from torch import Tensor
from triton.runtime.cache import get_cache_manager
from triton.runtime.errors import OutOfResources
from triton.tools.tensor_descriptor import TensorDescriptor

from moe_torch.ops.tensors import is_capturing
from moe_torch.ops.triton_backend.settings import COMPILER_OPTIONS, Tile

_LOG = logging.getLogger("moe_torch.tuning")
_FILE = "moe-torch-tile.txt"
_WARM_UP_MS, _TIMED_MS = 3, 15


class Launch(NamedTuple):
    kernel: Any
    programs: int
    args: Sequence[Any]
    options: Mapping[str, Any]


class Tuning:
    """The search for one plan's best tile.

    Attributes:
        winner: It is None until the search has ended.
    """

    def __init__(self, kernel: Any, tiles: Sequence[Tile], problem: str, details: object) -> None:
        """``problem`` names the product to a user, and ``details`` is all else that decides."""
        self.winner: Tile | None = None
        self._kernel, self._tiles, self._details = kernel, tiles, details
        self._name = f"{kernel.__name__} for {problem}"
        self._compiling: list[Future[None]] | None = None

    def advance(
        self, launches: Callable[[Tile], Sequence[Launch]], start: Callable[[Launch], None]
    ) -> Tile:
        """Go on with the search as far as is possible now, and return the tile to run."""
        default = self._tiles[0]
        like = launches(default)[0].args[0]
        if is_capturing(like.device):
            return default
        if self._compiling is None:
            if (stored := self._stored(like)) is not None:
                self.winner = stored
                return stored
            _LOG.warning(
                "moe-torch: tuning %s, once for this machine, over %d tiles%s. MOE_TORCH_TUNE=0 "
                "turns this off.",
                *(self._name, len(self._tiles), " in the background" * _has_peers()),
            )
            self._compiling = _compile(each for tile in self._tiles for each in launches(tile))
        if wait(self._compiling, 0 if _has_peers() else None).not_done:
            return default
        # The timer must not wait for the host, so the arguments are built beforehand.
        times = {tile: _milliseconds(launches(tile), start) for tile in self._tiles}
        self.winner = winner = min(times, key=times.__getitem__)
        _LOG.info("moe-torch: %s takes %s, of %s", self._name, winner, _listed(times))
        self._cache(like).put(str(self._tiles.index(winner)), _FILE, binary=False)
        return winner

    def _stored(self, like: Tensor) -> Tile | None:
        path = self._cache(like).get_file(_FILE)
        numbered = {str(number): tile for number, tile in enumerate(self._tiles)}
        return None if path is None else numbered.get(Path(path).read_text(encoding="utf-8"))

    def _cache(self, like: Tensor) -> Any:
        gpu = torch.cuda.get_device_name(like.device) if like.is_cuda else ""
        facts = (
            self._name,
            self._details,
            self._tiles,
            self._kernel.cache_key,
            gpu,
            triton.__version__,
        )
        return get_cache_manager(hashlib.sha256(repr(facts).encode()).hexdigest())


def _compile(launches: Iterable[Launch]) -> list["Future[None]"]:
    """Start to compile these, with no hold on their tensors. A failure shows at the launch."""

    def compile_one(launch: Launch, device: int) -> None:
        with torch.cuda.device(device):
            launch.kernel.warmup(*launch.args, grid=(1,), **launch.options, **COMPILER_OPTIONS)

    futures, threads = [], ThreadPoolExecutor(min(os.cpu_count() or 1, 4 if _has_peers() else 8))
    # A tile that launches one kernel for each group of experts has the same variant in each.
    variants = {(e.kernel, str(e.options), *map(type, e.args)): e for e in launches}
    for launch in variants.values():
        device = launch.args[0].get_device()
        # Threads that made a kernel's table of variants at once would each lose the others'.
        with torch.cuda.device(device):
            launch.kernel.device_caches[triton.runtime.driver.active.get_current_device()]
        empty = launch._replace(args=[_without_memory(argument) for argument in launch.args])
        futures.append(threads.submit(compile_one, empty, device))
    threads.shutdown(wait=False)
    return futures


def _without_memory(argument: Any) -> Any:
    if isinstance(argument, TensorDescriptor):
        return dataclasses.replace(argument, base=_without_memory(argument.base))
    return torch.empty_like(argument, device="meta") if isinstance(argument, Tensor) else argument


def _milliseconds(launches: Sequence[Launch], start: Callable[[Launch], None]) -> float:
    def run() -> None:
        for launch in launches:
            start(launch)

    timer = functools.partial(triton.runtime.driver.active.get_benchmarker(), return_mode="median")
    try:
        with torch.cuda.device_of(launches[0].args[0]):
            return float(timer(run, warmup=_WARM_UP_MS, rep=_TIMED_MS))
    except OutOfResources:  # A checkpoint's small blocks can leave a deep tile no room for scales.
        return math.inf


def _listed(times: Mapping[Tile, float]) -> str:
    return "; ".join(f"{tile}: {1e3 * milliseconds:.0f} µs" for tile, milliseconds in times.items())


def _has_peers() -> bool:
    return dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1
