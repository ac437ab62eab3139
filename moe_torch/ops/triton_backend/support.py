"""Where the kernels can run."""

import functools
import subprocess
import warnings

import torch
import triton

from moe_torch.ops.triton_backend import launch
from moe_torch.ops.triton_backend.products import grouped_product


def obstacle(device: torch.device, dtype: torch.dtype) -> str | None:
    """Why the kernels cannot run on this device and dtype, or None if they can."""
    if dtype not in (torch.float32, torch.bfloat16, torch.float16):
        return f"its kernels take float32, bfloat16 and float16, not {dtype}"
    if launch.INTERPRETED and device.type in ("cpu", "cuda"):
        if dtype == torch.bfloat16 and not _interprets_bfloat16():
            return "Triton's interpreter (TRITON_INTERPRET=1) gives wrong results in bfloat16"
        return None
    if device.type != "cuda":
        return f"its kernels need a GPU (or TRITON_INTERPRET=1), and the tensors are on {device}"
    arch = launch.machine(device).arch
    if isinstance(arch, int) and arch < 80:
        return f"its kernels need compute capability 8.0, and {device} has {arch / 10}"
    if isinstance(arch, str) and arch not in ("gfx90a", "gfx942", "gfx950"):
        return f"of AMD's GPUs its kernels take gfx90a, gfx942 and gfx950, and {device} is {arch}"
    return _driver_fault()


@functools.cache
def _driver_fault() -> str | None:
    """Triton builds its link to the GPU's driver with the machine's C compiler."""
    try:
        triton.runtime.driver.active.get_current_target()
    except (RuntimeError, OSError, AssertionError, subprocess.CalledProcessError) as error:
        fault = f"Triton, which needs a C compiler and Python's headers, did not start ({error})"
        warnings.warn(f"{fault}, so backend='auto' takes the slower torch backend", stacklevel=1)
        return fault
    return None


@functools.cache
def _interprets_bfloat16() -> bool:
    three = torch.full((1, 1), 3.0, dtype=torch.bfloat16, device="cpu")
    counts = torch.ones(1, dtype=torch.int64, device="cpu")
    return grouped_product(three, three[None], counts, None).item() == 9
