"""``RoutingRecord``: the experts that each token used, and its file format."""

import os
import pickle
import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from moe_core import checks
from moe_torch.layers.recorder import Recording

_FORMAT, _VERSION = "moe-torch routing record", 1
_UNREADABLE = (
    *(zipfile.BadZipFile, zlib.error, pickle.UnpicklingError),
    *(RuntimeError, EOFError, LookupError, OSError, ValueError),
)


class Origin(NamedTuple):
    """What a layer was like when it was recorded."""

    num_experts: int
    numbering: int


class RoutingRecord:
    """Each layer's chosen experts, before dropping.

    ``record_routing`` makes one. Indexing selects tokens in every layer, so ``record[2:4]`` is a
    minibatch and ``record[:, :100]`` a prefix.

    Args:
        indices: ``{layer name: [..., sequence, k]}`` in the model's order, such as an inference
            engine returns. The names are those of ``routing_stats``.

    Example:
        >>> RoutingRecord({"mlp": torch.tensor([[[0, 1]], [[2, 3]]])})[1:].indices
        {'mlp': tensor([[[2, 3]]])}
    """

    def __init__(self, indices: Mapping[str, Tensor]) -> None:
        if not isinstance(indices, Mapping):
            raise TypeError(
                f"indices must map layer names to tensors, got {type(indices).__name__}"
            )
        for name, tensor in indices.items():
            checks.check_integer(f"indices[{name!r}]", tensor)
            if tensor.dim() < 2:
                shape = tuple(tensor.shape)
                raise ValueError(
                    f"indices[{name!r}] has shape {shape}; expected [..., sequence, k]"
                )
        self._recordings = {name: Recording([tensor.long()]) for name, tensor in indices.items()}
        self._origins: dict[str, Origin] = {}

    @property
    def indices(self) -> dict[str, Tensor]:
        """``{layer name: [..., sequence, k]}``, with successive forwards joined on the sequence."""
        for recording in self._recordings.values():
            if len(recording.pieces) > 1:
                recording.pieces = [torch.cat(recording.pieces, -2)]
        return {name: found.pieces[0] for name, found in self._recordings.items() if found.pieces}

    def __getitem__(self, tokens: Any) -> Self:
        key = (*(tokens if isinstance(tokens, tuple) else (tokens,)), slice(None))
        part = type(self)({name: tensor[key] for name, tensor in self.indices.items()})
        part._origins = self._origins
        for name, recording in part._recordings.items():
            recording.calls = list(self._recordings[name].calls)
        return part

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the record to a file, which is replaced only once the new one is whole."""
        stored = {
            "format": _FORMAT,
            "version": _VERSION,
            "indices": {name: t.to("cpu", torch.int32) for name, t in self.indices.items()},
            "origins": {name: list(origin) for name, origin in self._origins.items()},
            # Optional: only for a layer that ran more than once in a forward.
            "calls": {name: r.calls for name, r in self._recordings.items() if r.calls},
        }
        partial = Path(f"{os.fspath(path)}.partial")
        try:
            with partial.open("wb") as file:
                torch.save(stored, file)
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """Read a file that ``save`` wrote, onto the CPU."""
        with Path(path).open("rb") as file:
            try:
                # torch writes a checksum for each part of its archive, and reads none of them.
                damaged = zipfile.ZipFile(file).testzip() is not None
                file.seek(0)
                stored = None if damaged else torch.load(file, weights_only=True)
            except _UNREADABLE:
                stored = None
        if not isinstance(stored, dict) or stored.get("format") != _FORMAT:
            raise ValueError(
                f"path={os.fspath(path)!r} is damaged, or not a whole file of RoutingRecord.save"
            )
        if stored["version"] > _VERSION:
            raise ValueError(
                f"path={os.fspath(path)!r} has format version {stored['version']}, and this "
                f"release reads up to {_VERSION}; upgrade moe-torch"
            )
        record = cls(stored["indices"])
        record._origins = {name: Origin(*origin) for name, origin in stored["origins"].items()}
        for name, calls in stored.get("calls", {}).items():
            record._recordings[name].calls = calls
        return record
