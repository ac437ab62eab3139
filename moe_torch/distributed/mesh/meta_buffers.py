"""Non-persistent buffers, such as RoPE's frequencies, which ``to_empty`` leaves uninitialised.

Others are caches, differ between ranks, or were changed on purpose, and nothing in a tensor tells
them from uninitialised memory. So a saved value replaces the model's only if its module has the
attributes that it was saved with, and either ``parallelize`` or ``fsdp`` met it on the meta device
or it is one of transformers', whose buffers follow from their config.
"""

import zlib
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

from moe_torch.distributed.mesh.agreement import gather, together

_FROM_META = "_moe_torch_buffers_from_meta"


class Buffer(NamedTuple):
    module: nn.Module
    name: str
    tensor: Tensor

    @property
    def attributes(self) -> dict[str, str]:
        """What the value was presumably computed from."""
        public = {k: v for k, v in vars(self.module).items() if k[0] != "_" and k != "training"}
        found = {k: v for k, v in public.items() if isinstance(v, int | float | str)}
        rope = getattr(public.get("config"), "rope_parameters", None)
        return {key: _text(value) for key, value in (found | {"rope_parameters": rope}).items()}

    @property
    def from_meta(self) -> bool:
        return self.name in vars(self.module).get(_FROM_META, ())

    def restore(self, value: Tensor) -> None:
        # Not in place: the tensor may be expanded, or shared with another buffer.
        setattr(self.module, self.name, value.to(self.tensor))


def note_meta_buffers(model: nn.Module) -> None:
    for module in model.modules():
        if names := [name for name, tensor in _own_buffers(module) if tensor.is_meta]:
            vars(module)[_FROM_META] = names


def find(modules: Mapping[str, nn.Module], persistent: Iterable[Tensor]) -> dict[str, Buffer]:
    """The dense buffers that hold values and are not in the state dict, by their full names."""
    known = set(persistent)
    return {
        f"{prefix}.{name}".lstrip("."): Buffer(module, name, tensor)
        for prefix, module in modules.items()
        for name, tensor in _own_buffers(module)
        if tensor not in known
        and type(tensor) is Tensor
        and tensor.layout == torch.strided
        and not (tensor.is_meta or tensor.is_quantized)
        and tensor.numel()
    }


def replicated(buffers: dict[str, Buffer], group: dist.ProcessGroup | None) -> dict[str, Buffer]:
    """Those that are the same on every rank."""
    if group is None:
        return buffers
    with together(group):
        own = {name: _fingerprint(buffer.tensor) for name, buffer in buffers.items()}
    ranks = gather(own, group)
    return {n: b for n, b in buffers.items() if all(other.get(n) == own[n] for other in ranks)}


def plan(
    buffers: dict[str, Buffer], values: dict[str, Tensor], attributes: dict[str, dict[str, str]]
) -> tuple[list[str], list[str]]:
    """The buffers to restore from the saved ``values``, and those left that may be wrong."""
    restored: list[str] = []
    doubtful: list[str] = []
    for name, buffer in buffers.items():
        if name not in values:
            if buffer.from_meta:
                doubtful.append(name)
        # In the saved dtype, so that a rounded copy never replaces the exact value.
        elif not torch.equal(buffer.tensor.to(values[name]), values[name]):
            derived = buffer.from_meta or type(buffer.module).__module__.startswith("transformers")
            fits = derived and attributes[name] == buffer.attributes
            (restored if fits else doubtful).append(name)
    return restored, doubtful


def _own_buffers(module: nn.Module) -> Iterable[tuple[str, Tensor]]:
    return module.named_buffers(recurse=False, remove_duplicate=False)


def _text(value: object) -> str:
    """A config that has been through JSON orders its keys in another way."""
    if isinstance(value, dict):
        return str(sorted((key, _text(item)) for key, item in value.items()))
    return str(float(value) if isinstance(value, int) else value)


def _fingerprint(tensor: Tensor) -> str:
    dense = tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
    checksum = zlib.crc32(dense.view(-1).view(torch.uint8).numpy().data)
    return f"{tensor.dtype}{list(tensor.shape)} {checksum}"
