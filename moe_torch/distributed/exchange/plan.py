"""Working out, from the expert numbers alone, which rows cross to which rank.

All of it is done before any token moves, with one wait for the device in each stage, or none with
``max_tokens``. After that the host can queue every chunk's transfers and products.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from moe_core.barrier import barrier
from moe_torch import internals
from moe_torch.distributed.exchange import call_check
from moe_torch.distributed.mesh.collectives import AllGather, Exchange, all_to_all_of
from moe_torch.distributed.mesh.layout import Layout, size_of
from moe_torch.layers.common.protocols import Loans


class Stage(NamedTuple):
    """One exchange, among the ranks of a process group."""

    group: str
    ranks: int
    rank: int
    span: int | None  # The experts that lie behind each rank; None if all ranks have the same.
    gathers: bool


class DispatchPlan(NamedTuple):
    """One chunk's way to this rank's experts."""

    exchanges: list[Exchange]
    indices: Tensor  # Of the rows that arrive, in local expert numbers.
    slots: int | None  # A bound on how many of those are filled.
    loans: Loans | None = None  # If any rank borrows an expert.
    fp8: bool = False  # Whether the experts round their rows to it.


def stage_of(mesh: DeviceMesh, span: int | None, gathers: bool) -> Stage:
    return Stage(mesh.get_group().group_name, mesh.size(), mesh.get_local_rank(), span, gathers)


def plan_stages(layout: Layout, num_experts: int, dispatcher: str) -> list[Stage]:
    mesh, stages = layout.mesh, []
    if dispatcher == "hierarchical":
        for name in layout.expert_dims:
            num_experts //= size_of(mesh, [name])
            stages.append(stage_of(mesh[name], num_experts, False))
    elif layout.experts is not None:
        span = num_experts // layout.experts.size()
        stages.append(stage_of(layout.experts, span, dispatcher == "allgather"))
    if layout.tensor_dim is not None:
        stages.append(stage_of(mesh[layout.tensor_dim], None, True))
    # A lone rank keeps its stages, so that one GPU can try out the collectives.
    return [stage for stage in stages if stage.ranks > 1 or mesh.size() == 1]


def plan_by_load(
    stage: Stage, plans: list[DispatchPlan], form: Tensor
) -> tuple[list[DispatchPlan], int]:
    """Extend each chunk's plan by a stage. Also returns all ranks' ``Form.needs``."""
    count = len(plans)
    slots = [_slots_by_rank(stage, plan.indices) for plan in plans]
    rows = [(s >= 0 if stage.gathers else s > 0).sum(0) for s in slots]
    header = torch.stack([*rows, *(s.sum(0) for s in slots), form.expand(stage.ranks)], 1)
    ones = [1] * stage.ranks
    answer = internals.wait_for(internals.all_to_all(header, ones, ones, stage.group))
    if not torch.compiler.is_compiling() and internals.is_fake(header):
        columns, needs = _even_load(stage, plans), 0
    else:
        columns, needs = call_check.read(header, answer, stage.group)
    sent, received, filled = columns[:count], columns[2 * count : 3 * count], columns[3 * count :]
    exchanges: list[Exchange] = [
        AllGather(stage.group, stage.ranks, slots[i].shape[0], _longest(received[i]))
        if stage.gathers
        else all_to_all_of(stage.group, slots[i] > 0, sent[i], received[i])
        for i in range(count)
    ]
    return _extended(stage, plans, exchanges, [sum(column) for column in filled]), needs


def plan_fixed(stage: Stage, plans: list[DispatchPlan]) -> list[DispatchPlan]:
    """The same for chunks whose sizes all ranks share. Any token may need any rank, so all go."""
    sizes = [plan.indices.shape[0] for plan in plans]
    exchanges: list[Exchange] = [AllGather(stage.group, stage.ranks, n, n) for n in sizes]
    # A capacity bounds each source's slots for each expert.
    factor = stage.ranks if stage.span is None else 1
    return _extended(stage, plans, exchanges, [p.slots and p.slots * factor for p in plans])


def _extended(
    stage: Stage, plans: list[DispatchPlan], exchanges: list[Exchange], slots: list[int | None]
) -> list[DispatchPlan]:
    # Plus one, so that zero padding is an empty slot.
    pending = [exchanges[i].begin(plan.indices.int() + 1, False) for i, plan in enumerate(plans)]
    planned = []
    for i, plan in enumerate(plans):
        indices = exchanges[i].end(pending[i], False).long() - 1
        if stage.span is not None:
            indices = indices - stage.rank * stage.span
            indices = indices.masked_fill((indices < 0) | (indices >= stage.span), -1)
        planned.append(DispatchPlan([*plan.exchanges, exchanges[i]], indices, slots[i]))
    return planned


def _longest(counts: list[int]) -> int:
    longest = counts[0]
    for count in counts[1:]:
        longest = torch.sym_max(longest, count)
    return longest


def _slots_by_rank(stage: Stage, indices: Tensor) -> Tensor:
    """``[tokens, ranks]``: how many of each token's experts lie behind each rank."""
    if stage.span is None:
        return (indices >= 0).sum(1, keepdim=True).expand(-1, stage.ranks)
    columns = torch.where(indices < 0, stage.ranks, indices // stage.span)
    table = indices.new_zeros(indices.shape[0], stage.ranks + 1)
    return barrier(table.scatter_add(1, columns, torch.ones_like(columns)))[:, : stage.ranks]


def _even_load(stage: Stage, plans: list[DispatchPlan]) -> list[list[int]]:
    """The headers' columns under an even load, for fake tensors, which have no values."""
    rows, slots = [], []
    for plan in plans:
        tokens, k = plan.indices.shape
        filled = plan.slots if plan.exchanges and plan.slots is not None else tokens * k
        share = 1 if stage.span is None else 1 / stage.ranks
        experts, each = stage.ranks * (stage.span or 1), filled / max(tokens, 1)
        # The chance that none of a token's slots, a whole number or not, lies behind a given rank.
        missed = math.prod(
            max(0, 1 - experts * share / max(experts - i, 1)) ** min(1, each - i)
            for i in range(math.ceil(each))
        )
        rows.append([tokens if stage.gathers else round(tokens * (1 - missed))] * stage.ranks)
        slots.append([round(filled * share)] * stage.ranks)
    return 2 * [*rows, *slots]
