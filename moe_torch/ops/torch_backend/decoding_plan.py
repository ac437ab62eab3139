"""The order of a few tokens' rows and the calls that multiply them, planned without torch."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from moe_torch.ops.backend import Operands
from moe_torch.ops.projection import Stack
from moe_torch.ops.tensors import power_of_two
from moe_torch.ops.torch_backend import batches, blas
from moe_torch.ops.torch_backend.integer_products import reads_int4_as_stored
from moe_torch.ops.torch_backend.loops.compiling import suits_loops
from moe_torch.ops.torch_backend.loops.products import HEIGHTS

# Neighbouring experts share a batched product while a call costs as much as reading a weight.
_SMALL_WEIGHT, _LONGEST_RUN = 1 << 20, 16
# Up to this many rows, each takes a copy of its adapter, so that one product serves all.
MOST_COPIES = 32
# These are mean rows of a busy expert. Up to the first, padding would cost more than it shares.
# A loop multiplies in fp32, so a CPU's own 16-bit products overtake it sooner.
_MOST_SINGLE_ROWS, _MOST_HALF_LOOP_ROWS, _MOST_LOOP_ROWS = 1.6, 6, 48


class Run(NamedTuple):
    """Consecutive experts, each padded to the same number of rows."""

    first: int
    experts: int
    rows: int


class Plan(NamedTuple):
    """Rows in order of expert. A padding row repeats the first slot, and its result is unused."""

    runs: list[Run]
    grouped: batches.Grouping | None  # One call stands for all runs.
    in_loops: bool  # The layer is large enough for generated loops.
    height: int  # Unless it is 0, a loop takes so many rows of an expert at once.
    is_full: bool  # No slot is empty.
    ends: Tensor  # Of each expert's rows.
    tokens: Tensor  # Of each row.
    experts: Tensor  # Of each row.
    rows: Tensor  # Of each slot, and -1 for an empty one.


def plan_rows(operands: Operands, indices: Tensor) -> Plan | None:
    """None if no slot is filled."""
    x, _, up, down, *_ = operands
    chosen = indices.numpy().ravel()
    counts = np.bincount(chosen + 1, minlength=up.data.shape[0] + 1)
    empty, counts = counts[0], counts[1:]
    if not (filled := len(chosen) - int(empty)):
        return None
    busy = counts.nonzero()[0]
    mean_rows, stacks = filled / len(busy), (up.data, down.data)
    # Past their copies, adapters need runs.
    adapted = filled > MOST_COPIES and (up.lora_a is not None or down.lora_a is not None)
    runs: list[Run] = []
    grouped: batches.Grouping | None = "dots"
    in_loops = suits_loops(x, up.data)
    if height := _loop_height(x, mean_rows, up.data) if in_loops else 0:
        pairs = zip(busy.tolist(), counts[busy].tolist(), strict=True)
        runs, grouped = [Run(e, 1, -(-count // height) * height) for e, count in pairs], None
    elif adapted or not batches.suits_dots(x, mean_rows, *stacks):
        dense = isinstance(up.data, Tensor) and isinstance(down.data, Tensor)
        small = dense and up.data.shape[1] * x.shape[1] <= _SMALL_WEIGHT
        rows_of = dict(zip(busy.tolist(), counts[busy].tolist(), strict=True))
        runs = _runs(rows_of, batches.most_batched_rows(x) if small else 0)
        grouped = None if adapted else batches.grouping(x, mean_rows, len(runs), *stacks)

    sizes = counts.copy()
    for first, experts, rows in () if grouped else runs:
        sizes[first : first + experts] = rows
    ends = sizes.cumsum(dtype=np.int32)
    total = _stride_of_columns(filled) if grouped == "columns" else ends[-1]
    slots = chosen.argsort(kind="stable")[empty:]
    places = np.arange(filled) + (ends - sizes - counts.cumsum() + counts).repeat(counts)
    slot_of_row, row_of_slot = np.full(total, slots[0]), np.full(len(chosen), -1, np.int64)
    slot_of_row[places], row_of_slot[slots] = slots, places
    arrays = ends, slot_of_row // indices.shape[1], chosen[slot_of_row], row_of_slot
    return Plan(runs, grouped, in_loops, height, not empty, *map(torch.from_numpy, arrays))


def _loop_height(x: Tensor, mean_rows: float, stack: Stack) -> int:
    """0 where torch's own products are the faster."""
    is_native = blas.product_dtype(x) != torch.float32
    most: float = _MOST_HALF_LOOP_ROWS if is_native else _MOST_LOOP_ROWS
    if isinstance(stack, Tensor):
        is_served = stack.dtype == x.dtype == torch.bfloat16 and stack.is_contiguous()
        if is_native and stack.shape[1] * stack.shape[2] > _SMALL_WEIGHT:
            most = _MOST_SINGLE_ROWS  # With more rows, a loop saves only the cost of the calls.
    else:
        has_product = x.dtype == torch.bfloat16 and stack.format in ("int8", "int4")
        is_served = not (has_product and reads_int4_as_stored())  # Both are fast with AVX-512.
    if not is_served or mean_rows > most:
        return 0
    return HEIGHTS[mean_rows > _MOST_SINGLE_ROWS]


def _runs(rows_of: dict[int, int], most_rows: int) -> list[Run]:
    """A batch has a power of two of experts and of rows, so that few shapes ever occur."""
    runs: list[Run] = []
    done = 0
    for first, count in rows_of.items():
        if first < done:
            continue
        counts = [count]
        while count <= most_rows and len(counts) < _LONGEST_RUN:
            following = rows_of.get(first + len(counts), 0)
            if not 0 < following <= most_rows:
                break
            counts.append(following)
        length = 1 << (len(counts).bit_length() - 1)
        runs.append(Run(first, length, power_of_two(max(counts[:length])) if length > 1 else count))
        done = first + length
    return runs


def _stride_of_columns(count: int) -> int:
    """Aligned, and one of few, as oneDNN compiles code for each. A large power of two is slow."""
    stride = max(power_of_two(count), 8)
    return stride + 32 if stride >= 256 else stride
