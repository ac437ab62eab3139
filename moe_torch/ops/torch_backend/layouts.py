"""Rows padded to the few counts that oneDNN should see, and fast transposed copies."""

import torch
from torch import Tensor

# Up to this many rows are never padded.
EXACT_ROWS = 16


def bucket(count: int) -> int:
    """Round up to one of at most 16 sizes an octave.

    oneDNN compiles and keeps code for every shape, at about 1 ms and 600 KB each, and an expert's
    count changes with every step.
    """
    step = 1 if count <= EXACT_ROWS else max(1 << (count.bit_length() - 5), 8)
    return -(-count // step) * step


def padded(rows: Tensor) -> Tensor:
    """Contiguous, with zero rows up to a bucket."""
    extra = bucket(rows.shape[0]) - rows.shape[0]
    return torch.cat([rows, rows.new_zeros(extra, rows.shape[1])]) if extra else rows.contiguous()


def padded_columns(rows: Tensor) -> Tensor:
    """``padded(rows).T``, contiguous."""
    count, width = rows.shape
    columns = rows.new_empty(width, bucket(count))
    columns[:, count:].zero_()
    copy_across(columns[:, :count], rows.T)
    return columns


def transposed(rows: Tensor) -> Tensor:
    """``rows.T.contiguous()`` by way of the one kernel in torch that vectorises it, for fp32."""
    (count, width), size = rows.shape, rows.numel()
    if width == 1:
        return rows.view(1, count)
    pixel = rows.as_strided((1, size, 1, 1), (size, 1, size, size))
    return torch.channel_shuffle(pixel, count).view(width, count)


def extended(rows: Tensor) -> Tensor:
    """With any rows up to a bucket, for a product whose extra results are dropped."""
    longer = rows if rows.shape[0] <= EXACT_ROWS else with_following_rows(rows)
    return padded(rows) if longer is None else longer


def with_following_rows(rows: Tensor) -> Tensor | None:
    """A view up to a bucket, if the storage has the room."""
    count, width = bucket(rows.shape[0]), rows.shape[1]
    end = (rows.storage_offset() + count * width) * rows.element_size()
    fits = rows.is_contiguous() and end <= rows.untyped_storage().nbytes()
    return rows.as_strided((count, width), (width, 1)) if fits else None


def copy_across(out: Tensor, source: Tensor) -> Tensor:
    """``out.copy_(source)`` on all threads. torch takes one for a transposed matrix."""
    out.unsqueeze(0).copy_(source.unsqueeze(0))
    return out
