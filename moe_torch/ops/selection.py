"""Which backend runs."""

import importlib.util

import torch
from torch import Tensor

from moe_core import checks
from moe_torch.ops import torch_backend
from moe_torch.ops.backend import BACKENDS, Backend

# The router's kernels hold a token's logits in registers.
MOST_FUSED_EXPERTS = 2048


def select_backend(name: str, x: Tensor) -> Backend:
    """Return the backend for this device and dtype, or say why the named one cannot run."""
    checks.check_option("backend", name, BACKENDS)
    if runs_triton(name, x.device, x.dtype):
        from moe_torch.ops import triton_backend

        return triton_backend
    if name == "triton":
        reason = _obstacle(x.device, x.dtype)
        raise ValueError(
            f"backend='triton' cannot run here: {reason}; use backend='auto' or 'torch'"
        )
    return torch_backend


def wants_triton(name: str, device: torch.device) -> bool:
    """Whether to try it. Unlike ``runs_triton``, the compiler can trace this."""
    return name == "triton" or (name == "auto" and device.type == "cuda")


def runs_triton(name: str, device: torch.device, dtype: torch.dtype) -> bool:
    return wants_triton(name, device) and _obstacle(device, dtype) is None


def _obstacle(device: torch.device, dtype: torch.dtype) -> str | None:
    if importlib.util.find_spec("triton") is None:
        return "Triton is not installed"
    from moe_torch.ops import triton_backend

    return triton_backend.obstacle(device, dtype)
