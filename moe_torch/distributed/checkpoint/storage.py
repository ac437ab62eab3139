"""Writing and reading one save, with tensors that ranks hold in pieces.

Its folder holds a ``torch.distributed.checkpoint`` of the tensors, and ``state.pt`` with everything
else. The manifest holds the format's version, and the sizes and checksums of those files.
"""

import io
import json
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.checkpoint.api import CheckpointException
from torch.distributed.checkpoint.default_planner import DefaultLoadPlanner, DefaultSavePlanner
from torch.distributed.checkpoint.filesystem import FileSystemReader, FileSystemWriter
from torch.distributed.checkpoint.metadata import (
    ChunkStorageMetadata,
    MetadataIndex,
    TensorProperties,
    TensorStorageMetadata,
)
from torch.distributed.checkpoint.planner import (
    LoadPlan,
    SavePlan,
    SavePlanner,
    TensorWriteData,
    WriteItem,
    WriteItemType,
)
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list
from torch.distributed.checkpoint.state_dict_loader import load
from torch.distributed.checkpoint.state_dict_saver import save

from moe_torch.distributed.checkpoint import checksums, directory
from moe_torch.distributed.checkpoint.checksums import Checksums, Span
from moe_torch.distributed.checkpoint.directory import MANIFEST, METADATA, STATE
from moe_torch.distributed.mesh.agreement import gather, together
from moe_torch.layers.common.init import local_part

VERSION = 2


class Pieces(NamedTuple):
    """What this rank holds of a tensor of this shape: views, by their offsets."""

    shape: torch.Size
    parts: dict[torch.Size, Tensor]


def pieces_of(tensor: Tensor, folded: int | None = None) -> Pieces:
    """Describe a tensor; ``[2, I]`` at the dimension ``folded`` is stored as ``[2 * I]``."""
    local, box = local_part(tensor)
    shape, starts = list(tensor.shape), [span.start for span in box]
    if folded is None:
        parts = {torch.Size(starts): local}
    else:
        width, first, start = shape[folded + 1], starts[folded], starts[folded + 1]
        shape[folded : folded + 2] = [2 * width]
        parts = {
            torch.Size([*starts[:folded], half * width + start, *starts[folded + 2 :]]): part
            for half, part in enumerate(local.unbind(folded), first)
        }
    return Pieces(torch.Size(shape), parts if local.numel() or not tensor.numel() else {})


def write(
    path: Path, tensors: dict[str, Pieces], state: dict[str, Any], group: dist.ProcessGroup | None
) -> None:
    """Write a new folder and make it the finished save. A failure leaves no part of it."""
    own = None  # The first rank creates, publishes and discards the folder.
    try:
        with together(group):
            if group is None or group.rank() == 0:
                own = directory.next_folder(path)
                directory.create(own)
                torch.save(state, buffer := io.BytesIO())  # To a file, torch would hide the errno.
                (own / STATE).write_bytes(buffer.getbuffer())
        folder = path / gather(own and own.name, group)[0]
        with together(group):
            if not folder.is_dir():
                raise ValueError(f"cannot see {folder}; save to a file system that all ranks share")
        with _plain_errors(folder):
            writer, planner = _Writer(folder), _Saver(tensors)
            save({}, storage_writer=writer, planner=planner, process_group=group, no_dist=not group)
        ranks = gather(writer.checksums, group)
        with together(group):
            if own is not None:
                crc32 = checksums.compute(own, [Span(STATE), Span(METADATA)])
                crc32 |= {file: sums for rank in ranks for file, sums in rank.items()}
                directory.publish(own, {"version": VERSION, "crc32": crc32})
    except BaseException:
        if own is not None:
            with suppress(OSError):  # The first error is the cause, and the next save tidies up.
                directory.discard(own)
        raise


