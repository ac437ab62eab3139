"""The two products behind ``grouped_linear``."""

from torch import Tensor

from moe_torch.formats.packed import Packed
from moe_torch.ops.tensors import without_autocast
from moe_torch.ops.torch_backend.blocks import plan_blocks, zero_idle


@without_autocast
def grouped_product(
    rows: Tensor, weight: Tensor | Packed, counts: Tensor, bias: Tensor | None
) -> Tensor:
    out = rows.new_empty(rows.shape[0], weight.shape[1])
    sizes = _checked_sizes(counts, rows)
    for block in plan_blocks(sizes, rows, weight.shape[1]):
        block.project(rows[block.span], weight, bias, out[block.span], scratch=False)
    out[sum(sizes) :].zero_()
    return out


@without_autocast
def grouped_outer(left: Tensor, right: Tensor, counts: Tensor) -> Tensor:
    out = left.new_empty(counts.shape[0], left.shape[1], right.shape[1])
    sizes = _checked_sizes(counts, left)
    for block in plan_blocks(sizes, left, right.shape[1]):
        block.outer(left[block.span], right[block.span], out)
    zero_idle(sizes, out)
    return out


def _checked_sizes(counts: Tensor, rows: Tensor) -> list[int]:
    sizes: list[int] = counts.tolist()
    if min(sizes) < 0 or sum(sizes) > rows.shape[0]:
        raise ValueError(f"counts={sizes} does not fit {rows.shape[0]} rows")
    return sizes
