"""Runs of rows that are worked on together, while they are in cache."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from moe_torch.ops.projection import Stack
from moe_torch.ops.torch_backend import blas, cpu, layouts
from moe_torch.ops.torch_backend.unpacking import Unpacker

# Elements in a block's widest buffer: enough to hide the cost of a call, and still in cache.
_BLOCK_ELEMENTS = 1 << 19
# A hot expert is cut at this many, which bounds the scratch, but not below rows that run fast.
_MOST_ELEMENTS, _MOST_ROWS, _FAST_ROWS = 5 << 20, 768, 256
# Below this many multiplications an expert, padding included, the calls would cost more than the
# work, as with low-rank adapters. A block's experts then go in one batched product.
_TINY_WORK, _LEAST_BATCH = 1 << 20, 4


@dataclass
class Block:
    """Consecutive rows ``start:stop``, which hold ``sizes[i]`` rows of each of ``experts[i]``."""

    start: int
    stop: int
    experts: list[int]
    sizes: list[int]
    unpack: Unpacker  # Shared by the blocks of one plan.
    continues: bool = False  # Its one expert also has the rows before it.

    @property
    def span(self) -> slice:
        return slice(self.start, self.stop)

    def project(
        self,
        rows: Tensor,
        weight: Stack,
        bias: Tensor | None,
        out: Tensor,
        scratch: bool = True,
    ) -> Tensor:
        """``rows @ weight[e].T + bias[e]`` for each expert: in ``out``, unless that is scratch."""
        if isinstance(weight, Tensor) and weight.dtype == rows.dtype and self._is_tiny(weight):
            result = self._batched_product(rows, weight, bias)
            return torch.index_select(result, 0, self._places.to(rows.device), out=out)
        for expert, source, target in zip(self.experts, *self._split(rows, out), strict=True):
            if bias is not None:
                blas.biased_linear(source, self.unpack(weight, expert), bias[expert], target)
                continue
            result = blas.linear(source, self.unpack(weight, expert), target)
            if scratch and len(self.experts) == 1 and result.is_contiguous():
                return result
            if result is not target:
                layouts.copy_across(target, result)
        return out

    def add_product(self, rows: Tensor, weight: Tensor, out: Tensor) -> None:
        """``out += rows @ weight[e].T`` for each expert."""
        if self._is_tiny(weight):
            result = self._batched_product(rows, weight, None)
            out.add_(result.index_select(0, self._places.to(rows.device)))
            return
        for expert, source, target in zip(self.experts, *self._split(rows, out), strict=True):
            blas.add_linear(source, weight[expert], target)

    def outer(self, left: Tensor, right: Tensor, out: Tensor) -> None:
        """``out[e] = left.T @ right`` for each expert."""
        if self._is_tiny(out):
            out[self._range].copy_(self._padded(left).mT @ self._padded(right))
            return
        for expert, first, second in zip(self.experts, *self._split(left, right), strict=True):
            blas.outer(first, second, out[expert], self.continues)

    def sum(self, rows: Tensor, out: Tensor) -> None:
        """``out[e] = rows.sum(0)`` for each expert."""
        for expert, part in zip(self.experts, *self._split(rows), strict=True):
            out[expert] = part.sum(0) + out[expert] if self.continues else part.sum(0)

    def _split(self, *tensors: Tensor) -> list[Sequence[Tensor]]:
        return [tensor.split_with_sizes(self.sizes) for tensor in tensors]

    # A batch holds every expert from the first to the last, each padded to the busiest one's rows.

    @property
    def _range(self) -> slice:
        return slice(self.experts[0], self.experts[-1] + 1)

    @cached_property
    def _batch(self) -> tuple[int, int]:
        return self.experts[-1] + 1 - self.experts[0], max(self.sizes)

    @cached_property
    def _places(self) -> Tensor:
        """Where each row lies in the flattened batch."""
        starts = ((expert - self.experts[0]) * self._batch[1] for expert in self.experts)
        runs = zip(starts, self.sizes, strict=True)
        return torch.tensor([start + i for start, size in runs for i in range(size)], device="cpu")

    def _is_tiny(self, stack: Tensor) -> bool:
        # Not in half precision, where every new shape would be compiled; nor when most is padding.
        if len(self.experts) < _LEAST_BATCH or stack.element_size() < 4:
            return False
        experts, most = self._batch
        work = most * stack.shape[1] * stack.shape[2]
        return work <= _TINY_WORK and experts * most <= 4 * (self.stop - self.start)

    def _padded(self, rows: Tensor) -> Tensor:
        padded = rows.new_zeros(*self._batch, rows.shape[1])
        padded.flatten(0, 1).index_copy_(0, self._places.to(rows.device), rows)
        return padded

    def _batched_product(self, rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        result = self._padded(rows) @ weight[self._range].mT
        return (result if bias is None else result.add_(bias[self._range, None])).flatten(0, 1)


def plan_blocks(
    counts: Sequence[int], like: Tensor, other_width: int, in_loops: bool = False
) -> list[Block]:
    """Group the busy experts' rows, for buffers that are as wide as ``like`` or ``other_width``."""
    widest = max(like.shape[1], other_width)
    # In half precision, a sum over an expert's blocks would round its weight gradients each time.
    cut = like.is_cpu and like.element_size() >= 4
    together = _BLOCK_ELEMENTS // widest
    # oneDNN allocates every result, and large ones leave holes in the heap.
    most = _MOST_ELEMENTS // 2 if cpu.onednn_beats_blas() else _MOST_ELEMENTS
    alone = max(min(most // widest, _MOST_ROWS), together, _FAST_ROWS)
    blocks: list[Block] = []
    start, unpack = 0, Unpacker(like, in_loops)
    for expert, count in enumerate(counts):
        if count == 0:
            continue
        last = blocks[-1] if blocks else None
        if last and not last.continues and start + count - last.start <= together:
            experts, sizes = [*last.experts, expert], [*last.sizes, count]
            blocks[-1] = Block(last.start, start + count, experts, sizes, unpack)
            start += count
            continue
        pieces = -(-count // alone) if cut else 1
        for piece in range(pieces):
            size = (count + piece) // pieces
            blocks.append(Block(start, start + size, [expert], [size], unpack, piece > 0))
            start += size
    return blocks


def zero_idle(counts: Sequence[int], out: Tensor) -> None:
    for expert, count in enumerate(counts):
        if count == 0:
            out[expert].zero_()
