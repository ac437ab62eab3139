"""Each token's weighted sum of 16-bit rows, without a copy of them in fp32."""

import functools

import torch
from torch import Tensor

from moe_torch.internals import Loop
from moe_torch.ops.torch_backend.loops import compiling

# Inductor takes long over each indexed load.
_MOST_TERMS = 16


@functools.cache
def combining_loop(k: int, width: int, dtype: torch.dtype) -> Loop | None:
    """``loop(out[R, width], rows[T, k], weights[T, k])``. An empty slot's row is -1."""
    if k > _MOST_TERMS:
        return None

    def function(out: Tensor, rows: Tensor, weights: Tensor) -> tuple[Tensor]:
        # Written out, the sum is vectorised along the width and not along k.
        terms = [
            torch.where(row[:, None] >= 0, out[row.clamp(min=0)].float() * weight[:, None], 0)
            for row, weight in zip(rows.unbind(1), weights.unbind(1), strict=True)
        ]
        return (functools.reduce(torch.add, terms).to(dtype),)

    def examples(generator: torch.Generator) -> list[Tensor]:
        out = torch.randn(5, width, generator=generator, dtype=dtype, device="cpu")
        rows = torch.randint(-1, 5, (3, k), generator=generator, device="cpu")
        return [out, rows, torch.rand(3, k, generator=generator, dtype=torch.float32, device="cpu")]

    return compiling.compiled(f"summing {k} rows of width {width}", function, examples, 3)
