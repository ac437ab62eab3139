"""The layer under test: building it, feeding it, and comparing what it gives."""

import random
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from moe_core.testing.trial import Trial, Violation, show
from moe_torch.layers.common.peft_wrappers import router_weight
from moe_torch.training.gates import find_gates

TOKENS = (2, 3)


class Batch(NamedTuple):
    """One forward's arguments. ``seed`` starts the generators for it."""

    seed: int
    mask: Tensor | None
    tensors: dict[str, Tensor]  # With ``x`` first.
    others: dict[str, Any]

    def leaves(self, requires_grad: bool) -> list[Tensor]:
        return [
            tensor.clone().requires_grad_(requires_grad and tensor.is_floating_point())
            for tensor in self.tensors.values()
        ]

    def run(self, layer: nn.Module, times: int, x: Tensor, *tensors: Tensor) -> Tensor:
        inputs = dict(zip(list(self.tensors)[1:], tensors, strict=True)) | self.others
        for _ in range(times):
            y = layer(x, self.mask, **inputs)
            x = (y[0] if isinstance(y, tuple) else y).tanh()
        return x

    def loss(self, y: Tensor) -> Tensor:
        return (y * draw(self.seed + 1, *y.shape)).sum()


@dataclass
class Subject:
    make_layer: Callable[[], nn.Module]
    make_inputs: Callable[[Tensor], Mapping[str, Any]] | None
    trial: Trial
    padding: tuple[float, ...] = (1.0,)  # What a padding token can hold.

    def build(self, seed: int = 0) -> nn.Module:
        seed_all(seed)
        layer = self.make_layer()
        if not isinstance(layer, nn.Module):
            raise TypeError(f"make_layer must return a torch.nn.Module, got {type(layer).__name__}")
        if any(not parameter.is_cpu for parameter in layer.parameters()):
            raise ValueError("make_layer must return a layer on the CPU")
        return layer.double().train()

    def batch(
        self,
        layer: nn.Module,
        seed: int,
        padding: float | None = None,
        tokens: tuple[int, int] = TOKENS,
    ) -> Batch:
        gate, _ = next(iter(find_gates(layer).values()))
        x, mask = draw(seed, *tokens, router_weight(gate).shape[1]), None
        seed_all(seed)
        inputs = {} if self.make_inputs is None else self.make_inputs(x.clone())
        if not isinstance(inputs, Mapping):
            raise TypeError(f"make_inputs must return a dict, got {type(inputs).__name__}")
        if padding is not None:
            mask = torch.ones(tokens, dtype=torch.bool)
            x[-1, -1], mask[-1, -1] = padding, False
        tensors = {"x": x} | {name: v for name, v in inputs.items() if isinstance(v, Tensor)}
        tensors = {
            n: t.detach().double() if t.is_floating_point() else t for n, t in tensors.items()
        }
        return Batch(seed, mask, tensors, {n: v for n, v in inputs.items() if n not in tensors})

    def compare(self, invariant: str, what: str, got: Tensor, expected: Tensor) -> None:
        """Integers exactly, and floats to the tolerance."""
        if invariant not in self.trial.active:
            return
        if got.shape != expected.shape:
            raise Violation(invariant, f"{what} has shape {got.shape}; expected {expected.shape}")
        got, expected = got.detach().flatten(), expected.detach().flatten()
        same = got == expected
        if got.is_floating_point():
            finite = expected.double().nan_to_num(0, 0, 0)
            same |= self.trial.close(got, finite, torch.float64, 0.01) & expected.isfinite()
        if not same.all():
            wrong = f"got {show(got[~same][:4])}; expected {show(expected[~same][:4])}"
            raise Violation(invariant, f"{what} differs: {wrong}")

    def compare_gradients(self, invariant: str, name: str, *pair: Tensor) -> None:
        got, expected = (torch.zeros_like(t) if t.grad is None else t.grad for t in pair)
        self.compare(invariant, f"the gradient of {name}", got, expected)


def draw(seed: int, *shape: int) -> Tensor:
    return torch.randn(shape, dtype=torch.float64, generator=torch.Generator().manual_seed(seed))


def seed_all(seed: int) -> None:
    torch.default_generator.manual_seed(seed)
    random.seed(seed)
    np.random.seed(seed)
