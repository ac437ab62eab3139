"""Flags that several commands share, and naming a flag in an error."""

import importlib.util
import os
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from moe_torch.ops.selection import select_backend

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}


def chosen_device(name: str | None) -> torch.device:
    """The device of ``--device``: by default a GPU if there is one, and under torchrun its own."""
    if name == "cpu" or (name is None and not torch.cuda.is_available()):
        return torch.device("cpu")
    index = int(os.environ.get("LOCAL_RANK", 0))
    if index >= torch.cuda.device_count():
        raise ValueError(
            f"GPU {index} is needed, but torch sees {torch.cuda.device_count()}; use --device cpu"
        )
    torch.cuda.set_device(index)
    return torch.device("cuda", index)


def check_backend(name: str, device: torch.device, dtype: torch.dtype) -> None:
    try:
        select_backend(name, torch.empty(0, device=device).device, dtype)
    except ValueError as error:
        raise ValueError(str(error).replace("backend=", "--backend ").replace("'", "")) from error


@contextmanager
def naming(flag: str, value: object) -> Iterator[None]:
    """Say which flag led to an error of a library, which knows only its own arguments."""
    try:
        yield
    except (ValueError, OSError) as error:
        raise ValueError(f"{flag} {value}: {error}") from error


def require_transformers() -> None:
    if importlib.util.find_spec("transformers") is None:
        raise ImportError("this needs transformers: install moe-torch[hf]")
