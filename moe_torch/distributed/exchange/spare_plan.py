"""Spare experts: deciding, in each forward, which slots go to a copy of their expert.

Each rank gets ``spares`` more expert numbers after its own. Slots that are renumbered to those then
travel as any others do.
"""

import math
from typing import Any

import torch
from torch import Tensor, nn

from moe_core import expert_counts, plan_replicas
from moe_torch import internals
from moe_torch.distributed.exchange.plan import Stage, stage_of
from moe_torch.distributed.exchange.spare_weights import LoanedExperts
from moe_torch.distributed.mesh.layout import Layout, merge
from moe_torch.layers.common.peft_wrappers import unwrapped
from moe_torch.layers.experts.factors import SIDES
from moe_torch.layers.experts.weights import matrix_shape

# An H100's 400 TFLOP/s over 200 GB/s of NVLink, and one core's 60 GFLOP/s over 1 GB/s of gloo.
_GPU_FLOPS_PER_BYTE, _CPU_FLOPS_PER_BYTE = 2000, 60


class Borrowing:
    def __init__(
        self, layer: nn.Module, layout: Layout, spares: int, flops_per_byte: float | None
    ) -> None:
        self._experts: Any = unwrapped(layer.get_submodule("experts"))
        self._spares, self._is_stage = spares, layout.pipeline is not None
        default = _CPU_FLOPS_PER_BYTE if layout.mesh.device_type == "cpu" else _GPU_FLOPS_PER_BYTE
        self._flops_per_byte = default if flops_per_byte is None else flops_per_byte
        self._lenders = stage_of(merge(layout.mesh, layout.expert_dims), None, False)
        # The ranks along tensor_dim run the same rows, so they must borrow the same experts.
        names = [name for name in (*layout.expert_dims, layout.tensor_dim) if name is not None]
        planners = merge(layout.mesh, names)
        self._planners, ranks = stage_of(planners, None, True), planners.mesh.tolist()
        self._order = [ranks.index(rank) for rank in layout.weights.mesh.flatten().tolist()]
        self._part = layout.mesh.get_local_rank(layout.tensor_dim) if layout.tensor_dim else 0

    def plan(
        self, stages: list[Stage], indices: Tensor, dtype: torch.dtype
    ) -> tuple[list[Stage], Tensor, LoanedExperts | None]:
        """The stages and the indices with the spares among the experts, if any rank borrows."""
        self._check_schedule()
        count, (group, ranks, rank, *_) = self._experts.num_experts, self._lenders
        own = expert_counts(indices, count)
        gathered = internals.all_gather(own[None], self._planners.ranks, self._planners.group)
        gathered = internals.wait_for(gathered)
        if internals.is_fake(gathered) or internals.moves_nothing(group):
            return stages, indices, None
        counts = gathered.cpu()[self._order].view(ranks, -1, count)
        borrowed, slots = plan_replicas(counts.sum(1), self._spares, cost=self._cost(dtype))
        if not slots.any():
            return stages, indices, None
        held = count // ranks
        earlier = counts[rank, : self._part].sum(0)
        numbers = _numbers_by_slot(borrowed, slots[rank], counts[rank, self._part], earlier)
        stages = [
            s if s.span is None else s._replace(span=s.span // held * (held + self._spares))
            for s in stages
        ]
        loans = LoanedExperts(group, rank, held, borrowed.tolist(), int(slots[:, rank].sum()))
        return stages, _renumbered(indices, *numbers), loans

    def _cost(self, dtype: torch.dtype) -> int:
        """The slots that take as long as one expert's weights, and any gradients, travel."""
        experts, learns = self._experts, torch.is_grad_enabled()
        size = sum(
            p.numel() * (dtype.itemsize if p.is_floating_point() else 1)
            for p in experts.parameters()
            for _ in range(2 if learns and p.requires_grad else 1)
        )
        products = 1 + learns + (learns and experts.down_proj.requires_grad)
        flops = 2 * products * sum(math.prod(matrix_shape(experts, side)) for side in SIDES)
        return round(self._flops_per_byte * size / experts.num_experts / flops)  # type: ignore[no-any-return]

    def _check_schedule(self) -> None:
        pipeline = internals.running_pipeline() if self._is_stage else None
        if pipeline is not None and pipeline.splits_backward:
            raise ValueError(
                "this schedule splits backward, so ranks would return borrowed experts' gradients "
                "in different orders; use another, or leave spare_experts out"
            )


def _numbers_by_slot(
    borrowed: Tensor, sent: Tensor, own: Tensor, earlier: Tensor
) -> tuple[Tensor, Tensor]:
    """New expert numbers, and how many of this rank's slots get each, in the experts' order.

    The ranks along ``tensor_dim`` are one source, of whose slots ``earlier`` come before ``own``.
    """
    (ranks, spares), count = borrowed.shape, len(own)
    held = count // ranks
    places = torch.arange(ranks * (held + spares), device="cpu").view(ranks, -1)
    experts = torch.cat([borrowed.flatten().clamp(min=0), torch.arange(count, device="cpu")])
    numbers = torch.cat([places[:, held:].flatten(), places[:, :held].flatten()])
    sizes = torch.cat([sent.flatten(), earlier + own])  # The owner takes whatever is left.
    experts, order = experts.sort(stable=True)
    numbers, sizes = numbers[order], sizes[order]
    starts = sizes.cumsum(0) - sizes
    starts = starts - starts[torch.searchsorted(experts, experts)] - earlier[experts]
    first, last = (edge.clamp(min=0).minimum(own[experts]) for edge in (starts, starts + sizes))
    return numbers, last - first


def _renumbered(indices: Tensor, numbers: Tensor, sizes: Tensor) -> Tensor:
    # Empty slots sort first, and stay empty.
    numbers = torch.cat([numbers.new_full((1,), -1), numbers]).to(indices.device)
    sizes = torch.cat([(indices.numel() - sizes.sum())[None], sizes]).to(indices.device)
    order = indices.flatten().argsort(stable=True)
    in_order = numbers.repeat_interleave(sizes, output_size=indices.numel())
    return torch.empty_like(order).scatter_(0, order, in_order).view(indices.shape)