class Reader:
    """The finished save in a directory, checked for completeness. Needs no other rank.

    Attributes:
        state: All that is not in ``tensors``.
        tensors: Each stored tensor's ``size`` and ``properties.dtype``.
    """

    def __init__(self, path: Path) -> None:
        if not (path / MANIFEST).is_file():
            raise FileNotFoundError(f"{path} holds no checkpoint: it has no {MANIFEST}")
        self._checksums: Checksums | None = None
        try:
            manifest = json.loads((path / MANIFEST).read_bytes())
            if (version := manifest["version"]) in (1, VERSION):
                self._folder, files = path / manifest["folder"], dict(manifest["files"])
                for name in (manifest["folder"], *files):
                    if Path(name).name != name or name in ("", ".."):
                        raise ValueError(f"it names {name!r}, which is outside its directory")
            if version == VERSION:
                self._checksums = {k: dict(v) for k, v in dict(manifest["crc32"]).items()}
        except (ValueError, KeyError, TypeError) as error:
            raise ValueError(f"{path / MANIFEST} is damaged: {error}") from error
        if version not in (1, VERSION):
            raise ValueError(
                f"{path} has format version {version}, and this moe-torch reads up to {VERSION}; "
                "upgrade"
            )
        for name, size in files.items():
            if not (file := self._folder / name).is_file() or file.stat().st_size != size:
                raise ValueError(
                    f"the checkpoint is damaged: {file} is missing or not {size} bytes"
                )
        data = io.BytesIO(self._verified(Span(STATE)))
        self.state: dict[str, Any] = torch.load(data, "cpu", weights_only=True)
        if self._checksums is not None:
            self._verified(Span(METADATA))
        try:
            metadata = FileSystemReader(self._folder).read_metadata()
            stored = metadata.state_dict_metadata.items()
            self._spans = {index: _span(place) for index, place in metadata.storage_data.items()}
        except (OSError, MemoryError):
            raise
        except Exception as error:  # Version 1 has no checksum of this pickle.
            raise self._damaged(METADATA) from error
        self.tensors = {k: v for k, v in stored if isinstance(v, TensorStorageMetadata)}

    def verify(self, tensors: dict[str, Pieces]) -> None:
        """Check the bytes that ``fill`` would read on this rank, and no others."""
        spans = set()
        for key, pieces in tensors.items():
            items = create_read_items_for_chunk_list(key, self.tensors[key], _chunks(pieces))
            found = sum(item.lengths.numel() for item in items)
            wanted = sum(part.numel() for part in pieces.parts.values())
            if found != wanted or any(item.storage_index not in self._spans for item in items):
                raise self._damaged(METADATA)
            spans |= {self._spans[item.storage_index] for item in items}
        for span in sorted(spans):
            self._verified(span)

    def fill(self, tensors: dict[str, Pieces]) -> None:
        with _plain_errors(self._folder):
            reader = FileSystemReader(self._folder)
            load({}, storage_reader=reader, planner=_Loader(tensors), no_dist=True)

    def _verified(self, span: Span) -> bytes:
        data = span.read(self._folder)
        if self._checksums is None:
            whole = checksums.is_whole_archive(data)
        else:
            whole = checksums.matches(data, span, self._checksums)
        if not whole:
            raise self._damaged(span.file)
        return data

    def _damaged(self, name: str) -> ValueError:
        return ValueError(
            f"the checkpoint is damaged: {self._folder / name} is not what was saved; load "
            "another copy"
        )


@contextmanager
def _plain_errors(folder: Path) -> Iterator[None]:
    """torch's error is no ``Exception``, and a lone process is no cause for its warning."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "torch.distributed is disabled")
        try:
            yield
        except CheckpointException as error:
            causes = [cause for cause, _ in error.failures.values()]
            for cause in causes:
                if not isinstance(cause, Exception):  # Ctrl-C, or a signal handler's exit.
                    raise cause from None
            reasons = "; ".join(dict.fromkeys(map(repr, causes)))
            raise OSError(f"could not use {folder}: {reasons}") from error


def _span(place: Any) -> Span:
    return Span(place.relative_path, place.offset, place.length)


def _chunks(pieces: Pieces) -> list[ChunkStorageMetadata]:
    return [ChunkStorageMetadata(at, part.shape) for at, part in pieces.parts.items()]


class _Writer(FileSystemWriter):
    """Also computes the checksums of what this rank writes."""

    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        self.checksums: Checksums = {}

    def write_data(self, plan: SavePlan, planner: SavePlanner) -> Any:
        outer = sys.exception()  # The caller may be saving in an except block.
        try:
            results = super().write_data(plan, planner)
        except RuntimeError as error:
            # torch.save then fails to close its archive, which hides a full disk or Ctrl-C.
            if error.__context__ is None or error.__context__ is outer:
                raise
            raise error.__context__ from None
        spans = [_span(result.storage_data) for result in results.wait()]
        self.checksums = checksums.compute(Path(self.path), spans)
        return results


class _Saver(DefaultSavePlanner):
    def __init__(self, tensors: dict[str, Pieces]) -> None:
        super().__init__(flatten_state_dict=False)
        self._tensors = tensors

    def create_local_plan(self) -> SavePlan:
        items = []
        for key, pieces in self._tensors.items():
            for chunk in _chunks(pieces):
                properties = TensorProperties(pieces.parts[chunk.offsets].dtype)
                data = TensorWriteData(chunk, properties, pieces.shape)
                index = MetadataIndex(key, chunk.offsets)
                items.append(WriteItem(index, WriteItemType.SHARD, tensor_data=data))
        self.plan = SavePlan(items)
        return self.plan

    def lookup_object(self, index: Any) -> Tensor:
        return self._tensors[index.fqn].parts[index.offset]


class _Loader(DefaultLoadPlanner):
    def __init__(self, tensors: dict[str, Pieces]) -> None:
        super().__init__(flatten_state_dict=False)
        self._tensors = tensors

    def create_local_plan(self) -> LoadPlan:
        stored: Any = self.metadata
        items = []
        for key, pieces in self._tensors.items():
            metadata = stored.state_dict_metadata[key]
            items += create_read_items_for_chunk_list(key, metadata, _chunks(pieces))
        return LoadPlan(items)

    def lookup_tensor(self, index: Any) -> Tensor:
        return self._tensors[index.fqn].parts[index.offset]
