"""One expert's matrix products, through whichever entry point is fastest for the size and CPU."""

import math
from collections.abc import Iterable

import torch
from torch import Tensor
from torch.nn import functional

from moe_torch.internals import onednn_linear
from moe_torch.ops.torch_backend import cpu, layouts

# A call into oneDNN costs about as much as this many multiplications.
_ONEDNN_WORK = 1 << 20
_ONEDNN_NARROWEST = 32
# The elements of a temporary: oneDNN's result, and a widened or transposed part of an operand.
_ONEDNN_PANEL, _PANEL = 1 << 18, 1 << 20
# Up to this many rows, torch's dot products beat a widened copy of the weight.
_DOT_ROWS = 6
# Libraries repack their right operand. So for few rows, a weight of this size goes on the left.
_FEW_ROWS, _FEW_AMX_ROWS, LEFT_WEIGHT = 32, 128, 1 << 19
# On AMD, MKL runs a batch of even a small weight's bands up to twice as fast as the whole.
_BANDS, _BANDED_WEIGHT = 16, 1 << 16
# For a large weight's gradient, oneDNN transposes its left operand many times over.
_LARGE_WEIGHT, _MOST_TRANSPOSED_ROWS = 1 << 21, 768


def linear(rows: Tensor, weight: Tensor, out: Tensor | None = None) -> Tensor:
    """``rows[M, K] @ weight[N, K].T`` with any strides, in ``out`` where that is free.

    The rows that follow ``out`` in its storage may be overwritten.
    """
    count, (outputs, inputs) = rows.shape[0], weight.shape
    if is_widened(rows) and not _suits_dot_products(rows, weight):
        return _widened_linear(rows, weight, None, out)
    if _suits_onednn(rows, outputs, inputs) and is_dense(weight):
        return onednn_linear(layouts.extended(rows), weight)[:count]
    if _suits_bands(rows, weight):
        bands = math.gcd(outputs, _BANDS)
        columns = rows.T.expand(bands, inputs, count)
        return layouts.transposed(torch.bmm(weight.view(bands, -1, inputs), columns).flatten(0, 1))
    if outputs * inputs >= LEFT_WEIGHT and suits_left_weight(rows, count, weight):
        longer = layouts.extended(rows) if rows.element_size() == 2 else rows
        return torch.mm(weight, longer.T).T[:count]
    if count > layouts.EXACT_ROWS and _is_half_on_cpu(rows):
        if out is None or (room := layouts.with_following_rows(out)) is None:
            return torch.mm(layouts.extended(rows), weight.T)[:count]
        torch.mm(layouts.extended(rows), weight.T, out=room)
        return out
    return functional.linear(rows, weight) if out is None else torch.mm(rows, weight.T, out=out)


def biased_linear(rows: Tensor, weight: Tensor, bias: Tensor, out: Tensor) -> None:
    """Write ``rows @ weight.T + bias`` to ``out``, with half precision rounded once."""
    if rows.element_size() > 2:
        torch.add(linear(rows, weight, out), bias, out=out)
    elif is_widened(rows):
        _widened_linear(rows, weight, bias, out)
    else:
        longer = layouts.extended(rows) if rows.is_cpu else rows
        out.copy_(functional.linear(longer, weight, bias)[: rows.shape[0]])


def add_linear(rows: Tensor, weight: Tensor, out: Tensor) -> None:
    """``out += rows @ weight.T``, for so few inputs that the pass over ``out`` takes the time."""
    if _is_half_on_cpu(rows):
        out.add_(linear(rows, weight))
    else:
        out.addmm_(rows, weight.T)


