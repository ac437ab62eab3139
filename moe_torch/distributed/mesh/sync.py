"""Making all copies of a tensor agree."""

from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor

from moe_torch.distributed.mesh.agreement import check_same
from moe_torch.distributed.mesh.layout import merge
from moe_torch.distributed.mesh.sharding import layout_of
from moe_torch.layers.common.init import local_part
from moe_torch.layers.common.protocols import LocalDispatcher
from moe_torch.layers.ledger.ledger import Ledger

_WRAPPED_OVER = "_moe_torch_ranks"


def sync_parameters(model: nn.Module) -> None:
    """Give every copy of a parameter or persistent buffer the value that its first rank has.

    Shards are left alone: an expert is copied only to the ranks that hold the same expert.
    ``parallelize``, ``ddp`` and ``fsdp`` do this already. Every rank must call it.

    Example:
        >>> sync_parameters(nn.Linear(2, 2))  # A lone process has nothing to do.
    """
    layout = layout_of(model)
    if layout is not None:
        broadcast_state(model, layout.mesh)
    elif dist.is_initialized():
        broadcast_state(model, mesh_of(model))


def broadcast_state(model: nn.Module, mesh: DeviceMesh) -> None:
    tensors, groups = state_of(model), mesh.get_all_groups()
    facts = {name: f"{t.dtype}{list(t.shape)}{' on meta' * t.is_meta}" for name, t in tensors}
    check_same(facts, _group_over(mesh))
    for tensor in {id(t): t for _, t in tensors if not t.is_meta}.values():
        for group in _copies(tensor, groups):
            _broadcast(local_part(tensor)[0], group, mesh.device_type)


def confine(model: nn.Module, mesh: DeviceMesh) -> None:
    """Keep the collectives of a model that is not parallelized to the ranks of its wrapper."""
    for module in model.modules():
        if isinstance(module, Ledger):
            module.dispatcher = LocalDispatcher(mesh.get_all_groups())
    vars(model)[_WRAPPED_OVER] = _Ranks(mesh)


class _Ranks(NamedTuple):
    mesh: DeviceMesh | None = None

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return type(self), ()  # A copy of the model is outside the original's wrapper.


def mesh_of(model: nn.Module) -> DeviceMesh:
    """The ranks that hold copies of a model that is not parallelized."""
    meshes = (vars(module).get(_WRAPPED_OVER, _Ranks()).mesh for module in model.modules())
    return next((mesh for mesh in meshes if mesh is not None), None) or mesh_over(None)


def _group_over(mesh: DeviceMesh) -> dist.ProcessGroup:
    if mesh.ndim == 1:
        return mesh.get_group()
    return merge(mesh, mesh.mesh_dim_names or ()).get_group()


def state_of(model: nn.Module) -> list[tuple[str, Tensor]]:
    """The parameters and persistent buffers themselves, and not FSDP's gathered copies."""
    reshard(model)
    return [(k, v) for k, v in model.state_dict(keep_vars=True).items() if isinstance(v, Tensor)]


def reshard(model: nn.Module) -> None:
    """After a forward without backward, FSDP leaves some modules with gathered parameters."""
    for module in model.modules():
        if isinstance(module, FSDPModule):
            module.reshard()


def mesh_over(group: dist.ProcessGroup | None) -> DeviceMesh:
    """The ranks of a process group, by default all."""
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    device_type = (
        "cpu" if accelerator is None or dist.get_backend(group) == "gloo" else accelerator.type
    )
    ranks: dist.ProcessGroup = group or dist.group.WORLD  # type: ignore[assignment]
    return DeviceMesh.from_group(ranks, device_type, mesh_dim_names=("dp",))


def group_of(model: nn.Module) -> dist.ProcessGroup | None:
    """The ranks that hold ``model`` between them; None for a lone process."""
    if (layout := layout_of(model)) is not None:
        return layout.everyone.get_group()
    return dist.group.WORLD if dist.is_initialized() else None


def whole_group(model: nn.Module) -> dist.ProcessGroup | None:
    """``group_of``, for a save that needs all layers."""
    if (layout := layout_of(model)) is not None and layout.pipeline is not None:
        raise ValueError(
            "the model is on only some of the ranks, as a pipeline stage is; load its checkpoint "
            "into a whole model, and save that"
        )
    return group_of(model)


def _copies(tensor: Tensor, groups: list[dist.ProcessGroup]) -> list[dist.ProcessGroup]:
    """The groups along which ``tensor`` is repeated."""
    if not isinstance(tensor, DTensor):
        return groups
    mesh = tensor.device_mesh
    peers = set(mesh.mesh.flatten().tolist()) - {dist.get_rank()}
    outside = [group for group in groups if peers.isdisjoint(dist.get_process_group_ranks(group))]
    return outside + [
        mesh.get_group(i) for i, p in enumerate(tensor.placements) if p.is_replicate()
    ]


def _broadcast(tensor: Tensor, group: dist.ProcessGroup, device_type: str) -> None:
    if group.size() == 1 or not tensor.numel():
        return
    buffer = tensor.to(device_type).contiguous()
    # As bytes, since no backend takes every dtype.
    dist.broadcast(buffer.view(-1).view(torch.uint8), group=group, group_src=0)
    if buffer is not tensor:
        tensor.copy_(buffer)
