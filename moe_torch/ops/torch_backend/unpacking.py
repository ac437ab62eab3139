"""Packed and rounded weights as the dense matrices of a product, one expert at a time."""

from torch import Tensor

from moe_torch.formats.packed import Packed
from moe_torch.formats.scratch import Scratch
from moe_torch.ops.projection import Stack
from moe_torch.ops.torch_backend.loops import unpacking


class Unpacker:
    """Unpacks into reused scratch, so a result lasts until the next call."""

    def __init__(self, like: Tensor, in_loops: bool = False) -> None:
        self._dtype = like.dtype  # Also where products widen, or dense twins would round otherwise.
        self._scratch, self._in_loops = Scratch(like.device), in_loops

    def __call__(self, stack: Stack, expert: int) -> Tensor:
        if not isinstance(stack, Tensor):
            weight = None
            if self._in_loops and isinstance(stack, Packed):
                weight = unpacking.unpack(stack, expert, self._dtype, self._scratch)
            return stack.unpack(expert, self._dtype, self._scratch) if weight is None else weight
        if stack.dtype != self._dtype:  # Offloaded weights are not cast beforehand.
            return self._scratch.get("cast", self._dtype, *stack.shape[1:]).copy_(stack[expert])
        return stack[expert]
