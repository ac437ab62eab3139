# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators
"""What the matrix kernels share: finding a program's tile, and the loop of the product."""

import triton
import triton.language as tl


@triton.jit
def load_counts(counts, num_experts, num_rows, EXPERTS: tl.constexpr):
    """Each expert's rows as int32, padded with zeros. A wild count is cut to the buffer."""
    experts = tl.arange(0, EXPERTS)
    sizes = tl.load(counts + experts, mask=experts < num_experts, other=0)
    return tl.minimum(tl.maximum(sizes, 0), num_rows).to(tl.int32)


@triton.jit
def banded(index, height, width):
    """The ``index``-th tile of a grid, walked in bands of 8 rows so that a wave shares L2."""
    top = index // (8 * width) * 8
    band = tl.maximum(tl.minimum(height - top, 8), 1)
    inside = index - top * width
    return top + inside % band, inside // band


@triton.jit
def find_tile(counts, num_experts, num_rows, width, EXPERTS: tl.constexpr, BLOCK_M: tl.constexpr):
    """This program's ``(expert, first row, end of the expert's rows, column tile)``.

    Each expert takes as many programs as it has tiles, ``width`` to a row of them, so all cost
    the same under any skew. The rows past the last group follow, as expert ``num_experts`` or
    above. A spare program gets no rows.
    """
    program = tl.program_id(0)
    sizes = load_counts(counts, num_experts, num_rows, EXPERTS)
    heights = tl.cdiv(sizes, BLOCK_M)
    before = tl.cumsum(heights, 0) <= program // width
    expert = tl.sum(before.to(tl.int32))
    index = program - tl.sum(tl.where(before, heights, 0)) * width
    start = tl.sum(tl.where(before, sizes, 0))
    size = tl.sum(tl.where(tl.arange(0, EXPERTS) == expert, sizes, 0))
    stop = tl.where(expert < num_experts, tl.minimum(start + size, num_rows), num_rows)
    height = tl.cdiv(stop - start, BLOCK_M)
    row, column = banded(index, height, width)
    return expert, tl.where(index < height * width, start + row * BLOCK_M, stop), stop, column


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
def start_tile(
    low,
    lora_b,
    expert,
    rows,
    stop,
    columns,
    wanted,
    width,
    RANK: tl.constexpr,
    PRECISION: tl.constexpr,
):
    """A tile's first term: zeros, or an adapter's ``low[rows] @ lora_b[expert, columns].T``.

    Both factors are dense, and ``lora_b`` has ``width`` rows for each expert.
    """
    total = tl.zeros((rows.shape[0], columns.shape[0]), tl.float32)
    if low is not None:
        left = row_pointers(low, RANK, None, rows, stop)
        right = lora_b + (expert * width + columns) * RANK
        total = multiply(total, left, right, wanted, RANK, 1, 16, PRECISION)
    return total


@triton.jit
def store_tile(matrix, stride, rows, stop, columns, wanted, values):
    pointers = matrix + rows.to(tl.int64)[:, None] * stride + columns[None, :]
    tl.store(pointers, values, mask=(rows < stop)[:, None] & wanted[None, :])


@triton.jit
def load_tile(matrix, stride, rows, stop, columns, wanted):
    pointers = matrix + rows.to(tl.int64)[:, None] * stride + columns[None, :]
    return tl.load(pointers, mask=(rows < stop)[:, None] & wanted[None, :], other=0.0)
