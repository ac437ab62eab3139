"""One expert's matrix products, through whichever entry point is fastest for their size."""

import functools
import math

import torch
from torch import Tensor
from torch.nn import functional

from moe_torch.internals import onednn_linear, onednn_multiplies

# A call into oneDNN costs about as much as this many multiplications.
_ONEDNN_WORK = 1 << 20
_ONEDNN_NARROWEST = 32
# oneDNN cannot write in place, so a weight gradient is made in panels of this many elements.
_PANEL = 1 << 18
# Up to this many rows, MKL runs a batch of a weight's bands up to twice as fast as the whole,
# and its weight gradient, which it writes in place, as fast as oneDNN.
_FEW_ROWS, _BANDS, _BANDED_WEIGHT = 32, 16, 1 << 16
# Up to this many rows are never padded.
_EXACT_ROWS = 16
_DOT_ROWS = 6


def linear(rows: Tensor, weight: Tensor, out: Tensor | None = None) -> Tensor:
    """``rows[M, K] @ weight[N, K].T``, in ``out`` where that is free.

    The rows that follow ``out`` in its storage may be overwritten.
    """
    count, (outputs, inputs) = rows.shape[0], weight.shape
    if _is_widened(rows) and not _suits_dot_products(rows, weight):
        return _narrowed(linear(rows.float(), weight.float()), rows.dtype, out)
    if rows.dtype == torch.float32 and rows.is_cpu:
        if _suits_onednn(count, outputs, inputs) and _is_dense(weight):
            return onednn_linear(_extended(rows), weight)[:count]
        if count <= _FEW_ROWS and weight.stride(1) == 1 and outputs * inputs >= _BANDED_WEIGHT:
            bands = math.gcd(outputs, _BANDS)
            columns = rows.T.expand(bands, inputs, count)
            return _transposed(torch.bmm(weight.view(bands, -1, inputs), columns).flatten(0, 1))
    elif count > _EXACT_ROWS and _is_half_on_cpu(rows):
        if out is None or (room := _with_following_rows(out)) is None:
            return torch.mm(_extended(rows), weight.T)[:count]
        torch.mm(_extended(rows), weight.T, out=room)
        return out
    return functional.linear(rows, weight) if out is None else torch.mm(rows, weight.T, out=out)


def biased_linear(rows: Tensor, weight: Tensor, bias: Tensor, out: Tensor) -> None:
    """Write ``rows @ weight.T + bias`` to ``out``, with half precision rounded once."""
    if rows.element_size() > 2:
        torch.add(linear(rows, weight, out), bias, out=out)
    elif _is_widened(rows):
        torch.add(linear(rows.float(), weight.float()), bias, out=out)
    else:
        longer = _extended(rows) if rows.is_cpu else rows
        out.copy_(functional.linear(longer, weight, bias)[: rows.shape[0]])


def add_linear(rows: Tensor, weight: Tensor, out: Tensor) -> None:
    """``out += rows @ weight.T``, for so few inputs that the pass over ``out`` takes the time."""
    if _is_half_on_cpu(rows):
        out.add_(linear(rows, weight))
    else:
        out.addmm_(rows, weight.T)


def batched_linear(rows: Tensor, weight: Tensor) -> Tensor:
    """``linear`` for equal shares of ``rows[B * M, K]`` and ``weight[B, N, K]``."""
    rows = rows.unflatten(0, (weight.shape[0], -1))
    if rows.element_size() == 2 or weight.stride(2) != 1 or rows.shape[1] > 4:
        return torch.bmm(rows, weight.mT).flatten(0, 1)
    # MKL's kernel for very few columns.
    return torch.bmm(weight, rows.mT).mT.flatten(0, 1)


def most_batched_rows(like: Tensor) -> int:
    """Up to this many rows, the time goes to reading the weight, so padding is free."""
    return 16 if like.element_size() == 2 else 8


