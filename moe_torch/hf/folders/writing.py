"""The keys, the tensors and the config under which a publisher would store a model's experts."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from moe_torch.formats.packed import Packed
from moe_torch.hf import private_api
from moe_torch.hf.blocks.block import converted_blocks
from moe_torch.hf.folders import published
from moe_torch.hf.folders.places import Places
from moe_torch.hf.folders.published import Rows
from moe_torch.hf.folders.schemes import WHOLE, Description, Scheme, compressed_tensors_config
from moe_torch.hf.folders.skeleton import Skeleton
from moe_torch.hf.wrappers import stock_name
from moe_torch.layers.experts.factors import SIDES
from moe_torch.layers.experts.mlp import MLPExperts
from moe_torch.layers.experts.weights import matrix_shape


class Writer:
    """Chooses the keys and the config for a model's experts when it is made.

    Attributes:
        stacks: The experts of each projection, by the model's name for that.
    """

    def __init__(
        self, model: Any, skeleton: Skeleton, original_format: bool, unpack: bool = False
    ) -> None:
        self._model, self._name = skeleton.whole, skeleton.name
        self._original_format = original_format
        self._experts = {
            f"{stock_name(name)}.experts": block._stacked
            for name, block in converted_blocks(model).items()
        }
        self.stacks = {
            f"{path}.{name}": experts
            for path, experts in self._experts.items()
            for name in experts.storage.names
        }
        self._keys = self._stored_keys()
        self._schemes = {
            n: _scheme(e, _leaf(n))
            for n, e in self.stacks.items()
            if e.storage.is_packed and not unpack
        }
        schemes = set(self._schemes.values())
        self._scheme = scheme = schemes.pop() if len(schemes) == 1 else None
        if scheme is None:
            self._method = "compressed-tensors"
        elif scheme.format == "mxfp4" and model.config.model_type == "gpt_oss":
            self._method = "mxfp4"
        elif scheme.format == "fp8" and scheme.block[0] > 1:
            self._method = "fp8"
        else:
            self._method = "compressed-tensors"

    def stock_obstacle(self) -> str | None:
        """Why stock transformers would not load the experts of this folder, if so."""
        kind = self._model.config.model_type
        if not self._schemes:
            return None
        if self._scheme is None or not all(
            experts.storage.is_packed for experts in self._experts.values()
        ):
            return "it reads one format for all experts, and this model has several"
        if self._method == "mxfp4" or kind.startswith("llama4"):  # Its are linear layers.
            return None
        if not self._keys:
            return f"it has no way to read {self._scheme.format} experts of {kind} models"
        is_nvfp4 = self._scheme.format == "nvfp4"
        return "it drops the global scale of NVFP4 experts" if is_nvfp4 else None

    def parameters(self, name: str) -> list[str]:
        """The names of those that hold a stack."""
        path, _, leaf = name.rpartition(".")
        return [f"{path}.{key}" for key in self.stacks[name].storage.keys(leaf)]

    def is_packed(self, name: str) -> bool:
        """Whether a stack is written packed."""
        return name in self._schemes

    def is_by_expert(self, name: str) -> bool:
        """Whether a file can hold some of a stack's experts."""
        if name in self._schemes:
            return self._method != "mxfp4"
        return bool(self._keys) and self._original_format

    def is_rearranged(self, name: str) -> bool:
        """Whether a file holds a dense stack in another layout, which only a whole one can get."""
        if name in self._schemes or self.is_by_expert(name):
            return False
        like = torch.empty(getattr(self.stacks[name], _leaf(name)).shape, device="meta")
        stored = [tensor for _, tensor in self.tensors(name, [like], range(len(like)))]
        return len(stored) > 1 or stored[0] is not like

    def tensors(
        self, name: str, parameters: Sequence[Tensor], numbers: range
    ) -> Iterator[tuple[str, Tensor]]:
        """What to store for these experts, given their rows of the stack's ``parameters``."""
        if name in self._schemes:
            stack = packed_of(self.stacks[name], _leaf(name), parameters)
            yield from self.packed_tensors(name, stack, numbers)
        elif self.is_by_expert(name):
            for expert, matrix in zip(numbers, parameters[0], strict=True):
                keys = self._keys[name][expert]
                yield from zip(keys, matrix.chunk(len(keys)), strict=True)
        elif self._original_format:
            yield from private_api.as_stored(self._model, {self._name(name): parameters[0]}).items()
        else:
            yield self._name(name), parameters[0]

    def _stored_keys(self) -> dict[str, dict[int, list[str]]]:
        """Each expert's keys, if the family's files hold one matrix for each; else nothing."""
        dense = {}
        for name, experts in self.stacks.items():
            shape = matrix_shape(experts, SIDES[experts.storage.names.index(_leaf(name))])
            stored = shape[:: -1 if experts.transposed else 1]
            dense[self._name(name)] = torch.empty(experts.num_experts, *stored, device="meta")
        own = {self._name(name): name for name in self.stacks}
        places = Places(self._model, {self._name(p): e for p, e in self._experts.items()})
        found = [(places.find(key), key) for key in private_api.as_stored(self._model, dense)]
        keys: dict[str, dict[int, list[str]]] = {}
        for place, key in sorted(found, key=lambda pair: pair[0].part if pair[0] else 0):
            if place is None or place.expert is None:
                return {}
            keys.setdefault(own[place.target], {}).setdefault(place.expert, []).append(key)
        return keys

    def packed_tensors(
        self, name: str, stack: Packed, numbers: range
    ) -> Iterator[tuple[str, Tensor]]:
        """``tensors``, given the experts as a packed stack."""
        if self._method == "mxfp4":
            yield from zip(
                (f"{self._name(name)}_{s}" for s in ("blocks", "scales")), stack[:2], strict=True
            )
            return
        suffix = "_scale_inv" if self._method == "fp8" else "_scale"
        for row, expert in enumerate(numbers):
            keys = self._keys_of(name, expert)
            rows = published.to_rows(stack.matrix(row), stack.format)
            for key, part in zip(keys, _split(rows, len(keys)), strict=True):
                yield from published.tensors_of(key, part, stack.format, suffix).items()

    def _keys_of(self, name: str, expert: int) -> list[str]:
        if self._keys:
            return self._keys[name][expert]
        return _unstacked(self._name(name), self.stacks[name], expert)

    def description(self, dense: Sequence[str]) -> Description:
        """How the folder is quantised. The ``dense`` modules' stored matrices are not."""
        return Description(self._config(dense) if self._schemes else None, {})

    def _config(self, dense: Sequence[str]) -> dict[str, Any]:
        if self._method == "compressed-tensors":
            # The pattern for all experts would also take those of an MTP layer.
            carried = {name.rpartition(".experts.")[0] for name in dense if ".experts." in name}
            own = {self._keys_of(name, 0)[0].rpartition(".experts.")[0] for name in self.stacks}
            ignore = [rf"re:{re.escape(name)}\.experts\..*" for name in sorted(carried - own)]
            return compressed_tensors_config(self._targets(), ignore)
        # transformers goes by its modules' names, and vLLM by the stored ones.
        names = [name for name, m in self._model.named_modules() if isinstance(m, nn.Linear)]
        names += [self._name(path) for path, e in self._experts.items() if not e.storage.is_packed]
        skipped = list(dict.fromkeys([*names, *dense]))
        config: dict[str, Any] = {"quant_method": self._method}
        config |= {"modules_to_not_convert": skipped, "ignored_layers": skipped}
        if self._method == "fp8" and self._scheme is not None:
            config |= {"activation_scheme": "dynamic", "fmt": "e4m3"}
            config["weight_block_size"] = list(self._scheme.block)
        return config

    def _targets(self) -> Mapping[Scheme, list[str]]:
        if self._scheme is not None and all(e.storage.is_packed for e in self._experts.values()):
            return {self._scheme: [r".*\.experts\.\d+\.\w+$"]}
        targets: dict[Scheme, list[str]] = {}
        for name in self._schemes:
            for key in self._keys_of(name, 0):
                before, _, after = key.removesuffix(".weight").rpartition(".0.")
                pattern = rf"{re.escape(before)}\.\d+\.{after}$"
                targets.setdefault(self._schemes[name], []).append(pattern)
        return targets


