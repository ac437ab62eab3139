"""``Others``: all tensors of a merged folder but the experts' weights."""

import math
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from moe_torch.formats.scratch import Scratch
from moe_torch.formats.updates import merged
from moe_torch.hf import private_api
from moe_torch.hf.adapters.updates import ANOTHER_BASE, Change
from moe_torch.hf.folders.files import Files
from moe_torch.hf.folders.reading import DTYPES
from moe_torch.hf.folders.shards import Shards
from moe_torch.hf.folders.skeleton import Skeleton
from moe_torch.hf.merging.inputs import Inputs

PIECE = 1 << 23  # So many elements are read at a time.


class Others:
    """Making one unties the model's embeddings, if the adapter makes them differ.

    Attributes:
        changes_quantized: Whether the adapter changes a weight that the base has quantised.
    """

    def __init__(self, inputs: Inputs, dtype: torch.dtype | None) -> None:
        self._inputs, self._reader, self._dtype = inputs, inputs.opened.reader, dtype
        model, reader = inputs.opened.skeleton, self._reader
        self._own, self._buffers = model.state_dict(), dict(model.named_buffers()).keys()
        self._stored: dict[str, str] = {}
        groups: dict[str, list[str]] = {}
        for name, target in reader.targets.items():
            if reader.places.rename(name)[1] is None:
                self._stored[target] = name
            else:
                groups.setdefault(target, []).append(name)
        # For each tensor that the files hold in another arrangement, the names that make it.
        self._sources = {
            name: tuple(group)
            for group in (groups.values() if inputs.names else ())
            for name in reader.rearranged(group, inputs.opened.dtype)
        }
        self._stored |= {name: key for name, key in reader.added.items() if name in self._own}
        tied = dict(model.all_tied_weights_keys)
        self._partners = tied | {origin: target for target, origin in tied.items()}
        changed = inputs.names - {stack.name for stack in reader.stacks}
        changed |= {self._partners[name] for name in changed if name in self._partners}
        self._rearranged = {self._sources[name] for name in changed & self._sources.keys()}
        changed -= self._sources.keys()
        for name in sorted(changed | self._resized()):
            self._check(name)
        pairs = [pair for pair in tied.items() if pair[0] in changed]
        if all(self._are_equal(*pair) for pair in pairs):
            changed -= {name for pair in pairs for name in pair if self._is_implied(name)}
        else:
            model.config.tie_word_embeddings = False
            model.config.get_text_config().tie_word_embeddings = False
            changed |= {name for name in self._partners if name not in self._stored}
        self._changed = sorted(n for n in changed if n not in self._stored or self._is_touched(n))
        self._replaced = {self._stored.get(name, "") for name in self._changed}
        self._replaced.update(*self._rearranged)
        replaced = self._replaced & reader.others.keys()
        self.changes_quantized = any(reader.is_quantized(reader.others[n]) for n in replaced)

    def write(self, shards: Shards, skeleton: Skeleton, keeps_scheme: bool) -> Iterator[int]:
        """Yields the number of the base's elements that each step has dealt with."""
        reader, replaced = self._reader, self._replaced
        expands = not keeps_scheme or self.changes_quantized
        biases = {key: {"data": key} for name, key in reader.added.items() if name in self._own}
        plain: list[str] = []
        for name, keys in (reader.others | reader.carried | biases).items():
            is_expanded = not keeps_scheme if name in reader.carried else expands
            if name not in replaced and not (is_expanded and reader.is_quantized(keys)):
                plain += keys.values()
                continue
            if name not in replaced:
                shards.add([(name, reader.expanded(keys, self._inputs.opened.dtype))])
            yield size_of(reader.files, keys.values())
        if keeps_scheme or self._inputs.opened.scheme is None:
            expanded = set(reader.quantized_modules() if expands else ())
            plain += (key for key in reader.idle if key.rpartition(".")[0] not in expanded)
        yield from copy(reader.files, plain, shards)
        for group in sorted(self._rearranged):
            state = {
                skeleton.name(name): torch.cat(list(self._pieces(name, whole)))
                for name, whole in reader.rearranged(group, self._inputs.opened.dtype).items()
            }
            shards.add(private_api.as_stored(skeleton.whole, state).items())
        for name in self._changed:
            like = {skeleton.name(name): self._own[name]}
            key = self._stored.get(name) or next(iter(private_api.as_stored(skeleton.whole, like)))
            if self._own[name].dim() < 2:
                shards.add((key, values) for values in self._pieces(name))
            else:
                shards.add_rows(len(self._own[name]), ({key: rows} for rows in self._pieces(name)))

    def _resized(self) -> set[str]:
        """The tensors to which a new vocabulary, or a keyword, gives another shape."""
        keys, entries = self._reader.first_keys(), self._reader.files.entries
        names = keys.keys() & self._stored.keys()
        return {name for name in names if entries[keys[name]].shape != self._own[name].shape}

    def _check(self, name: str) -> None:
        key, reader = self._base(name), self._reader
        fits = key is not None and (
            self._is_quantized(name) or reader.files.entries[key].shape == self._own[name].shape
        )
        if not fits and self._change(name).values is None:
            raise ValueError(
                f"{name} must be {tuple(self._own[name].shape)}, and neither the base nor the "
                f"adapter has it so; {ANOTHER_BASE}"
            )

    def _base(self, name: str) -> str | None:
        """The stored name of a tensor's values."""
        return self._stored.get(name) or self._stored.get(self._partners.get(name, ""))

    def _is_implied(self, name: str) -> bool:
        return name not in self._stored and self._partners[name] in self._stored

    def _is_touched(self, name: str) -> bool:
        return not self._change(name).is_empty

    def _is_quantized(self, name: str) -> bool:
        keys = self._reader.others.get(self._base(name) or "")
        return keys is not None and self._reader.is_quantized(keys)

    def _change(self, name: str) -> Change:
        """The values of a tied tensor are also those of its partner, unless they are a copy's."""
        change = self._inputs.change(name)
        if change.values is None and name in self._partners:
            other = self._inputs.change(self._partners[name])
            change = change if other.is_copy else change._replace(values=other.values)
        return change

    def _are_equal(self, first: str, second: str) -> bool:
        return all(map(torch.equal, self._pieces(first), self._pieces(second)))

    def _pieces(self, name: str, whole: Tensor | None = None) -> Iterator[Tensor]:
        """A tensor's new values, some rows at a time. ``whole`` stands for its stored ones."""
        reader, key, like = self._reader, self._base(name) or "", self._own[name]
        dtype = self._inputs.opened.dtype if whole is None else self._dtype or whole.dtype
        if self._is_quantized(name):
            whole = reader.expanded(reader.others[key], torch.float32)
        elif key:
            dtype = self._dtype or DTYPES.get(reader.files.entries[key].dtype, like.dtype)
        scratch = Scratch(torch.device("cpu"))
        for rows in _cuts(like.shape):
            values, updates, _, replaced = self._change(name)
            if values is None:
                values = reader.files.read([key])[key] if whole is None else whole
            elif name in self._buffers:  # A bias that was balanced is in fp32.
                dtype = torch.promote_types(dtype, values.dtype)
            values = values[rows]
            out = torch.empty_like(values, dtype=dtype).copy_(values)
            for expert in (
                e for e in replaced if isinstance(rows, slice) and rows.start <= e < rows.stop
            ):
                out[expert - rows.start] = replaced[expert]  # type: ignore[union-attr]
            for a, b, scale, *_ in updates:
                values = merged(values, a, b[rows], scale, out, scratch)
            yield out if name in self._buffers else checked(name, out)


