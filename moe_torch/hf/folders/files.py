"""The safetensors files of a model's folder."""

import hashlib
import json
import os
import re
import shutil
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from moe_torch.hf.folders.publishing import is_inside, repair

WEIGHTS, INDEX, CONFIG = "model.safetensors", "model.safetensors.index.json", "config.json"
ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
EXPERTS_FOLDER = "experts"  # It holds the experts' adapter, beside one that cannot.
# The config has this key where our loader must do more than stock transformers does.
SECTION, SECTION_VERSION = "moe_torch", 1
# ModelOpt and GPTQ can describe their weights in these, and not in the config.
SCHEME_FILES = ("hf_quant_config.json", "quantize_config.json")
# These make up a tokenizer, its chat templates, and a multimodal model's processors.
TOKENIZER_FILES = (
    *("tokenizer*", "tokenization_*.py", "vocab.*", "merges.txt", "*.model", "*.tiktoken"),
    *("tekken.json", "special_tokens_map.json", "added_tokens.json", "chat_template.*"),
    *("additional_chat_templates/*", "*processor_config.json"),
)

_SAMPLES = 256  # So many tensors of each file, or more, tell two folders apart.
_SHARD = re.compile(r"model-\d+-of-\d+\.safetensors")
_VERSION_KEY, _VERSION = "moe_torch_format", 1


class Entry(NamedTuple):
    file: Path
    dtype: str  # This is safetensors' name for it, such as "BF16".
    shape: tuple[int, ...]


