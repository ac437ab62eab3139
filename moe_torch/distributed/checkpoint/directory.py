"""A checkpoint directory: its manifest, and which of its files a save may delete.

``checkpoint.json`` names the one finished ``save-N`` folder. Users keep files of their own in the
same directory, so each of our folders holds a marker, and only our own files are deleted from it.
"""

import json
import os
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

MANIFEST, STATE, METADATA = "checkpoint.json", "state.pt", ".metadata"
_DRAFT = f"{MANIFEST}.tmp"
_FOLDER = re.compile(r"save-(\d+)")
_OUR_FILES = (STATE, f"{METADATA}*", "__*.distcp", _DRAFT)


def check_replaceable(path: Path) -> None:
    """Refuse a directory whose ``checkpoint.json`` may be another program's."""
    if (path / MANIFEST).exists() and _finished(path) is None and not _marked(path):
        raise FileExistsError(
            f"{path / MANIFEST} is damaged or is not from save_checkpoint, which would replace "
            "it; move it away, or save to another directory"
        )


def next_folder(path: Path) -> Path:
    """Make room by removing what killed saves left, and return a name that is free."""
    path.mkdir(parents=True, exist_ok=True)
    check_replaceable(path)
    numbers = [int(m[1]) for entry in path.iterdir() if (m := _FOLDER.fullmatch(entry.name))]
    # Under a damaged manifest, any folder may be the finished one.
    if _finished(path) is not None or not (path / MANIFEST).exists():
        _remove_unused(path)
    return path / f"save-{max(numbers, default=0) + 1}"


def create(folder: Path) -> None:
    folder.mkdir()
    _marker(folder).touch()


def publish(folder: Path, manifest: dict[str, Any]) -> None:
    """Make ``folder`` the finished save in one step, and only then remove the one before."""
    path, draft = folder.parent, folder / _DRAFT
    files = {file.name: file.stat().st_size for file in _our_files(folder)}
    draft.write_text(
        json.dumps(manifest | {"folder": folder.name, "files": files}, indent=2) + "\n"
    )
    for written in (folder / STATE, draft, folder):
        _flush(written)
    if (previous := _finished(path)) is not None and not previous.is_symlink():
        _marker(previous).touch()  # Format version 1 has no markers.
    draft.replace(path / MANIFEST)
    _flush(path)
    _remove_unused(path)


def discard(folder: Path) -> None:
    """Remove the folder of a failed save, or the one before if ``publish`` had taken effect."""
    if folder == _finished(folder.parent):
        _remove_unused(folder.parent)
    elif folder.is_dir():
        _remove(folder)


def holds(path: Path, file: Path) -> bool:
    """Whether ``file``, which need not exist yet, is part of a checkpoint in ``path``."""
    parts = [path / MANIFEST]
    if (folder := _finished(path)) is not None:
        parts += _our_files(folder)
    if file.exists():
        return any(part.exists() and part.samefile(file) for part in parts)
    return os.path.realpath(file) == os.path.realpath(parts[0])


def _finished(path: Path) -> Path | None:
    """The folder that the manifest names, if both are there."""
    try:
        name = json.loads((path / MANIFEST).read_bytes())["folder"]
        return path / name if _FOLDER.fullmatch(name) and (path / name).is_dir() else None
    except (FileNotFoundError, NotADirectoryError, ValueError, KeyError, TypeError):
        return None


def _marker(folder: Path) -> Path:
    # It repeats the folder's name, so that a user's copy under another name is not ours.
    return folder / f".moe-torch-{folder.name}"


def _marked(path: Path) -> list[Path]:
    folders = (entry for entry in path.iterdir() if _FOLDER.fullmatch(entry.name))
    return [f for f in folders if not f.is_symlink() and os.path.isfile(_marker(f))]


def _our_files(folder: Path) -> list[Path]:
    return sorted(file for pattern in _OUR_FILES for file in folder.glob(pattern))


def _remove_unused(path: Path) -> None:
    for folder in set(_marked(path)) - {_finished(path)}:
        _remove(folder)


def _remove(folder: Path) -> None:
    for file in _our_files(folder):
        file.unlink(missing_ok=True)
    try:
        _marker(folder).unlink(missing_ok=True)  # Last, in case we are killed.
    finally:  # Even after Ctrl-C, as no later save removes a folder without a marker.
        with suppress(OSError):  # It holds files of the user's.
            folder.rmdir()


def _flush(path: Path) -> None:
    if os.name == "posix":
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
