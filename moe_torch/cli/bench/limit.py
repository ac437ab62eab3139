"""The limit of a step's speed: the machine's best rate on one large product."""

from collections.abc import Callable
from functools import partial

import torch

from moe_torch import internals
from moe_torch.ops.torch_backend import blas

_LARGEST_SIDE = {"cpu": 2048, "cuda": 8192}


def products(
    most_flops: int, device: torch.device, dtype: torch.dtype
) -> tuple[int, dict[str, Callable[[], object]]]:
    """The FLOPs of a square product, no larger than a step, and each library's call of it."""
    side = min(_LARGEST_SIDE[device.type], max(int((most_flops / 2) ** (1 / 3)), 1))
    left, right = torch.randn(2, side, side, device=device, dtype=dtype)
    calls: dict[str, Callable[[], object]] = {}
    # On a CPU, fp32 can be the faster even for a 16-bit type.
    for own in {blas.product_dtype(left), torch.float32 if left.is_cpu else dtype}:
        calls[str(own)] = partial(torch.mm, left.to(own), right.to(own).T)
    if left.is_cpu and torch.backends.mkldnn.is_available():
        calls["oneDNN"] = partial(internals.onednn_linear, left.float(), right.float())
    for call in calls.values():
        call()  # oneDNN compiles.
    return 2 * side**3, calls
