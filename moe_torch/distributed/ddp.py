"""``ddp``: torch's DDP for replicated parameters, and our own reduction for the experts."""

import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

from moe_torch import internals
from moe_torch.distributed.mesh.gloo import pause_at_exit_for
from moe_torch.distributed.mesh.layout import Layout
from moe_torch.distributed.mesh.sharding import ExpertSharding, layout_of, sharded_experts
from moe_torch.distributed.mesh.stages import note_stage
from moe_torch.distributed.mesh.sync import confine, mesh_over, sync_parameters
from moe_torch.distributed.trainers import BEING_WRAPPED, PLAIN_DDP, check_running_trainer
from moe_torch.layers.common.init import local_part
from moe_torch.layers.experts.mlp import MLPExperts

# The attribute by which a layer knows our wrapper from a plain one.
REDUCER = "_expert_reducer"
_SYNCED = "_moe_torch_synced"
_UNSUPPORTED = ("device_mesh", "mixed_precision", "delay_all_reduce_named_params")


def ddp(model: nn.Module, **kwargs: Any) -> DistributedDataParallel:
    """Wrap a model in ``DistributedDataParallel``, with experts averaged over their replicas.

    ``no_sync()`` holds back the experts' reductions too. A model that is not parallelized gets
    plain DDP. Where only experts or their adapters are trained, DDP would refuse; the result is
    then a stand-in with the same ``module`` and ``no_sync``.

    Plain DDP would reduce wrongly, so a parallelized model refuses it. With
    ``find_unused_parameters=True``, all gradients are reduced after backward, as DDP's buckets
    would fall between the exchanges at different points on each rank.

    Args:
        model: After ``parallelize``, on its device.
        kwargs: For ``DistributedDataParallel``. The process group is that of the whole mesh.

    Example::

        model = ddp(parallelize(model, mesh), gradient_as_bucket_view=True)
    """
    layout = layout_of(model)
    if layout is None:
        check_not_offloaded(model)
        wrapper: Any = DistributedDataParallel(model, **kwargs)
        pause_at_exit_for(wrapper.process_group)
        if (group := kwargs.get("process_group")) is not None:
            confine(model, mesh_over(group))
        _follow_schedules(wrapper)
        return wrapper  # type: ignore[no-any-return]
    found = sharded_experts(model).values()
    sharded = {p for experts, _ in found for p in experts.parameters()}
    _check(model, layout, sharded, kwargs)
    skipping = bool(kwargs.get("find_unused_parameters"))
    if kwargs.get("process_group") is None:
        kwargs["process_group"] = layout.everyone.get_group()
    if kwargs.get("init_sync", True):
        sync_parameters(model)
    hide_experts(model)
    dense = [p for p in model.parameters() if p.requires_grad and p not in sharded]
    groups = {
        parameter: replicas.get_group()
        for experts, sharding in found
        for parameter in experts.parameters()
        if parameter.requires_grad and (replicas := sharding.layout.replicas) is not None
    }
    kind = _ReducingAtEnd if skipping else DistributedDataParallel
    vars(model)[BEING_WRAPPED] = True
    try:
        wrapper = kind(model, **kwargs) if dense else _OnlyExperts(model)
    finally:
        del vars(model)[BEING_WRAPPED]
    if skipping:
        groups |= dict.fromkeys(dense, kwargs["process_group"])
    setattr(wrapper, REDUCER, _Reducer(wrapper, groups, at_end=skipping or not dense))
    _follow_schedules(wrapper)
    note_stage(model, layout)
    for _, sharding in found:
        sharding.wrapper = "ddp"
        weakref.finalize(wrapper, setattr, sharding, "wrapper", None)
    return wrapper  # type: ignore[no-any-return]


def hide_experts(model: nn.Module) -> None:
    """Keep DDP from overwriting every rank's experts with those of the first."""
    sharded = {p for experts, _ in sharded_experts(model).values() for p in experts.parameters()}
    named = model.named_parameters(remove_duplicate=False)
    internals.hide_from_ddp(model, (name for name, p in named if p in sharded))


def check_wrapper(parts: list[nn.Module], sharding: ExpertSharding) -> None:
    """In a forward, refuse torch's own, which would not reduce the gradients as they must be."""
    active = internals.active_ddp()
    if active is not None and not hasattr(active, REDUCER):
        raise ValueError(PLAIN_DDP)
    check_running_trainer(sharding)
    if sharding.wrapper != "fsdp" and any(map(internals.is_fsdp_managed, parts)):
        raise ValueError(
            "fully_shard would not average over the ranks that share the experts; shard the model "
            "with moe_torch.distributed.fsdp instead"
        )


def _follow_schedules(wrapper: nn.Module) -> None:
    wrapper.register_forward_pre_hook(_before_stage)
    wrapper.register_forward_hook(_after_stage, always_call=True)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _before_stage(wrapper: Any, args: Any) -> None:
    if (pipeline := internals.running_pipeline()) is None:
        return
    if pipeline.splits_backward:
        raise ValueError(
            "this schedule sets the weights' gradients past DDP, which would leave them unreduced; "
            "use fsdp, or a schedule that does not split backward"
        )
    if pipeline.infers_shapes:  # Or DDP would take the first microbatch for this pass's backward.
        vars(wrapper)[_SYNCED] = wrapper.require_backward_grad_sync
        wrapper.require_backward_grad_sync = False


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _after_stage(wrapper: Any, *_: Any) -> None:
    if _SYNCED in vars(wrapper):
        wrapper.require_backward_grad_sync = vars(wrapper).pop(_SYNCED)


