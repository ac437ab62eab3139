"""``Experts``: the experts' weights of a merged folder."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from moe_torch.formats import packed
from moe_torch.formats.packed import Packed
from moe_torch.formats.rounded import Rounded
from moe_torch.formats.scratch import Scratch
from moe_torch.formats.updates import merged
from moe_torch.hf.adapters.updates import Change
from moe_torch.hf.folders.reading import DTYPES, Stack
from moe_torch.hf.folders.schemes import BITS
from moe_torch.hf.folders.shards import Shards
from moe_torch.hf.folders.writing import Writer
from moe_torch.hf.merging.inputs import Inputs
from moe_torch.hf.merging.others import PIECE, checked, copy, size_of
from moe_torch.layers.experts.quantize import pack_stack


class Experts:
    """Making one refuses a format that would lose what was trained.

    Attributes:
        keeps_scheme: Whether the base is quantised, and its experts keep their bytes.
    """

    def __init__(self, inputs: Inputs, format: str | None, dtype: torch.dtype | None) -> None:
        self._inputs, self._format, self._dtype = inputs, format, dtype
        self._reader, self._scratch = inputs.opened.reader, Scratch(torch.device("cpu"))
        stacks = self._reader.stacks
        formats = {stack.scheme and stack.scheme.format for stack in stacks}
        self.keeps_scheme = (
            inputs.opened.scheme is not None
            and not any(map(self._is_touched, stacks))
            and (inputs.folder is not None if format is None else formats == {format})
        )
        if format is not None and not self.keeps_scheme:
            for stack in stacks:
                self._check(stack, format)

    def write(self, shards: Shards, writer: Writer) -> Iterator[int]:
        """Yields the number of the base's elements that each step has dealt with."""
        files = self._reader.files
        for stack in self._reader.stacks:
            keys = [key for weight in stack.weights.values() for key in weight.keys.values()]
            is_dense = stack.scheme is None and self._format is None
            if self.keeps_scheme or (is_dense and not self._is_touched(stack)):
                yield from copy(files, keys, shards)
                continue
            keeps_keys = is_dense and not stack.conversions
            count = stack.shape[0]
            step = max(PIECE // math.prod(stack.shape[1:]), 1)
            if stack.conversions or (not keeps_keys and writer.is_rearranged(stack.name)):
                step = count
            pieces = self._pieces(stack, step, None if keeps_keys else writer)
            is_split = (
                (None, 0) not in stack.weights if keeps_keys else writer.is_by_expert(stack.name)
            )
            if is_split or step >= count:
                for piece in pieces:
                    shards.add(piece.items())
            else:
                shards.add_rows(count, pieces)
            yield size_of(files, keys)

    def _rounding(self, stack: Stack) -> str | None:
        return self._inputs.roundings.get(stack.name.rpartition(".")[0])

    def _is_touched(self, stack: Stack) -> bool:
        return stack.name in self._inputs.names or self._rounding(stack) is not None

    def _check(self, stack: Stack, format: str) -> None:
        packed.check_size(stack.name, stack.shape, format)
        if (rounding := self._rounding(stack)) not in (None, format):
            raise ValueError(
                f"quantize={format!r}, but {stack.name} was trained for {rounding}, whose errors "
                f"it makes up for; pass quantize={rounding!r}"
            )
        if rounding is None and stack.scheme and BITS[stack.scheme.format] <= BITS[format]:
            raise ValueError(
                f"quantize={format!r}, but {stack.name} is already {stack.scheme.format}, so it "
                "would be rounded twice, and a small update would round away; leave quantize out, "
                "or name the 16-bit model as the base"
            )

    def _pieces(
        self, stack: Stack, step: int, writer: Writer | None
    ) -> Iterator[dict[str, Tensor]]:
        """What to store for ``step`` experts at a time; without a ``writer``, as the base does."""
        first, dtype = next(iter(stack.weights.values())).name, self._inputs.opened.dtype
        if stack.scheme is None:
            dtype = self._dtype or DTYPES[self._reader.files.entries[first].dtype]
        rounding = self._rounding(stack)
        # The sum must be stored as it was in training, for it to be rounded as it was there.
        summed = self._inputs.trained_dtype or dtype if rounding else dtype
        change = self._inputs.change(stack.name)
        for start in range(0, stack.shape[0], step):
            numbers = range(start, min(start + step, stack.shape[0]))
            dense = checked(stack.name, self._merged(stack, change, numbers, summed))
            if self._format is not None and writer is not None:
                yield dict(
                    writer.packed_tensors(stack.name, pack_stack(dense, self._format), numbers)
                )
                continue
            if rounding is not None:
                dense = Rounded(dense, None, None, 1.0, rounding).dense(dtype)
            stored = dense.mT if stack.transposed else dense
            if writer is not None:
                yield dict(writer.tensors(stack.name, [stored], numbers))
            elif (None, 0) in stack.weights:
                yield {first: stored}
            else:
                yield {
                    weight.name: dense[expert - start].split(weight.shape[0])[part]
                    for (expert, part), weight in stack.weights.items()
                    if expert in numbers and expert is not None
                }

    def _merged(self, stack: Stack, change: Change, numbers: range, dtype: torch.dtype) -> Tensor:
        """Some experts with their updates, as ``[experts, out, in]``."""
        span = slice(numbers.start, numbers.stop)
        if change.values is not None:
            dense = (change.values.mT if stack.transposed else change.values)[span]
            dense = dense.to(dtype, copy=True)
        elif isinstance(found := self._reader.rows_of(stack.name, numbers, dtype), Packed):
            dense = torch.empty(found.shape, dtype=dtype, device="cpu")
            for row, out in enumerate(dense):
                out.copy_(found.unpack(row, dtype, self._scratch))
        else:
            dense = found
        for number in change.replaced.keys() & numbers:
            dense[number - numbers.start] = change.replaced[number]
        for a, b, scale, expert, rows in change.updates:
            if expert is None:
                for out, *factors in zip(dense, a[span], b[span], strict=True):
                    merged(out, factors[0], factors[1], scale, out, self._scratch)
            elif expert in numbers:
                out = dense[expert - numbers.start, rows]
                merged(out, a, b, scale, out, self._scratch)
        return dense
