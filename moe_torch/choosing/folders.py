"""Pruning from one folder to another, a few tensors at a time, with the bytes that they have."""

import copy
import math
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from moe_torch.choosing.layers import count_experts, find_layers
from moe_torch.choosing.profile import ExpertProfile
from moe_torch.choosing.pruning import prune_experts
from moe_torch.hf import private_api
from moe_torch.hf.folders import files, keywords, publishing
from moe_torch.hf.folders.configs import write_config
from moe_torch.hf.folders.reading import DTYPES, Reader, Stack
from moe_torch.hf.folders.shards import Shards, name_shards
from moe_torch.hf.folders.skeleton import Skeleton
from moe_torch.hf.folders.writing import Writer
from moe_torch.hf.merging import others
from moe_torch.hf.merging.others import size_of
from moe_torch.hf.opening import Opened

_MOST_BYTES = 400 * 10**6


def prune_folder(
    name: str, path: Path, profile: ExpertProfile, keep: int, by: str, **options: Any
) -> None:
    """``moe-torch prune``. The ``options`` say where to find the model."""
    from transformers.utils import logging

    publishing.repair(path)
    publishing.check_is_new(path)
    base = keywords.find(name, options)
    has_adapter = (base / files.ADAPTER_CONFIG).is_file()
    opened = None if has_adapter else Opened(name, base, options)
    if opened is None or any(".adapter." in key for key in opened.reader.added):
        raise ValueError(f"{name} holds an adapter; merge it with moe-torch merge first")
    # Reading goes by the shapes of the skeleton, so that stays whole.
    model, reader = copy.deepcopy(opened.skeleton), opened.reader
    opened.restore_routing(model)
    opened.restore_roundings(model)
    _check_profile(model, profile)
    chosen = {layer: kept.tolist() for layer, kept in profile.select(keep=keep, by=by).items()}
    source, before = opened.source(model), {k: t.shape for k, t in model.state_dict().items()}
    prune_experts(model, chosen)
    skeleton = Skeleton(model, source)
    plan = _Plan(reader, model, chosen, before)

    total = sum(math.prod(entry.shape) for entry in reader.files.entries.values())
    progress = {"desc": "Pruning", "total": total, "unit": "weight", "unit_scale": True}
    with publishing.staging(path) as folder, logging.tqdm(**progress) as bar:
        publishing.check_is_new(path)  # Another process may have held the lock.
        shards = Shards(folder, 0, _MOST_BYTES)
        for count in plan.write(shards, skeleton, opened.dtype):
            bar.update(count)
        shards.flush()
        name_shards(folder, shards.written)
        write_config(folder, model, skeleton, opened.description)
        files.copy_files(base, (*files.TOKENIZER_FILES, "generation_config.json"), folder, folder)
        publishing.publish(folder, ())


def _check_profile(model: Any, profile: ExpertProfile) -> None:
    ours = {name: count_experts(name, layer) for name, layer in find_layers(model).items()}
    theirs = {name: len(usage.counts) for name, usage in profile.items()}
    for name in sorted(name for name in ours | theirs if ours.get(name) != theirs.get(name)):
        raise ValueError(
            f"the profile has {theirs.get(name, 'no')} experts in {name}, and the model "
            f"{ours.get(name, 'none')}; make one for this model with moe-torch inspect"
        )


