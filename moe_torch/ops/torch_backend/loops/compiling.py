"""When loops are used, and compiling one at its first use."""

import logging
import math
import os
import shutil
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor

from moe_torch import internals
from moe_torch.internals import Loop
from moe_torch.ops.projection import Stack

_LOG = logging.getLogger("moe_torch.loops")
# A layer with fewer weights in its first projection would not win the compiler's time back.
LEAST_WEIGHTS = 1 << 23
_OFF = "MOE_TORCH_LOOPS=0 turns this off."


def suits_loops(like: Tensor, up: Stack) -> bool:
    """The layer's sizes decide, so that a resumed run takes the way that the first one took."""
    if math.prod(up.shape) < LEAST_WEIGHTS or not like.is_cpu or like.dtype == torch.float64:
        return False
    setting = os.environ.get("MOE_TORCH_LOOPS", "1")
    if setting not in ("0", "1"):
        raise ValueError(f"MOE_TORCH_LOOPS={setting!r} is not one of '0', '1'")
    return setting == "1"


def lanes() -> int:
    """The 32-bit numbers that a loop takes at once."""
    return 16 if torch.backends.cpu.get_cpu_capability() == "AVX512" else 8


def compiled(
    purpose: str,
    function: Loop,
    examples: Callable[[torch.Generator], Sequence[Tensor]],
    varying: int,
) -> Loop | None:
    """``function`` as a loop, or None with a warning. ``compile_loop`` explains ``varying``."""
    compiler = os.environ.get("CXX", {"darwin": "clang++", "win32": "cl"}.get(sys.platform, "g++"))
    if shutil.which(compiler) is None:
        _LOG.warning(
            "moe-torch: with %s installed, %s would be faster. %s", compiler, purpose, _OFF
        )
        return None
    _LOG.warning(
        "moe-torch: preparing a loop for %s, which takes up to a minute the first time and is "
        "then read from disk. %s",
        *(purpose, _OFF),
    )
    try:
        # A new thread is outside the caller's modes, hooks and backward pass.
        with ThreadPoolExecutor(1) as thread:
            return thread.submit(_checked, function, examples, varying).result()
    except Exception as error:
        _LOG.warning("moe-torch: %s runs without its loop, and slower: %r", purpose, error)
        return None


@torch.no_grad()
def _checked(
    function: Loop, examples: Callable[[torch.Generator], Sequence[Tensor]], varying: int
) -> Loop:
    """Inductor has miscompiled loops before, so each must first repeat what its Python gives."""
    given, twins = (examples(torch.Generator().manual_seed(0)) for _ in range(2))
    loop = internals.compile_loop(function, given, varying)
    pairs = zip((*loop(*given), *given), (*function(*twins), *twins), strict=True)
    for got, wanted in pairs:
        if got.is_floating_point() and not torch.equal(*(_bytes(t) for t in (got, wanted))):
            bound = max(torch.finfo(got.dtype).eps, 1e-5) * wanted.float().norm()
            if not (got.float() - wanted.float()).norm() <= bound:
                raise RuntimeError("Inductor's code gave a wrong result")
    return loop


def _bytes(tensor: Tensor) -> Tensor:
    return tensor.contiguous().view(torch.uint8)
