"""Cutting a stream of tensors into the safetensors files of a folder."""

from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from torch import Tensor

from moe_torch.hf.folders.files import INDEX, WEIGHTS, write_json, write_tensors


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
            is_wide = tensor.is_floating_point() and tensor.element_size() > 1
            if key.endswith(".weight") and tensor.dim() > 1 and is_wide:
                self.dense.append(key.removesuffix(".weight"))

    def flush(self) -> None:
        if self._pending:
            name = f"rank-{self._rank}-{len(self.written)}.safetensors"
            write_tensors(self._folder / name, self._pending)
            self.written.append(Shard(name, list(self._pending), self._size))
            self._pending, self._size = {}, 0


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
