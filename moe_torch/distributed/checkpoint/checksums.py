"""Finding damage in a checkpoint's files, one stored tensor at a time."""

import io
import zipfile
import zlib
from pathlib import Path
from typing import NamedTuple

import torch

# CRC-32s by file name and then by offset, which is a string as in JSON.
Checksums = dict[str, dict[str, int]]


class Span(NamedTuple):
    """The bytes of one stored tensor, or a whole file."""

    file: str
    offset: int = 0
    length: int = -1

    def read(self, folder: Path) -> bytes:
        with (folder / self.file).open("rb") as stream:
            stream.seek(self.offset)
            return stream.read(self.length)


def compute(folder: Path, spans: list[Span]) -> Checksums:
    checksums: Checksums = {}
    for span in spans:
        checksums.setdefault(span.file, {})[str(span.offset)] = zlib.crc32(span.read(folder))
    return checksums


def matches(data: bytes, span: Span, checksums: Checksums) -> bool:
    return zlib.crc32(data) == checksums.get(span.file, {}).get(str(span.offset))


def is_whole_archive(data: bytes) -> bool:
    """Check the result of ``torch.save`` by its own CRC-32s, which do not cover its headers."""
    try:
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            for member in archive.infolist():
                if member.CRC:  # It is 0 after torch.serialization.set_crc32_options(False).
                    archive.read(member)
        torch.load(io.BytesIO(data), "cpu", weights_only=True)
    except MemoryError:
        raise
    except Exception:  # Parsers raise errors of any kind on damaged bytes.
        return False
    return True
