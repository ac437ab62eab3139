"""The files that offloaded experts are mapped from: one for each layer, in our own layout."""

import hashlib
import os
import pickle
import tempfile
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from moe_torch.formats.packed import Packed
from moe_torch.hf.folders.reading import Reader
from moe_torch.ops.projection import put_together, take_apart

_LAYOUT_VERSION = 1
_CPU = torch.device("cpu")


def mapped_layers(
    reader: Reader,
    paths: Iterable[str],
    dtype: torch.dtype,
    folder: str | os.PathLike[str] | None,
    settings: Any,
) -> dict[str, list[Tensor | Packed]]:
    """Each layer's projections. ``settings`` is whatever else their bytes depend on."""
    if folder is None:
        # A mapping outlives its file, whose space is then freed when the process ends.
        with tempfile.TemporaryDirectory(prefix="moe-torch-", ignore_cleanup_errors=True) as own:
            return {
                path: [_apart(stack) for stack in reader.layer(path, dtype, _CPU)]
                if reader.is_stacked(path, dtype)
                else _mapped(reader, path, dtype, Path(own), [])
                for path in paths
            }
    sources = [(f.name, (stat := f.stat()).st_size, stat.st_mtime_ns) for f in reader.files.paths]
    identity = _LAYOUT_VERSION, reader.files.folder.resolve(), sources, dtype, settings
    home = Path(folder, f"experts-{hashlib.sha256(repr(identity).encode()).hexdigest()[:16]}")
    made = [path for path in (home, *home.parents) if not path.exists()]
    written: list[Path] = []
    home.mkdir(parents=True, exist_ok=True)
    try:
        return {path: _mapped(reader, path, dtype, home, written) for path in paths}
    except Exception:  # After Ctrl-C the whole files stay, and the next load goes on from them.
        for file in written:
            file.unlink()
        for path in made:
            if not any(path.iterdir()):
                path.rmdir()
        raise


def mapped_again(stacks: Sequence[Tensor | Packed]) -> list[Tensor | Packed]:
    """These projections, moved to a temporary file."""
    with tempfile.TemporaryDirectory(prefix="moe-torch-", ignore_cleanup_errors=True) as own:
        _write(file := Path(own, "experts.pt"), stacks, "set TMPDIR to a folder")
        return _read(file)


def _mapped(
    reader: Reader, path: str, dtype: torch.dtype, home: Path, written: list[Path]
) -> list[Tensor | Packed]:
    file = home / f"{path}.pt"
    if not file.exists():
        _write(file, reader.layer(path, dtype, _CPU), "pass an offload_folder")
        written.append(file)
    return _read(file)


def _write(file: Path, stacks: Sequence[Tensor | Packed], way_out: str) -> None:
    partial = file.with_suffix(f".{os.getpid()}.partial")
    try:
        with partial.open("wb") as out:
            torch.save([take_apart(_apart(stack)) for stack in stacks], out)
            os.fsync(out.fileno())
        partial.replace(file)
    except (OSError, RuntimeError) as error:
        raise OSError(
            f"could not write {file}: {error}; {way_out} with room for the experts"
        ) from error
    finally:
        partial.unlink(missing_ok=True)


def _read(file: Path) -> list[Tensor | Packed]:
    try:
        stacks = torch.load(file, "cpu", weights_only=True, mmap=True)
    except (RuntimeError, OSError, pickle.UnpicklingError) as error:
        raise ValueError(f"{file} is cut or damaged; delete it, and it is written again") from error
    return [put_together(*stack) for stack in stacks]


def _apart(stack: Tensor | Packed) -> Tensor | Packed:
    """The same memory, with each tensor in a storage that holds nothing else."""
    *tensors, format = take_apart(stack)
    own: Any = (None if tensor is None else _alone(tensor) for tensor in tensors)
    return put_together(*own, format)  # type: ignore[call-arg]


def _alone(tensor: Tensor) -> Tensor:
    data = tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8).numpy()
    return torch.from_numpy(data).view(tensor.dtype).as_strided(tensor.shape, tensor.stride())