def _leaf(name: str) -> str:
    return name.rpartition(".")[2]


def packed_of(experts: Any, name: str, parameters: Sequence[Tensor]) -> Packed:
    stack: Packed = experts.storage.packings[name].read(list(parameters))
    return stack


def _scheme(experts: MLPExperts, name: str) -> Scheme:
    both = {}
    # The whole shapes are used, as this rank's part may cut a block.
    for each in experts.storage.names:
        shapes = (getattr(experts, key).shape for key in experts.storage.keys(each))
        empty = [torch.empty(shape, dtype=torch.uint8, device="meta") for shape in shapes]
        both[each] = packed_of(experts, each, empty)
    stack = both[name]
    is_by_row = all(weight.block == (1, weight.shape[2]) for weight in both.values())
    has_fixed_groups = stack.format in ("mxfp4", "nvfp4")
    return Scheme(stack.format, (1, WHOLE) if is_by_row and not has_fixed_groups else stack.block)


def _unstacked(name: str, experts: MLPExperts, expert: int) -> list[str]:
    """The names that llm-compressor gives to the experts of a family whose files are stacked."""
    path, _, own = name.rpartition(".")
    is_split = own == "gate_up_proj" and not experts.interleaved
    return [
        f"{path}.{expert}.{n}.weight" for n in (("gate_proj", "up_proj") if is_split else (own,))
    ]


def _split(rows: Rows, parts: int) -> list[Rows]:
    """Into the gate's and the up projection's, which may share a global scale."""
    whole = rows.global_scale
    wholes = [None] * parts if whole is None else whole.expand(parts).chunk(parts)
    return [
        Rows(*part)
        for part in zip(rows.data.chunk(parts), rows.scale.chunk(parts), wholes, strict=True)
    ]
