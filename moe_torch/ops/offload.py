"""Bringing frozen weights from a mapped file to the device, one layer ahead of its use.

The operators do this inside themselves. So autograd saves only the mapped tensors, checkpointing
and compilation see nothing of it, and a wrong guess of the next layer costs only time.
"""

import weakref
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor

from moe_torch import internals
from moe_torch.ops.tensors import is_capturing

# An operator takes no object, so it finds the prefetcher on the storage, which all views share.
_PLACE = "_moe_torch_prefetch"


class Prefetcher:
    """Holds at most two layers on the device: the one in use, and the next."""

    def __init__(self) -> None:
        self._layers: list[list[Tensor]] = []
        self._copies: dict[tuple[Any, ...], Future[list[Tensor]]] = {}
        self._worker = ThreadPoolExecutor(1)  # A copy from unpinned memory blocks its thread.
        self._streams: dict[torch.device, torch.cuda.Stream] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), ()  # A copy of the model has other tensors.

    def add_layer(self, stacks: Sequence[Tensor]) -> None:
        """In the order of the forward pass. Each stack fills a storage of its own."""
        for position, stack in enumerate(stacks):
            place = weakref.ref(self), len(self._layers), position
            setattr(stack.untyped_storage(), _PLACE, place)
        self._layers.append(list(stacks))

    def fetch(self, layer: int, device: torch.device) -> list[Tensor]:
        """The bytes of a layer's stacks on the device. Starts to copy the layer after it."""
        following = layer + (-1 if internals.in_backward() else 1)
        wanted = {
            (device, number, *map(internals.version_of, self._layers[number])): number
            for number in (layer, following)
            if 0 <= number < len(self._layers)
        }
        self._copies = {key: copy for key, copy in self._copies.items() if key in wanted}
        for key, number in wanted.items():
            if key not in self._copies:
                self._copies[key] = self._worker.submit(self._copy, number, device)
        copies = self._copies.pop(key := next(iter(wanted))).result()
        self._copies[key] = Future()  # Only now, so that a failed copy is tried again.
        self._copies[key].set_result(copies)
        for copy in copies if device.type == "cuda" else ():
            copy.record_stream(torch.cuda.current_stream(device))
        return copies

    def _copy(self, layer: int, device: torch.device) -> list[Tensor]:
        if device.type != "cuda":
            return [_bytes(stack).to(device, copy=True) for stack in self._layers[layer]]
        if device not in self._streams:
            self._streams[device] = torch.cuda.Stream(device)
        with torch.cuda.stream(self._streams[device]):  # Blocking, so it is whole on return.
            return [_bytes(stack).to(device) for stack in self._layers[layer]]


def on_device(
    tensors: Sequence[Tensor | None], device: torch.device, indices: Tensor | None = None
) -> list[Any]:
    """The tensors on ``device``. If there are few ``indices``, only those experts are filled in."""
    return [t if t is None or _is_there(t, device) else _bring(t, device, indices) for t in tensors]


def _is_there(tensor: Tensor, device: torch.device) -> bool:
    return tensor.device == device


def _bring(stack: Tensor, device: torch.device, indices: Tensor | None) -> Tensor:
    if is_capturing(device):
        raise RuntimeError(
            "a CUDA graph cannot hold offloaded experts, which are copied to the GPU in each step; "
            'load the model without offload, or use torch.compile(mode="reduce-overhead")'
        )
    owner, layer, position = getattr(stack.untyped_storage(), _PLACE, (lambda: None, 0, 0))
    if (prefetcher := owner()) is None:
        return stack.to(device)
    if indices is not None and indices.numel() <= len(stack) // 2:
        # Decoding: waiting for the router costs less than copying the idle experts.
        source = _bytes(stack).view(len(stack), -1)
        data = torch.empty_like(source, device=device)
        for expert in set(indices.flatten().tolist()) & set(range(len(stack))):
            data[expert].copy_(source[expert])
    else:
        data = prefetcher.fetch(layer, device)[position]
    return data.view(-1).view(stack.dtype).as_strided(stack.shape, stack.stride())


def _bytes(stack: Tensor) -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device=stack.device).set_(stack.untyped_storage())
