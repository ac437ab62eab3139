"""Which backend runs."""

import functools
import importlib.util
from typing import Any

import torch

from moe_core import checks
from moe_torch.ops import torch_backend
from moe_torch.ops.backend import BACKENDS, Backend

# The router's kernels hold a token's logits in registers.
MOST_FUSED_EXPERTS = 2048


@functools.cache
def select_backend(name: str, device: torch.device, dtype: torch.dtype) -> Backend:
    """Return the backend for this device and dtype, or say why the named one cannot run."""
    checks.check_option("backend", name, BACKENDS)
    if runs_triton(name, device, dtype):
        from moe_torch.ops import triton_backend

        return triton_backend
    if name == "triton":
        reason = _obstacle(device, dtype)
        raise ValueError(
            f"backend='triton' cannot run here: {reason}; use backend='auto' or 'torch'"
        )
    return torch_backend


def wants_triton(name: str, device: torch.device) -> bool:
    """Whether to try Triton. Unlike ``runs_triton``, the compiler can trace this."""
    return name == "triton" or (name == "auto" and device.type == "cuda")


@functools.cache
def runs_triton(name: str, device: torch.device, dtype: torch.dtype) -> bool:
    return wants_triton(name, device) and _obstacle(device, dtype) is None


@functools.cache
def router_kernels(name: str, device: torch.device, dtype: torch.dtype) -> Any:
    """The module that launches the router's kernels, or None where they do not run."""
    if not runs_triton(name, device, dtype):
        return None
    from moe_torch.ops.triton_backend import router

    return router


def _obstacle(device: torch.device, dtype: torch.dtype) -> str | None:
    if importlib.util.find_spec("triton") is None:
        return "Triton is not installed"
    from moe_torch.ops import triton_backend

    return triton_backend.obstacle(device, dtype)
