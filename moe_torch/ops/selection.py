"""Which backend runs."""

import importlib.util

from torch import Tensor

from moe_core import checks
from moe_torch.ops import torch_backend
from moe_torch.ops.backend import BACKENDS, Backend


def select_backend(name: str, x: Tensor) -> Backend:
    """Return the backend for this device and dtype, or say why the named one cannot run."""
    checks.check_option("backend", name, BACKENDS)
    if name == "torch" or (name == "auto" and not x.is_cuda):
        return torch_backend
    obstacle: str | None = "Triton is not installed"
    if importlib.util.find_spec("triton") is not None:
        from moe_torch.ops import triton_backend

        obstacle = triton_backend.obstacle(x.device, x.dtype)
        if obstacle is None:
            return triton_backend
    if name == "auto":
        return torch_backend
    raise ValueError(f"backend='triton' cannot run here: {obstacle}; use backend='auto' or 'torch'")
