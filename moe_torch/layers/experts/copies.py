"""``ExpertCopies``: chosen experts that train at full rank, beside the frozen stack."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor, nn

from moe_torch.formats.packed import Packed
from moe_torch.formats.scratch import Scratch
from moe_torch.layers.experts.adapter import ExpertAdapter
from moe_torch.layers.experts.factors import SIDES
from moe_torch.layers.experts.mlp import MLPExperts
from moe_torch.layers.experts.weights import matrix_shape
from moe_torch.ops.projection import Projection


class ExpertCopies(ExpertAdapter):
    """Making one leaves its values undefined.

    The parameters are ``in_weight[C, 2I or I, H]`` and ``out_weight[C, H, I]``, however the experts
    store their own, and ``in_bias`` and ``out_bias`` if they have biases.
    """

    in_weight: nn.Parameter

    def __init__(self, experts: MLPExperts, numbers: Sequence[int]) -> None:
        like = experts.storage.dense_like(experts)
        super().__init__(numbers, like.device)
        for side, name in zip(SIDES, experts.storage.names, strict=True):
            weight = like.new_empty(len(numbers), *matrix_shape(experts, side))
            self.register_parameter(f"{side}_weight", nn.Parameter(weight))
            bias = nn.Parameter(like.new_empty(weight.shape[:2]))
            has_bias = getattr(experts, f"{name}_bias") is not None
            self.register_parameter(f"{side}_bias", bias if has_bias else None)
        self.train(experts.training)

    def copies(self, side: str) -> Projection:
        return Projection(getattr(self, f"{side}_weight"), getattr(self, f"{side}_bias"))

    @torch.no_grad()
    def fill(self, experts: MLPExperts) -> None:
        """Take the values that the frozen stack has for these experts."""
        for own, values in self._beside(experts):
            own.copy_(values)

    @torch.no_grad()
    def differs_from(self, experts: MLPExperts) -> bool:
        return not all(torch.equal(own, v.to(own)) for own, v in self._beside(experts))

    def _beside(self, experts: MLPExperts) -> Iterator[tuple[Tensor, Tensor]]:
        for side, name in zip(SIDES, experts.storage.names, strict=True):
            stack, own = experts.storage.weight(experts, name), getattr(self, f"{side}_weight")
            scratch = Scratch(getattr(experts, name).device)
            for out, expert in zip(own, self.numbers or (), strict=True):
                yield (
                    out,
                    stack.unpack(expert, own.dtype, scratch)
                    if isinstance(stack, Packed)
                    else stack[expert],
                )
            if (bias := getattr(self, f"{side}_bias")) is not None:
                yield bias, getattr(experts, f"{name}_bias")[self.indices]

    def extra_repr(self) -> str:
        return f"experts={len(self.in_weight)}"
