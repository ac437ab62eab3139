# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators
"""What the matrix kernels share: the loop of the product, and a tile's loads and stores."""

import triton
import triton.language as tl
from triton.tools.ragged_tma import to_ragged_indices

BAND = tl.constexpr(8)


@triton.jit
def load_counts(counts, num_experts, num_rows, EXPERTS: tl.constexpr):
    """Each expert's rows as int32, padded with zeros. A wild count is cut to the buffer."""
    experts = tl.arange(0, EXPERTS)
    sizes = tl.load(counts + experts, mask=experts < num_experts, other=0)
    return tl.minimum(tl.maximum(sizes, 0), num_rows).to(tl.int32)


@triton.jit
def banded(index, height, width):
    """The ``index``-th tile of a grid, walked in bands of rows so that a wave shares L2."""
    top = index // (BAND * width) * BAND
    band = tl.maximum(tl.minimum(height - top, BAND), 1)
    inside = index - top * width
    return top + inside % band, inside // band


@triton.jit
def row_pointers(matrix, stride, tokens, rows, stop):
    """Where ``rows`` start, gathered through ``tokens`` if given.

    A row past ``stop`` repeats the last one, which spares the loop a mask. It is never stored.
    """
    rows = tl.minimum(rows, stop - 1)
    if tokens is not None:
        rows = tl.load(tokens + rows)
    return matrix + rows.to(tl.int64) * stride


@triton.jit
def _round_to_tf32(x):
    """To the nearest. The tensor cores would cut the bits off, and so shrink every product."""
    bits = (x.to(tl.int32, bitcast=True) + 0x1000) & -0x2000
    return tl.where(x == x, bits.to(tl.float32, bitcast=True), x)


@triton.jit
def dot(a, b, total, PRECISION: tl.constexpr):
    """``total + a @ b``."""
    if PRECISION == "tf32":
        a, b = _round_to_tf32(a), _round_to_tf32(b)
    return tl.dot(a, b, total, input_precision=PRECISION)


@triton.jit
def multiply(
    total, rows, columns, wanted, depth, stride, BLOCK_K: tl.constexpr, PRECISION: tl.constexpr
):
    """Add the fp32 products of the vectors that start at ``rows`` with those at ``columns``.

    All have ``depth`` elements; those of a column are ``stride`` apart.
    """
    steps = tl.arange(0, BLOCK_K)
    left = rows[:, None] + steps[None, :]
    right = columns[None, :] + steps.to(tl.int64)[:, None] * stride
    for done in range(0, depth, BLOCK_K):
        inside = steps < depth - done
        a = tl.load(left, mask=inside[None, :], other=0.0)
        b = tl.load(right, mask=inside[:, None] & wanted[None, :], other=0.0)
        total = dot(a, b, total, PRECISION)
        left += BLOCK_K
        right += tl.cast(stride, tl.int64) * BLOCK_K
    return total


@triton.jit
def store_tile(matrix, stride, first, stop, start, end, values):
    """Write from row ``first`` and column ``start`` on, up to row ``stop`` and column ``end``.

    A ragged descriptor can stand for ``matrix``, if the columns end with its own or with the tile.
    """
    if isinstance(matrix, tl.tensor_descriptor):
        # Triton's store_ragged does the same, but not in its interpreter.
        outer, middle, row = to_ragged_indices(first, stop - first, 0)
        block = tl.reshape(values.to(matrix.dtype), (1, 1, values.shape[0], values.shape[1]))
        matrix.store([outer, middle, row, start], block)
    else:
        pointers, mask = _cells(
            matrix, stride, first, stop, start, end, values.shape[0], values.shape[1]
        )
        tl.store(pointers, values, mask=mask)


@triton.jit
def load_tile(matrix, stride, first, stop, start, end, M: tl.constexpr, N: tl.constexpr):
    pointers, mask = _cells(matrix, stride, first, stop, start, end, M, N)
    return tl.load(pointers, mask=mask, other=0.0)


@triton.jit
def _cells(matrix, stride, first, stop, start, end, M: tl.constexpr, N: tl.constexpr):
    rows, columns = first + tl.arange(0, M)[:, None], start + tl.arange(0, N)[None, :]
    return matrix + rows.to(tl.int64) * stride + columns, (rows < stop) & (columns < end)
