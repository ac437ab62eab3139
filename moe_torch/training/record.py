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
from moe_torch.layers.router import token_matching
from moe_torch.layers.router.replay import Recording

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

    For an inference engine's choices, use ``RoutingRecord(indices).with_tokens(input_ids,
    attention_mask)``. A token whose slots all hold one number, as an engine fills them where it has
    no route, chooses its own experts. With k = 1, only -1 tells that.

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
        self._recordings = {name: Recording(tensor.long()) for name, tensor in indices.items()}
        self._origins: dict[str, Origin] = {}

    @property
    def indices(self) -> dict[str, Tensor]:
        """``{layer name: [..., sequence, k]}``, with successive forwards joined on the sequence."""
        return {name: joined[0] for name, joined in self._joined().items()}

    def with_tokens(self, input_ids: Tensor, attention_mask: Tensor | None = None) -> Self:
        """This record with its sequences named, so that replay can find them in any batch.

        ``record_routing`` does that by itself on a transformers model.

        Args:
            input_ids: ``[batch, sequence]``, the recorded tokens.
            attention_mask: The same shape, with 0 for padding.
        """
        checks.check_integer("input_ids", input_ids)
        for name, indices in self.indices.items():
            if indices.dim() != 3:
                raise ValueError(f"indices[{name!r}] needs the shape [batch, sequence, k] for this")
            checks.check_shape("input_ids", input_ids, indices.shape[:2], "as the record's tokens")
        if attention_mask is not None:
            checks.check_shape("attention_mask", attention_mask, input_ids.shape, "as input_ids")
        tokens = token_matching.tokens_of(input_ids, attention_mask)
        return self._like({name: (indices, tokens) for name, indices in self.indices.items()})

    def __getitem__(self, tokens: Any) -> Self:
        key = (*(tokens if isinstance(tokens, tuple) else (tokens,)), slice(None))
        parts = {
            name: (indices[key], None if known is None else known[key])
            for name, (indices, known) in self._joined().items()
        }
        return self._like(parts)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the record to a file, which is replaced only once the new one is whole."""
        stored = {
            "format": _FORMAT,
            "version": _VERSION,
            "indices": {name: t.to("cpu", torch.int32) for name, t in self.indices.items()},
            "origins": {name: list(origin) for name, origin in self._origins.items()},
            # Optional, for the layers that have them.
            "tokens": {name: t.cpu() for name, t in self._tokens().items() if t is not None},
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
        for name, indices in record.indices.items():
            record._recordings[name] = Recording(indices, stored.get("tokens", {}).get(name))
            record._recordings[name].calls = stored.get("calls", {}).get(name, [])
        return record

    def _joined(self) -> dict[str, tuple[Tensor, Tensor | None]]:
        found = {name: recording.joined() for name, recording in self._recordings.items()}
        return {name: joined for name, joined in found.items() if joined is not None}

    def _tokens(self) -> dict[str, Tensor | None]:
        """Layers with equal tokens share a tensor, so that it is matched, and stored, once."""
        found: dict[str, Tensor | None] = {}
        last = None
        for name, (_, tokens) in self._joined().items():
            if tokens is None or last is None or not torch.equal(tokens.to(last.device), last):
                last = tokens
            found[name] = last
        return found

    def _like(self, parts: Mapping[str, tuple[Tensor, Tensor | None]]) -> Self:
        record = type(self)({name: indices for name, (indices, _) in parts.items()})
        record._origins = self._origins
        for name, (indices, tokens) in parts.items():
            record._recordings[name] = Recording(indices, tokens if indices.dim() == 3 else None)
            record._recordings[name].calls = list(self._recordings[name].calls)
        return record
