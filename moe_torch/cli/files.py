"""The files that flags name: reading a text, and checking outputs before any work."""

import itertools
import os
from collections.abc import Mapping
from pathlib import Path

import torch

from moe_torch.cli.limits import check_memory
from moe_torch.training.heat_map import require_matplotlib


def read_text(path: Path, errors: str = "strict") -> str:
    """The text of ``--text``, without a byte-order mark and with Unix line ends."""
    try:
        check_memory(f"--text {path}", path.stat().st_size, torch.device("cpu"))
        text = path.read_text(encoding="utf-8-sig", errors=errors)
    except OSError as error:
        raise ValueError(f"--text {path} cannot be read: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise ValueError(f"--text {path} is not UTF-8 ({error}); save it as UTF-8") from error
    if "\0" in text:
        raise ValueError(
            f"--text {path} holds zero bytes, as UTF-16 and binary files do; save it as UTF-8"
        )
    return text


def check_writable(flag: str, path: Path | None) -> None:
    """Refuse a file that could not be written, before the work that would fill it."""
    if path is None:
        return
    if path.is_dir() or not path.parent.is_dir() or not os.access(path.parent, os.W_OK):
        raise ValueError(f"{flag} {path} must name a file in an existing, writable directory")
    if path.exists() and not os.access(path, os.W_OK):
        raise ValueError(f"{flag} {path} is read-only; name another file")


def check_image(flag: str, path: Path | None) -> Path | None:
    """Return the file that matplotlib would write, which adds a suffix where there is none."""
    if path is None:
        return None
    try:
        require_matplotlib()
    except ImportError as error:
        raise ImportError(f"{flag}: {error}") from error
    from matplotlib.backend_bases import FigureCanvasBase

    kind = path.suffix[1:].lower() or FigureCanvasBase.get_default_filetype()
    if kind not in FigureCanvasBase.get_supported_filetypes():
        raise ValueError(f"{flag} {path} must end in an image's suffix, such as .png or .svg")
    return path if path.suffix else Path(f"{str(path).rstrip('.')}.{kind}")


def check_distinct(paths: Mapping[str, Path | None]) -> None:
    """Refuse two flags that name one file, by any spelling or link. Inputs come first."""
    given = [(flag, path) for flag, path in paths.items() if path is not None]
    for (first, kept), (second, written) in itertools.combinations(given, 2):
        if _is_same_file(kept, written):
            raise ValueError(
                f"{second} {written} would overwrite {first} {kept}; give it a path of its own"
            )


def _is_same_file(first: Path, second: Path) -> bool:
    if first.exists() and second.exists():
        return first.is_file() and first.samefile(second)  # Outputs can share /dev/null.
    return os.path.realpath(first) == os.path.realpath(second)
