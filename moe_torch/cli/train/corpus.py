"""The text to learn, as bytes, with its last tenth held out."""

import re
import warnings
from pathlib import Path
from pydoc_data import topics

import numpy as np
import torch
from torch import Tensor

from moe_torch.cli.files import read_text

VOCABULARY = 256
_HELD_OUT_PARTS = 10


class Corpus:
    """Windows of ``context + 1`` bytes: the inputs and, one further on, their targets."""

    def __init__(self, path: Path | None, context: int) -> None:
        data = _reference_text() if path is None else _read(path)
        if len(data) < (least := _HELD_OUT_PARTS * (context + 1)):
            name = "the default --text" if path is None else f"--text {path}"
            raise ValueError(f"{name} has {len(data)} bytes, but --context {context} needs {least}")
        self.bytes = torch.frombuffer(bytearray(data), dtype=torch.uint8)
        split = len(data) - len(data) // _HELD_OUT_PARTS
        self._training = self.bytes[:split].unfold(0, context + 1, 1)
        self._held_out = self.bytes[split:].unfold(0, context + 1, context)

    def batch(self, size: int, *key: int) -> Tensor:
        """Random training windows that depend on ``key`` alone, so that a run can resume."""
        starts = np.random.default_rng(key).integers(len(self._training), size=size)
        return self._training[torch.from_numpy(starts)].long()

    def held_out(self, most: int) -> Tensor:
        """At most this many windows, spread over the held-out text."""
        return self._held_out[:: -(-len(self._held_out) // most)].long()

    def bigram_entropy(self) -> float:
        """The least loss, in nats, of any model that sees only the previous byte."""
        pairs = torch.zeros(VOCABULARY**2, dtype=torch.float64)
        for first, second in zip(
            *(t.split(1 << 22) for t in (self.bytes[:-1], self.bytes[1:])), strict=True
        ):
            pairs += (first.long() * VOCABULARY + second).bincount(minlength=len(pairs))
        pairs = pairs.view(VOCABULARY, VOCABULARY)
        following = pairs / pairs.sum(1, keepdim=True).clamp(min=1)
        return float(-torch.xlogy(pairs, following).sum() / pairs.sum())


def _reference_text() -> bytes:
    # Topics quote one another, and a repeated paragraph would leak into the held-out part.
    paragraphs = (
        part.strip("\n") for text in topics.topics.values() for part in text.split("\n\n")
    )
    # Its indentation and tables would teach the model mostly to print spaces.
    return re.sub(" +", " ", "\n\n".join(dict.fromkeys(paragraphs))).encode()


def _read(path: Path) -> bytes:
    # A model of bytes can learn any 8-bit encoding, so those that are not UTF-8 pass through.
    text = read_text(path, errors="surrogateescape")
    if re.search("[\udc80-\udcff]", text):
        warnings.warn(f"--text {path} is not UTF-8; its bytes are learnt as they are", stacklevel=1)
    return text.encode(errors="surrogateescape")