class Files:
    """It reads the headers, so that a missing or cut file is refused before any tensor is read.

    Where there is an index, a tensor is read only from the file that the index names for it.
    """

    def __init__(self, folder: Path, variant: str | None = None) -> None:
        places = _places(folder, variant)
        self.folder, self.paths = folder, [folder / name for name in sorted(places)]
        self.entries: dict[str, Entry] = {}
        for name, keys in sorted(places.items()):
            with _open(folder / name) as stored:
                present = stored.keys()
                for key in sorted(set(keys or ()).difference(present))[:1]:
                    raise ValueError(f"{folder / name} lacks {key}, which the index puts there")
                for key in keys or present:
                    part = stored.get_slice(key)
                    shape = tuple(part.get_shape())
                    self.entries[key] = Entry(folder / name, part.get_dtype(), shape)

    def read(self, keys: Iterable[str]) -> dict[str, Tensor]:
        """Views of a new mapping, whose pages leave the process when these are dropped."""
        by_file: dict[Path, list[str]] = {}
        for key in keys:
            by_file.setdefault(self.entries[key].file, []).append(key)
        tensors: dict[str, Tensor] = {}
        for file, own in by_file.items():
            with _open(file) as stored:
                tensors |= {key: stored.get_tensor(key) for key in own}
        return tensors

    def fingerprint(self) -> str:
        """A hash of the headers, and of some values from the start of each tensor."""
        found = hashlib.sha256()
        for file in self.paths:
            keys = sorted(key for key, entry in self.entries.items() if entry.file == file)
            # Many small tensors are sampled, as each costs a read of the disk.
            for key, tensor in self.read(keys[:: max(1, len(keys) // _SAMPLES) | 1]).items():
                found.update(repr((key, tensor.dtype, tensor.shape)).encode())
                found.update(bytes(tensor.reshape(-1)[:256].view(torch.uint8).tolist()))
        return found.hexdigest()[:16]


def digest(adapter: Path) -> str:
    """A hash of the weights in an adapter's folder."""
    with (adapter / ADAPTER_WEIGHTS).open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:16]


def find_folder(
    path: str | os.PathLike[str], subfolder: str = "", variant: str | None = None, **hub: Any
) -> Path:
    """``path`` itself, or the download of a model's or an adapter's name."""
    if os.path.isdir(path):
        repair(Path(path, subfolder))
        return Path(path, subfolder)
    if not isinstance(path, str) or os.path.isabs(path) or path.startswith("."):
        raise FileNotFoundError(f"path={os.fspath(path)!r} is no folder, and no name on the Hub")
    from huggingface_hub import snapshot_download

    def download(names: Iterable[str]) -> Path:
        patterns = [Path(subfolder, name).as_posix() for name in names]
        return Path(snapshot_download(path, allow_patterns=patterns, **hub), subfolder)

    adapters = (ADAPTER_CONFIG, ADAPTER_WEIGHTS, f"{EXPERTS_FOLDER}/adapter_*")
    configs = (CONFIG, "generation_config.json", *SCHEME_FILES)
    folder = download((*configs, *_entry_names(variant), *adapters, *TOKENIZER_FILES))
    return download(_places(folder, variant)) if holds_model(folder, variant) else folder


def holds_model(folder: Path, variant: str | None = None) -> bool:
    return any((folder / name).is_file() for name in _entry_names(variant))


def weight_files(folder: Path) -> set[str]:
    """The names of all that an earlier export may have left of its weights and their scheme."""
    names = {WEIGHTS, INDEX, *SCHEME_FILES}
    names |= {file.name for file in folder.glob("model-*") if _SHARD.fullmatch(file.name)}
    try:
        return names | {name for name in _indexed(folder / INDEX) if name.endswith(".safetensors")}
    except ValueError:  # There is no index, or none that could name a file to remove.
        return names


def read_json(file: Path) -> Any:
    try:
        return json.loads(file.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise ValueError(f"{file.parent} has no readable {file.name}: {error}") from error


def write_json(file: Path, content: Any) -> None:
    text = json.dumps(content, indent=2, sort_keys=True, default=sorted)
    file.write_text(text + "\n", encoding="utf-8")


def write_tensors(
    file: Path, tensors: Mapping[str, Tensor], own: Mapping[str, str] | None = None
) -> None:
    """Write a safetensors file into a staging folder. Our ``own`` metadata gets a version."""
    from safetensors import SafetensorError
    from safetensors.torch import save_file

    dense: dict[str, Tensor] = {}
    starts = set()
    for key, tensor in tensors.items():
        tensor = tensor.detach().cpu().contiguous()
        # safetensors refuses tensors that share memory.
        dense[key] = tensor.clone() if tensor.data_ptr() in starts else tensor
        starts.add(tensor.data_ptr())
    file.touch()
    mode = file.stat().st_mode  # safetensors leaves a file that only its owner can read.
    try:
        save_file(
            dense,
            file,
            {"format": "pt"} | ({} if own is None else {_VERSION_KEY: str(_VERSION), **own}),
        )
    except SafetensorError as error:
        raise OSError(f"could not write {file}: {error}") from error
    file.chmod(mode)


def write_rows(file: Path, height: int, pieces: Iterable[Mapping[str, Tensor]]) -> None:
    """Write tensors of ``height`` rows, of which each piece has the next ones.

    safetensors itself writes only tensors that are whole in memory.
    """
    from safetensors.torch import save

    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    places, end = {}, 0
    with file.open("wb") as out:
        for piece in pieces:
            for key, rows in sorted(piece.items(), key=lambda item: -item[1].element_size()):
                if key not in places:
                    places[key], end = end, end + rows[0].nbytes * height
                    header[key] = json.loads(save({key: rows.new_empty(0)})[8:])[key]
                    header[key] |= {"shape": [height, *rows.shape[1:]]}
                    header[key] |= {"data_offsets": [places[key], end]}
            if not out.tell():
                text = json.dumps(header).encode()
                text += b" " * (-(8 + len(text)) % 64)
                start = out.write(len(text).to_bytes(8, "little") + text)
            for key, rows in piece.items():
                out.seek(start + places[key])
                places[key] += out.write(rows.contiguous().view(torch.uint8).numpy().data)


def copy_files(source: Path, patterns: Iterable[str], staged: Path, kept: Path) -> None:
    """Copy into a staging folder the files that match, but for those that ``kept`` has."""
    for file in (file for pattern in patterns for file in source.glob(pattern) if file.is_file()):
        if not (kept / (name := file.relative_to(source))).exists():
            (staged / name).parent.mkdir(exist_ok=True)
            shutil.copyfile(file, staged / name)


def read_tensors(
    file: Path, keys: Iterable[str] | None = None
) -> tuple[dict[str, Tensor], dict[str, str]]:
    """A safetensors file's tensors, by default all, and its metadata."""
    with _open(file) as stored:
        metadata = stored.metadata() or {}
        if (version := int(metadata.get(_VERSION_KEY, _VERSION))) > _VERSION:
            raise ValueError(
                f"{file} has format version {version}, and this release reads up to {_VERSION}; "
                "upgrade moe-torch"
            )
        wanted = stored.keys() if keys is None else keys
        return {key: stored.get_tensor(key) for key in wanted}, metadata


def _entry_names(variant: str | None) -> tuple[str, str]:
    if variant is None:
        return WEIGHTS, INDEX
    return f"model.{variant}.safetensors", f"model.safetensors.index.{variant}.json"


def _places(folder: Path, variant: str | None) -> Mapping[str, list[str] | None]:
    """Each file's name, with the keys to read from it, or with None for all."""
    single, index = _entry_names(variant)
    if (folder / single).is_file():  # transformers too prefers it to an index.
        return {single: None}
    if not (folder / index).is_file():
        raise ValueError(
            f"{folder} has no {single} and no {index}, and only safetensors files are read; for "
            "another kind, load it with transformers and call replace_moe_layer"
        )
    return _indexed(folder / index)


def _indexed(index: Path) -> dict[str, list[str]]:
    content = read_json(index)
    if not (isinstance(content, dict) and isinstance(content.get("weight_map"), dict)):
        raise ValueError(f"{index} has no weight_map; fetch it again")
    places: dict[str, list[str]] = {}
    for key, name in content["weight_map"].items():
        if not is_inside(name):
            raise ValueError(
                f"{index} puts {key} in {name!r}, which is outside its folder; move that file in, "
                "and name it so"
            )
        places.setdefault(name, []).append(key)
    return places


def _open(file: Path) -> Any:
    from safetensors import SafetensorError, safe_open

    try:
        return safe_open(file, "pt")
    except (OSError, SafetensorError) as error:
        raise ValueError(
            f"{file} is not a whole safetensors file: {error}; fetch it again"
        ) from error
