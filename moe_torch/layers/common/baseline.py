"""Telling which tensors have changed since a model was loaded, as an adapter must hold those.

Each module keeps a mark for each of its tensors, so the marks follow it into wrappers and copies.
A tensor without a mark counts as changed.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from moe_torch import internals
from moe_torch.layers.common.init import is_dtensor, is_partitioned
from moe_torch.layers.common.peft_wrappers import base_modules

# A parameter with this attribute lies in a file, all of which a checksum would read.
IS_MAPPED = "_moe_torch_is_mapped"
_MARKS, _VERSION, _REPACKED = "_moe_torch_marks", "_moe_torch_version", "_moe_torch_repacked"
_PRUNED = "_moe_torch_pruned"
_ROW_BYTES, _PIECE = 2**15, 2**22


class _Mark(NamedTuple):
    checksum: int | None  # It is None where the values were not at hand.
    dtype: torch.dtype
    shape: tuple[int, ...]  # This is the shape of this rank's part.


def is_marked(model: nn.Module) -> bool:
    return any(_MARKS in vars(module) for module in model.modules())


def mark(model: nn.Module) -> None:
    """Take the model as it is now for the base."""
    for _, module, _ in base_modules(model):
        vars(module)[_MARKS] = {name: _mark(t) for name, t in saved_tensors(module).items()}
        vars(module).pop(_REPACKED, None)
        vars(module).pop(_PRUNED, None)


def forget(model: nn.Module, key: str) -> None:
    """Note that the base does not have this tensor, as when a new head was drawn."""
    path, _, name = key.rpartition(".")
    vars(model.get_submodule(path)).get(_MARKS, {}).pop(name, None)


def copy_marks(source: nn.Module, target: nn.Module) -> None:
    """For a module that takes over another's own tensors."""
    if _MARKS in vars(source):
        vars(target)[_MARKS] = dict(vars(source)[_MARKS])


def changed(model: nn.Module) -> Iterator[tuple[str, nn.Module, Tensor]]:
    """Each tensor that trains or has changed, with its name and module, but for PEFT's own."""
    for path, module, is_wrapped in base_modules(model):
        for name, tensor in saved_tensors(module).items():
            if tensor.requires_grad or _differs(module, name, tensor, is_wrapped):
                yield f"{path}.{name}".lstrip("."), module, tensor


def is_new(parameter: Tensor) -> bool:
    """Whether it has taken the place of the one that was marked, and was not merely written to."""
    return _VERSION not in vars(parameter)


def suspend(model: nn.Module) -> Callable[[], None]:
    """Call this before tensors change their form but not their meaning, and its result after."""
    lost = {
        module: {n for n, t in saved_tensors(module).items() if _differs(module, n, t, is_wrapped)}
        for _, module, is_wrapped in base_modules(model)
        if _MARKS in vars(module)
    }

    def resume() -> None:
        for module, names in lost.items():
            kept = {name: t for name, t in saved_tensors(module).items() if name not in names}
            vars(module)[_MARKS] = {name: _mark(tensor) for name, tensor in kept.items()}

    return resume


def suspend_for_packing(experts: nn.Module) -> Callable[[], None]:
    """``suspend``, for packing or expanding. A loader can repeat one such step, but not two."""
    if vars(experts).get(_REPACKED):
        return lambda: None
    note_packed(experts)
    return suspend(experts)


def note_packed(experts: nn.Module) -> None:
    """Note that these experts are no longer in the form that the base stores them in."""
    vars(experts)[_REPACKED] = True


def note_pruned(experts: nn.Module) -> None:
    vars(experts)[_PRUNED] = True


def is_pruned(model: nn.Module) -> bool:
    """Whether it lacks experts that the base has."""
    return any(_PRUNED in vars(module) for module in model.modules())


def settle(wrapped: nn.Module) -> None:
    """Before PEFT wraps a module, drop the marks of what has changed in it so far."""
    for _, module, is_wrapped in base_modules(wrapped):
        for name, tensor in saved_tensors(module).items():
            if _differs(module, name, tensor, is_wrapped):
                vars(module).get(_MARKS, {}).pop(name, None)
            else:
                _note_version(tensor)


def _differs(module: nn.Module, name: str, tensor: Tensor, is_wrapped: bool) -> bool:
    if (old := vars(module).get(_MARKS, {}).get(name)) is None:
        return True
    if is_partitioned(tensor):  # Only a gradient changes it from then on.
        return False
    local, version = _local(tensor), vars(tensor).get(_VERSION)
    is_written = version != internals.version_of(tensor)
    if old.checksum is None or local.is_meta:
        return not isinstance(tensor, nn.Parameter) or (version is not None and is_written)
    if local.shape != old.shape:  # The user's own fully_shard starts a new count of writes.
        return not is_dtensor(tensor) or internals.version_of(tensor) > 0
    if _checksum(local, old.dtype) == old.checksum:
        return False
    # A narrowing cast rounds, and so do PEFT's merge and unmerge. Neither counts as a write.
    is_narrowed = tensor.dtype != old.dtype and tensor.dtype.itemsize <= old.dtype.itemsize
    return is_written or not (is_narrowed or is_wrapped)


def _mark(tensor: Tensor) -> _Mark:
    local = _local(tensor)
    _note_version(tensor)
    checksum = (
        None if local.is_meta or vars(tensor).get(IS_MAPPED) else _checksum(local, local.dtype)
    )
    return _Mark(checksum, local.dtype, tuple(local.shape))


def _note_version(tensor: Tensor) -> None:
    if isinstance(tensor, nn.Parameter) and not tensor.is_meta:
        vars(tensor)[_VERSION] = internals.version_of(tensor)


def _checksum(tensor: Tensor, dtype: torch.dtype) -> int | None:
    """A sum over the bytes of the values as ``dtype``, or None if that type cannot hold them."""
    checksum = 0
    for piece in tensor.reshape(-1).split(_PIECE) if tensor.numel() else ():
        values = piece.to(dtype)
        if values is not piece and not torch.equal(values.to(piece.dtype), piece):
            return None
        data = values.contiguous().view(torch.uint8)
        if len(data) % _ROW_BYTES or data.data_ptr() % 8 or data.storage_offset() % 8:
            data = torch.cat([data, data.new_zeros(-len(data) % _ROW_BYTES)])
        # Sums along both sides also tell when values change places.
        words = data.view(torch.int64).view(-1, _ROW_BYTES // 8)
        checksum = hash((checksum, *words.sum(1).tolist(), *words.sum(0).tolist()))
    return checksum


def _local(tensor: Any) -> Tensor:
    local: Tensor = (tensor.to_local() if is_dtensor(tensor) else tensor).detach()
    return local


def saved_tensors(module: nn.Module) -> dict[str, Tensor]:
    buffers = module.named_buffers(recurse=False)
    saved = {name: tensor for name, tensor in buffers if internals.is_persistent(module, name)}
    return dict(module.named_parameters(recurse=False)) | saved
