"""``Projection``: the one form in which experts' weights reach a product."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from moe_torch.formats.packed import Packed
from moe_torch.formats.rounded import Rounded

DENSE = "dense"
Stack = Tensor | Packed | Rounded


class Projection(NamedTuple):
    """For expert ``e``: ``data[e] @ x + bias[e] + lora_scale * lora_b[e] @ (lora_a[e] @ x)``.

    Tensors have any strides. ``Rounded`` data holds the adapter's update itself, and the factors
    here then serve only their own gradients, which pass straight through the rounding.
    """

    data: Stack  # [E, out, in]
    bias: Tensor | None = None  # [E, out]
    lora_a: Tensor | None = None  # [E, rank, in]
    lora_b: Tensor | None = None  # [E, out, rank]
    lora_scale: float = 1.0

    def with_lora(self, a: Tensor, b: Tensor, scale: float) -> "Projection":
        """With one more adapter. Several act as one, whose rank is the sum of theirs."""
        if self.lora_a is not None and self.lora_b is not None:
            a = torch.cat([self.lora_a, a], 1)
            b, scale = torch.cat([self.lora_b * self.lora_scale, b * scale], 2), 1.0
        return Projection(self.data, self.bias, a, b, scale)

    def without_lora(self) -> "Projection":
        data = self.data
        return Projection(
            data._replace(a=None, b=None) if type(data) is Rounded else data, self.bias
        )

    def rounded(self, format: str) -> "Projection":
        """With the sum of a dense weight and its update rounded to a format."""
        weight: Any = self.data
        data = Rounded(weight, self.lora_a, self.lora_b, self.lora_scale, format)
        return Projection(data, self.bias, self.lora_a, self.lora_b, self.lora_scale)

    def transposed(self) -> "Projection":
        """The map from the output's gradient to the input's."""
        if self.lora_a is None or self.lora_b is None:
            return Projection(self.data.mT)
        return Projection(self.data.mT, None, self.lora_b.mT, self.lora_a.mT, self.lora_scale)

    def to(self, dtype: torch.dtype, offloaded: bool) -> "Projection":
        """Packed, rounded and ``offloaded`` weights stay as they are, for the backend to cast."""
        data, bias, a, b = (
            t.to(dtype) if isinstance(t, Tensor) and not (offloaded and t is self.data) else t
            for t in self[:4]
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
        return self.bias is not None or self.needs_input


def flatten(up: Projection, down: Projection) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
    """Two projections as an operator takes them: six tensors or None each, and then their forms.

    The tensors are the fields of ``ProjectionGradients`` and the two scales. A form is the format
    and the adapter's scale. A format without scales is one to round to.
    """
    tensors: tuple[Any, ...] = ()
    forms: tuple[Any, ...] = ()
    for data, bias, a, b, lora_scale in (up, down):
        scales: Sequence[Any] = (None, None)
        if type(data) is Rounded:
            values, a, b, _, format, _ = data
        elif type(data) is Packed:
            values, *scales, format, _ = data
        else:
            values, format = data, DENSE  # type: ignore[assignment]
        tensors, forms = (*tensors, values, bias, a, b, *scales), (*forms, format, lora_scale)
    return tensors, forms


def unflatten(tensors: Sequence[Any], forms: Sequence[Any]) -> tuple[Projection, Projection]:
    """The reverse of ``flatten``."""
    pair = []
    for side in (0, 1):
        data, bias, a, b, scale, global_scale = tensors[6 * side : 6 * side + 6]
        format, lora_scale = forms[2 * side : 2 * side + 2]
        if scale is not None:
            data = Packed(data, scale, global_scale, format)
        elif format != DENSE:
            data = Rounded(data, a, b, lora_scale, format)
        pair.append(Projection(data, bias, a, b, lora_scale))
    return pair[0], pair[1]


def take_apart(data: Tensor | Packed) -> tuple[Tensor, Tensor | None, Tensor | None, str]:
    """The data, the two scales and the format, which an operator can take."""
    return data[:4] if isinstance(data, Packed) else (data, None, None, DENSE)


def put_together(
    data: Tensor, scale: Tensor | None, global_scale: Tensor | None, format: str
) -> Tensor | Packed:
    return data if scale is None else Packed(data, scale, global_scale, format)
