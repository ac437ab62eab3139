"""``Rounded``: dense weights as merging and packing would leave them, for training through that.

References: Jacob et al., Quantization and Training of Neural Networks, 2018; Bondarenko et al.,
Low-Rank Quantization-Aware Training for LLMs, 2024.
"""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from moe_torch.formats import int4, int8, mxfp4, nvfp4, packed
from moe_torch.formats.packed import Packed
from moe_torch.formats.scratch import Scratch
from moe_torch.formats.updates import GPU_ELEMENTS, merged


class Rounding(Protocol):
    """A format's module with these members, which round as its ``pack`` does and build no bytes."""

    MULTIPLES: tuple[int, int]  # The second is the inputs that share a scale, or 1 for a whole row.

    def factors_for(self, sizes: Tensor) -> Tensor:
        """What multiplies each group, given its largest size, for ``[matrices, N, groups]``."""

    def nearest(self, scaled: Tensor, spare: Tensor) -> Tensor:
        """Round fp32 values that have been divided by their factors, in place."""


ROUNDINGS: dict[str, Rounding] = {"int8": int8, "int4": int4, "mxfp4": mxfp4, "nvfp4": nvfp4}


class Rounded(NamedTuple):
    """Stands for ``weight + scale * b @ a``, stored in the weight's dtype and then packed."""

    weight: Tensor  # [E, out, in]
    a: Tensor | None
    b: Tensor | None
    scale: float
    format: str
    transposed: bool = False

    @property
    def shape(self) -> torch.Size:
        return (self.weight.mT if self.transposed else self.weight).shape

    @property
    def mT(self) -> "Rounded":
        return Rounded(self.weight, self.a, self.b, self.scale, self.format, not self.transposed)

    def unpack(self, expert: int, dtype: torch.dtype, scratch: Scratch) -> Tensor:
        """One expert's matrix, in ``scratch``."""
        weight = self._rounded(slice(expert, expert + 1), scratch)[0]
        if self.format == "int4" and not self.transposed:
            # A product's last bits depend on the layout, so forward takes the one of unpacking.
            weight = scratch.get("spare", weight.dtype, *weight.T.shape).copy_(weight.T).T
        weight = packed.cast(weight, dtype, scratch)
        return weight.T if self.transposed else weight

    def dense(self, dtype: torch.dtype) -> Tensor:
        """All experts' matrices, fresh."""
        out = self.weight.new_empty(self.weight.shape, dtype=dtype)
        scratch = Scratch(out.device)
        step = 1 if out.is_cpu else max(GPU_ELEMENTS // out.shape[1:].numel(), 1)
        for start in range(0, len(out), step):
            experts = slice(start, start + step)
            out[experts] = self._rounded(experts, scratch)
        return out.mT if self.transposed else out

    def pack(self, experts: Sequence[int]) -> Packed:
        """A stack of only these experts."""
        scratch = Scratch(self.weight.device)
        weights = (self._merged(slice(expert, expert + 1), scratch)[0] for expert in experts)
        return packed.stack(
            (packed.pack(w, self.format) for w in weights), len(experts), self.format
        )

    def _merged(self, experts: slice, scratch: Scratch) -> Tensor:
        weight = self.weight[experts]
        if self.a is None or self.b is None:
            return weight
        out = scratch.get("weight", weight.dtype, *weight.shape)
        return merged(weight, self.a[experts], self.b[experts], self.scale, out, scratch)

    def _rounded(self, experts: slice, scratch: Scratch) -> Tensor:
        """In fp32, in which ``pack`` works."""
        rounding, source = ROUNDINGS[self.format], self._merged(experts, scratch)
        # If the sum is in fp32, this is its buffer, and the copy does nothing.
        weight = scratch.get("weight", torch.float32, *source.shape).copy_(source)
        size = rounding.MULTIPLES[1]
        groups = torch.unflatten(weight, 2, (1, -1) if size == 1 else (-1, size))
        spare = torch.abs(groups, out=scratch.get("spare", torch.float32, *groups.shape))
        # The bits of magnitudes have their order, with NaN last, and integers are reduced faster.
        sizes = spare.view(torch.int32).amax(3).view(torch.float32)
        factors = rounding.factors_for(sizes).float()[..., None]
        rounding.nearest(groups.div_(factors), spare).mul_(factors)
        return weight
