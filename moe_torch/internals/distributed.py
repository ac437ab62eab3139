"""The private parts of DDP, FSDP, device meshes, functional collectives and ``GradScaler``."""

import functools
from collections.abc import Callable, Iterable
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from moe_torch.internals.operators import is_fake
from moe_torch.internals.trial import changed, has, mentions, names_in, trial

_IGNORED = "_ddp_params_and_buffers_to_ignore"
_MANAGED = "_is_fsdp_managed_module"


def active_ddp() -> nn.Module | None:
    """The ``DistributedDataParallel`` whose forward is running; a module cannot see its wrapper."""
    return nn.parallel.DistributedDataParallel._get_active_ddp_module()  # type: ignore[no-any-return]


def hide_from_ddp(model: nn.Module, names: Iterable[str]) -> None:
    """Have DDP neither broadcast nor reduce these parameters, for which it has no argument."""
    vars(model)[_IGNORED] = sorted({*vars(model).get(_IGNORED, ()), *names})


def ddp_outputs(output: Any) -> list[Tensor]:
    """The tensors that DDP itself finds in a model's output."""
    return list(nn.parallel.distributed._find_tensors(output))


def is_fsdp_managed(module: nn.Module) -> bool:
    """Whether FSDP has sharded a module, also as a part of a unit, which is no ``FSDPModule``."""
    return _MANAGED in vars(module)


def fsdp_holds_gradients(unit: Any) -> bool:
    """Whether an ``FSDPModule`` is accumulating gradients, which no parameter's ``grad`` shows."""
    try_fsdp()
    state = unit._get_fsdp_state()
    has_several = "_fsdp_param_groups" in vars(state)  # torch 2.11 has at most one group.
    groups = state._fsdp_param_groups if has_several else [state._fsdp_param_group]
    parameters = [p for group in groups if group is not None for p in group.fsdp_params]
    # A parameter has no gathered copy before its first forward.
    gathered = [p._unsharded_param for p in parameters if "_unsharded_param" in vars(p)]
    return any(p.grad is not None for p in gathered) or any(
        p.unsharded_accumulated_grad is not None for p in parameters
    )


def move_fsdp_hooks(unit: Any, host: nn.Module) -> None:
    """Gather and reduce an ``FSDPModule`` around the calls of ``host``, which holds it.

    Its hooks would break a graph that ``host`` is compiled to. Call this before sharding ``host``.
    """
    state = unit._get_fsdp_state()
    state._pre_forward_hook_handle.remove()
    state._post_forward_hook_handle.remove()
    host.register_forward_pre_hook(state._pre_forward, with_kwargs=True)
    host.register_forward_hook(state._post_forward)


@trial("torch", "ddp and parallelize")
def try_ddp() -> bool:
    kind: Any = nn.parallel.DistributedDataParallel
    x = torch.ones((), device="cpu")
    return (
        mentions(kind.__init__, _IGNORED)
        and mentions(kind._inside_ddp_forward, "_active_ddp_module")
        and mentions(kind._run_ddp_forward, "_inside_ddp_forward")
        and mentions(kind._post_forward, "reducer", "prepare_for_backward")
        and active_ddp() in (None, kind._active_ddp_module)
        and ddp_outputs({"key": (x, 1)}) == [x]
    )


@trial("torch", "fsdp and parallelize")
def try_fsdp() -> bool:
    """FSDP needs a process group to run, so this reads its code for the names that we use."""
    from torch.distributed.fsdp import FSDPModule, fully_shard
    from torch.distributed.fsdp._fully_shard import _fsdp_param, _fsdp_state

    state, parameter = _fsdp_state.FSDPState, _fsdp_param.FSDPParam
    return (
        mentions(fully_shard, _MANAGED)
        and has(FSDPModule, "_get_fsdp_state")
        and mentions(state.init, "_pre_forward", "_pre_forward_hook_handle")
        and mentions(state.init, "_post_forward", "_post_forward_hook_handle")
        and mentions(parameter, "_unsharded_param")
        and "unsharded_accumulated_grad" in {*vars(parameter), *names_in(parameter)}
    )


@trial("torch", "parallelize")
def try_collectives() -> bool:
    from torch.distributed.device_mesh import DeviceMesh

    return (
        bool(collectives())
        and has(DeviceMesh, "_flatten", "_concatenate")
        and has(torch, "ops._c10d_functional.wait_tensor", "_C._DisableTorchDispatch")
        and has(dist, "distributed_c10d._resolve_process_group")
    )


