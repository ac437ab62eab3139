"""Buffers that one expert after another is unpacked into."""

import math

import torch
from torch import Tensor


class Scratch:
    """A buffer for each name and dtype. What it held is overwritten when it is asked for again."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._buffers: dict[tuple[str, torch.dtype], Tensor] = {}

    def get(self, name: str, dtype: torch.dtype, *shape: int) -> Tensor:
        size, buffer = math.prod(shape), self._buffers.get((name, dtype))
        if buffer is None or len(buffer) < size:
            buffer = torch.empty(size, dtype=dtype, device=self._device)
            self._buffers[name, dtype] = buffer
        return buffer[:size].view(shape)
