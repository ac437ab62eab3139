"""``fsdp``: FSDP2, with the experts on the mesh of their replicas."""

import dataclasses
import functools
import warnings
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.fsdp import (
    FSDPModule,
    MixedPrecisionPolicy,
    fully_shard,
    register_fsdp_forward_method,
)
from torch.distributed.tensor import DTensor, Shard

from moe_torch import internals
from moe_torch.distributed.buffers import note_meta_buffers
from moe_torch.distributed.data_parallel import check_covers, check_not_offloaded, check_unwrapped
from moe_torch.distributed.dispatcher import SCOPE, ParallelDispatcher
from moe_torch.distributed.layout import Layout
from moe_torch.distributed.replicas import sync_parameters, world_mesh
from moe_torch.distributed.sharding import layout_of, sharded_experts
from moe_torch.layers.experts import MLPExperts
from moe_torch.layers.policy import policy_of
from moe_torch.layers.router import Router
from moe_torch.layers.sparse_mlp import SparseMLP
from moe_torch.layers.wrappers import unwrapped

Model = TypeVar("Model", bound=nn.Module)


def fsdp(
    model: Model, *, units: Iterable[nn.Module | type[nn.Module]] = (), **kwargs: Any
) -> Model:
    """Shard a model in place with FSDP2, and return it.

    Experts are sharded over their replicas, and everything else over all ranks. Under a mixed
    precision policy each ``Router`` keeps its own precision. ``set_requires_gradient_sync`` holds
    back the experts' reductions too. Build the optimizer afterwards.

    Args:
        model: After ``parallelize``, or not parallelized at all. It can be on the meta device.
        units: Modules, or classes of modules, to gather one at a time: usually the blocks.
        kwargs: For ``fully_shard``. A ``mesh`` applies to all but the experts, and must hold every
            batch.

    Example::

        fsdp(parallelize(model, mesh), units=model.blocks)
    """
    layout = layout_of(model)
    chosen = _checked_units(model, units)
    found = sharded_experts(model).values()
    check_unwrapped(model)
    check_not_offloaded(model)
    if not dist.is_initialized():
        raise ValueError("there is no process group; call torch.distributed.init_process_group")
    sharded = {p for experts, _ in found for p in experts.parameters()}
    kwargs["mesh"] = _dense_mesh(model, layout, sharded, kwargs.get("mesh"))
    if sharded & set(ignored := kwargs.get("ignored_params") or ()):
        raise ValueError("ignored_params holds experts, whose gradients nothing would then reduce")
    if whole := _unshardable(model):
        kwargs["ignored_params"] = ignored = {*ignored, *whole}
    sync_parameters(model)
    note_meta_buffers(model)

    policy: MixedPrecisionPolicy = kwargs.get("mp_policy") or MixedPrecisionPolicy()
    # Routing weights stay in fp32, and the enclosing unit has cast the tokens.
    inner = dataclasses.replace(policy, cast_forward_inputs=False, output_dtype=None)
    for experts, sharding in found:
        sharding.wrapper = "fsdp"
        if (replicas := sharding.layout.replicas) is None:
            sharding.dtype = policy.param_dtype
            kwargs["ignored_params"] = ignored = {*ignored, *experts.parameters()}
            continue
        options: dict[str, Any] = {"mesh": replicas, "mp_policy": inner}
        options["shard_placement_fn"] = functools.partial(_placement, parts=replicas.size())
        if not isinstance(kwargs.get("reshard_after_forward", True), bool):
            options["reshard_after_forward"] = (
                True  # A number of ranks is meant for the other mesh.
            )
        fully_shard(experts, **kwargs | options)
    for layer in (m for m in model.modules() if isinstance(m, SparseMLP)):
        _gather_once_for_all_chunks(layer)
        _keep_precision(layer, inner, kwargs)
    chosen.append(model)
    for module in chosen:
        if not isinstance(module, FSDPModule):
            fully_shard(module, **kwargs)
    return model


