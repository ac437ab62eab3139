"""The keywords of ``from_pretrained``: what each is for, and which an adapter's file repeats."""

import copy
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from moe_torch.hf.folders.files import CONFIG, Files, find_folder
from moe_torch.hf.folders.reading import DTYPES

_HUB = ("cache_dir", "force_download", "local_files_only", "revision", "token", "proxies")
_CODE = ("trust_remote_code", "code_revision")
_FILES = ("subfolder", "variant")
# They choose another way to load.
_REFUSED = ("gguf_file", "distributed_config", "tp_plan")
# An adapter's file may give only these, so it can neither run code nor name a path to write to.
_REPEATED = (*_FILES, "revision", "key_mapping", "ignore_mismatched_sizes")
_OVERRIDES = "config_overrides"


def check(keywords: Mapping[str, Any]) -> None:
    for name in _some(keywords, _REFUSED):
        raise ValueError(
            f"{name} does not work here; leave it out, or load with transformers and call "
            "replace_moe_layer"
        )


def find(path: str | os.PathLike[str], keywords: Mapping[str, Any]) -> Path:
    return find_folder(path, **_some(keywords, (*_HUB, *_FILES)))


def for_download(keywords: Mapping[str, Any]) -> dict[str, Any]:
    """Those that also hold for another name on the Hub."""
    return _some(keywords, tuple(name for name in _HUB if name != "revision"))


def for_code(keywords: Mapping[str, Any], config: Any) -> dict[str, Any]:
    """Those that building a model needs, whose code may lie on the Hub."""
    return _some(keywords, (*_CODE, *(_HUB if "auto_map" in vars(config) else ())))


def read_config(
    path: str | os.PathLike[str], keywords: Mapping[str, Any]
) -> tuple[Any, dict[str, Any]]:
    """The config with the keywords that change it, and the keywords that are left for loading."""
    from transformers import AutoConfig, PreTrainedConfig

    own = ("dtype", "torch_dtype", "variant", "quantization_config", _OVERRIDES, *_REFUSED)
    rest = {key: value for key, value in keywords.items() if key not in own}
    if isinstance(given := rest.pop("config", None), PreTrainedConfig):
        config = copy.deepcopy(given)
    else:
        config, rest = AutoConfig.from_pretrained(given or path, return_unused_kwargs=True, **rest)
        _override(
            config, {k: v for k, v in keywords.get(_OVERRIDES, {}).items() if k not in keywords}
        )
    used = (*_HUB, *_CODE, "subfolder", "name_or_path", "use_safetensors")
    rest = {key: value for key, value in rest.items() if key not in used}
    return config, rest | _some(keywords, ("quantization_config",))


def dtype_of(keywords: Mapping[str, Any], config: Any, files: Files) -> torch.dtype:
    given = keywords.get("dtype") or keywords.get("torch_dtype") or "auto"
    if given == "auto":
        stored = (DTYPES[e.dtype] for e in files.entries.values() if e.dtype in DTYPES)
        given = config.dtype or next(stored, torch.bfloat16)
    dtype = getattr(torch, given, None) if isinstance(given, str) else given
    if not (isinstance(dtype, torch.dtype) and dtype.is_floating_point and dtype.itemsize > 1):
        raise TypeError(
            f"dtype must be 'auto' or a floating-point type of 16 bits or more, got {given!r}"
        )
    return dtype


def record(folder: Path, keywords: Mapping[str, Any], config: Any) -> dict[str, Any]:
    """How loading differed from the default. ``config`` is as ``read_config`` returned it."""
    stored = {}
    if (folder / CONFIG).is_file():
        stored = type(config).from_pretrained(folder).to_dict()
    changed = _difference(config.to_dict(), stored)
    return _some(keywords, _REPEATED) | {_OVERRIDES: changed}


def repeat(recorded: Mapping[str, Any], keywords: Mapping[str, Any]) -> dict[str, Any]:
    """The keywords for an adapter's base: those of its ``record``, under the caller's own."""
    import transformers

    found = _some(recorded, (*_REPEATED, _OVERRIDES, "quantize", "dtype"))
    if hasattr(transformers, name := str(recorded.get("auto_class"))):
        found["auto_class"] = getattr(transformers, name)
    if "torch_dtype" in keywords:
        found.pop("dtype", None)
    # The caller's subfolder and revision are those of the adapter.
    return found | _some(keywords, tuple(keywords.keys() - {"subfolder", "revision"}))


def _difference(ours: Mapping[str, Any], stored: Mapping[str, Any]) -> dict[str, Any]:
    found = {}
    for key in (
        k for k in ours if not k.startswith("_") and (k not in stored or ours[k] != stored[k])
    ):
        is_nested = key.endswith("_config") and isinstance(stored.get(key), dict)
        found[key] = _difference(ours[key] or {}, stored[key]) if is_nested else ours[key]
    return found


def _override(config: Any, values: Mapping[str, Any]) -> None:
    for key, value in values.items():
        if key in config.sub_configs and isinstance(value, dict):
            _override(getattr(config, key), value)
        elif not key.startswith("_"):
            setattr(
                config, key, {int(n): v for n, v in value.items()} if key == "id2label" else value
            )


def _some(keywords: Mapping[str, Any], names: tuple[str, ...]) -> dict[str, Any]:
    return {name: keywords[name] for name in names if keywords.get(name) is not None}
