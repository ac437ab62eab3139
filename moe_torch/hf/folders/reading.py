"""``Reader``: a checkpoint's experts, a layer at a time, and its other weights."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence, Set
from typing import Any, NamedTuple

import torch
from torch import Tensor

from moe_torch.formats import packed
from moe_torch.formats.elements import Matrix
from moe_torch.formats.packed import Packed
from moe_torch.hf import private_api
from moe_torch.hf.blocks.own_router import STORED_AS
from moe_torch.hf.folders import published
from moe_torch.hf.folders.files import Files
from moe_torch.hf.folders.places import Place, Places
from moe_torch.hf.folders.published import Rows, Weight
from moe_torch.hf.folders.schemes import BITS, Scheme, read_schemes
from moe_torch.layers.experts.factors import SIDES
from moe_torch.layers.experts.mlp import MLPExperts, find_experts
from moe_torch.layers.experts.weights import matrix_shape
from moe_torch.layers.router.policy import BIAS_NAME

# These are for activations and the cache, which keep their dtype here.
_FOR_ACTIVATIONS = re.compile(
    r".*([._](input|output|[qkv]|prob)_(global_scale|scale|zero_point)|activation_scale)"
)
# save_pretrained adds these to a block, where the user allows that stock transformers lacks them.
_ADDED = re.compile(rf"(.*?)\.(experts\.adapter\.\w+|{STORED_AS}\..+|\w+\.{BIAS_NAME})")
DTYPES = {"F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
_KEYS_AT_ONCE = 64
_SCALE_BITS = 0.5  # For each weight, at most.


class Stack(NamedTuple):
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
        places: Where stored keys belong in it.
        others: The keys of each other weight that the model uses, by its stored name.
        targets: The model's name for each of those.
        carried: The same keys for the weights that it does not use, which are never read.
        added: The stored keys of our own adapters, routers and biases, by the model's names.
        idle: Scales for activations, and biases of zeros, which belong to the folder's scheme.
    """

    def __init__(
        self,
        files: Files,
        model: Any,
        config: Mapping[str, Any] | None,
        quantize: str | None,
        key_mapping: Any = None,
        counts: Mapping[str, int] | None = None,
    ) -> None:
        self._counts = counts or {}  # For the layers of which the folder has more experts.
        self.files, self.experts, self._quantize = files, find_experts(model), quantize
        groups, places = (
            published.group_keys(files.entries),
            Places(model, self.experts, key_mapping),
        )
        quantized = (k for k in groups.values() if published.is_quantized(k, files.entries))
        example = next(iter(next(quantized, {"": str(files.folder)}).values()))
        self._schemes = read_schemes(config, example)
        self._model, self.places = model, places
        self.others: dict[str, dict[str, str]] = {}
        self.carried: dict[str, dict[str, str]] = {}
        self.targets: dict[str, str] = {}
        self.added: dict[str, str] = {}
        self.idle: list[str] = []
        own, blocks = set(model.state_dict()), {path.rpartition(".")[0] for path in self.experts}
        found: dict[str, list[tuple[Place, dict[str, str]]]] = {}
        for name, keys in groups.items():
            target = places.rename(name)[0]
            if _FOR_ACTIVATIONS.fullmatch(name) and target not in own - places.targets:
                self.idle.append(name)
            elif (place := places.find(name)) is not None:
                found.setdefault(place.target, []).append((place, keys))
            elif target in own:
                self.others[name], self.targets[name] = keys, target
            elif (match := _ADDED.fullmatch(target)) and match[1] in blocks:
                self.added[target] = name
            else:
                self.carried[name] = keys
        self._account_for_siblings(groups.keys() - self.carried.keys())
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

    def other_weights(self, dtype: torch.dtype, any_shape: bool = False) -> dict[str, Tensor]:
        """All that the model uses but the experts', by stored name. Quantised ones are expanded."""
        plain = [name for name, keys in self.others.items() if not self.is_quantized(keys)]
        state = self.files.read(plain)
        for name in self.others.keys() - state.keys():
            state[name] = self.expanded(self.others[name], dtype)
        own = self._model.state_dict(keep_vars=True)
        for name, tensor in state.items():
            like, is_converted = own[self.targets[name]], self.places.rename(name)[1] is not None
            if tensor.shape != like.shape and not (any_shape or is_converted):
                raise ValueError(
                    f"{name} has shape {tuple(tensor.shape)}, but the model's config gives it "
                    f"{tuple(like.shape)}; leave out the keywords that change the config, or pass "
                    "ignore_mismatched_sizes=True to draw it anew"
                )
            # A buffer, such as a bound for clipping, can be infinite on purpose.
            _check_values(name, tensor, may_be_infinite=not isinstance(like, torch.nn.Parameter))
        return state

    def expert_weights(self) -> dict[str, Tensor]:
        """The experts of a folder that is not quantised, as they are stored, by their keys."""
        keys = [weight.name for stack in self.stacks for weight in stack.weights.values()]
        for start in range(0, len(keys), _KEYS_AT_ONCE):  # Each mapping's pages then leave again.
            for key, tensor in self.files.read(keys[start : start + _KEYS_AT_ONCE]).items():
                _check_values(key, tensor)
        return self.files.read(keys)

    def is_stock(self) -> bool:
        """Whether transformers by itself knows where each of the experts' weights belongs."""
        return all(
            self.places.rename(w.name)[0] == s.name for s in self.stacks for w in s.weights.values()
        )

    def is_quantized(self, keys: Mapping[str, str]) -> bool:
        return published.is_quantized(keys, self.files.entries)

    def expanded(self, keys: dict[str, str], dtype: torch.dtype) -> Tensor:
        """A quantised weight that is not of the model's experts, as a dense one."""
        tensors = self.files.read(keys.values())
        shape = tuple(tensors[keys["shape"]].tolist()) if "shape" in keys else None
        weight = published.check_weight(keys, self.files.entries, self._schemes, shape)
        return published.expand(weight, tensors, dtype)

    def rearranged(self, names: Sequence[str], dtype: torch.dtype) -> dict[str, Tensor]:
        """The model's tensors that transformers cuts, joins or turns these other weights into."""
        sources: list[Any] = []
        for name in names:
            keys = self.others[name]
            is_packed = self.is_quantized(keys)
            tensor = self.expanded(keys, dtype) if is_packed else self.files.read([name])[name]
            sources.append((self.places.rename(name)[1], name, tensor))
        return sources[0][0].run(self.targets[names[0]], sources)  # type: ignore[no-any-return]

    def stack(self, name: str) -> Stack:
        """How the folder holds one of the experts' parameters."""
        return next(s for s in self._stacks[name.rpartition(".")[0]] if s.name == name)

    def rows_of(self, name: str, own: range, dtype: torch.dtype = torch.float32) -> Tensor | Packed:
        """A copy of some experts of one parameter, on the CPU."""
        return self._read(self.stack(name), dtype, torch.device("cpu"), own)

    @property
    def stacks(self) -> list[Stack]:
        return [stack for pair in self._stacks.values() for stack in pair]

    def quantized_modules(self) -> list[str]:
        """Those beside the experts that the folder quantises, by both of their names."""
        names = (name for name, keys in self.others.items() if self.is_quantized(keys))
        both = (each for name in names for each in (name, self.targets[name]))
        return list(dict.fromkeys(name.removesuffix(".weight") for name in both))

    def first_keys(self) -> dict[str, str]:
        """For each tensor of the model's, a stored one that starts with its values, if any does."""
        found = {
            self.targets[name]: name
            for name, keys in self.others.items()
            if not self.is_quantized(keys) and self.places.rename(name)[1] is None
        }
        for stack in (s for s in self.stacks if s.scheme is None and not s.conversions):
            if (None, 0) in stack.weights or not stack.transposed:
                found[stack.name] = next(iter(stack.weights.values())).name
        return found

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

    def _account_for_siblings(self, used: Set[str]) -> None:
        """A tensor beside a weight that the model uses would change that layer's result."""
        for name in list(self.carried):
            module, _, leaf = name.rpartition(".")
            if ".base_layer." in name or ".lora_" in name:
                raise ValueError(
                    f"{self.files.folder} holds {name}, so it was saved with PEFT's layers in it; "
                    "load it into a model from get_peft_model with load_state_dict"
                )
            if f"{module}.weight" not in used or private_api.is_ignored(self._model, name):
                continue
            # AutoGPTQ stores a bias of zeros for a layer that has none.
            if leaf != "bias" or self.files.read([name])[name].any():
                raise ValueError(
                    f"{self.files.folder} holds {name}, which {type(self._model).__name__} with "
                    "this config has no use for, though it would change that layer; fix the "
                    "config, or take the tensor out"
                )
            self.idle.append(name)
            del self.carried[name]

    def _check(
        self, path: str, experts: MLPExperts, side: str, found: Mapping[str, list[Any]]
    ) -> Stack:
        name, entries = f"{path}.{experts.storage.names[SIDES.index(side)]}", self.files.entries
        count = self._counts.get(path, experts.num_experts)
        outputs, inputs = matrix_shape(experts, side)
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
        return Stack(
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

    def _format(self, stack: Stack) -> str | None:
        return self._quantize if stack.scheme is None else stack.scheme.format

    def _is_view(self, stack: Stack, dtype: torch.dtype) -> bool:
        if (whole := stack.weights.get((None, 0))) is None or stack.conversions:
            return False
        if stack.scheme is not None:
            return stack.scheme.format == "mxfp4" and not whole.is_transposed
        return self._quantize is None and DTYPES[self.files.entries[whole.name].dtype] == dtype

    def _read(
        self, stack: Stack, dtype: torch.dtype, device: torch.device, own: range | None
    ) -> Tensor | Packed:
        numbers = own or range(stack.shape[0])
        wanted = {k: w for k, w in stack.weights.items() if k[0] is None or k[0] in numbers}
        stack, count, format = stack._replace(weights=wanted), len(numbers), self._format(stack)
        tensors = self.files.read(key for w in wanted.values() for key in w.keys.values())
        for weight in wanted.values() if format is None else ():
            # A mapping of its own keeps a large stack's pages from staying in the process.
            whole = (tensors if len(wanted) > 1 else self.files.read([weight.name]))[weight.name]
            is_stack = (None, 0) in wanted and not stack.conversions
            _check_values(weight.name, whole[numbers.start : numbers.stop] if is_stack else whole)
        if own is None and self._is_view(stack, dtype):
            return _view(stack, tensors, device)
        if format is None:
            shape = (count, *stack.shape[:0:-1]) if stack.transposed else (count, *stack.shape[1:])
            dense = torch.empty(shape, dtype=dtype, device=device)
            dense = dense.mT if stack.transposed else dense
            for out, (_, matrix) in zip(
                dense, _dense_matrices(stack, tensors, numbers), strict=True
            ):
                out.copy_(matrix)
            return dense
        if stack.scheme is None:
            matrices = _packed_now(stack, tensors, numbers, format, device)
        else:
            matrices = (_packed(stack, stack.scheme, tensors, e, device) for e in numbers)
        return packed.stack(matrices, count, format)


def _check_values(name: str, tensor: Tensor, may_be_infinite: bool = False) -> None:
    if tensor.is_floating_point() and tensor.numel():
        ends = torch.stack(tensor.aminmax())
        if ends.isnan().any() or not (may_be_infinite or ends.isfinite().all()):
            raise ValueError(f"{name} holds NaN or infinite values; load an earlier save")


def _check_layout(weight: Weight, place: Place, experts: MLPExperts) -> None:
    is_split = place.parts > 1 and experts.interleaved
    if is_split or (weight.scheme is not None and place.conversion is not None):
        raise ValueError(
            f"{weight.name} has to be rearranged into {place.target}, which is not done for this "
            "layout; load the 16-bit model that it was made from, with quantize="
        )


def _kind(weight: Weight, entries: Mapping[str, Any]) -> tuple[Any, ...]:
    return weight.scheme, weight.scheme and entries[weight.keys["scale"]].dtype


def _view(stack: Stack, tensors: Mapping[str, Tensor], device: torch.device) -> Tensor | Packed:
    weight = stack.weights[None, 0]
    data = tensors[weight.name].to(device)
    if stack.scheme is None:
        return data.mT if stack.transposed else data
    scale = tensors[weight.keys["scale"]].view(torch.uint8).view(*stack.shape[:2], -1)
    if bool(scale.amax() == 255):
        raise ValueError(f"{weight.keys['scale']} holds NaN")
    return Packed(data.view(torch.uint8).view(*scale.shape, -1), scale.to(device), None, "mxfp4")


def _dense_matrices(
    stack: Stack, tensors: Mapping[str, Tensor], numbers: range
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
        whole = stack.conversions[0].run(stack.name, sources)[stack.name]
    whole = whole.mT if stack.transposed else whole
    if whole.shape != stack.shape:
        raise ValueError(f"{names[0]} gives {tuple(whole.shape)}; {stack.name} is {stack.shape}")
    yield from ((f"{names[0]}[{expert}]", whole[expert]) for expert in numbers)


def _packed_now(
    stack: Stack, tensors: Mapping[str, Tensor], numbers: range, format: str, device: torch.device
) -> Iterator[Matrix]:
    for name, weight in _dense_matrices(stack, tensors, numbers):
        packed.check_finite(name, weight := weight.to(device))
        yield packed.pack(weight, format)


def _packed(
    stack: Stack, scheme: Scheme, tensors: Mapping[str, Tensor], expert: int, device: torch.device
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
