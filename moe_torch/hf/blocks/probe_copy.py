"""A small copy of a native block, with random fp32 weights on the CPU, for conversion to try."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from moe_torch import internals
from moe_torch.hf import private_api
from moe_torch.hf.blocks.copies import empty_copy, settings_of
from moe_torch.hf.blocks.families import Family, stock_name
from moe_torch.hf.interface.experts_layout import layout_of, names_of, projections_of
from moe_torch.layers.common.peft_wrappers import variants
from moe_torch.layers.router.policy import RoutingPolicy

_WIDTH = 4  # Of an expert.
_MOST_DRAWN = 2**22  # Larger tensors are overlapping views of a short one.


def replica_of(block: nn.Module, family: Family, *, whole: bool) -> Any:
    """Without ``whole``, the router and the experts are its only children."""
    replica = _with_random_tensors(block)
    for name, child in internals.children(block).items():
        if name == "experts":
            replica.experts = _narrow(variants(child)[0])
        elif whole or name == family.gate:
            replica.add_module(name, _replica(child))
    if family.bias is not None:
        path, _, name = family.bias.rpartition(".")
        # Biased scores of both signs, as some routers close a group by setting its scores to 0.
        getattr(replica.get_submodule(path), name).uniform_(-0.75, 0)
    return replica


def kind_of(module: nn.Module) -> tuple[Any, ...]:
    """Equal for blocks whose replicas are equal, so that one check serves all layers."""
    module = variants(module)[0]
    settings = {k: v for k, v in settings_of(module).items() if k not in ("layer_idx", "training")}
    plain = (bool, int, float, str, type(None))
    tensors = (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False))
    return (
        type(module),
        tuple((k, v) for k, v in settings.items() if isinstance(v, plain)),
        id(settings.get("config")),
        tuple((name, tensor.shape) for name, tensor in tensors),
        tuple((name, kind_of(child)) for name, child in _children(module).items()),
    )


def _children(module: nn.Module) -> dict[str, nn.Module]:
    children = internals.children(module).items()
    return {name: child for name, child in children if not isinstance(child, RoutingPolicy)}


def _replica(module: Any) -> nn.Module:
    module = variants(module)[0]
    if hasattr(module, "in_features") and stock_name(module) is None:  # Quantized ones too.
        inputs, outputs = module.in_features, module.out_features
        module = nn.Linear(inputs, outputs, getattr(module, "bias", None) is not None, "meta")
    replica: nn.Module = _with_random_tensors(module)
    for name, child in _children(module).items():
        replica.add_module(name, _replica(child))
    return replica


def _narrow(experts: Any) -> nn.Module:
    narrow = empty_copy(experts)
    layout, (count, hidden, _) = layout_of(experts), projections_of(experts)[1].data.shape
    shapes = ((_WIDTH * (1 + layout.gated), hidden), (hidden, _WIDTH))
    for name, (outputs, inputs) in zip(names_of(experts), shapes, strict=True):
        weight = _random((count, outputs, inputs))
        setattr(narrow, name, nn.Parameter(weight.mT if layout.transposed else weight))
        if layout.bias:
            setattr(narrow, f"{name}_bias", nn.Parameter(_random((count, outputs))))
    for name, child in _children(experts).items():
        narrow.add_module(name, _replica(child))
    private_api.run_eagerly(narrow)
    return narrow  # type: ignore[no-any-return]


def _with_random_tensors(module: nn.Module) -> Any:
    replica = empty_copy(module)
    for name, tensor in (*module.named_parameters("", False), *module.named_buffers("", False)):
        if tensor.is_floating_point():
            replica.register_buffer(name, _random(tuple(tensor.shape)))
        else:  # A hash router's table. Equal experts would have equal weights under any formula.
            replica.register_buffer(name, torch.arange(tensor.shape[-1]).expand(tensor.shape))
    if isinstance(module, nn.Linear) and module.bias is None:
        replica.register_buffer("bias", None)
    return replica


def _random(shape: tuple[int, ...]) -> Tensor:
    """Scales near 1, or matrices that keep the size of their input."""
    if len(shape) < 2:
        return torch.rand(shape, dtype=torch.float32) + 0.5
    std = 1 / math.sqrt(max(shape[-1], 1))
    if math.prod(shape) <= _MOST_DRAWN:
        return torch.randn(shape, dtype=torch.float32) * std
    strides = [1 + 2 * position for position in reversed(range(len(shape)))]
    values = torch.randn(sum(map(math.prod, zip(shape, strides, strict=True))), dtype=torch.float32)
    return (values * std).as_strided(shape, strides)