# For some parameters: the lists whose gradients one operator can take, and the groups of further
# ranks that must skip the same steps.
Unscaling = Callable[[list[Tensor]], tuple[list[list[Tensor]], list[dist.ProcessGroup]]]


@functools.cache
def divide_unscaling(divide: Unscaling) -> None:
    """Have ``GradScaler`` unscale an optimizer's gradients in the lists that ``divide`` gives.

    It hands all to one operator, which raises for a mix of plain tensors and ``DTensor``s and
    reduces over the first mesh alone. It has no hook, and we never see the user's instance.
    """
    kind: Any = torch.amp.GradScaler
    try:
        unscale = kind._unscale_grads_
        mentions(kind.unscale_, "_unscale_grads_")
    except AttributeError as error:
        raise changed("torch", "GradScaler on sharded experts", repr(error)) from error

    def in_lists(scaler: Any, optimizer: Any, inverse: Tensor, zero: Tensor, *rest: Any) -> Any:
        lists, groups = divide([p for group in optimizer.param_groups for p in group["params"]])
        if len(lists) < 2 and not groups:
            return unscale(scaler, optimizer, inverse, zero, *rest)
        found = zero.clone()
        for parameters in lists:
            part = SimpleNamespace(param_groups=[{"params": parameters}])
            for flag in unscale(scaler, part, inverse, zero, *rest).values():
                found = torch.maximum(found, flag.to(found.device))
        for group in groups:
            dist.all_reduce(found, dist.ReduceOp.MAX, group)
        return {found.device: found}

    kind._unscale_grads_ = in_lists


def flatten_mesh(mesh: Any, name: str) -> Any:
    """A ``DeviceMesh``'s dimensions as one that stays related to its root, as FSDP requires."""
    return mesh._flatten(name)


def join_meshes(meshes: list[Any]) -> Any:
    """Submeshes of one root as the dimensions of a new one. Indexing cannot mix in a flat one."""
    return type(meshes[0])._concatenate(meshes)


# Functional collectives, which compile. Their module is private, and wraps results in a subclass.


def all_to_all(rows: Tensor, send_counts: list[int], recv_counts: list[int], group: str) -> Tensor:
    operator = torch.ops._c10d_functional.all_to_all_single.default
    result: Tensor = operator(rows.contiguous(), recv_counts, send_counts, group)
    return result


def all_gather(rows: Tensor, ranks: int, group: str) -> Tensor:
    """All ranks' rows. On a CPU an all-to-all sends the same bytes, as gloo's gather is unsafe.

    gloo's two threads write the name of each finished call to one string, without a lock. This
    operator's name is long enough to lie on the heap, which is then now and again corrupted.
    """
    # Under torch 2.11 the fake group's all-to-all leaves its result unwritten.
    if rows.is_cpu and (torch.compiler.is_compiling() or not moves_nothing(group)):
        counts = [rows.shape[0]] * ranks
        return all_to_all(torch.cat([rows] * ranks), counts, counts, group)
    operator = torch.ops._c10d_functional.all_gather_into_tensor.default
    result: Tensor = operator(rows.contiguous(), ranks, group)
    return result


def reduce_scatter(rows: Tensor, ranks: int, group: str) -> Tensor:
    operator = torch.ops._c10d_functional.reduce_scatter_tensor.default
    result: Tensor = operator(rows.contiguous(), "sum", ranks, group)
    return result


def wait_for(result: Tensor) -> Tensor:
    """The result of one of the three, once it can be read."""
    ready: Tensor = torch.ops._c10d_functional.wait_tensor.default(result)
    return ready


def abandon(result: Tensor) -> None:
    """Wait for a result that nothing will read, unseen by any mode that counts operators."""
    if not is_fake(result):
        with torch._C._DisableTorchDispatch():
            wait_for(result)


def collectives() -> list[Any]:
    """The operators of the three."""
    names = ("all_to_all_single", "all_gather_into_tensor", "reduce_scatter_tensor")
    return [getattr(torch.ops._c10d_functional, name).default for name in names]


def group_named(name: str) -> dist.ProcessGroup:
    return dist.distributed_c10d._resolve_process_group(name)  # type: ignore[attr-defined, arg-type]


def moves_nothing(name: str) -> bool:
    """Whether a group is the fake one, whose results hold no other rank's values."""
    return "fake" in dist.get_backend(group_named(name))
