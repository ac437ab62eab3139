"""``fsdp``: FSDP2, with the experts on the mesh of their replicas."""

import dataclasses
import functools
import warnings
from collections.abc import Iterable
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.fsdp import (
    FSDPModule,
    MixedPrecisionPolicy,
    fully_shard,
)
from torch.distributed.tensor import DTensor, Shard

from moe_torch import internals
from moe_torch.distributed.ddp import check_covers, check_not_offloaded, check_unwrapped
from moe_torch.distributed.gradients import support_loss_scalers
from moe_torch.distributed.mesh.layout import Layout, merge
from moe_torch.distributed.mesh.meta_buffers import note_meta_buffers
from moe_torch.distributed.mesh.sharding import layout_of, sharded_experts
from moe_torch.distributed.mesh.stages import note_stage
from moe_torch.distributed.mesh.sync import confine, mesh_over, sync_parameters
from moe_torch.layers.block import MoEBlock
from moe_torch.layers.common import baseline
from moe_torch.layers.common.peft_wrappers import unwrapped
from moe_torch.layers.common.protocols import is_pipeline_stage
from moe_torch.layers.experts.mlp import MLPExperts, mixed_precision_refusal
from moe_torch.layers.router.policy import policy_of
from moe_torch.layers.router.router import Router
from moe_torch.layers.sparse_mlp import SparseMLP

Model = TypeVar("Model", bound=nn.Module)


def fsdp(
    model: Model, *, units: Iterable[nn.Module | type[nn.Module]] = (), **kwargs: Any
) -> Model:
    """Shard a model in place with FSDP2, and return it.

    Experts are sharded over their replicas, and everything else over all ranks. Under a mixed
    precision policy each ``Router`` keeps its own precision. ``set_requires_gradient_sync`` holds
    back the experts' reductions too. Build the optimizer afterwards.

    A layer's experts and router are gathered when the unit around them starts, so call the unit and
    not its parts. After ``to_empty``, our layers' ``reset_parameters`` gives the weights of one
    process, and torch's own does not. Before torch 2.13, packed experts stay whole, with a warning.

    Args:
        model: After ``parallelize``, or not parallelized at all. It can be on the meta device.
        units: Modules, or classes of modules, to gather one at a time: usually the blocks.
        kwargs: For ``fully_shard``. A ``mesh`` applies to all but the experts, and must hold every
            batch.

    Example::

        fsdp(parallelize(model, mesh), units=model.blocks)
    """
    internals.try_fsdp()
    layout = layout_of(model)
    chosen = _checked_units(model, units)
    found = sharded_experts(model).values()
    check_unwrapped(model)
    check_not_offloaded(model)
    policy: MixedPrecisionPolicy = kwargs.get("mp_policy") or MixedPrecisionPolicy()
    _check_roundings(model, policy.param_dtype)
    if not dist.is_initialized():
        raise ValueError("there is no process group; call torch.distributed.init_process_group")
    sharded = {p for experts, _ in found for p in experts.parameters()}
    given = kwargs.get("mesh")
    kwargs["mesh"], layers_mesh = _dense_meshes(model, layout, sharded, given)
    if sharded & set(ignored := kwargs.get("ignored_params") or ()):
        raise ValueError("ignored_params holds experts, whose gradients nothing would then reduce")
    if whole := _unshardable(model):
        kwargs["ignored_params"] = ignored = {*ignored, *whole}
    if layout is None and given is not None:
        confine(model, given)
    resume = baseline.suspend(model)
    sync_parameters(model)
    note_meta_buffers(model)

    # Routing weights stay in fp32, and the enclosing unit has cast the tokens.
    inner = dataclasses.replace(policy, cast_forward_inputs=False, output_dtype=None)
    if layout is not None and layout.pipeline is not None:  # Or each microbatch gathers twice.
        kwargs.setdefault("reshard_after_forward", False)
    hosts = _hosts(model, chosen)

    def hosts_of(part: nn.Module) -> list[nn.Module]:
        return [host for layer, host in hosts.items() if part in layer.children()]

    for experts, sharding in found:
        sharding.wrapper = "fsdp"
        if (replicas := sharding.layout.replicas) is None:
            sharding.dtype = policy.param_dtype
            kwargs["ignored_params"] = ignored = {*ignored, *experts.parameters()}
            continue
        options: dict[str, Any] = {"mesh": replicas, "mp_policy": inner}
        options["shard_placement_fn"] = functools.partial(_placement, parts=replicas.size())
        if not isinstance(kwargs.get("reshard_after_forward", True), bool):
            options["reshard_after_forward"] = True  # A number of ranks is for the other mesh.
        _nest(experts, hosts_of(experts), kwargs | options)
    sparse = (MoEBlock, SparseMLP)
    in_layers = kwargs if layers_mesh is None else kwargs | {"mesh": layers_mesh}
    for layer in hosts:
        for gate, own in _gate_policies(layer, inner).items():
            _nest(gate, hosts_of(gate), in_layers | {"mp_policy": own})
    if layers_mesh is not None:
        chosen[:0] = _checked_units(model, [m for m in model.modules() if isinstance(m, sparse)])
    chosen.append(model)
    for module in chosen:
        if not isinstance(module, FSDPModule):
            fully_shard(module, **in_layers if isinstance(module, sparse) else kwargs)
    resume()
    model.register_forward_pre_hook(_follow_schedule)
    note_stage(model, layout)
    if any(parameter.requires_grad for parameter in ignored):  # Their gradients stay plain.
        support_loss_scalers()
    return model


