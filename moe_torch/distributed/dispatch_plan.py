"""Working out, from the expert numbers alone, which rows cross to which rank.

All of it is done before any token moves, with one wait for the device in each stage. After that
the host can queue every chunk's transfers and products without waiting again.
"""

from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from moe_core import Routing
from moe_torch.distributed.exchanges import AllGather, AllToAll, Exchange
from moe_torch.distributed.layout import Layout, size_of

_DTYPES = (torch.float64, torch.float32, torch.bfloat16, torch.float16)


class Stage(NamedTuple):
    """One exchange, among the ranks of a one-dimensional mesh."""

    mesh: DeviceMesh
    span: int | None  # The experts that lie behind each rank; None if all ranks have the same.
    gathers: bool


class DispatchPlan(NamedTuple):
    """One chunk's way to this rank's experts."""

    exchanges: list[Exchange]
    indices: Tensor  # Of the rows that arrive, in local expert numbers.
    slots: int | None  # A bound on how many of those are filled.


class Needs(NamedTuple):
    """The gradients that some rank wants, and that all must therefore help to return."""

    x: bool
    weights: bool


def plan_stages(layout: Layout, num_experts: int, dispatcher: str) -> list[Stage]:
    mesh, stages = layout.mesh, []
    if dispatcher == "hierarchical":
        for name in layout.expert_dims:
            num_experts //= size_of(mesh, [name])
            stages.append(Stage(mesh[name], num_experts, False))
    elif layout.experts is not None:
        span = num_experts // layout.experts.size()
        stages.append(Stage(layout.experts, span, dispatcher == "allgather"))
    if layout.tensor_dim is not None:
        stages.append(Stage(mesh[layout.tensor_dim], None, True))
    # A lone rank keeps its stages, so that one GPU can try out the collectives.
    return [stage for stage in stages if stage.mesh.size() > 1 or mesh.size() == 1]


def plan_dispatch(
    stages: list[Stage], x: Tensor, routing: Routing, sizes: list[int], max_rows: int | None
) -> tuple[list[DispatchPlan], Needs]:
    """Exchange the routing of ``x``, cut into chunks of these sizes, through all the stages."""
    plans = [DispatchPlan([], indices, max_rows) for indices in routing.indices.split(sizes)]
    learning = torch.is_grad_enabled()
    needs = Needs(learning and x.requires_grad, learning and routing.weights.requires_grad)
    form = [_DTYPES.index(x.dtype), x.shape[1], routing.indices.shape[1], int(learning)]
    for stage in stages:
        plans, needs = _plan_stage(stage, plans, needs, form)
    return plans, needs


def _plan_stage(
    stage: Stage, plans: list[DispatchPlan], needs: Needs, form: list[int]
) -> tuple[list[DispatchPlan], Needs]:
    group, count = stage.mesh.get_group(), len(plans)
    slots = [_slots_by_rank(stage, plan.indices) for plan in plans]
    rows = [(s >= 0 if stage.gathers else s > 0).sum(0) for s in slots]
    facts = torch.tensor([*needs, *form]).to(slots[0].device, non_blocking=True)
    columns = torch.stack([*rows, *(s.sum(0) for s in slots)], 1)
    header = torch.cat([columns, facts.expand(group.size(), -1)], 1)
    answer = header.clone()  # What the fake process group, which moves nothing, leaves there.
    dist.all_to_all_single(answer, header, group=group)
    sent, received = torch.stack([header.T, answer.T]).tolist()
    _check_forms(list(zip(*received[2 * count + 2 :], strict=True)), group)

    exchanges: list[Exchange] = [
        AllGather(group, len(slots[i]), max(received[i]))
        if stage.gathers
        else AllToAll(group, slots[i] > 0, sent[i], received[i])
        for i in range(count)
    ]
    # Plus one, so that zero padding is an empty slot.
    pending = [
        exchange.dispatch(plan.indices.int() + 1)
        for exchange, plan in zip(exchanges, plans, strict=True)
    ]
    planned = []
    for i, plan in enumerate(plans):
        indices = pending[i]().long() - 1
        if stage.span is not None:
            indices = indices - stage.mesh.get_local_rank() * stage.span
            indices = indices.masked_fill((indices < 0) | (indices >= stage.span), -1)
        planned.append(
            DispatchPlan([*plan.exchanges, exchanges[i]], indices, sum(received[count + i]))
        )
    return planned, Needs(any(received[2 * count]), any(received[2 * count + 1]))


def _slots_by_rank(stage: Stage, indices: Tensor) -> Tensor:
    """``[tokens, ranks]``: how many of each token's experts lie behind each rank."""
    ranks = stage.mesh.size()
    if stage.span is None:
        return (indices >= 0).sum(1, keepdim=True).expand(-1, ranks)
    columns = torch.where(indices < 0, ranks, indices // stage.span)
    table = indices.new_zeros(len(indices), ranks + 1)
    return table.scatter_add_(1, columns, torch.ones_like(columns))[:, :ranks]


def _check_forms(forms: list[tuple[int, ...]], group: dist.ProcessGroup) -> None:
    """Rows of unequal size would be cut short without an error."""
    if len(set(forms)) == 1:
        return
    ranks = dist.get_process_group_ranks(group)
    found = (
        f"rank {rank} has {_DTYPES[dtype]} rows of {hidden}, k={k} and grad mode {bool(grad)}"
        for (dtype, hidden, k, grad), rank in dict(zip(forms, ranks, strict=True)).items()
    )
    raise ValueError(f"the ranks must call a sparse layer alike, but {'; '.join(found)}")
