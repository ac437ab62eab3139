"""What FP8 training needs beside the backends: its checks, and its rounding as operators."""

from typing import Any

import torch
from torch import Tensor

from moe_torch import internals
from moe_torch.formats import fp8_training
from moe_torch.formats.elements import E4M3
from moe_torch.formats.fp8_training import TILE

_WAY_OUT = "call set_expert_precision(model, None)"


def check_widths(hidden: int, width: int, owner: str) -> None:
    if hidden % TILE or width % TILE:
        raise ValueError(
            f"precision='fp8' scales tiles of {TILE}, but {owner} has hidden size {hidden} and "
            f"expert width {width} on this rank; make both multiples of {TILE}"
        )


def check_device(device: torch.device, backend: str) -> None:
    """Refuse a GPU without FP8, unless the emulation is asked for."""
    if device.type != "cuda" or backend == "torch":
        return
    gpu = torch.cuda.get_device_properties(device)
    if torch.version.hip or (gpu.major, gpu.minor) < (8, 9):
        raise ValueError(
            f"precision='fp8' needs NVIDIA's FP8 tensor cores (compute capability 8.9 or later), "
            f"and {device} is {gpu.name}; {_WAY_OUT}, or emulate it with backend='torch'"
        )


def round_value(tensor: Tensor) -> Tensor:
    """Round rows, or a stack of weights. The gradient passes unchanged."""
    return _apply(tensor, False)


def round_gradient(rows: Tensor) -> Tensor:
    """Leave rows as they are, and round their gradient."""
    return _apply(rows, True)


def refuse_second_derivative(*_: Any) -> None:
    raise RuntimeError(f"FP8 experts round their gradients, so these have none; {_WAY_OUT}")


def _apply(tensor: Tensor, in_backward: bool) -> Tensor:
    if internals.in_forward_mode():
        raise RuntimeError(f"FP8 experts have no forward-mode derivative; {_WAY_OUT}")
    result: Tensor = (_copy_op if in_backward else _round_op)(tensor)
    return result


@torch.library.custom_op("moe_torch::round_to_fp8", mutates_args=())
def _round_op(tensor: Tensor) -> Tensor:
    out = torch.empty_like(tensor)
    if tensor.dim() == 2:
        return out.copy_(fp8_training.rounded(tensor))
    for matrix, target in zip(tensor, out, strict=True):
        target.copy_(fp8_training.rounded(matrix, TILE))
    return out


@torch.library.custom_op("moe_torch::round_gradient_to_fp8", mutates_args=())
def _copy_op(rows: Tensor) -> Tensor:
    return rows.clone()


@torch.library.custom_op("moe_torch::round_gradient_to_fp8_backward", mutates_args=())
def _gradient_op(grad: Tensor) -> Tensor:
    return torch.empty_like(grad).copy_(fp8_training.rounded(grad))


for _op in (_round_op, _copy_op, _gradient_op):
    _op.register_fake(lambda tensor: torch.empty_like(tensor))
_round_op.register_autograd(lambda _, grad: grad)
_copy_op.register_autograd(lambda _, grad: _gradient_op(grad))
_gradient_op.register_autograd(refuse_second_derivative)


@torch.library.custom_op("moe_torch::to_fp8_bytes", mutates_args=())
def to_bytes(rows: Tensor) -> Tensor:
    """Each row's e4m3 values and then its scales, as uint8, which every collective takes."""
    values, scale = fp8_training.quantize(rows.contiguous())
    return torch.cat([values.view(torch.uint8), scale.view(torch.uint8)], 1)


@torch.library.custom_op("moe_torch::from_fp8_bytes", mutates_args=())
def from_bytes(data: Tensor, dtype: torch.dtype) -> Tensor:
    width = _width_of(data)
    scale = data[:, width:].view(torch.float32)
    return fp8_training.dequantize(data[:, :width].view(E4M3), scale, dtype)


@to_bytes.register_fake
def _(rows: Tensor) -> Tensor:
    return rows.new_empty(rows.shape[0], rows.shape[1] // TILE * (TILE + 4), dtype=torch.uint8)


@from_bytes.register_fake
def _(data: Tensor, dtype: torch.dtype) -> Tensor:
    return data.new_empty(data.shape[0], _width_of(data), dtype=dtype)


def _width_of(data: Tensor) -> int:
    return data.shape[1] // (TILE + 4) * TILE
