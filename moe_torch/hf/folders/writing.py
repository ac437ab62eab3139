"""Writing a model with packed experts as its publisher would, one projection at a time."""

import json
import os
import re
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from moe_torch.formats.packed import Packed
from moe_torch.hf import private_api
from moe_torch.hf.folders import published
from moe_torch.hf.folders.files import INDEX, WEIGHTS, Files
from moe_torch.hf.folders.places import Places
from moe_torch.hf.folders.published import Rows
from moe_torch.hf.folders.schemes import WHOLE, Scheme, compressed_tensors_config
from moe_torch.layers.experts import MLPExperts, find_experts

_SHARD = re.compile(r"model-\d+-of-\d+\.safetensors")


class Writer:
    """Chooses the keys and the config when it is made, and has written nothing by then."""

    def __init__(self, model: Any) -> None:
        self._model, self._experts = model, find_experts(model)
        self._stacks = {
            f"{path}.{name}": (experts, stack)
            for path, experts in self._experts.items()
            for name in experts._names
            if isinstance(stack := experts._weight(name), Packed)
        }
        self._keys = self._stored_keys()
        self._schemes = {name: _scheme(*pair) for name, pair in self._stacks.items()}
        scheme, *others = set(self._schemes.values())
        self._scheme = None if others else scheme
        if self._scheme is None:
            self._method = "compressed-tensors"
        elif scheme.format == "mxfp4" and model.config.model_type == "gpt_oss":
            self._method = "mxfp4"
        elif scheme.format == "fp8" and scheme.block[0] > 1 and self._keys:
            self._method = "fp8"
        else:
            self._method = "compressed-tensors"

    def stock_obstacle(self) -> str | None:
        """Why stock transformers would not load the experts of this folder, if so."""
        kind = self._model.config.model_type
        if self._scheme is None or not all(
            experts._is_packed for experts in self._experts.values()
        ):
            return "it reads one format for all experts, and this model has several"
        if self._method == "mxfp4" or kind.startswith("llama4"):  # Which it reads as linear layers.
            return None
        if not self._keys:
            return f"it has no way to read {self._scheme.format} experts of {kind} models"
        is_nvfp4 = self._scheme.format == "nvfp4"
        return "it drops the global scale of NVFP4 experts" if is_nvfp4 else None

    def write(self, path: Path, state_dict: Any = None, **options: Any) -> None:
        """The files of an earlier save are replaced only once all of the new ones are whole."""
        model, experts = self._model, self._experts.items()
        packed = {f"{path}.{key}" for path, e in experts if e._is_packed for key in e._stored()}
        state = {k: v for k, v in (state_dict or model.state_dict()).items() if k not in packed}
        path.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".partial-", dir=path) as temporary:
            staging = Path(temporary)
            type(model).save_pretrained(model, staging, state_dict=state, **options)
            if not (staging / "config.json").exists():  # Another rank writes.
                return
            self._add_experts(staging)
            config = json.loads((staging / "config.json").read_text(encoding="utf-8"))
            _write_json(staging / "config.json", config | {"quantization_config": self._config()})
            stale = {
                f.name for f in path.iterdir() if f.name == WEIGHTS or _SHARD.fullmatch(f.name)
            }
            for file in sorted(staging.iterdir(), key=lambda file: file.suffix == ".json"):
                os.replace(file, path / file.name)
                stale.discard(file.name)
            for name in stale:
                (path / name).unlink()

    def _stored_keys(self) -> dict[str, dict[int, list[str]]]:
        """Each expert's keys, if the family's files hold one matrix for each; else nothing."""
        shapes = {n: (s.mT if e.transposed else s).shape for n, (e, s) in self._stacks.items()}
        dense = {name: torch.empty(shape, device="meta") for name, shape in shapes.items()}
        places = Places(self._model, self._experts)
        found = [(places.find(key), key) for key in private_api.stored_keys(self._model, dense)]
        keys: dict[str, dict[int, list[str]]] = {}
        for place, key in sorted(found, key=lambda pair: pair[0].part if pair[0] else 0):
            if place is None or place.expert is None:
                return {}
            keys.setdefault(place.target, {}).setdefault(place.expert, []).append(key)
        return keys

    def _add_experts(self, staging: Path) -> None:
        from safetensors.torch import save_file

        others = Files(staging).paths
        total = len(others) + len(self._stacks)
        files = [staging / f"model-{n:05}-of-{total:05}.safetensors" for n in range(1, total + 1)]
        for old, new in zip(others, files, strict=False):
            old.rename(new)
        for name, file in zip(self._stacks, files[len(others) :], strict=True):
            # Copies, as safetensors refuses tensors that share memory.
            tensors = {
                key: tensor.to("cpu", memory_format=torch.contiguous_format, copy=True)
                for key, tensor in self._tensors(name)
            }
            save_file(tensors, file, {"format": "pt"})
        index = {"weight_map": {str(number): file.name for number, file in enumerate(files)}}
        _write_json(staging / INDEX, index)
        weight_map = {key: entry.file.name for key, entry in Files(staging).entries.items()}
        size = sum(file.stat().st_size for file in files)
        _write_json(staging / INDEX, {"metadata": {"total_size": size}, "weight_map": weight_map})

    def _tensors(self, name: str) -> Iterator[tuple[str, Tensor]]:
        experts, stack = self._stacks[name]
        if self._method == "mxfp4":
            yield from ((f"{name}_blocks", stack.values), (f"{name}_scales", stack.scale))
            return
        suffix = "_scale_inv" if self._method == "fp8" else "_scale"
        for expert in range(stack.shape[0]):
            keys = self._keys[name][expert] if self._keys else _unstacked(name, experts, expert)
            rows = published.to_rows(stack.matrix(expert), stack.format)
            for key, part in zip(keys, _split(rows, len(keys)), strict=True):
                yield from published.tensors_of(key, part, stack.format, suffix).items()

    def _config(self) -> dict[str, Any]:
        if self._method == "compressed-tensors":
            return compressed_tensors_config(self._targets())
        dense = [name for name, m in self._model.named_modules() if isinstance(m, nn.Linear)]
        dense += [path for path, experts in self._experts.items() if not experts._is_packed]
        config: dict[str, Any] = {"quant_method": self._method, "modules_to_not_convert": dense}
        if self._method == "fp8" and self._scheme is not None:
            config |= {"activation_scheme": "dynamic", "fmt": "e4m3"}
            config["weight_block_size"] = list(self._scheme.block)
        return config

    def _targets(self) -> Mapping[Scheme, list[str]]:
        if self._scheme is not None and all(e._is_packed for e in self._experts.values()):
            return {self._scheme: [r".*\.experts\.\d+\.\w+$"]}
        targets: dict[Scheme, list[str]] = {}
        for name, (experts, _) in self._stacks.items():
            for key in self._keys[name][0] if self._keys else _unstacked(name, experts, 0):
                before, _, after = key.removesuffix(".weight").rpartition(".0.")
                pattern = rf"{re.escape(before)}\.\d+\.{after}$"
                targets.setdefault(self._schemes[name], []).append(pattern)
        return targets


def _scheme(experts: MLPExperts, stack: Packed) -> Scheme:
    both = [weight for weight in map(experts._weight, experts._names) if isinstance(weight, Packed)]
    is_by_row = all(weight.block == (1, weight.shape[2]) for weight in both)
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


def _write_json(file: Path, content: Any) -> None:
    file.write_text(json.dumps(content, indent=2, sort_keys=True) + "\n", encoding="utf-8")