def check_unwrapped(model: nn.Module) -> None:
    wrappers = (DistributedDataParallel, FSDPModule)
    taken = any(sharding.wrapper for _, sharding in sharded_experts(model).values())
    if taken or any(isinstance(module, wrappers) for module in model.modules()):
        raise ValueError("model is already wrapped or sharded; call one of ddp and fsdp, once")


def check_not_offloaded(model: nn.Module) -> None:
    for module in model.modules():
        if isinstance(module, MLPExperts):
            module.storage.check_in_memory("be copied between ranks")


def check_covers(name: str, ranks: list[int], layout: Layout) -> None:
    """Require ranks whose mean gradient is that of all batches."""
    batches = [dist.get_rank()] if layout.batches is None else layout.batches.mesh.tolist()
    if sorted(ranks) not in (layout.everyone.mesh.tolist(), batches):
        raise ValueError(
            f"{name} has {len(ranks)} ranks, which are not those of the mesh's {len(batches)} "
            "different batches; leave it out"
        )


def _check(
    model: nn.Module, layout: Layout, sharded: set[nn.Parameter], kwargs: dict[str, Any]
) -> None:
    check_unwrapped(model)
    for key in _UNSUPPORTED:
        if kwargs.get(key) is not None:
            raise ValueError(f"{key} does not work with sharded experts; leave it out")
    if (group := kwargs.get("process_group")) is not None:
        check_covers("process_group", dist.get_process_group_ranks(group), layout)
    for name, parameter in model.named_parameters():
        if parameter.is_meta:
            raise ValueError(f"{name} is on the meta device; call to_empty before ddp")
        if isinstance(parameter, DTensor) and parameter not in sharded:
            raise ValueError(f"{name} is a DTensor, which DDP cannot reduce; use fsdp")


class _Reducer:
    """Averages each expert gradient over its replicas, while backward goes on.

    With ``at_end``, replicas may have skipped different layers. It then waits for backward to end,
    and takes the gradients in a fixed order.
    """

    def __init__(
        self, wrapper: nn.Module, groups: dict[nn.Parameter, dist.ProcessGroup], at_end: bool
    ) -> None:
        self._wrapper, self._groups, self._at_end = weakref.ref(wrapper), groups, at_end
        self._wants_sync = self._queued = False
        self._works: list[Any] = []
        if not groups:
            return
        wrapper.register_forward_hook(self._after_forward)
        if not at_end:
            hooks = [p.register_post_accumulate_grad_hook(self._on_gradient) for p in groups]
            for hook in hooks:
                weakref.finalize(wrapper, hook.remove)

    def _after_forward(self, wrapper: Any, args: Any, output: Any) -> None:
        if not torch.is_grad_enabled():
            return
        self._wants_sync, self._queued = wrapper.require_backward_grad_sync, False
        if self._at_end:
            tensors = [tensor for tensor in internals.ddp_outputs(output) if tensor.requires_grad]
            if not tensors:
                raise ValueError(
                    "ddp found no tensor with a gradient in the model's output; return tensors, "
                    "or tuples, lists, dicts or dataclasses of them"
                )
            for tensor in tensors:
                tensor.register_hook(self._on_gradient)

    def _on_gradient(self, tensor: Any) -> None:
        # DDP decides in forward, and pipeline schedules in backward. Averaging twice is harmless.
        wrapper = self._wrapper()
        if not (self._wants_sync or (wrapper is not None and wrapper.require_backward_grad_sync)):
            return
        if not self._at_end:
            self._average(tensor)
        if not self._queued:
            self._queued = True
            internals.after_backward(self._finish)

    def _average(self, parameter: Any) -> None:
        group = self._groups[parameter]
        grad = local_part(parameter.grad)[0].div_(group.size())
        self._works.append(dist.all_reduce(grad, group=group, async_op=True))

    def _finish(self) -> None:
        self._queued = False
        if self._at_end:
            for group in dict.fromkeys(self._groups.values()):
                self._average_used([p for p, g in self._groups.items() if g is group], group)
        while self._works:
            self._works.pop().wait()

    def _average_used(self, parameters: list[nn.Parameter], group: dist.ProcessGroup) -> None:
        users = torch.tensor([int(p.grad is not None) for p in parameters]).to(parameters[0].device)
        dist.all_reduce(users, group=group)
        for parameter, used in zip(parameters, users.tolist(), strict=True):
            if used and parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
            if used:
                self._average(parameter)


class _ReducingAtEnd(DistributedDataParallel):
    """Leaves every reduction to ``_Reducer``.

    With unused parameters, DDP's buckets fill at other times on each rank. Their collectives would
    then fall between the exchanges in different orders, on which NCCL can deadlock.
    """

    def __init__(self, module: nn.Module, **kwargs: Any) -> None:
        super().__init__(module, **kwargs)
        vars(self)["reducer"] = _Idle(self.reducer)

    def register_comm_hook(self, state: object, hook: Any) -> None:
        raise ValueError(
            "a comm hook does not work with find_unused_parameters and sharded experts"
        )


class _Idle:
    """DDP's reducer, which is never told that a backward pass is coming."""

    def __init__(self, reducer: Any) -> None:
        self._reducer = reducer

    def __getattr__(self, name: str) -> Any:
        return getattr(self._reducer, name)

    def prepare_for_backward(self, outputs: Any) -> None:
        pass


class _OnlyExperts(nn.Module):
    """The part of DDP's interface that a model without replicated gradients needs."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module, self.require_backward_grad_sync = module, True

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.module(*args, **kwargs)

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        before, self.require_backward_grad_sync = self.require_backward_grad_sync, False
        try:
            yield
        finally:
            self.require_backward_grad_sync = before