def holds_back_gradients(model: nn.Module) -> bool:
    """Whether FSDP is accumulating gradients, which no parameter's ``grad`` then shows."""
    units = (module for module in model.modules() if isinstance(module, FSDPModule))
    return any(map(internals.fsdp_holds_gradients, units))


def _check_roundings(model: nn.Module, dtype: torch.dtype | None) -> None:
    for module in model.modules() if dtype is not None else ():
        experts = unwrapped(module)
        format = experts.storage.rounding if isinstance(experts, MLPExperts) else None
        if format is not None and any(p.dtype != dtype for p in module.parameters()):
            raise ValueError(mixed_precision_refusal(format))


def _unshardable(model: nn.Module) -> set[Tensor]:
    """Packed weights, under a torch whose FSDP takes only floating-point parameters."""
    if torch.__version__ >= "2.13":
        return set()
    packed = [m for m in model.modules() if isinstance(m, MLPExperts) and m.storage.is_packed]
    if packed:
        warnings.warn(
            f"FSDP of torch {torch.__version__} cannot shard packed experts, so each replica holds "
            "its own whole; upgrade to torch 2.13",
            stacklevel=3,
        )
    return {tensor for experts in packed for tensor in experts.storage.tensors(experts).values()}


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
        if not matches and isinstance(unit, type) and is_pipeline_stage(model):
            continue  # Another stage has such units.
        if not matches:
            label = getattr(unit, "__name__", type(unit).__name__)
            raise ValueError(f"units holds a {label} that is not in the model")
        if type(internals.uncompiled(matches[0])).forward is nn.Module.forward:
            raise ValueError(f"units holds a {type(matches[0]).__name__}; pass what is inside it")
        chosen.update(matches)
    return [module for module in reversed(modules) if module in chosen]


def _dense_meshes(
    model: nn.Module, layout: Layout | None, sharded: set[nn.Parameter], mesh: Any
) -> tuple[Any, Any]:
    """The mesh of all but the experts, and another for the sparse layers if they need one."""
    if layout is None:
        return mesh_over(None) if mesh is None else mesh, None
    # Dense layers under torch's own tensor parallelism have replicated_dim or sequence_dim in use.
    split = [p for p in model.parameters() if isinstance(p, DTensor) and p not in sharded]
    used = {name for p in split for name in p.device_mesh.mesh_dim_names or ()}
    if layout.sequence_dim in used:
        others = [name for name in layout.mesh.mesh_dim_names or () if name not in used]
        if not others and mesh is None:
            raise ValueError(
                f"dense layers are sharded along sequence_dim={layout.sequence_dim!r}, which "
                "leaves FSDP no dimension; add one to the mesh, of size 1 if need be"
            )
        return merge(layout.mesh, others) if mesh is None else mesh, layout.everyone
    if mesh is not None:
        check_covers("mesh", mesh.mesh.flatten().tolist(), layout)
        return mesh, None
    return layout.batches if split and layout.batches is not None else layout.everyone, None


def _placement(parameter: Any, parts: int) -> Shard:
    """By expert where that comes out even, as it needs no copy; FSDP pads only that dimension."""
    sizes = parameter.to_local().shape
    return Shard(next((dim for dim, size in enumerate(sizes) if size % parts == 0), 0))


def _hosts(model: nn.Module, units: list[nn.Module]) -> dict[SparseMLP, nn.Module]:
    """For each sparse layer, the module around whose calls its experts and router are gathered.

    That is its unit, so that the gather overlaps what comes before, and a compiled unit has no hook
    inside. The root of several layers would gather all at once, so there it is the layer itself.
    """
    layers = [module for module in model.modules() if isinstance(module, SparseMLP)]
    hosts: dict[SparseMLP, nn.Module] = {layer: layer for layer in layers}
    for unit in reversed([*units, model] if len(layers) == 1 else units):
        hosts |= {module: unit for module in unit.modules() if isinstance(module, SparseMLP)}
    return hosts


def _nest(part: nn.Module, hosts: list[nn.Module], options: dict[str, Any]) -> None:
    fully_shard(part, **options)
    if len(hosts) == 1:  # Layers can share a part.
        internals.move_fsdp_hooks(part, hosts[0])


def _gate_policies(
    layer: SparseMLP, policy: MixedPrecisionPolicy
) -> dict[nn.Module, MixedPrecisionPolicy]:
    """The gate, if it is to have another dtype than its neighbours and so a unit of its own."""
    dtypes, found = {p.dtype for p in layer.parameters() if p.requires_grad}, {}
    for gate in layer.children():
        if policy_of(unwrapped(gate)) is None or isinstance(gate, FSDPModule):
            continue
        # A converted model's own router follows the policy, as it cannot mix dtypes.
        ours = isinstance(gate, Router)
        if len(dtypes) > 1 or (ours and policy.param_dtype is not None):
            found[gate] = MixedPrecisionPolicy(cast_forward_inputs=False) if ours else policy
    return found


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _follow_schedule(model: Any, args: Any) -> None:
    """A split backward looks for its weights among the gathered parameters, and misses others."""
    if (pipeline := internals.running_pipeline()) is not None and pipeline.splits_backward:
        if torch.__version__ < "2.12":  # It frees an autograd Function between the halves.
            raise ValueError(
                "this schedule splits backward, which fails in torch 2.11; upgrade torch to 2.13, "
                "or use another schedule"
            )
        model.set_reshard_after_forward(False)
