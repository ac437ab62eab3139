"""Cutting a stream of tensors into the safetensors files of a folder."""

from collections.abc import Iterable, Mapping
from itertools import chain
from pathlib import Path
from typing import NamedTuple

from torch import Tensor

from moe_torch.hf.folders.files import INDEX, WEIGHTS, write_json, write_rows, write_tensors

_MOST_JOINED_BYTES = 1 << 27


class Shard(NamedTuple):
    name: str
    keys: list[str]
    size: int  # These are the bytes of its tensors.


class Shards:
    """One rank's files. It holds the tensors of one file at a time.

    Attributes:
        written: The files so far.
        dense: The modules whose stored weight is a matrix of 16 bits or more.
    """

    def __init__(self, folder: Path, rank: int, most_bytes: int) -> None:
        self.written: list[Shard] = []
        self.dense: list[str] = []
        self._folder, self._rank, self._most_bytes = folder, rank, most_bytes
        self._pending: dict[str, Tensor] = {}
        self._size = 0

    def add(self, tensors: Iterable[tuple[str, Tensor]]) -> None:
        for key, tensor in tensors:
            if self._size + tensor.nbytes > self._most_bytes:
                self.flush()
            self._pending[key] = tensor
            self._size += tensor.nbytes
            self._note(key, tensor)

    def add_rows(self, height: int, pieces: Iterable[Mapping[str, Tensor]]) -> None:
        """Add tensors of ``height`` rows, of which each piece has the next ones.

        Large ones go straight to a file of their own, so that they are never whole in memory.
        """
        first = next(pieces := iter(pieces))
        size = sum(rows[0].nbytes for rows in first.values()) * height
        if size > min(self._most_bytes, _MOST_JOINED_BYTES):
            for key, rows in first.items():
                self._note(key, rows)
            write_rows(self._next_file(list(first), size), height, chain([first], pieces))
            return
        whole, start = {k: t.new_empty(height, *t.shape[1:]) for k, t in first.items()}, 0
        for piece in chain([first], pieces):
            for key, rows in piece.items():
                whole[key][start : start + len(rows)] = rows
            start += len(rows)
        self.add(whole.items())

    def flush(self) -> None:
        if self._pending:
            write_tensors(self._next_file(list(self._pending), self._size), self._pending)
            self._pending, self._size = {}, 0

    def _next_file(self, keys: list[str], size: int) -> Path:
        self.written.append(Shard(f"rank-{self._rank}-{len(self.written)}.safetensors", keys, size))
        return self._folder / self.written[-1].name

    def _note(self, key: str, tensor: Tensor) -> None:
        is_wide = tensor.is_floating_point() and tensor.element_size() > 1
        if key.endswith(".weight") and tensor.dim() > 1 and is_wide:
            self.dense.append(key.removesuffix(".weight"))


def name_shards(folder: Path, shards: list[Shard]) -> None:
    """Name all ranks' files as transformers does, with an index if there are several."""
    if len(shards) == 1:
        (folder / shards[0].name).rename(folder / WEIGHTS)
        return
    weight_map: dict[str, str] = {}
    for number, shard in enumerate(shards, 1):
        name = f"model-{number:05}-of-{len(shards):05}.safetensors"
        (folder / shard.name).rename(folder / name)
        weight_map |= dict.fromkeys(shard.keys, name)
    metadata = {"total_size": sum(shard.size for shard in shards)}
    write_json(folder / INDEX, {"metadata": metadata, "weight_map": weight_map})
