"""Optimizer groups, clipping and unscaling, for parameters that lie on different meshes."""

import math
from collections.abc import Hashable, Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from moe_core import checks
from moe_torch import internals
from moe_torch.distributed.mesh.stages import pipeline_layout
from moe_torch.distributed.mesh.sync import reshard
from moe_torch.layers.common.init import local_part
from moe_torch.layers.common.protocols import as_one_model
from moe_torch.layers.experts.mlp import MLPExperts


def parameter_groups(model: nn.Module) -> list[dict[str, Any]]:
    """The trainable parameters as optimizer groups, each of which is sharded over one mesh.

    The fused and foreach optimizers, which are the default on a GPU, cannot mix plain tensors with
    ``DTensor``s in a group. Each group has the ``"name"`` ``"dense"`` or ``"experts"``. There are
    the same two in every layout, so a scheduler's state carries over, unless you have put the
    parameters of one kind on several meshes yourself. ``model`` can be a list of pipeline stages.

    Example:
        >>> from moe_torch import SparseMLP
        >>> optimizer = torch.optim.AdamW(parameter_groups(SparseMLP(4, 16, 32)))
        >>> [(group["name"], len(group["params"])) for group in optimizer.param_groups]
        [('dense', 1), ('experts', 2)]
    """
    reshard(model := as_one_model(model))
    experts = {p for m in model.modules() if isinstance(m, MLPExperts) for p in m.parameters()}
    groups: dict[tuple[str, Hashable], list[Tensor]] = {}
    for p in model.parameters():
        if p.requires_grad:
            key = "experts" if p in experts else "dense", getattr(p, "device_mesh", None)
            groups.setdefault(key, []).append(p)
    return [{"name": key[0], "params": groups[key]} for key in sorted(groups, key=lambda k: k[0])]


@torch.no_grad()
def clip_grad_norm_(
    parameters: Tensor | Iterable[Tensor],
    max_norm: float,
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
    *,
    pipeline_mesh: DeviceMesh | None = None,
) -> Tensor:
    """torch's ``clip_grad_norm_``, over every rank's experts and FSDP's shards.

    Every rank must call it. It does not wait for the device, unless ``error_if_nonfinite``.

    Args:
        parameters: Any mix of plain tensors, taken to be the same on every rank, and ``DTensor``s.
        max_norm: Scale the gradients so that their norm is at most this.
        norm_type: The order of the norm: a positive number, or ``math.inf``.
        error_if_nonfinite: Raise a ``RuntimeError`` on every rank if the norm is NaN or infinite.
        pipeline_mesh: The ranks that hold the other stages' parameters, as ``mesh["pp"]``.
            Default: the ``pipeline_dim`` that ``parallelize`` was given.

    Returns:
        The norm before clipping, as a plain tensor that is the same on every rank.

    Example:
        >>> weight = nn.Parameter(torch.zeros(2))
        >>> weight.grad = torch.tensor([3.0, 4.0])
        >>> clip_grad_norm_([weight], 1.0), weight.grad
        (tensor(5.), tensor([0.6000, 0.8000]))
    """
    if isinstance(parameters, nn.Module):
        raise TypeError("parameters is a module; pass model.parameters()")
    if max_norm != math.inf:
        checks.check_number("max_norm", max_norm, 0)
    if norm_type != math.inf:
        checks.check_number("norm_type", norm_type, 0, above=True)
    if pipeline_mesh is not None and getattr(pipeline_mesh, "ndim", None) != 1:
        raise TypeError(
            f"pipeline_mesh must be a DeviceMesh of one dimension, got {pipeline_mesh!r}"
        )
    parameters = [parameters] if isinstance(parameters, Tensor) else list(parameters)
    for parameter in parameters:
        checks.check_tensor("each of parameters", parameter)
    if pipeline_mesh is None and (layout := pipeline_layout(parameters)) is not None:
        pipeline_mesh = layout.pipeline
    # These are the gradients' local parts, by the process groups that hold the rest of them.
    shards: dict[tuple[dist.ProcessGroup, ...], list[Tensor]] = {}
    device = None if pipeline_mesh is None else pipeline_mesh.device_type
    for parameter in parameters:
        if (grad := parameter.grad) is None:
            continue
        groups: tuple[dist.ProcessGroup, ...] = ()
        if isinstance(grad, DTensor) and isinstance(parameter, DTensor):
            if any(placement.is_partial() for placement in grad.placements):
                parameter.grad = grad = grad.redistribute(placements=parameter.placements)
            mesh, cuts = grad.device_mesh, enumerate(grad.placements)
            groups = tuple(mesh.get_group(i) for i, cut in cuts if not cut.is_replicate())
            device = mesh.device_type
        shards.setdefault(groups, []).append(local_part(grad)[0])
    if not shards and pipeline_mesh is None:
        return torch.tensor(0.0)

    grads = [grad for parts in shards.values() for grad in parts]
    like = torch.zeros((), device=device or grads[0].device)
    like = like.double() if any(g.dtype == torch.float64 for g in grads) else like.float()
    norms = [_norm(parts, groups, norm_type, like) for groups, parts in shards.items()]
    total: Tensor = torch.linalg.vector_norm(torch.stack([like, *norms]), norm_type)
    if pipeline_mesh is not None:  # The stages may have different dtypes.
        groups = (pipeline_mesh.get_group(),)
        total = _norm([total.double()], groups, norm_type, like.double()).to(like.dtype)
    if error_if_nonfinite and not total.isfinite():
        raise RuntimeError(f"the gradients' norm is {total.item()}, so they cannot be clipped")
    factor = (max_norm / (total + 1e-6)).clamp(max=1.0)
    for place, dtype in dict.fromkeys((grad.device, grad.dtype) for grad in grads):
        alike = [grad for grad in grads if (grad.device, grad.dtype) == (place, dtype)]
        internals.multiply_(alike, factor.to(place))
    return total


def support_loss_scalers() -> None:
    """Have ``GradScaler`` take gradients of several meshes, and skip a step on all stages alike."""
    internals.divide_unscaling(_for_unscaling)


def _for_unscaling(parameters: list[Tensor]) -> tuple[list[list[Tensor]], list[dist.ProcessGroup]]:
    lists: dict[Hashable, list[Tensor]] = {}
    for parameter in parameters:
        if (grad := parameter.grad) is not None:
            key = (grad.device_mesh, grad.placements) if isinstance(grad, DTensor) else None
            lists.setdefault(key, []).append(parameter)
    layout = pipeline_layout(parameters)
    return list(lists.values()), [] if layout is None else [layout.whole.get_group()]


def _norm(
    parts: list[Tensor], groups: tuple[dist.ProcessGroup, ...], order: float, like: Tensor
) -> Tensor:
    parts = [part for part in parts if part.numel()]
    norms = internals.norms(parts, order, like.dtype) if parts else [like]
    norm: Tensor = torch.linalg.vector_norm(torch.stack([n.to(like.device) for n in norms]), order)
    for group in groups:
        # The norms are gathered, as a reduction with MAX can lose a NaN.
        found = [torch.empty_like(norm) for _ in range(group.size())]
        dist.all_gather(found, norm, group=group)
        norm = torch.linalg.vector_norm(torch.stack(found), order)
    return norm
