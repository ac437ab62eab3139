"""Initial weights that depend on torch's seed and an expert's number, and not on the ranks."""

import math
from collections.abc import Iterable, Sequence
from typing import Any, TypedDict

import torch
from torch import Tensor, nn

from moe_core import checks


class Factory(TypedDict):
    """The keywords that place a new parameter."""

    device: torch.types.Device
    dtype: torch.dtype | None


def checked_factory(device: torch.types.Device, dtype: torch.dtype | None) -> Factory:
    if dtype is not None and not (isinstance(dtype, torch.dtype) and dtype.is_floating_point):
        raise TypeError(f"dtype must be a floating-point torch.dtype, got {dtype!r}")
    return {"device": device, "dtype": dtype}


def check_sizes(init_std: float | None = None, **sizes: int) -> None:
    for name, size in sizes.items():
        checks.check_int(name, size)
    if init_std is not None:
        checks.check_number("init_std", init_std, 0)


def blank_linear(inputs: int, outputs: int, bias: bool, factory: Factory) -> nn.Linear:
    """Uninitialised, so that only ``reset_parameters`` draws from torch's generator."""
    layer = nn.Linear(inputs, outputs, bias, "meta", factory["dtype"])
    return layer.to_empty(device=torch.empty(0, **factory).device)


def weight_std(fan_in: int, init_std: float | None) -> float:
    """``sqrt(0.1 / fan_in)``, from Switch Transformers, unless the user chose."""
    return math.sqrt(0.1 / fan_in) if init_std is None else init_std


@torch.no_grad()
def initialize(parameters: Iterable[tuple[Tensor | None, float]], *, stacked: bool) -> None:
    """Fill each ``(parameter, std)`` with normal numbers, from one seed of torch's generator.

    With ``stacked``, the first dimension numbers experts, and each draws from a stream of its own.
    A ``DTensor`` gets its part of what one process would draw.
    Meta tensors draw nothing, so a later reset gives what direct construction would have.
    """
    real = [(p, std) for p, std in parameters if p is not None and not p.is_meta]
    if not real:
        return
    seed = int(torch.randint(2**31, (), device="cpu"))
    for position, (parameter, std) in enumerate(real):
        if std == 0:
            parameter.zero_()
            continue
        local, box = local_part(parameter)
        if not stacked:
            local.copy_(_draw(parameter.shape, std, local.device, seed + position)[box])
            continue
        for number, part in enumerate(local, box[0].start):
            stream = seed + number * len(real) + position
            part.copy_(_draw(parameter.shape[1:], std, local.device, stream)[box[1:]])


def is_dtensor(x: object) -> bool:
    """Importing ``DTensor`` would slow down every start."""
    return isinstance(x, Tensor) and hasattr(x, "device_mesh")


def local_part(tensor: Tensor) -> tuple[Tensor, tuple[slice, ...]]:
    """What this rank holds of a plain tensor or a ``DTensor``, and where that lies in the whole."""
    if not is_dtensor(tensor):
        return tensor.detach(), tuple(slice(0, size) for size in tensor.shape)
    sharded: Any = tensor.detach()
    return sharded.to_local(), box_at(sharded, sharded.device_mesh.get_coordinate())


def box_at(tensor: Any, coordinate: Sequence[int]) -> tuple[slice, ...]:
    """The part of a ``DTensor`` that the rank at a coordinate of its mesh holds."""
    box = [slice(0, size) for size in tensor.shape]
    cuts = zip(tensor.placements, tensor.device_mesh.shape, coordinate, strict=True)
    # A strided shard is FSDP's cut of what the later mesh dimensions have left.
    for placement, parts, index in sorted(cuts, key=lambda cut: hasattr(cut[0], "split_factor")):
        if (dim := getattr(placement, "dim", None)) is not None:
            start, stop = box[dim].start, box[dim].stop
            step = -((start - stop) // parts)
            box[dim] = slice(*(min(start + step * i, stop) for i in (index, index + 1)))
    return tuple(box)


def _draw(shape: torch.Size, std: float, device: torch.device, seed: int) -> Tensor:
    generator = torch.Generator(device).manual_seed(seed)
    values = torch.empty(shape, dtype=torch.float32, device=device)
    return values.normal_(0, std, generator=generator)


def is_partitioned(tensor: Tensor) -> bool:
    """Whether DeepSpeed's ZeRO 3 holds it, and so leaves it empty between its uses."""
    return "ds_id" in vars(tensor)
