"""Replacing a folder's files so that a failure leaves the old ones, and a kill leaves no mix.

A save writes to a staging folder. The old files then move aside, first those by which a loader
finds the rest, and the new ones move in, with those last. In between, no loader finds a model. A
journal lets the next save or load put the old files back.
"""

import json
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_STAGING, _LOCK, _JOURNAL = ".partial-", ".moe-torch.lock", "journal.json"
# A loader starts from one of these.
_ENTRIES = ("model.safetensors", "model.safetensors.index.json", "adapter_config.json")


@contextmanager
def staging(path: Path) -> Iterator[Path]:
    """Yield an empty folder for ``publish``. If the block fails, ``path`` is as it was."""
    path.mkdir(parents=True, exist_ok=True)
    with _locked(path):
        _undo_all(path)
        home = Path(tempfile.mkdtemp(prefix=_STAGING, dir=path))
        try:
            (home / "new").mkdir()
            yield home / "new"
        finally:
            _undo(home)


def publish(folder: Path, stale: Iterable[str]) -> None:
    """Move a staging folder's files into place, and remove the ``stale`` ones of an older save."""
    home, path = folder.parent, folder.parents[1]
    new = _in_order(f.relative_to(folder).as_posix() for f in folder.rglob("*") if f.is_file())
    old = _in_order(name for name in {*new, *stale} if os.path.lexists(path / name))
    for name in (name for name in old if (path / name).is_dir()):
        raise IsADirectoryError(f"{path / name} is a folder, and the save has a file of that name")
    draft = home / f"{_JOURNAL}.draft"
    draft.write_text(json.dumps({"new": new, "old": old}), encoding="utf-8")
    for file in (*(folder / name for name in new), draft):
        with file.open("rb+") as written:
            os.fsync(written.fileno())
    os.replace(draft, home / _JOURNAL)
    for name in reversed(old):
        _move(path / name, home / "old" / name)
    for name in new:
        _move(folder / name, path / name)
    for parent in {(path / name).parent for name in old} - {path}:
        with suppress(OSError):  # It stays if it holds anything.
            parent.rmdir()


def repair(path: Path) -> None:
    """Before loading, put back what a killed save had moved, or wait for one that is running."""
    if not any(path.glob(f"{_STAGING}*/{_JOURNAL}")):
        return
    try:
        with _locked(path):
            _undo_all(path)
    except OSError as error:
        raise ValueError(
            f"a save into {path} was interrupted, and its earlier files cannot be put back: "
            f"{error}; load it once from where you may write to it"
        ) from error


def is_inside(name: object) -> bool:
    """Whether a name from a file stays within its folder. A link there can lead anywhere."""
    return isinstance(name, str) and not Path(name).anchor and ".." not in Path(name).parts


@contextmanager
def _locked(path: Path) -> Iterator[None]:
    """The system frees the lock of a killed process, so its holder owns every staging folder."""
    from filelock import FileLock

    with FileLock(path / _LOCK):
        try:
            yield
        finally:
            with suppress(OSError):  # Windows keeps an open file, and filelock then removes it.
                (path / _LOCK).unlink()


def _undo_all(path: Path) -> None:
    for home in path.glob(f"{_STAGING}*"):
        if home.is_dir() and not home.is_symlink():
            _undo(home)


def _undo(home: Path) -> None:
    """Remove a staging folder. Unless all of its files have moved in, the old ones move back."""
    path, journal = home.parent, home / _JOURNAL
    if journal.exists():
        plan = json.loads(journal.read_text(encoding="utf-8"))
        if not all(map(is_inside, (*plan["new"], *plan["old"]))):
            raise ValueError(f"{journal} names a file outside {path}; remove {home}")
        if (home / "new" / plan["new"][-1]).exists():
            for name in reversed(plan["new"]):
                if not (home / "new" / name).exists():
                    _move(path / name, home / "new" / name)
            for name in plan["old"]:
                if os.path.lexists(home / "old" / name):
                    _move(home / "old" / name, path / name)
        journal.unlink()
    shutil.rmtree(home, ignore_errors=True)


def _in_order(names: Iterable[str]) -> list[str]:
    """The entries come last, and of those the folder's own after its subfolders'."""
    return sorted(names, key=lambda name: (Path(name).name in _ENTRIES, name in _ENTRIES, name))


def _move(source: Path, target: Path) -> None:
    """A symbolic link moves itself, so the file behind it is never written."""
    target.parent.mkdir(parents=True, exist_ok=True)
    os.replace(source, target)


def check_is_new(path: Path) -> None:
    """Any file could be another model's, such as a tokenizer's, and would be loaded with ours."""
    if path.exists() and not (path.is_dir() and all(f.name[0] == "." for f in path.iterdir())):
        raise ValueError(f"path={os.fspath(path)!r} is not empty; name a new folder")
