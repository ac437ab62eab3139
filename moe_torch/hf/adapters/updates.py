"""``Updates``: what a LoRA adapter's folder does to each tensor of a model, without PEFT."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor, nn

from moe_torch.hf.adapters import chosen, layout
from moe_torch.hf.folders import files
from moe_torch.hf.folders.places import Place, Places
from moe_torch.hf.wrappers import stock_name
from moe_torch.layers.experts.factors import SIDES
from moe_torch.layers.experts.mlp import find_experts
from moe_torch.layers.experts.weights import matrix_shape

WITH_PEFT = "load it with moe_torch.hf.from_pretrained, and call merge_and_unload()"
ANOTHER_BASE = "merge it into the model that it was trained on"

_FACTOR = re.compile(r"(.*)\.lora_(embedding_[AB]|[AB]\.weight)")
# With any value of these, the adapter is W + BA. Any other setting that is on is refused.
_KNOWN = frozenset(
    """
    task_type peft_type auto_mapping peft_version base_model_name_or_path revision inference_mode
    r lora_alpha use_rslora rank_pattern alpha_pattern target_modules target_parameters
    exclude_modules layers_to_transform layers_pattern modules_to_save bias ensure_weight_tying
    modules_to_tie target_modules_to_tie lora_dropout init_lora_weights eva_config runtime_config
    megatron_core qalora_group_size unsloth_fixed
    """.split()  # noqa: SIM905
)


class Update(NamedTuple):
    """``scale * b @ a``. For all experts of a stack, the factors are stacked too."""

    a: Tensor
    b: Tensor
    scale: float
    expert: int | None = None
    rows: slice = slice(None)


class Change(NamedTuple):
    """The ``values`` that take a tensor's place, if any do, and what is then added."""

    values: Tensor | None
    updates: list[Update]
    is_copy: bool = False  # PEFT trained the values in a copy, which is tied to nothing.
    replaced: Mapping[int, Tensor] = {}  # Some experts' own values, with matrices as [out, in].

    @property
    def is_empty(self) -> bool:
        return self.values is None and not self.updates and not self.replaced


def read_config(folder: Path) -> dict[str, Any]:
    """The config of an adapter that only adds low-rank updates and replaces tensors."""
    config, file = layout.read_config(folder), folder / files.ADAPTER_CONFIG
    if config["peft_type"] not in ("LORA", chosen.KIND):
        raise ValueError(f"{file} has peft_type={config['peft_type']!r}, not LoRA; {WITH_PEFT}")
    if config["peft_type"] == "LORA":
        layout.check_lora(config, folder)
        for key in (key for key, value in config.items() if value and key not in _KNOWN):
            raise ValueError(f"{file} has {key}, which is not merged from disk; {WITH_PEFT}")
    if not (folder / files.ADAPTER_WEIGHTS).is_file():
        raise ValueError(
            f"{folder} has no {files.ADAPTER_WEIGHTS}, and only safetensors files are read; load "
            "the adapter with PEFT, and save it again"
        )
    return config