def outer(left: Tensor, right: Tensor, out: Tensor, add: bool = False) -> None:
    """Write, or add, ``left[M, N].T @ right[M, K]`` to ``out``."""
    if out.stride(1) != 1:
        left, right, out = right, left, out.T
    count, (outputs, inputs) = left.shape[0], out.shape
    if is_widened(left):
        right, height = right.float(), _panel_height(inputs, count)
        for part, target in _panels(left, out, height):
            wide = target.float() if add else right.new_empty(target.shape)
            outer(part.float(), right, wide, add)
            target.copy_(wide)
    elif count >= _FEW_ROWS and _suits_onednn(left, outputs, inputs):
        # oneDNN cannot write in place, which is why MKL is as fast for few rows.
        right, height = layouts.padded(right).T, max(_ONEDNN_PANEL // inputs, _ONEDNN_NARROWEST)
        for part, target in _panels(left, out, height):
            panel = onednn_linear(layouts.transposed(layouts.padded(part)), right)
            (target.add_ if add else target.copy_)(panel)
    elif _is_half_on_cpu(left):
        ahead = outputs * inputs >= _LARGE_WEIGHT and count <= _MOST_TRANSPOSED_ROWS
        ahead = ahead and cpu.has_amx(left.dtype)
        right, height = layouts.padded(right), _panel_height(layouts.bucket(count), count)
        for part, target in _panels(left, out, height):
            columns = layouts.padded_columns(part) if ahead else layouts.padded(part).T
            _product(columns, right, target, add)
    else:
        _product(left.T, right, out, add)


def product_dtype(rows: Tensor) -> torch.dtype:
    """The dtype in which ``linear`` multiplies these rows."""
    return torch.float32 if is_widened(rows) else rows.dtype


def _product(left: Tensor, right: Tensor, out: Tensor, add: bool) -> None:
    if add:
        out.addmm_(left, right)
    elif out.shape[1] < _ONEDNN_NARROWEST < out.shape[0]:  # BLAS vectorises along the rows.
        out.copy_(torch.mm(right.T, left.T).T)
    else:
        torch.mm(left, right, out=out)


def _widened_linear(
    rows: Tensor, weight: Tensor, bias: Tensor | None, out: Tensor | None
) -> Tensor:
    """In fp32, with one panel of the weight widened at a time."""
    out = rows.new_empty(rows.shape[0], weight.shape[0]) if out is None else out
    wide, height = rows.float(), _panel_height(weight.shape[1], rows.shape[0])
    for start in range(0, weight.shape[0], height):
        span = slice(start, start + height)
        result = linear(wide, weight[span].float())
        out[:, span] = result if bias is None else result.add_(bias[span])
    return out


def _panels(left: Tensor, out: Tensor, height: int) -> Iterable[tuple[Tensor, Tensor]]:
    if height >= out.shape[0]:  # For a small weight, splitting would add a fifth to the time.
        return [(left, out)]
    return zip(left.split(height, 1), out.split(height), strict=True)


def _panel_height(width: int, count: int) -> int:
    """The other operand's ``count`` rows are repacked for each panel, so many need tall ones."""
    return max(_PANEL // width, _BANDS, min(2 * count, 1024)) // _BANDS * _BANDS


def _suits_onednn(rows: Tensor, outputs: int, inputs: int) -> bool:
    return (
        (cpu.onednn_beats_blas() and rows.dtype == torch.float32 and rows.is_cpu)
        and rows.shape[0] * outputs * inputs >= _ONEDNN_WORK
        and min(outputs, inputs) >= _ONEDNN_NARROWEST
        and bool(torch.backends.mkldnn.enabled)
    )


def _suits_bands(rows: Tensor, weight: Tensor) -> bool:
    return (
        (cpu.is_amd() and rows.dtype == torch.float32 and rows.is_cpu)
        and (rows.shape[0] <= _FEW_ROWS and weight.stride(1) == 1)
        and weight.numel() >= _BANDED_WEIGHT
    )


def suits_left_weight(rows: Tensor, count: int, weight: Tensor) -> bool:
    if not rows.is_cpu or weight.stride(-1) != 1:
        return False
    if rows.element_size() == 2:
        return count <= _FEW_AMX_ROWS and cpu.has_amx(rows.dtype)
    return count <= 4 if cpu.is_amd() else 8 <= count <= _FEW_ROWS


def _suits_dot_products(rows: Tensor, weight: Tensor) -> bool:
    """torch widens in registers there."""
    return rows.shape[0] <= _DOT_ROWS and weight.stride(1) == 1 and weight.dtype == rows.dtype


def is_dense(weight: Tensor) -> bool:
    return weight.is_contiguous() or weight.mT.is_contiguous()


def is_widened(rows: Tensor) -> bool:
    """Without instructions for a 16-bit type, torch's products are 8 to 100 times slower in it."""
    return _is_half_on_cpu(rows) and not cpu.has_instructions(rows.dtype)


def _is_half_on_cpu(rows: Tensor) -> bool:
    """torch itself sends these to oneDNN, where the CPU has their instructions."""
    return rows.element_size() == 2 and rows.is_cpu
