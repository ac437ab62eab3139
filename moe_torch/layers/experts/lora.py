"""Low-rank adapters on the experts."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from moe_core import checks
from moe_torch.layers.common.init import checked_factory, initialize
from moe_torch.layers.experts.adapter import ExpertAdapter, train_only_adapters
from moe_torch.layers.experts.factors import SIDES, Factors
from moe_torch.layers.experts.mlp import MLPExperts, find_experts
from moe_torch.layers.experts.weights import matrix_shape


class Size(NamedTuple):
    rank: int
    alpha: float


class LowRankAdapter(ExpertAdapter):
    """Adds ``alpha / rank * B[e] @ A[e]`` to the projections, without forming that product.

    The parameters are ``in_a[E, r, H]``, ``in_b[E, 2I or I, r]``, ``out_a[E, r, I]`` and
    ``out_b[E, H, r]``, however the experts store their own. A side with no size has None.
    With ``numbers`` they have rows only for those experts.
    """

    def __init__(
        self,
        experts: MLPExperts,
        sizes: Mapping[str, Size],
        dtype: torch.dtype | None = None,
        numbers: Sequence[int] | None = None,
    ) -> None:
        weight = experts.storage.dense_like(experts)
        super().__init__(numbers, weight.device)
        self.sizes, self.num_experts = dict(sizes), experts.num_experts
        count = experts.num_experts if numbers is None else len(numbers)
        factory = checked_factory(weight.device, dtype or checks.wide_dtype(weight.dtype))
        for side in SIDES:
            outputs, inputs = matrix_shape(experts, side)
            rank = sizes[side].rank if side in sizes else 0
            for factor, shape in (("a", (rank, inputs)), ("b", (outputs, rank))):
                values = torch.empty(count, *shape, **factory)
                self.register_parameter(f"{side}_{factor}", nn.Parameter(values) if rank else None)
        self.train(experts.training)

    def reset_parameters(self) -> None:
        """Draw A with the variance that PEFT gives it, and clear B."""
        pairs = [self.pair(side) for side in self.sizes]
        drawn = [(a, 1 / math.sqrt(3 * a.shape[-1])) for a, _ in pairs]
        initialize(drawn + [(b, 0.0) for _, b in pairs], stacked=True)

    def pair(self, side: str) -> tuple[Tensor, Tensor]:
        return getattr(self, f"{side}_a"), getattr(self, f"{side}_b")

    def forward(self) -> list[Factors]:
        found = [
            Factors(side, *self.pair(side), s.alpha / s.rank) for side, s in self.sizes.items()
        ]
        if (indices := self.indices) is None:
            return found

        def padded(_: str, rows: Tensor) -> Tensor:
            return rows.new_zeros(self.num_experts, *rows.shape[1:]).index_copy(0, indices, rows)

        return [factors.cut(padded) for factors in found]

    def extra_repr(self) -> str:
        parts = [f"{side}: rank={r}, alpha={a}" for side, (r, a) in self.sizes.items()]
        return ", ".join(parts + ([] if self.indices is None else [f"experts={len(self.indices)}"]))


def add_adapters(model: nn.Module, size: Size, dtype: torch.dtype | None) -> None:
    """``add_lora``, for a size that has been checked."""
    sizes, (rank, alpha) = dict.fromkeys(SIDES, size), size
    found = find_experts(model)
    for name, experts in found.items():
        if experts.adapter is None:
            if experts.storage.sharding is None:
                experts.storage.check_whole(experts, name, "call add_lora before FSDP")
        elif (
            getattr(experts.adapter, "sizes", None) != sizes or experts.adapter.indices is not None
        ):
            raise ValueError(
                f"{name or 'model'} already has {experts.adapter}, but got rank={rank} and "
                f"alpha={alpha}; call merge_lora(model) first"
            )
    fresh = {e: LowRankAdapter(e, sizes, dtype) for e in found.values() if e.adapter is None}
    for experts, adapter in fresh.items():
        adapter.reset_parameters()
        if experts.storage.sharding is not None:
            experts.storage.sharding.distribute(adapter)
    for experts, adapter in fresh.items():
        experts.adapter = adapter
    train_only_adapters(model)


def find_adapters(model: nn.Module) -> dict[str, tuple[MLPExperts, ExpertAdapter]]:
    """The experts that have an adapter, with it, by their name."""
    found = find_experts(model).items()
    return {name: (e, e.adapter) for name, e in found if e.adapter is not None}