def copy(files: Files, keys: Iterable[str], shards: Shards) -> Iterator[int]:
    """Add these tensors with their bytes. Yields the number of elements in each step."""
    batch: list[str] = []
    room = PIECE
    for key in keys:
        shape, size = files.entries[key].shape, size_of(files, [key])
        if size > PIECE and len(shape) > 1:
            shards.add_rows(shape[0], ({key: files.read([key])[key][r]} for r in _cuts(shape)))
            yield size
            continue
        batch.append(key)
        if (room := room - size) <= 0:
            shards.add(files.read(batch).items())
            yield PIECE - room
            batch, room = [], PIECE
    shards.add(files.read(batch).items())
    yield PIECE - room


def size_of(files: Files, keys: Iterable[str]) -> int:
    return sum(math.prod(files.entries[key].shape) for key in keys)


def checked(name: str, values: Tensor) -> Tensor:
    if values.is_floating_point() and not torch.stack(values.aminmax()).isfinite().all():
        raise ValueError(
            f"{name} would hold NaN or infinite values as {values.dtype}; merge an earlier save "
            "of the adapter, or pass a wider dtype"
        )
    return values


def _cuts(shape: tuple[int, ...]) -> Iterator[slice | tuple[()]]:
    if len(shape) < 2:
        yield ()
        return
    height = max(PIECE // math.prod(shape[1:]), 1)
    yield from (slice(start, start + height) for start in range(0, shape[0], height))
