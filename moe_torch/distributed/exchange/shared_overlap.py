"""Running the shared expert while tokens travel."""

import functools

import torch
from torch import Tensor

from moe_torch import internals
from moe_torch.layers.common.protocols import Shared


class SharedOverlap:
    """On a GPU, it runs on a stream of its own."""

    def __init__(self, shared: Shared | None) -> None:
        self._shared = shared
        self._y: Tensor | None = None
        self._is_aside = False

    def start(self) -> None:
        if self._shared is None:
            return
        run, x = self._shared
        if not x.is_cuda or torch.compiler.is_compiling() or internals.is_fake(x):
            self._y = run(x)
            return
        side, self._is_aside = _side_stream(x.device), True
        side.wait_stream(torch.cuda.current_stream(x.device))
        x.record_stream(side)
        with torch.cuda.stream(side):
            # The view's backward is the stream's last node. The main stream waits for that, and
            # so for the weights' gradients too, before FSDP reads them.
            self._y = run(x.view_as(x))

    def finish(self) -> Tensor | None:
        if self._y is not None and self._is_aside:
            main = torch.cuda.current_stream(self._y.device)
            main.wait_stream(_side_stream(self._y.device))
            self._y.record_stream(main)
        return self._y


@functools.cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    """One for all layers, as the allocator keeps a pool of memory for each stream."""
    return torch.cuda.Stream(device)
