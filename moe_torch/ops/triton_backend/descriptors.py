"""Tensor descriptors, by which sm_90 and sm_100 move a tile without a thread's help."""

from typing import Any

from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from moe_torch.ops.triton_backend.settings import Tile


def is_aligned(tensor: Tensor) -> bool:
    """A descriptor needs a dense last dimension, and all else in multiples of 16 bytes."""
    *outer, inner = tensor.stride()
    steps = (stride * tensor.element_size() for stride in outer)
    return inner == 1 and not tensor.data_ptr() % 16 and all(s and not s % 16 for s in steps)


def suits_weight(weight: Tensor, halves: bool) -> bool:
    """A transposed weight's tile must be one run of columns."""
    return is_aligned(weight) or (not halves and is_aligned(weight.mT))


def of_weight(weight: Tensor, halves: bool, tile: Tile) -> Any:
    """With ``halves``, a tile takes half of its columns from the gate and half from the rest."""
    if not is_aligned(weight):
        return TensorDescriptor.from_tensor(weight.mT, [1, tile.k, tile.n])
    parts, (experts, width, depth) = 1 + halves, weight.shape
    of_expert, of_row, _ = weight.stride()
    shape = [experts, parts, width // parts, depth]
    strides = [of_expert, width // parts * of_row, of_row, 1]
    return TensorDescriptor(weight, shape, strides, [1, parts, tile.n // parts, tile.k])
