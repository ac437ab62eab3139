"""Keeping what needs the host out of CUDA graphs, which would replay only its work on the GPU.

``generate`` with a static cache asks the compiler for such graphs by itself. The compiler leaves an
operator out of them by a tag, so each that only sometimes needs the host is defined twice.
"""

from typing import Any

import torch
from torch import Tensor
from torch.utils.flop_counter import register_flop_formula

from moe_torch.ops.selection import runs_triton

UNSAFE = (torch.Tag.cudagraph_unsafe,)


def define(
    name: str, run: Any, fake: Any, flops: Any, schema: str | None = None
) -> dict[bool, Any]:
    """An operator's two variants, by whether they need the host."""
    found = {}
    for with_host, own in ((False, name), (True, f"{name}_with_host")):
        found[with_host] = torch.library.custom_op(
            f"moe_torch::{own}", run, mutates_args=(), schema=schema, tags=UNSAFE * with_host
        )
        found[with_host].register_fake(fake)
        register_flop_formula(getattr(torch.ops.moe_torch, own), get_raw=True)(flops)
    return found


def needs_host(backend: str, x: Tensor) -> bool:
    """Whether the torch backend runs on a GPU, where it reads the experts' counts."""
    return x.is_cuda and not _runs_triton(backend, x.device, x.dtype)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _runs_triton(backend: str, device: torch.device, dtype: torch.dtype) -> bool:
    return runs_triton(backend, device, dtype)
