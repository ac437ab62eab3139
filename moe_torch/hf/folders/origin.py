"""``Origin``: what an export takes from the source's files, which are its scheme and its rest."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from moe_torch.formats.packed import Packed
from moe_torch.hf.folders import published
from moe_torch.hf.folders.files import Files
from moe_torch.hf.folders.reading import Reader
from moe_torch.hf.folders.schemes import COMPRESSED_TENSORS, stored_description
from moe_torch.hf.folders.source import Snapshot
from moe_torch.hf.folders.writing import Writer, packed_of


class Origin:
    """The source, opened again. Its scheme is *kept* while the experts have the scales it stores.

    Attributes:
        is_kept: Whether it is. The caller clears it if ``has_scales`` fails on any rank.
    """

    def __init__(self, snapshot: Snapshot, skeleton: Any, writer: Writer) -> None:
        files = Files(snapshot.folder, snapshot.variant)
        self.description = stored_description(snapshot.folder)
        self._reader = Reader(
            files, skeleton, self.description.settings, None, snapshot.key_mapping, snapshot.counts
        )
        self._writer = writer
        self.is_kept = (
            self.description.settings is not None
            and not snapshot.counts
            and all(
                experts.storage.is_packed == (self._reader.stack(name).scheme is not None)
                for name, experts in writer.stacks.items()
            )
        )

    def is_by_expert(self, name: str) -> bool:
        return (None, 0) not in self._reader.stack(name).weights

    def has_scales(self, name: str, parameters: Sequence[Tensor], numbers: range) -> bool:
        """Whether these experts' rows of a packed stack have the source's format and scales."""
        ours = packed_of(self._writer.stacks[name], name.rpartition(".")[2], parameters)
        theirs = self._reader.rows_of(name, numbers)
        if not isinstance(theirs, Packed) or (ours.format, ours.shape) != (
            theirs.format,
            theirs.shape,
        ):
            return False
        # One format has a global scale in both or in neither.
        if ours.global_scale is not None and ours.global_scale.cpu().ne(theirs.global_scale).any():  # type: ignore[arg-type]
            return False
        return ours.scale.dtype == theirs.scale.dtype and torch.equal(
            ours.scale.cpu(), theirs.scale
        )

    def experts(
        self, name: str, parameters: Sequence[Tensor], numbers: range
    ) -> Iterator[tuple[str, Tensor]]:
        """These experts of a packed stack, with their present values in the source's layout."""
        stack = packed_of(self._writer.stacks[name], name.rpartition(".")[2], parameters)
        weights = self._reader.stack(name).weights
        wanted = {at: weight for at, weight in weights.items() if at[0] in (None, *numbers)}
        tensors = self._reader.files.read(key for w in wanted.values() for key in w.keys.values())
        rows = [published.to_rows(stack.matrix(i), stack.format).data for i in range(len(numbers))]
        for (expert, part), weight in wanted.items():
            if expert is None:
                data = torch.stack(rows)
            else:
                data = rows[expert - numbers.start].split(weight.shape[-2])[part]
            like = tensors[weight.name]
            tensors[weight.name] = published.stored_data(weight, stack.format, data.cpu(), like)
        yield from tensors.items()

    def unchanged(self, state: Mapping[str, Tensor]) -> dict[str, str]:
        """The stored names of the other quantised weights, by the model's, if none has changed.

        It is all or none, as an engine joins several of them into one matrix.
        """
        reader, found = self._reader, {}
        for name, keys in reader.others.items() if self.is_kept else ():
            if reader.is_quantized(keys):
                value = state[reader.targets[name]]
                if not torch.equal(reader.expanded(keys, value.dtype), value.cpu()):
                    return {}
                found[reader.targets[name]] = name
        return found

    def expanded_modules(self, unchanged: Mapping[str, str]) -> list[str]:
        """The modules that the source quantises and the export does not, by both of their names."""
        return [] if unchanged else self._reader.quantized_modules()

    def rest(
        self, unchanged: Mapping[str, str], dtype: torch.dtype
    ) -> Iterator[tuple[str, Tensor]]:
        """What the model does not hold. Under another scheme, it is expanded to ``dtype``."""
        reader, expanded = self._reader, set(self.expanded_modules(unchanged))
        groups = {name: reader.others[name] for name in unchanged.values()} | reader.carried
        for name, keys in groups.items():
            if self.is_kept or not reader.is_quantized(keys):
                yield from reader.files.read(keys.values()).items()
            else:
                yield name, reader.expanded(keys, dtype)
        idle = (key for key in reader.idle if key.rpartition(".")[0] not in expanded)
        yield from reader.files.read(idle if self.is_kept else ()).items()

    def stock_obstacle(self) -> str | None:
        """Why stock transformers would not load a folder in the source's scheme, if so."""
        settings = self.description.settings or {}
        method, block = settings.get("quant_method"), settings.get("weight_block_size")
        if self.description.in_config != settings or method not in _STOCK_METHODS:
            return f"it does not read experts as {method!r} stores them"
        for name in self._writer.stacks:
            stack = self._reader.stack(name)
            for weight in stack.weights.values() if method in ("fp8", "mxfp8") else ():
                if weight.scheme is not None and not _is_stock_fp8(weight, block):
                    return "it reads FP8 only in whole blocks, with scales called weight_scale_inv"
        return self._writer.stock_obstacle()


_STOCK_METHODS = (COMPRESSED_TENSORS, "fp8", "mxfp8", "mxfp4")


def _is_stock_fp8(weight: published.Weight, block: Sequence[int] | None) -> bool:
    fits = block is not None and not any(
        n % b for n, b in zip(weight.shape[-2:], block, strict=True)
    )
    return fits and not weight.keys["scale"].endswith(".weight_scale")
