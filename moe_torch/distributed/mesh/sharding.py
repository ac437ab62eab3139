"""Cutting the experts' stacked parameters into ``DTensor``s, and reading this rank's part."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Shard
from torch.nn import functional

from moe_core import checks
from moe_torch.distributed.mesh.collectives import AllGather, Slices, start, wait
from moe_torch.distributed.mesh.layout import Layout, size_of
from moe_torch.layers.common.protocols import LAYOUT, Dim
from moe_torch.layers.experts.mlp import MLPExperts
from moe_torch.ops.tensors import compute_dtype


class ExpertSharding:
    """The ``Sharding`` of one ``MLPExperts``.

    Attributes:
        folded: For each parameter whose ``2 * I`` is stored as ``[2, I]``, where the 2 is.
        wrapper: ``"ddp"`` or ``"fsdp"``, once one of them reduces the gradients.
        dtype: FSDP's ``param_dtype``, where there are no replicas for FSDP to shard over.
    """

    def __init__(self, experts: MLPExperts, layout: Layout) -> None:
        self.layout, self.num_experts = layout, experts.num_experts
        held = experts.num_experts // size_of(layout.mesh, layout.expert_dims)
        first = 0 if layout.experts is None else layout.experts.get_local_rank() * held
        self.own = range(first, first + held)
        self.wrapper: str | None = None
        self.dtype: torch.dtype | None = None
        self._dims, self._hidden_size = experts.storage.dims(experts), experts.hidden_size
        self._tensor_rank = (
            layout.mesh.get_local_rank(layout.tensor_dim) if layout.tensor_dim else 0
        )
        self._tensor_group = (
            layout.mesh.get_group(layout.tensor_dim).group_name if layout.tensor_dim else ""
        )
        self.parts = size_of(layout.mesh, [layout.tensor_dim])
        self._same_tokens: tuple[str, int, int] | None = None
        if (copies := layout.gradient_ratio[0]) > 1:
            same = layout.mesh.get_group(layout.replicated_dim)
            self._same_tokens = same.group_name, copies, same.rank()
        self._casts: dict[str, Tensor] | None = None
        self.folded = {
            name: dims.index(Dim.GATE_THEN_UP)
            for name, dims in self._dims.items()
            if layout.tensor_dim is not None and Dim.GATE_THEN_UP in dims
        }

    def __getstate__(self) -> dict[str, Any]:
        # A copy of the model is outside the original's DDP.
        return vars(self) | ({"wrapper": None} if self.wrapper == "ddp" else {})

    @property
    def expert_indices(self) -> list[int]:
        return list(self.own)

    def local(self, name: str, parameter: Tensor, casts: bool = True) -> Tensor:
        if not isinstance(parameter, DTensor):
            raise ValueError(
                f"the parallelized experts' {name} is not sharded; add and replace parameters "
                "before parallelize, and load weights with load_checkpoint"
            )
        part: Tensor = parameter.to_local()
        if not part.is_floating_point():  # Packed.
            return part
        value = self._cast(name, part.detach()) if casts else part.detach()
        dims, (copies, parts) = self._dims[name], self.layout.gradient_ratio
        if torch.compiler.is_compiling():  # It cannot trace a Function that keeps a dynamic number.
            factor = part.new_full((), copies, dtype=checks.wide_dtype(part.dtype)) / parts
            part = _Scaled.apply(part, factor).to(value.dtype)  # type: ignore[no-untyped-call]
        else:
            # The matrices' gradients come fresh from a product, so nothing else can see them.
            fresh = len(dims) == 3 and Dim.RANK not in dims
            part = _ScaledCast.apply(part, value, copies / parts, fresh)  # type: ignore[no-untyped-call]
        if (dim := self.folded.get(name)) is not None:
            return part.flatten(dim, dim + 1)
        if self.layout.tensor_dim is None or dims[split_dim(dims)] is not Dim.HIDDEN:
            return part
        if Dim.RANK in dims:
            return self._gathered(part, split_dim(dims))
        # Each rank adds its share of the output's columns.
        before = self._tensor_rank * part.shape[1]
        return functional.pad(part, (before, parameter.shape[1] - before - part.shape[1]))

    def share(self, name: str, whole: Tensor) -> Tensor:
        if self._same_tokens is not None:
            whole = _with_summed_gradient(whole, *self._same_tokens)
        dims, part = self._dims[name], whole[self.own.start : self.own.stop]
        if self.layout.tensor_dim is not None and dims[dim := split_dim(dims)] is not Dim.HIDDEN:
            halves = part.unflatten(dim, (2 if name in self.folded else 1, self.parts, -1))
            part = halves.select(dim + 1, self._tensor_rank).flatten(dim, dim + 1)
        return part

    def distribute(self, adapter: nn.Module) -> None:
        if self._hidden_size % self.parts:
            raise ValueError(
                f"the {self.parts} ranks of tensor_dim={self.layout.tensor_dim!r} do not divide "
                f"hidden_size={self._hidden_size}, along which they would split an adapter"
            )
        if self.wrapper is not None:
            raise ValueError(
                f"{self.wrapper} would not reduce the gradients of a new adapter; add it first"
            )
        self.shard(adapter, "adapter")

    def shard(self, module: nn.Module, prefix: str = "") -> None:
        """Replace every parameter of ``module`` with this rank's part of it."""
        for name, whole in list(module.named_parameters(prefix)):
            owner, _, leaf = name.removeprefix(prefix).lstrip(".").rpartition(".")
            parameter = nn.Parameter(self._cut(name, whole.detach()), whole.requires_grad)
            module.get_submodule(owner).register_parameter(leaf, parameter)

    def adopt(self, experts: MLPExperts) -> None:
        """Shard weights that were just given to ``experts``, and hold only this rank's experts."""
        self._dims = experts.storage.dims(experts)
        for name, own in experts.storage.tensors(experts).items():
            part = self._cut(name, own.detach(), of_all=False)
            experts.register_parameter(name, nn.Parameter(part, requires_grad=False))
        experts.storage.mark_parameters(experts)

    @contextmanager
    def casting_once(self) -> Iterator[None]:
        """Let all chunks share one low-precision copy of the weights."""
        self._casts = {}
        try:
            yield
        finally:
            self._casts = None

    def _cast(self, name: str, part: Tensor) -> Tensor:
        casts = {} if self._casts is None else self._casts
        if name not in casts:
            part = part.to(self.dtype or part.dtype)
            casts[name] = part.to(compute_dtype(part))
        return casts[name]

    def _gathered(self, part: Tensor, dim: int) -> Tensor:
        """An adapter's factor on the hidden side, which every part of the width needs whole."""
        rows = part.movedim(dim, 0)
        gather = AllGather(self._tensor_group, self.parts, rows.shape[0], rows.shape[0])
        whole = wait(start(rows.flatten(1), gather, False))
        return whole.view(-1, *rows.shape[1:]).movedim(0, dim).contiguous()

    def _cut(self, name: str, whole: Tensor, of_all: bool = True) -> DTensor:
        mesh = self.layout.weights
        dims = [] if self.layout.experts is None else [0]
        if name in self.folded:
            whole = whole.unflatten(self.folded[name], (2, -1))
        if self.layout.tensor_dim is not None:
            dims.append(split_dim(self._dims[name]) + (name in self.folded))
        part = whole
        for axis, dim in enumerate(dims):
            if of_all or dim:
                part = part.chunk(mesh.size(axis), dim)[mesh.get_local_rank(axis)]
        if part is not whole:
            part = part.clone(memory_format=torch.contiguous_format)
        return DTensor.from_local(part, mesh, [Shard(dim) for dim in dims], run_check=False)


