"""Checks, casts and contexts that the operations apply to their tensors."""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from moe_core import checks
from moe_torch import internals

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

DTYPES = (torch.float64, torch.float32, torch.bfloat16, torch.float16)


def compute_dtype(x: Tensor, dtype: torch.dtype | None = None) -> torch.dtype:
    """The dtype in which a matrix product would take ``x``, or a ``dtype`` on its device."""
    device, dtype = x.device.type, dtype or x.dtype
    if dtype != torch.float64 and device != "meta" and torch.is_autocast_enabled(device):
        return torch.get_autocast_dtype(device)
    return dtype


def check_operands(name: str, x: Tensor, **parameters: Tensor | None) -> None:
    """Require parameters on the device of ``x`` and, after autocast, in its dtype."""
    checks.check_floating(name, x)
    checks.check_option(f"{name}.dtype", x.dtype, DTYPES)
    for label, parameter in parameters.items():
        if parameter is None:
            continue
        checks.check_floating(label, parameter)
        checks.check_device(label, parameter, name, x)
        check_dtype(name, x, label, parameter)


def check_dtype(name: str, x: Tensor, label: str, parameter: Tensor) -> None:
    # The parameter may be offloaded, so it is the autocast of the device of x that counts.
    if parameter.dtype != x.dtype and compute_dtype(x, parameter.dtype) != compute_dtype(x):
        raise TypeError(
            f"{name} has dtype {x.dtype} but {label} has {parameter.dtype}; "
            "cast one of them, or use torch.autocast"
        )


def check_stack(name: str, weight: Tensor, layout: str) -> None:
    """Require one non-empty matrix for each of at least one expert."""
    checks.check_tensor(name, weight)
    if weight.dim() != 3 or weight.numel() == 0:
        raise ValueError(f"{name} has shape {tuple(weight.shape)}; expected {layout}, none 0")


def checkpointed(function: Callable[..., Tensor], *args: Any) -> Tensor:
    """``function(*args)``, which saves only ``args`` and runs again in backward."""
    if not torch.is_grad_enabled() or internals.in_forward_mode():
        return function(*args)
    result: Tensor = checkpoint(function, *args, use_reentrant=False)
    return result


def no_autocast(x: Tensor) -> torch.autocast:
    """Switch autocast off on the device of ``x``."""
    return torch.autocast("cpu" if x.is_meta else x.device.type, enabled=False)


def without_autocast(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Switch autocast off for a function whose first argument is a tensor, or starts with one."""

    @functools.wraps(function)
    def run(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        first: Any = args[0]
        with no_autocast(first[0] if isinstance(first, tuple) else first):
            return function(*args, **kwargs)

    return run


def rows_needed(indices: Tensor, max_rows: int | None, num_experts: int) -> int:
    """The tightest bound on the filled slots that costs no wait for a device.

    Indices that are read for it are checked too. Elsewhere the sort takes a wild one for empty.
    """
    rows: int = indices.numel()
    if max_rows is not None:
        checks.check_int("max_rows", max_rows, 0)
        rows = min(rows, max_rows)
    if not (indices.is_cpu and checks.is_readable(indices) and indices.numel()):
        return rows
    low, high = map(int, indices.aminmax())
    if low < -1 or high >= num_experts:
        checks.checked_indices(indices, num_experts, "routing.indices")
    filled = indices.numel() if low >= 0 else int(torch.count_nonzero(indices + 1))
    if filled > rows:
        raise ValueError(f"{filled} slots are filled, but max_rows leaves only {rows} rows")
    return filled


def power_of_two(n: int) -> int:
    """The least power of two that is at least ``n``. Triton's own is slow to call."""
    return 1 << max(n - 1, 0).bit_length()


def is_capturing(device: torch.device) -> bool:
    """Whether a CUDA graph is recording this device's work."""
    if device.type != "cuda":
        return False
    with torch.cuda.device(device):
        return torch.cuda.is_current_stream_capturing()
