"""The safetensors files of a model's folder."""

import json
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor

WEIGHTS, INDEX = "model.safetensors", "model.safetensors.index.json"


class Entry(NamedTuple):
    file: Path
    dtype: str  # As safetensors names it, such as "BF16".
    shape: tuple[int, ...]


class Files:
    """Has read the headers, so that a missing or cut file is refused before any tensor is read."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.paths = folder, _weight_files(folder)
        self.entries: dict[str, Entry] = {}
        for file in self.paths:
            with _open(file) as stored:
                for key in stored.keys():  # noqa: SIM118
                    part = stored.get_slice(key)
                    self.entries[key] = Entry(file, part.get_dtype(), tuple(part.get_shape()))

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


def find_folder(path: str | os.PathLike[str], subfolder: str = "", **hub: Any) -> Path:
    """``path`` itself, or the download of a model's name."""
    if not os.path.isdir(path):
        from huggingface_hub import snapshot_download

        names = ("config.json", "generation_config.json", "model*.safetensors*")
        patterns = [Path(subfolder, name).as_posix() for name in names]
        path = snapshot_download(os.fspath(path), allow_patterns=patterns, **hub)
    return Path(path, subfolder)


def _weight_files(folder: Path) -> list[Path]:
    if (folder / WEIGHTS).is_file():
        return [folder / WEIGHTS]
    try:
        names = json.loads((folder / INDEX).read_text(encoding="utf-8"))["weight_map"].values()
    except (OSError, ValueError, KeyError) as error:
        raise ValueError(
            f"{folder} has no {WEIGHTS}, and no readable {INDEX}: {error!r}; only safetensors "
            "files can be streamed"
        ) from error
    return [folder / name for name in sorted(set(names))]


def _open(file: Path) -> Any:
    from safetensors import SafetensorError, safe_open

    try:
        return safe_open(file, "pt")
    except (OSError, SafetensorError) as error:
        raise ValueError(
            f"{file} is not a whole safetensors file: {error}; fetch it again"
        ) from error