class Updates:
    """Making one checks each key against ``model``, a converted one, and reads no values.

    Attributes:
        names: The model's tensors that the adapter changes.
    """

    def __init__(self, folder: Path, model: nn.Module, places: Places) -> None:
        self._config, self._file = read_config(folder), folder / files.ADAPTER_WEIGHTS
        self._model, self._places = model, places
        self._experts, self._own = find_experts(model), model.state_dict()
        tensors, _ = files.read_tensors(self._file)
        self._keys: dict[str, list[str]] = {}
        is_chosen = self._config["peft_type"] == chosen.KIND
        taken = chosen.take(self._experts, self._config, tensors) if is_chosen else {}
        # Only the tensors' names stay, as each change is read from a new mapping.
        self._chosen = {name: (c.numbers, c.sizes, set(c.tensors)) for name, c in taken.items()}
        for key in tensors:
            for name in self._targets(key):
                self._keys.setdefault(name, []).append(key)
        changes = {n: self._change(n, {k: tensors[k] for k in ks}) for n, ks in self._keys.items()}
        self.names = [name for name, change in changes.items() if not change.is_empty]
        self._check_layers({name for name, change in changes.items() if change.updates})
        own = (f"{p}.{n}" for p in self._chosen for n, _ in self._experts[p].named_parameters())
        self.names += [name for name in own if not self.change(name).is_empty]

    def change(self, name: str) -> Change:
        """From a new mapping of the file, whose pages leave the process when this is dropped."""
        change, (path, _, leaf) = Change(None, []), name.rpartition(".")
        if name in self._keys:
            change = self._change(name, files.read_tensors(self._file, self._keys[name])[0])
        return self._with_chosen(change, path, leaf) if path in self._chosen else change

    def _with_chosen(self, change: Change, path: str, leaf: str) -> Change:
        numbers, sizes, own = self._chosen[path]
        sides = dict(zip(self._experts[path].storage.names, SIDES, strict=True))
        side, is_bias = sides.get(leaf.removesuffix("_bias")), leaf.endswith("_bias")

        def read(part: str) -> Tensor:
            key = chosen.key_of(path, f"{side}_{part}")
            return files.read_tensors(self._file, [key])[0][key]

        if f"{side}_{(part := 'bias' if is_bias else 'weight')}" in own:
            return change._replace(replaced=dict(zip(numbers, read(part), strict=True)))
        if side in sizes and not is_bias:
            scale, rows = (
                sizes[side].alpha / sizes[side].rank,
                zip(numbers, read("a"), read("b"), strict=True),
            )
            return change._replace(updates=[Update(a, b, scale, expert) for expert, a, b in rows])
        return change

    def _targets(self, key: str) -> list[str]:
        """The model's tensors that a key may be for."""
        if (match := _FACTOR.fullmatch(key)) is None:
            return [self._place(stock_name(key), key, whole=True).target]
        if (path := self._experts_at(stock_name(match[1]))) is not None:
            return [f"{path}.{leaf}" for leaf in self._experts[path].storage.names]
        return [self._place(self._adapted(stock_name(match[1]))[0], key).target]

    def _experts_at(self, module: str) -> str | None:
        path = self._places.rename(f"{module}.down_proj")[0].rpartition(".")[0]
        return path if path in self._experts else None

    def _adapted(self, module: str) -> tuple[str, str]:
        """The parameter that a module's factors are for, and the name that the patterns match."""
        leaves = {name.rpartition(".")[2] for name in self._config.get("target_parameters") or ()}
        names = [n for leaf in leaves if layout.is_targeted(self._config, n := f"{module}.{leaf}")]
        names = [name for name in names if self._places.rename(name)[0] in self._own]
        if len(names) > 1:
            raise ValueError(f"the adapter targets several parameters of {module}; {WITH_PEFT}")
        return (names[0], names[0]) if names else (f"{module}.weight", module)

    def _place(self, name: str, key: str, whole: bool = False) -> Place:
        """Adapters from before transformers 5 have the names of its files."""
        if name in self._own:
            return Place(name)
        target, conversion = self._places.rename(name)
        place = self._places.find(name) or Place(target, conversion=conversion)
        if place.target not in self._own:
            raise ValueError(f"the adapter holds {key}, and the base has no {name}; {ANOTHER_BASE}")
        if place.conversion is not None or (whole and place.expert is not None):
            raise ValueError(f"the adapter's {key} is a part of {place.target}; {WITH_PEFT}")
        return place

    def _change(self, name: str, tensors: dict[str, Tensor]) -> Change:
        change, modules = Change(None, []), {}
        # PEFT's copy of a module comes after the original, and so wins.
        for key in sorted(tensors, key=lambda key: ".original_module." not in key):
            if match := _FACTOR.fullmatch(key):
                modules[match[1]] = match[2].startswith("embedding")
                continue
            _check_shape(key, tensors[key], tuple(self._own[name].shape))
            change = Change(tensors[key], [], self._is_copy(key))
        stacked = {n for module in modules if self._experts_at(n := stock_name(module))}
        for module in stacked:
            change.updates.extend(self._of_stack(name, module, dict(tensors)))
        for module in (module for module in modules if stock_name(module) not in stacked):
            change.updates.append(self._of_matrix(module, modules[module], tensors))
        return change

    def _is_copy(self, key: str) -> bool:
        copied = [*(self._config.get("modules_to_save") or ())]
        module = stock_name(key).rpartition(".")[0]
        return ".original_module." not in key and module.endswith(tuple(copied))

    def _of_stack(self, name: str, module: str, tensors: dict[str, Tensor]) -> list[Update]:
        path, _, leaf = name.rpartition(".")
        experts = self._experts[path]
        for other, _ in experts.named_parameters(recurse=False):
            is_stack = other in experts.storage.names
            if not is_stack and layout.is_targeted(self._config, f"{module}.{other}"):
                raise ValueError(f"the adapter targets {module}.{other}; {WITH_PEFT}")
        adapter = layout.take(module, experts, self._config, tensors)
        for key in (
            key for key in tensors if (m := _FACTOR.fullmatch(key)) and stock_name(m[1]) == module
        ):
            raise ValueError(f"the adapter holds {key}, which its target_parameters do not name")
        return of_experts(adapter, SIDES[experts.storage.names.index(leaf)])

    def _of_matrix(self, module: str, is_embedding: bool, tensors: Mapping[str, Tensor]) -> Update:
        parameter, matched = self._adapted(stock_name(module))
        place, size = self._place(parameter, module), layout.size_of(self._config, matched)
        shape, rows = tuple(self._own[place.target].shape), slice(None)
        if place.expert is not None:
            path, _, leaf = place.target.rpartition(".")
            experts = self._experts[path]
            if place.expert >= experts.num_experts:
                raise ValueError(f"the adapter holds {module}, past the base's; {ANOTHER_BASE}")
            outputs, inputs = matrix_shape(experts, SIDES[experts.storage.names.index(leaf)])
            shape = (height := outputs // place.parts, inputs)
            rows = slice(place.part * height, (place.part + 1) * height)
            rows = slice(place.part, None, place.parts) if experts.interleaved else rows
        if len(shape) != 2:
            raise ValueError(f"the adapter targets {parameter}, which is no matrix; {WITH_PEFT}")
        outputs, inputs = shape[::-1] if is_embedding else shape
        keys = [
            f"{module}.lora_{f'embedding_{f}' if is_embedding else f'{f}.weight'}" for f in "AB"
        ]
        for key, expected in zip(keys, [(size.rank, inputs), (outputs, size.rank)], strict=True):
            _check_shape(key, tensors.get(key), expected)
        a, b = (tensors[key] for key in keys)
        a, b = (b.T, a.T) if is_embedding else (a, b)
        return Update(a, b, size.alpha / size.rank, place.expert, rows)

    def _check_layers(self, adapted: set[str]) -> None:
        """An adapter for a shallower model would fit the first layers of this one."""
        config = self._config
        modules = config.get("target_modules") or []
        if isinstance(modules, str) or config.get("exclude_modules"):
            return
        targets = (*modules, *(config.get("target_parameters") or ()))
        if config.get("layers_to_transform") is not None or any(_role(t) != t for t in targets):
            return
        roles = set(map(_role, adapted))
        for name in (n for n in self._own if _role(n) in roles and n not in adapted):
            if name not in self.names:
                raise ValueError(
                    f"the adapter targets {name}, and has no factors for it; {ANOTHER_BASE}"
                )


def of_experts(adapter: layout.Adapter, side: str) -> list[Update]:
    if side not in adapter:
        return []
    size, a, b = adapter[side]
    return [Update(a, b, size.alpha / size.rank)]


def _role(name: str) -> str:
    """A name without the numbers of its layers."""
    return ".".join("*" if part.isdigit() else part for part in name.split("."))


def _check_shape(key: str, tensor: Tensor | None, shape: tuple[int, ...]) -> None:
    if tensor is None or tensor.shape != shape:
        found = "missing" if tensor is None else tuple(tensor.shape)
        raise ValueError(
            f"the adapter's {key} is {found}, and the base needs {shape}; {ANOTHER_BASE}"
        )