class _Plan:
    """What becomes of each stored key. Those that it does not name are copied."""

    def __init__(
        self,
        reader: Reader,
        model: Any,
        chosen: Mapping[str, list[int]],
        before: Mapping[str, torch.Size],
    ) -> None:
        self._reader, self._model, entries = reader, model, reader.files.entries
        self._modules: dict[str, str | None] = {}  # The new name of an expert's own, if it stays.
        self._cuts: dict[str, tuple[int, list[int]]] = {}  # By the stored key.
        # Only transformers knows how these are stored, so they are read whole.
        self._stacks: list[tuple[Stack, list[int]]] = []
        self._others: dict[str, list[str]] = {}
        for stack in reader.stacks:
            self._add_stack(stack, chosen[stack.name.rsplit(".", 2)[0]])
        self._rows = dict(_changed(model, chosen, before))
        for name, key in reader.added.items():
            self._cuts |= {key: self._rows[name]} if name in self._rows else {}
        for key, name in reader.targets.items():
            if name not in self._rows or key.rpartition(".")[0] in self._modules:
                continue
            if reader.is_quantized(reader.others[key]):
                raise ValueError(
                    f"{key} is quantised; expand the folder with moe-torch merge first"
                )
            if reader.places.rename(key)[1] is None:
                self._cuts[key] = self._rows[name]
            else:
                self._others.setdefault(name, []).append(key)
        whole = {k for s, _ in self._stacks for w in s.weights.values() for k in w.keys.values()}
        whole |= {key for keys in self._others.values() for key in keys}
        self._rest = [key for key in entries if key not in whole and key not in self._cuts]

    def write(self, shards: Shards, skeleton: Skeleton, dtype: torch.dtype) -> Iterator[int]:
        """Yields the number of the old folder's elements that each step has dealt with."""
        reader, stored = self._reader, self._reader.files
        yield from others.copy(stored, (k for k in self._rest if self._renamed(k) == k), shards)
        for key in (key for key in self._rest if self._renamed(key) != key):
            if (new := self._renamed(key)) is not None:
                shards.add([(new, stored.read([key])[key])])
            yield size_of(stored, [key])
        for key, (dim, kept) in self._cuts.items():
            if dim or len(stored.entries[key].shape) < 3:
                shards.add([(key, _selected(stored.read([key])[key], dim, kept))])
            else:
                shards.add_rows(
                    len(kept), ({key: stored.read([key])[key][e : e + 1]} for e in kept)
                )
            yield size_of(stored, [key])
        for keys in self._others.values():
            state = reader.rearranged(keys, dtype).items()
            state = {skeleton.name(n): _selected(t, *self._rows[n]) for n, t in state}.items()
            shards.add(private_api.as_stored(skeleton.whole, dict(state)).items())
            yield size_of(stored, keys)
        for stack, kept in self._stacks:
            keys = [weight.name for weight in stack.weights.values()]
            own = DTYPES[stored.entries[keys[0]].dtype]
            dense: Any = reader.rows_of(stack.name, range(stack.shape[0]), own)
            dense = (dense.mT if stack.transposed else dense)[kept]
            shards.add(
                Writer(self._model, skeleton, True).tensors(stack.name, [dense], range(len(kept)))
            )
            yield size_of(stored, keys)

    def _add_stack(self, stack: Stack, kept: list[int]) -> None:
        if stack.conversions:
            self._stacks.append((stack, kept))
        elif (whole := stack.weights.get((None, 0))) is None:
            modules = {at: w.name.rpartition(".")[0] for at, w in stack.weights.items()}
            for (expert, part), module in modules.items():
                self._modules[module] = (
                    modules[kept.index(expert), part] if expert in kept else None
                )
        elif "shape" in whole.keys:
            raise ValueError(
                f"{whole.keys['shape']} fixes the count; expand the folder with moe-torch merge"
            )
        else:
            module, entries = whole.name.rpartition(".")[0], self._reader.files.entries
            idle = (key for key in self._reader.idle if key.rpartition(".")[0] == module)
            keys = (
                k for k in (*whole.keys.values(), *idle) if entries[k].shape[:1] == stack.shape[:1]
            )
            self._cuts |= dict.fromkeys(keys, (0, kept))

    def _renamed(self, key: str) -> str | None:
        module, _, leaf = key.rpartition(".")
        new = self._modules.get(module, module)
        return key if new == module else new and f"{new}.{leaf}"


def _changed(
    model: Any, chosen: Mapping[str, list[int]], before: Mapping[str, torch.Size]
) -> Iterator[tuple[str, tuple[int, list[int]]]]:
    """Each tensor that pruning has cut, with the dimension and the positions that stay."""
    for name, tensor in model.state_dict().items():
        for dim, (old, new) in enumerate(zip(before[name], tensor.shape, strict=True)):
            if old != new:
                kept = next(kept for layer, kept in chosen.items() if name.startswith(f"{layer}."))
                yield name, (dim, kept + list(range(old - new + len(kept), old)))


def _selected(tensor: Tensor, dim: int, kept: list[int]) -> Tensor:
    """Also for the dtypes of eight bits, which torch cannot index."""
    return torch.cat([tensor.narrow(dim, position, 1) for position in kept], dim)
