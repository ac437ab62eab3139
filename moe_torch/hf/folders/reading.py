"""``Reader``: a checkpoint's experts, a layer at a time, and its other weights."""

import math
import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from moe_torch.formats import packed
from moe_torch.formats.elements import Matrix
from moe_torch.formats.packed import Packed
from moe_torch.hf.folders import published
from moe_torch.hf.folders.files import Files
from moe_torch.hf.folders.places import Place, Places
from moe_torch.hf.folders.published import Rows, Weight
from moe_torch.hf.folders.schemes import BITS, Scheme, read_schemes
from moe_torch.layers.experts.factors import SIDES
from moe_torch.layers.experts.mlp import MLPExperts, find_experts
from moe_torch.layers.experts.weights import matrix_shape

# For activations and the cache, which keep their dtype here.
_UNUSED = re.compile(r".*(\.(input|output|[qkv])_(global_scale|scale|zero_point)|activation_scale)")
_DTYPES = {"F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
_SCALE_BITS = 0.5  # For each weight, at most.


class _Stack(NamedTuple):
    """One projection of one layer, checked."""

    name: str
    shape: tuple[int, int, int]  # [E, out, in]
    weights: dict[tuple[int | None, int], Weight]  # By expert and part, in that order.
    scheme: Scheme | None
    transposed: bool  # Whether a dense stack is stored as [in, out].
    conversions: list[Any]  # For each weight, if only transformers knows its layout.


class Reader:
    """Checks every header against ``model``, a converted one on the meta device, when it is made.

    Attributes:
        experts: That model's, by name.
    """

    def __init__(
        self,
        files: Files,
        model: Any,
        config: Mapping[str, Any] | None,
        quantize: str | None,
        key_mapping: Any = None,
    ) -> None:
        self.files, self.experts, self._quantize = files, find_experts(model), quantize
        groups, places = (
            published.group_keys(files.entries),
            Places(model, self.experts, key_mapping),
        )
        quantized = (k for k in groups.values() if published.is_quantized(k, files.entries))
        example = next(iter(next(quantized, {"": str(files.folder)}).values()))
        self._schemes = read_schemes(config, example)
        own, self._others = set(model.state_dict()), {}
        found: dict[str, list[tuple[Place, dict[str, str]]]] = {}
        for name, keys in groups.items():
            if (place := places.find(name)) is not None:
                found.setdefault(place.target, []).append((place, keys))
            elif name in own or not _UNUSED.fullmatch(name):
                self._others[name] = keys
        self._stacks = {
            path: [self._check(path, experts, side, found) for side in SIDES]
            for path, experts in self.experts.items()
        }
        for up, down in self._stacks.values():
            if quantize is None and (up.scheme is None) != (down.scheme is None):
                raise ValueError(
                    f"only one of {up.name} and {down.name} is quantised; pass quantize= with its "
                    "format, to pack both"
                )

    def other_weights(self, dtype: torch.dtype) -> dict[str, Tensor]:
        """All but the experts', under their stored names. Quantised ones are expanded."""
        entries = self.files.entries
        plain = [n for n, k in self._others.items() if not published.is_quantized(k, entries)]
        state = self.files.read(plain)
        for name in self._others.keys() - state.keys():
            keys = self._others[name]
            tensors = self.files.read(keys.values())
            shape = tuple(tensors[keys["shape"]].tolist()) if "shape" in keys else None
            weight = published.check_weight(keys, entries, self._schemes, shape)
            state[name] = published.expand(weight, tensors, dtype)
        return state

    def sizes(self, path: str, dtype: torch.dtype) -> list[float]:
        """About the bytes of each projection in memory."""
        formats = [self._format(stack) for stack in self._stacks[path]]
        each = [
            dtype.itemsize if format is None else (BITS[format] + _SCALE_BITS) / 8
            for format in formats
        ]
        return [math.prod(s.shape) * size for s, size in zip(self._stacks[path], each, strict=True)]

    def is_stacked(self, path: str, dtype: torch.dtype) -> bool:
        """Whether the file holds a layer just as we do, so that ``layer`` returns views of it."""
        return all(self._is_view(stack, dtype) for stack in self._stacks[path])

    def is_packed(self, path: str) -> bool:
        return any(self._format(stack) is not None for stack in self._stacks[path])

    def layer(
        self, path: str, dtype: torch.dtype, device: torch.device, own: range | None = None
    ) -> list[Tensor | Packed]:
        """Both projections, as ``[E, out, in]``; or a copy of only the experts in ``own``."""
        return [self._read(stack, dtype, device, own) for stack in self._stacks[path]]

    def _check(
        self, path: str, experts: MLPExperts, side: str, found: Mapping[str, list[Any]]
    ) -> _Stack:
        name, entries = f"{path}.{experts.storage.names[SIDES.index(side)]}", self.files.entries
        count, (outputs, inputs) = experts.num_experts, matrix_shape(experts, side)
        if name not in found:
            raise ValueError(f"{self.files.folder} has no weights for {name}")
        stored = sorted(found[name], key=lambda pair: (pair[0].expert or 0, pair[0].part))
        first, weights = stored[0][0], {}
        for number, (place, keys) in enumerate(stored):
            shape: Any = (outputs // place.parts, inputs)
            if place.expert is None:
                is_swapped = experts.transposed and not published.is_quantized(keys, entries)
                shape = None if place.conversion else (count, *shape[:: -1 if is_swapped else 1])
            weight = published.check_weight(keys, entries, self._schemes, shape)
            weights[place.expert, number if place.conversion else place.part] = weight
            _check_layout(weight, place, experts)
        if first.expert is not None:
            wanted = {(e, part) for e in range(count) for part in range(first.parts)}
            for expert, _ in sorted(wanted ^ weights.keys(), key=str)[:1]:
                raise ValueError(
                    f"{name} has {count} experts, and the checkpoint's keys for it, such as "
                    f"{next(iter(weights.values())).name}, differ at expert {expert}"
                )
        one, *others = weights.values()
        for other in (other for other in others if _kind(other, entries) != _kind(one, entries)):
            raise ValueError(f"{one.name} and {other.name} are in one stack, but not in one format")
        self._check_format(name, one, (outputs, inputs))
        conversions = [place.conversion for place, _ in stored if place.conversion]
        return _Stack(
            name, (count, outputs, inputs), weights, one.scheme, experts.transposed, conversions
        )

    def _check_format(self, name: str, weight: Weight, shape: tuple[int, int]) -> None:
        if weight.scheme is None:
            if self._quantize is not None:
                packed.check_size(name, shape, self._quantize)
            return
        format = weight.scheme.format
        if self._quantize not in (None, format):
            raise ValueError(
                f"quantize={self._quantize!r}, but {weight.name} is already {format}, and would be "
                "rounded twice; leave quantize out"
            )
        if format not in ("int8", "fp8"):
            packed.check_size(weight.name, shape, format)

    def _format(self, stack: _Stack) -> str | None:
        return self._quantize if stack.scheme is None else stack.scheme.format

    def _is_view(self, stack: _Stack, dtype: torch.dtype) -> bool:
        if (whole := stack.weights.get((None, 0))) is None or stack.conversions:
            return False
        if stack.scheme is not None:
            return stack.scheme.format == "mxfp4"
        return self._quantize is None and _DTYPES[self.files.entries[whole.name].dtype] == dtype

    def _read(
        self, stack: _Stack, dtype: torch.dtype, device: torch.device, own: range | None
    ) -> Tensor | Packed:
        numbers = own or range(stack.shape[0])
        wanted = {k: w for k, w in stack.weights.items() if k[0] is None or k[0] in numbers}
        stack, count, format = stack._replace(weights=wanted), len(numbers), self._format(stack)
        tensors = self.files.read(key for w in wanted.values() for key in w.keys.values())
        if own is None and self._is_view(stack, dtype):
            return _view(stack, tensors, device)
        if format is None:
            shape = (count, *stack.shape[:0:-1]) if stack.transposed else (count, *stack.shape[1:])
            dense = torch.empty(shape, dtype=dtype, device=device)
            dense = dense.mT if stack.transposed else dense
            for out, (_, weight) in zip(
                dense, _dense_matrices(stack, tensors, numbers), strict=True
            ):
                out.copy_(weight)
            return dense
        if stack.scheme is None:
            matrices = _packed_now(stack, tensors, numbers, format, device)
        else:
            matrices = (_packed(stack, stack.scheme, tensors, e, device) for e in numbers)
        return packed.stack(matrices, count, format)


def _check_layout(weight: Weight, place: Place, experts: MLPExperts) -> None:
    is_split = place.parts > 1 and experts.interleaved
    if is_split or (weight.scheme is not None and place.conversion is not None):
        raise ValueError(
            f"{weight.name} has to be rearranged into {place.target}, which is not done for this "
            "layout; load a 16-bit checkpoint of transformers' own, with quantize="
        )


def _kind(weight: Weight, entries: Mapping[str, Any]) -> tuple[Any, ...]:
    return weight.scheme, weight.scheme and entries[weight.keys["scale"]].dtype


def _view(stack: _Stack, tensors: Mapping[str, Tensor], device: torch.device) -> Tensor | Packed:
    weight = stack.weights[None, 0]
    data = tensors[weight.name].to(device)
    if stack.scheme is None:
        return data.mT if stack.transposed else data
    scale = tensors[weight.keys["scale"]].view(torch.uint8).view(*stack.shape[:2], -1)
    if bool(scale.amax() == 255):
        raise ValueError(f"{weight.keys['scale']} holds NaN")
    return Packed(data.view(torch.uint8).view(*scale.shape, -1), scale.to(device), None, "mxfp4")


def _dense_matrices(
    stack: _Stack, tensors: Mapping[str, Tensor], numbers: range
) -> Iterator[tuple[str, Tensor]]:
    """Each expert's ``[out, in]``, and the names that it is stored under."""
    names = [weight.name for weight in stack.weights.values()]
    if (None, 0) not in stack.weights:
        parts = len(names) // len(numbers)
        for own in (names[start : start + parts] for start in range(0, len(names), parts)):
            yield " or ".join(own), torch.cat([tensors[name] for name in own])
        return
    whole = tensors[names[0]]
    if stack.conversions:
        sources = [
            (c, name, tensors[name]) for c, name in zip(stack.conversions, names, strict=True)
        ]
        whole = stack.conversions[0].run(stack.name, sources)
    whole = whole.mT if stack.transposed else whole
    if whole.shape != stack.shape:
        raise ValueError(f"{names[0]} gives {tuple(whole.shape)}; {stack.name} is {stack.shape}")
    yield from ((f"{names[0]}[{expert}]", whole[expert]) for expert in numbers)


def _packed_now(
    stack: _Stack, tensors: Mapping[str, Tensor], numbers: range, format: str, device: torch.device
) -> Iterator[Matrix]:
    for name, weight in _dense_matrices(stack, tensors, numbers):
        packed.check_finite(name, weight := weight.to(device))
        yield packed.pack(weight, format)


def _packed(
    stack: _Stack, scheme: Scheme, tensors: Mapping[str, Tensor], expert: int, device: torch.device
) -> Matrix:
    if (whole := stack.weights.get((None, 0))) is not None:
        parts = [_even(whole, scheme, published.read_rows(whole, scheme, tensors, expert))]
    else:
        own = (w for part in range(2) if (w := stack.weights.get((expert, part))) is not None)
        parts = [_even(w, scheme, published.read_rows(w, scheme, tensors)) for w in own]
    joined: Any = (
        None if fields[0] is None else torch.cat(fields).to(device)
        for fields in zip(*parts, strict=True)
    )
    return published.to_matrix(Rows(*joined), scheme.format)


def _even(weight: Weight, scheme: Scheme, rows: Rows) -> Rows:
    """With finer blocks, if the last ones are ragged."""
    scale = rows.scale
    for dim, (size, block) in enumerate(zip(weight.shape[-2:], scheme.block, strict=True)):
        if (finer := math.gcd(size, block)) != block:
            scale = scale.repeat_interleave(block // finer, dim).narrow(dim, 0, size // finer)
    return rows._replace(scale=scale)