def holds_back_gradients(model: nn.Module) -> bool:
    """Whether FSDP is accumulating gradients, which no parameter's ``grad`` then shows."""
    units = (module for module in model.modules() if isinstance(module, FSDPModule))
    return any(map(internals.fsdp_holds_gradients, units))


def _unshardable(model: nn.Module) -> set[Tensor]:
    """Packed weights, under a torch whose FSDP takes only floating-point parameters."""
    if torch.__version__ >= "2.13":
        return set()
    packed = [m for m in model.modules() if isinstance(m, MLPExperts) and m._is_packed]
    if packed:
        warnings.warn(
            f"FSDP of torch {torch.__version__} cannot shard packed experts, so each replica holds "
            "its own whole; upgrade to torch 2.13",
            stacklevel=3,
        )
    return {tensor for experts in packed for tensor in experts._stored().values()}


def _checked_units(model: nn.Module, units: Iterable[Any]) -> list[nn.Module]:
    """The units, children before their parents."""
    modules = list(model.modules())
    if not isinstance(units, Iterable) or isinstance(units, str):
        raise TypeError(f"units must be a list of modules or of classes, got {units!r}")
    chosen: set[nn.Module] = set()
    for unit in units:
        matches = [
            m for m in modules if m is unit or (isinstance(unit, type) and isinstance(m, unit))
        ]
        if not matches:
            label = getattr(unit, "__name__", type(unit).__name__)
            raise ValueError(f"units holds a {label} that is not in the model")
        if type(matches[0]).forward is nn.Module.forward:
            raise ValueError(f"units holds a {type(matches[0]).__name__}; pass what is inside it")
        chosen.update(matches)
    return [module for module in reversed(modules) if module in chosen]


def _dense_mesh(
    model: nn.Module, layout: Layout | None, sharded: set[nn.Parameter], mesh: Any
) -> Any:
    if layout is None:
        return world_mesh() if mesh is None else mesh
    if mesh is not None:
        check_covers("mesh", mesh.mesh.flatten().tolist(), layout)
        return mesh
    # Dense layers under torch's own tensor parallelism have replicated_dim in use.
    split = any(isinstance(p, DTensor) and p not in sharded for p in model.parameters())
    return layout.batches if split and layout.batches is not None else layout.everyone


def _placement(parameter: Any, parts: int) -> Shard:
    """By expert where that comes out even, as it needs no copy; FSDP pads only that dimension."""
    sizes = parameter.to_local().shape
    return Shard(next((dim for dim, size in enumerate(sizes) if size % parts == 0), 0))


def _gather_once_for_all_chunks(layer: SparseMLP) -> None:
    dispatcher, experts = layer._dispatcher, layer.experts
    chunked = isinstance(dispatcher, ParallelDispatcher) and dispatcher.chunks > 1
    if chunked and isinstance(experts, FSDPModule):
        setattr(experts, SCOPE, _call)
        register_fsdp_forward_method(experts, SCOPE)


def _call(function: Callable[..., Tensor], *tensors: Tensor) -> Tensor:
    return function(*tensors)


def _keep_precision(layer: SparseMLP, policy: MixedPrecisionPolicy, kwargs: dict[str, Any]) -> None:
    """Make the gate a unit of its own, if it is to have another dtype than its neighbours."""
    dtypes = {p.dtype for p in layer.parameters() if p.requires_grad}
    for gate in layer.children():
        if policy_of(unwrapped(gate)) is None or isinstance(gate, FSDPModule):
            continue
        # A converted model's own router follows the policy, as it cannot mix dtypes.
        ours = isinstance(gate, Router)
        if len(dtypes) > 1 or (ours and policy.param_dtype is not None):
            options: dict[str, Any] = {"mp_policy": policy}
            if ours:
                options["mp_policy"] = MixedPrecisionPolicy(cast_forward_inputs=False)
            else:  # Its policy reads the weight after its forward.
                options["reshard_after_forward"] = False
            fully_shard(gate, **kwargs | options)
