"""All that lies between an expert's two products, as one loop forward and one backward."""

import functools

import torch
from torch import Tensor

from moe_torch.internals import Loop
from moe_torch.ops.activations import Nonlinearity
from moe_torch.ops.torch_backend import nonlinearity
from moe_torch.ops.torch_backend.loops import compiling


@functools.cache
def forward_loop(step: Nonlinearity, width: int, dtype: torch.dtype) -> Loop | None:
    """``loop(h, scales, out)`` writes ``scales * act(h)``."""

    def function(h: Tensor, scales: Tensor, out: Tensor) -> tuple[()]:
        out.copy_(_activated(h.float(), step, out) * scales)
        return ()

    def examples(generator: torch.Generator) -> list[Tensor]:
        h, scales, out = _random(generator, width * (1 + step.gated), 1, width)
        return [h.to(dtype), scales, out.to(dtype)]

    return compiling.compiled(f"{step.name} of width {width}", function, examples, 3)


@functools.cache
def backward_loop(step: Nonlinearity, width: int, dtype: torch.dtype) -> Loop | None:
    """``loop(h, scales, g, scaled_a, *dh.split(width, 1))`` writes those after ``g``.

    It returns each row's product of ``g`` and ``act(h)``.
    """

    def function(
        h: Tensor, scales: Tensor, g: Tensor, scaled_a: Tensor, *dh: Tensor
    ) -> tuple[Tensor]:
        h, g = h.float(), g.float()
        a, wide = _activated(h, step, g), [torch.empty_like(g) for _ in dh]
        if step.gated:
            gate, up = h.chunk(2, 1)
            nonlinearity.gated_backward(gate, up, g * scales, step, *wide)
        else:
            nonlinearity.backward(h, g * scales, step, *wide)
        for out, result in zip((scaled_a, *dh), (a * scales, *wide), strict=True):
            out.copy_(result)
        return ((g * a).sum(1),)

    def examples(generator: torch.Generator) -> list[Tensor]:
        columns = width * (1 + step.gated)
        scales, *others = _random(generator, 1, columns, width, width, columns)
        h, g, scaled_a, dh = (tensor.to(dtype) for tensor in others)
        # Each half has a storage of its own here, or the trace would join them by masks.
        halves = (dh.clone()[:, :width] for _ in range(1 + step.gated))
        return [h, scales, g, scaled_a, *halves]

    purpose = f"the derivative of {step.name} of width {width}"
    return compiling.compiled(purpose, function, examples, 5 + step.gated)


def _activated(h: Tensor, step: Nonlinearity, like: Tensor) -> Tensor:
    return nonlinearity.forward(h, step, torch.empty_like(like, dtype=torch.float32))


def _random(generator: torch.Generator, *widths: int) -> list[Tensor]:
    options = {"generator": generator, "dtype": torch.float32, "device": "cpu"}
    return [torch.randn(3, width, **options) for width in widths]  # type: ignore[call-overload]
