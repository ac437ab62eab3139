"""``LoadBalancer``: evening out the ranks' work by renumbering experts."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.optim import LBFGS

from moe_core import checks, plan_placement
from moe_torch.distributed.checkpoint.optimizer_state import Optimizers, as_list, is_scalar
from moe_torch.distributed.dispatcher import ParallelDispatcher
from moe_torch.distributed.fsdp import holds_back_gradients
from moe_torch.distributed.mesh.agreement import check_same, together
from moe_torch.distributed.mesh.layout import Layout
from moe_torch.distributed.mesh.sync import group_of, reshard
from moe_torch.layers.common.init import box_at, local_part
from moe_torch.layers.common.protocols import as_one_model, is_pipeline_stage
from moe_torch.layers.ledger.ledger import Window
from moe_torch.layers.router.policy import GateOwner, RoutingPolicy
from moe_torch.layers.router.renumbering import renumber_indices_, router_tensors
from moe_torch.layers.router.router import Router
from moe_torch.layers.sparse_mlp import SparseMLP


@dataclass(frozen=True)
class Rebalance:
    """What one ``LoadBalancer.step`` did to a layer.

    Attributes:
        permutation: ``[E]``, on the CPU. Expert ``i`` is the one that was ``permutation[i]``.
        moved: How many experts changed rank.
        before: The busiest rank's load over the mean, in the window that just ended.
        after: The same, had the experts been placed as they are now.
    """

    permutation: Tensor
    moved: int
    before: float
    after: float


class _Layer(NamedTuple):
    policy: RoutingPolicy
    layout: Layout
    ranks: int
    held: int  # The experts with weights. Any zero-computation ones come after them, and stay.
    tensors: dict[str, Tensor]  # All that has one row for each expert.
    indices: dict[str, Tensor]  # All that holds the numbers of experts.


class LoadBalancer:
    """Moves experts between ranks by their measured load.

    It renumbers them: weights, gradients, optimizer state, and the router's rows, bias and counters
    all follow, with what a subclass declares in ``Router.renumbering``. The model stays the same
    function, up to ties, so checkpoints need no placement table. Group-limited routing keeps its
    groups. Copies that it cannot know of, such as a moving average of the weights, are yours to
    permute.

    Routing records from before a move are refused. So are layers that share a router or experts,
    and a step while FSDP accumulates.

    Args:
        model: After ``parallelize`` with ``expert_dims``, and without adapters. Can be a list of
            this rank's pipeline stages.
        optimizer: The optimizer, or all of them, that train the experts and routers; None if
            nothing does. Its state must be single numbers, or shaped like the parameter.
        tolerance: As in ``moe_core.plan_placement``, like ``beam_width`` and
            ``group_swap_factor``.

    Example::

        balancer = LoadBalancer(model, optimizer)
        for name, change in balancer.step().items():  # Now and then, after optimizer.step().
            print(name, change.moved, change.before, change.after)
    """

    def __init__(
        self,
        model: nn.Module | Sequence[nn.Module],
        optimizer: Optimizers,
        *,
        tolerance: float = 0.1,
        beam_width: int = 8,
        group_swap_factor: float = 0.4,
    ) -> None:
        checks.check_number("tolerance", tolerance, 0)
        checks.check_int("beam_width", beam_width)
        checks.check_number("group_swap_factor", group_swap_factor, 0)
        self._model = as_one_model(model)
        self._optimizers = as_list(optimizer)
        self._options: dict[str, Any] = {"tolerance": tolerance, "beam_width": beam_width}
        self._options["group_swap_factor"] = group_swap_factor
        self._checked_layers()

    @torch.no_grad()
    def step(self) -> dict[str, Rebalance]:
        """Rebalance by the load since the last step, and say what changed in each layer.

        Every rank must call it, between optimizer steps. It waits for the device. What it cannot
        move raises a ``ValueError`` on every rank, before anything has moved.
        """
        group = group_of(self._model)
        with together(group):
            layers = self._checked_layers()
            for name, layer in layers.items():
                layer.policy.ledger.check_no_statistics(name or "model")
            if holds_back_gradients(self._model):
                raise ValueError(
                    "FSDP is accumulating gradients, which would not follow the experts; call "
                    "step() after the optimizer's"
                )
        facts = {f"{name}'s state": str(list(layer.tensors)) for name, layer in layers.items()}
        check_same(facts | {key: str(value) for key, value in self._options.items()}, group)
        changes = {name: self._plan(layer) for name, layer in layers.items()}
        for name, layer in layers.items():
            order = changes[name].permutation
            if not torch.equal(order, torch.arange(len(order), device="cpu")):
                rest = torch.arange(len(order), layer.policy.rules.num_experts, device="cpu")
                order = torch.cat([order, rest])
                for tensor in layer.tensors.values():
                    _permute(tensor, order[: len(tensor)].tolist(), layer.layout)
                for tensor in layer.indices.values():
                    renumber_indices_(local_part(tensor)[0], order)
                layer.policy.ledger.renumber(order)
            layer.policy.ledger.counts[Window.BALANCER].zero_()
        return changes

    def _plan(self, layer: _Layer) -> Rebalance:
        ledger, groups = layer.policy.ledger, layer.policy.rules.groups
        loads = ledger.dispatcher.sum_counts(ledger.counts[Window.BALANCER, : layer.held]).cpu()
        num_groups = None if groups is None else groups[0]
        order = plan_placement(loads, layer.ranks, num_groups=num_groups, **self._options)
        homes = order.view(layer.ranks, -1) // (len(order) // layer.ranks)
        moved = int((homes != torch.arange(layer.ranks, device="cpu")[:, None]).sum())
        total = int(loads.sum())
        before, after = (
            int(placed.view(layer.ranks, -1).sum(1).max()) * layer.ranks / total if total else 1.0
            for placed in (loads, loads[order])
        )
        return Rebalance(order, moved, before, after)

    def _checked_layers(self) -> dict[str, _Layer]:
        model = self._model
        group_of(model)
        for optimizer in self._optimizers:
            if isinstance(optimizer, LBFGS) or hasattr(optimizer, "consolidate_state_dict"):
                raise ValueError(f"the state of {type(optimizer).__name__} cannot be moved")
        reshard(model)
        for name, _ in model.named_parameters():
            if "lora_" in name or ".experts.adapter." in f".{name}":
                raise ValueError(
                    f"model has adapters ({name}), whose base weights on disk would not follow "
                    "the experts; merge them first"
                )
        layers = {}
        for name, layer in model.named_modules():
            dispatcher = layer._dispatcher if isinstance(layer, SparseMLP) else None
            if isinstance(dispatcher, ParallelDispatcher) and dispatcher.layout.experts is not None:
                layers[name] = self._describe(name or "model", layer, dispatcher.layout)
        is_dense_stage = not layers and is_pipeline_stage(model)
        if not (is_dense_stage or any(layer.ranks > 1 for layer in layers.values())):
            raise ValueError(
                "model has no experts on different ranks, so there is nothing to balance; call "
                "parallelize with expert_dims of more than one rank"
            )
        rows = [
            id(t) for layer in layers.values() for t in (layer.tensors | layer.indices).values()
        ]
        if len(set(rows)) < len(rows):
            raise ValueError("layers that share a router or experts cannot be renumbered apart")
        return layers

    def _describe(self, name: str, layer: Any, layout: Any) -> _Layer:
        policy = layer._policy
        owned, held = isinstance(layer, GateOwner), layer.experts.num_experts
        if not (owned or isinstance(layer.gate, Router)):
            raise ValueError(
                f"{name} has a custom gate ({type(layer.gate).__name__}), which cannot be "
                "renumbered; make it a subclass of Router"
            )
        if policy.rules.groups is not None and held != policy.rules.num_experts:
            raise ValueError(f"the groups of {name} hold zero experts, and cannot be renumbered")
        tensors = {f"experts.{key}": p for key, p in layer.experts.named_parameters()}
        rows, indices = layer._router_tensors(name) if owned else router_tensors(name, layer.gate)
        tensors |= {f"router.{key}": tensor for key, tensor in rows.items()}
        for key, tensor in list(tensors.items()):
            if tensor.grad is not None:
                tensors[f"{key}.grad"] = tensor.grad
            tensors |= self._state(f"{name}.{key}", tensor)
        return _Layer(policy, layout, layout.experts.size(), held, tensors, indices)

    def _state(self, name: str, parameter: Tensor) -> dict[str, Tensor]:
        holders = [
            optimizer
            for optimizer in self._optimizers
            if any(p is parameter for group in optimizer.param_groups for p in group["params"])
        ]
        if self._optimizers and parameter.requires_grad and not holders:
            raise ValueError(
                f"no optimizer holds {name}; build it after parallelize and fsdp, and pass every "
                "optimizer of the model"
            )
        found = {}
        for number, optimizer in enumerate(holders):
            for key, value in optimizer.state.get(parameter, {}).items():
                if isinstance(value, Tensor) and _form(value) == _form(parameter):
                    found[f"{name}.{key}.{number}"] = value
                elif not is_scalar(value):
                    raise ValueError(
                        f"the optimizer's {key} is not shaped and sharded like {name}, so it "
                        "cannot be moved; use an optimizer with elementwise state, such as AdamW"
                    )
        return found


def _form(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.shape, getattr(tensor, "device_mesh", None), getattr(tensor, "placements", None)


def _permute(tensor: Tensor, order: list[int], layout: Layout) -> None:
    """``tensor[:] = tensor[order]``, with only the rows that change being sent."""
    local, box = local_part(tensor)
    first = box[0].start
    if not isinstance(tensor, DTensor):
        local.copy_(local[order])
        return
    group = layout.everyone.get_group()
    owners, me = _owners(tensor, group), group.rank()
    moves = [(old, new) for new, old in enumerate(order) if old != new]
    leaving = sorted((owners[new], new, old - first) for old, new in moves if owners[old] == me)
    coming = sorted((owners[old], new - first) for old, new in moves if owners[new] == me)
    rows = local[[move[-1] for move in leaving]].to(layout.mesh.device_type).contiguous()
    out = rows.new_empty(len(coming), *rows.shape[1:])
    received, sent = (
        [sum(move[0] == rank for move in side) for rank in range(group.size())]
        for side in (coming, leaving)
    )
    dist.all_to_all_single(out, rows, received, sent, group)
    local[[move[-1] for move in coming]] = out.to(local.device)


def _owners(tensor: DTensor, group: dist.ProcessGroup) -> list[int]:
    """For each row, the rank in ``group`` that holds the same columns of it as this one would."""
    mesh, owners = tensor.device_mesh, [0] * len(tensor)
    axes = zip(tensor.placements, mesh.shape, mesh.get_coordinate() or (), strict=True)
    ranks = mesh.mesh
    for at in itertools.product(
        *(range(size) if getattr(cut, "dim", None) == 0 else [mine] for cut, size, mine in axes)
    ):
        rows = box_at(tensor, at)[0]
        owners[rows] = [dist.get_group_rank(group, int(ranks[at]))] * (rows.stop - rows.start)
    return owners