def outer(left: Tensor, right: Tensor, out: Tensor, add: bool = False) -> None:
    """Write, or add, ``left[M, N].T @ right[M, K]`` to ``out``."""
    if out.stride(1) != 1:
        left, right, out = right, left, out.T
    count, (outputs, inputs) = left.shape[0], out.shape
    if _is_widened(left):
        wide = out.float() if add else out.new_empty(out.shape, dtype=torch.float32)
        outer(left.float(), right.float(), wide, add)
        out.copy_(wide)
        return
    fp32 = left.dtype == torch.float32 and left.is_cpu
    if fp32 and count >= _FEW_ROWS and _suits_onednn(count, outputs, inputs):
        right, height = _padded(right).T, max(_PANEL // inputs, _ONEDNN_NARROWEST)
        for part, target in zip(left.split(height, 1), out.split(height), strict=True):
            panel = onednn_linear(_transposed(_padded(part)), right)
            (target.add_ if add else target.copy_)(panel)
        return
    if _is_half_on_cpu(left):
        left, right = _padded(left), _padded(right)
    if add:
        out.addmm_(left.T, right)
    elif inputs < _ONEDNN_NARROWEST < outputs:  # BLAS vectorises along the result's rows.
        out.copy_(torch.mm(right.T, left).T)
    else:
        torch.mm(left.T, right, out=out)


def product_dtype(rows: Tensor) -> torch.dtype:
    """The dtype in which ``linear`` multiplies these rows."""
    return torch.float32 if _is_widened(rows) else rows.dtype


@functools.cache
def onednn_beats_blas() -> bool:
    """In fp32 on AMD's CPUs with AVX-512, where MKL leaves about half of the speed unused."""
    cpu = torch.cpu.get_capabilities()
    available = torch.backends.mkl.is_available() and torch.backends.mkldnn.is_available()
    return bool(available and cpu.get("sse4a") and cpu.get("avx512_f"))  # Only AMD has SSE4a.


def _suits_onednn(count: int, outputs: int, inputs: int) -> bool:
    return (
        (count * outputs * inputs >= _ONEDNN_WORK and min(outputs, inputs) >= _ONEDNN_NARROWEST)
        and onednn_beats_blas()
        and bool(torch.backends.mkldnn.enabled)
    )


def _is_dense(weight: Tensor) -> bool:
    return weight.is_contiguous() or weight.T.is_contiguous()


def _is_widened(rows: Tensor) -> bool:
    """Without instructions for a 16-bit type, torch's products are 8 to 100 times slower in it."""
    return _is_half_on_cpu(rows) and not has_instructions(rows.dtype)


@functools.cache
def has_instructions(dtype: torch.dtype) -> bool:
    """With plain AVX-512, oneDNN takes bf16 too, but emulates it at a fraction of fp32's speed."""
    cpu = torch.cpu.get_capabilities()
    emulated = cpu.get("avx512_f") and not (cpu.get("avx512_bf16") or cpu.get("amx_bf16"))
    return onednn_multiplies(dtype) and not emulated


def _suits_dot_products(rows: Tensor, weight: Tensor) -> bool:
    """torch widens in registers there, which beats a widened copy for a few rows."""
    return rows.shape[0] <= _DOT_ROWS and weight.stride(1) == 1 and weight.dtype == rows.dtype


def _narrowed(result: Tensor, dtype: torch.dtype, out: Tensor | None) -> Tensor:
    return result.to(dtype) if out is None else out.copy_(result)


def _is_half_on_cpu(rows: Tensor) -> bool:
    """torch itself sends these to oneDNN, where the CPU has their instructions."""
    return rows.element_size() == 2 and rows.is_cpu


def bucket(count: int) -> int:
    """Round up to one of at most 16 sizes an octave.

    oneDNN compiles and keeps code for every shape, at about 1 ms and 600 KB each, and an expert's
    count changes with every step.
    """
    step = 1 if count <= _EXACT_ROWS else max(1 << (count.bit_length() - 5), 8)
    return -(-count // step) * step


def _padded(rows: Tensor) -> Tensor:
    """Contiguous, with zero rows up to a bucket."""
    extra = bucket(rows.shape[0]) - rows.shape[0]
    return torch.cat([rows, rows.new_zeros(extra, rows.shape[1])]) if extra else rows.contiguous()


def _extended(rows: Tensor) -> Tensor:
    """With any rows up to a bucket, for a product whose extra results are dropped."""
    longer = rows if rows.shape[0] <= _EXACT_ROWS else _with_following_rows(rows)
    return _padded(rows) if longer is None else longer


def _with_following_rows(rows: Tensor) -> Tensor | None:
    """A view up to a bucket, if the storage has the room."""
    count, width = bucket(rows.shape[0]), rows.shape[1]
    end = (rows.storage_offset() + count * width) * rows.element_size()
    fits = rows.is_contiguous() and end <= rows.untyped_storage().nbytes()
    return rows.as_strided((count, width), (width, 1)) if fits else None


def _transposed(rows: Tensor) -> Tensor:
    """``rows.T.contiguous()`` by way of the one kernel in torch that vectorises it."""
    (count, width), size = rows.shape, rows.numel()
    if width == 1:
        return rows.view(1, count)
    pixel = rows.as_strided((1, size, 1, 1), (size, 1, size, size))
    return torch.channel_shuffle(pixel, count).view(width, count)