class _ScaledCast(torch.autograd.Function):
    """``value``, which is ``part`` or a cast of it, with a scaled gradient and no copy."""

    @staticmethod
    def forward(ctx: Any, part: Tensor, value: Tensor, factor: float, fresh: bool) -> Tensor:
        ctx.factor, ctx.dtype, ctx.fresh = factor, part.dtype, fresh
        return value.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        grad = grad.to(ctx.dtype)
        if ctx.factor != 1:
            in_place = ctx.fresh and grad.is_contiguous() and not torch.is_grad_enabled()
            grad = grad.mul_(ctx.factor) if in_place else grad * ctx.factor
        return grad, None, None, None


class _Scaled(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, part: Tensor, factor: Tensor) -> Tensor:
        ctx.save_for_backward(factor)
        return part.view_as(part)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad * ctx.saved_tensors[0], None


def _with_summed_gradient(whole: Tensor, group: str, ranks: int, rank: int) -> Tensor:
    """Ranks with the same tokens share the work, and a wrapper takes each to have done it all."""
    part = wait(start(whole.flatten(1), Slices(group, ranks, rank, whole.shape[0]), False))
    rows = wait(start(part, AllGather(group, ranks, part.shape[0], part.shape[0]), False))
    return rows[: whole.shape[0]].view(whole.shape)


def split_dim(dims: tuple[Dim, ...]) -> int:
    """The dimension that ``tensor_dim`` cuts: the width, or else the hidden size."""
    return next(dims.index(dim) for dim in (Dim.GATE_THEN_UP, Dim.WIDTH, Dim.HIDDEN) if dim in dims)


def folded_parameters(model: nn.Module) -> dict[Tensor, int]:
    """Those whose ``2 * I`` is held as ``[2, I]``, and where the 2 is."""
    return {
        parameter: sharding.folded[name]
        for experts, sharding in sharded_experts(model).values()
        for name, parameter in experts.named_parameters()
        if name in sharding.folded
    }


def sharded_experts(model: nn.Module) -> dict[str, tuple[MLPExperts, ExpertSharding]]:
    """Every parallelized ``MLPExperts`` in ``model``, by name."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    return {
        name: (module, module.storage.sharding)
        for name, module in model.named_modules()
        if isinstance(module, MLPExperts) and isinstance(module.storage.sharding, ExpertSharding)
    }


def layout_of(model: nn.Module) -> Layout | None:
    """The first layer's layout; the others may differ only in how they shard the experts."""
    layouts = [sharding.layout for _, sharding in sharded_experts(model).values()]
    layouts += [vars(module)[LAYOUT] for module in model.modules() if LAYOUT in vars(module)]
    if len({(each.mesh, each.replicated_dim, each.pipeline) for each in layouts}) > 1:
        raise ValueError(
            "the model's layers were parallelized with different meshes, replicated_dim or "
            "pipeline_dim; use one of each"
        )
    return layouts[0] if layouts else None
