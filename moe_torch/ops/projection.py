"""``Projection``: the one form in which experts' weights reach a product."""

from typing import NamedTuple

import torch
from torch import Tensor


class Projection(NamedTuple):
    """For expert ``e``: ``data[e] @ x + bias[e] + lora_scale * lora_b[e] @ (lora_a[e] @ x)``.

    Tensors have any strides.
    """

    data: Tensor  # [E, out, in]
    bias: Tensor | None = None  # [E, out]
    lora_a: Tensor | None = None  # [E, rank, in]
    lora_b: Tensor | None = None  # [E, out, rank]
    lora_scale: float = 1.0

    @property
    def tensors(self) -> tuple[Tensor | None, ...]:
        return self.data, self.bias, self.lora_a, self.lora_b

    def with_lora(self, a: Tensor, b: Tensor, scale: float) -> "Projection":
        """With one more adapter. Several act as one, whose rank is the sum of theirs."""
        if self.lora_a is not None and self.lora_b is not None:
            a = torch.cat([self.lora_a, a], 1)
            b, scale = torch.cat([self.lora_b * self.lora_scale, b * scale], 2), 1.0
        return Projection(self.data, self.bias, a, b, scale)

    def transposed(self) -> "Projection":
        """The map from the output's gradient to the input's."""
        if self.lora_a is None or self.lora_b is None:
            return Projection(self.data.mT)
        return Projection(self.data.mT, None, self.lora_b.mT, self.lora_a.mT, self.lora_scale)

    def to(self, dtype: torch.dtype) -> "Projection":
        data, bias, a, b = (
            t if t is None or t.dtype == dtype else t.to(dtype) for t in self.tensors
        )
        return Projection(data, bias, a, b, self.lora_scale)  # type: ignore[arg-type]


class ProjectionGradients(NamedTuple):
    """Destinations, with any strides; None where not needed."""

    data: Tensor | None = None
    bias: Tensor | None = None
    lora_a: Tensor | None = None
    lora_b: Tensor | None = None

    @property
    def needs_input(self) -> bool:
        """Whether any of them depends on the projection's input."""
        return not (self.data is None and self.lora_a is None and self.lora_b is None)

    @property
    def is_wanted(self) -> bool:
        return self.needs_input or self.bias is not None
