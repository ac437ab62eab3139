"""Saving a model and its optimizer in one form, which loads in any layout."""

import io
import os
import pickle
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from moe_torch.distributed import buffers, storage
from moe_torch.distributed.agreement import check_same, together
from moe_torch.distributed.data_parallel import REDUCER
from moe_torch.distributed.dispatcher import ParallelDispatcher
from moe_torch.distributed.replicas import group_of, reshard
from moe_torch.distributed.settings import differences, settings_of
from moe_torch.distributed.sharding import sharded_experts
from moe_torch.distributed.storage import Pieces, pieces_of
from moe_torch.internals import plain_name, uncompiled
from moe_torch.layers.experts import MLPExperts
from moe_torch.layers.ledger import Ledger, Window

# The keys of an optimizer's group that say what is in it, and not how it is trained.
_MEMBERSHIP = ("params", "param_names", "name")
# The counts that steer training. Statistics are each rank's own, and start afresh.
_WINDOWS = [Window.BIAS, Window.BALANCER]


def save_checkpoint(
    path: str | os.PathLike[str],
    model: nn.Module,
    optimizer: Optimizer | None = None,
    *,
    extra: Mapping[str, Any] | None = None,
) -> None:
    """Save a training run to the directory ``path``, on one process or on many.

    Every rank must call it, and writes only its own shards. A checkpoint that is already there
    stays loadable until the new one is whole, even if the save is killed. Other files in
    ``path`` are left alone.

    Args:
        path: On a file system that all ranks share.
        model: With or without its ``ddp`` or ``torch.compile`` wrapper.
        optimizer: Its state and settings are stored by the parameters' names.
        extra: Small state, such as the step and a scheduler's ``state_dict()``: numbers, strings,
            tensors, and lists, tuples and dicts of them. The first rank's is kept.

    Example:
        >>> import tempfile
        >>> from moe_torch import SparseMLP
        >>> with tempfile.TemporaryDirectory() as path:
        ...     save_checkpoint(path, SparseMLP(4, 16, 32), extra={"step": 7})
        ...     load_checkpoint(path, SparseMLP(4, 16, 32))
        {'step': 7}
    """
    group = group_of(model)
    with together(group):
        if extra is not None and not isinstance(extra, Mapping):
            raise TypeError(f"extra must be a dict, got {type(extra).__name__}")
        view, directory = _View(model), Path(path)
        tensors = view.pieces()
        state: dict[str, Any] = {"extra": dict(extra or {}), "objects": view.objects}
        state["optimizer"] = None if optimizer is None else _describe(optimizer, view, tensors)
        for name, value in state.items():
            _check_loadable(name, value)
        state["settings"] = settings_of(view.modules)
        state["numbering"] = {name: ledger.numbering for name, ledger in view.ledgers.items()}
    check_same({"path": str(directory)} | {k: str(v.shape) for k, v in tensors.items()}, group)
    state["counts"] = {
        name: ledger.dispatcher.sum_counts(ledger.counts[_WINDOWS]).cpu()
        for name, ledger in view.ledgers.items()
    }
    shared = buffers.replicated(view.buffers, group)
    state["buffers"] = {name: buffer.attributes for name, buffer in shared.items()}
    tensors |= {f"buffer.{name}": pieces_of(buffer.tensor) for name, buffer in shared.items()}
    storage.write(directory, tensors, state, group)


@torch.no_grad()
def load_checkpoint(
    path: str | os.PathLike[str], model: nn.Module, optimizer: Optimizer | None = None
) -> dict[str, Any]:
    """Load what ``save_checkpoint`` wrote, in whatever layout, and return its ``extra``.

    Every rank must call it, and reads only its own shards. Like every
    ``torch.distributed.checkpoint``, it holds a pickle: load only what you trust. It warns if
    ``model`` has another top-k, activation or other setting that changes its function.

    Args:
        path: The directory.
        model: After ``parallelize`` and ``fsdp``, and not on the meta device.
        optimizer: Of the class that was saved. Gets the saved state and settings.

    Raises:
        FileNotFoundError: If no save in ``path`` was ever finished.
        ValueError: If the checkpoint is damaged, or of another model or optimizer. Every rank
            raises it, before anything is changed.
    """
    group = group_of(model)
    with together(group):
        view, reader = _View(model), storage.Reader(Path(path))
        tensors = view.pieces()
        _check_model(path, view, tensors, reader)
        restored = None if optimizer is None else _prepare(optimizer, view, tensors, reader)
        reader.verify(tensors)
        values, doubtful = _read_buffers(view, reader)
        _warn_of_changes(path, view, reader, doubtful)
    with together(group):
        reader.fill(tensors)
    for name, value in values.items():
        view.buffers[name].restore(value)
    if objects := {view.keys[name]: value for name, value in reader.state["objects"].items()}:
        view.model.load_state_dict(objects, strict=False)
    if optimizer is not None and restored is not None:
        optimizer.load_state_dict(restored)
        _undo_casts(optimizer, restored["state"], view, reader)
    for name, ledger in view.ledgers.items():
        ledger.reset_parameters()
        # Format version 1 does not say whether the saved experts had been renumbered.
        ledger.numbering = reader.state.get("numbering", {}).get(name, ledger.numbering + 1)
        if name in reader.state["counts"] and _has_first_batch(ledger):
            ledger.counts[_WINDOWS] = reader.state["counts"][name].to(ledger.counts.device)
    return dict(reader.state["extra"])


class _View:
    """A model's state, under names that no wrapper changes."""

    def __init__(self, model: nn.Module) -> None:
        while True:
            model = uncompiled(model)
            if not isinstance(model, DistributedDataParallel) and not hasattr(model, REDUCER):
                break
            model = model.get_submodule("module")
        reshard(model)
        # Offloaded weights have their file, and loading them would bring them all into memory.
        offloaded = [m for m in model.modules() if isinstance(m, MLPExperts) and m._is_offloaded]
        mapped = {id(tensor) for experts in offloaded for tensor in experts._stored().values()}
        state = {k: v for k, v in model.state_dict(keep_vars=True).items() if id(v) not in mapped}
        self.model, self.keys = model, {plain_name(key): key for key in state}
        self.tensors = {plain_name(k): v for k, v in state.items() if isinstance(v, Tensor)}
        self.objects = {plain_name(k): v for k, v in state.items() if not isinstance(v, Tensor)}
        self.names: dict[Tensor, str] = {
            parameter: plain_name(name) for name, parameter in model.named_parameters()
        }
        # A wrapper has the name of the module inside it, which comes later and takes its place.
        self.modules = {plain_name(name): module for name, module in model.named_modules()}
        self.ledgers = {name: m for name, m in self.modules.items() if isinstance(m, Ledger)}
        self.buffers = buffers.find(self.modules, self.tensors.values())
        self.folded: dict[Tensor, int] = {
            getattr(experts, name): dim
            for experts, sharding in sharded_experts(model).values()
            for name, dim in sharding.folded.items()
        }
        for name, tensor in self.tensors.items():
            if tensor.is_meta:
                raise ValueError(f"{name} is on the meta device; call model.to_empty first")

    def pieces(self) -> dict[str, Pieces]:
        return {f"model.{k}": pieces_of(v, self.folded.get(v)) for k, v in self.tensors.items()}

    def groups(self, optimizer: Optimizer) -> list[list[tuple[str, Tensor]]]:
        if not isinstance(optimizer, Optimizer):
            raise TypeError(f"optimizer must be an Optimizer, got {type(optimizer).__name__}")
        if hasattr(optimizer, "consolidate_state_dict"):
            raise ValueError(
                "a ZeroRedundancyOptimizer hides its state; shard it with fsdp instead"
            )
        if any(p not in self.names for group in optimizer.param_groups for p in group["params"]):
            raise ValueError(
                "optimizer holds a parameter that the model does not; build it after parallelize "
                "and fsdp"
            )
        return [[(self.names[p], p) for p in group["params"]] for group in optimizer.param_groups]


def _describe(optimizer: Optimizer, view: _View, tensors: dict[str, Pieces]) -> dict[str, Any]:
    """The optimizer's small state. The large goes into ``tensors``."""
    entries: dict[str, Any] = {}
    for number, members in enumerate(view.groups(optimizer)):
        for name, parameter in members:
            entry = entries[name] = {"group": number, "values": {}, "tensors": []}
            for key, value in optimizer.state.get(parameter, {}).items():
                alike = isinstance(value, Tensor) and value.shape == parameter.shape
                if isinstance(value, DTensor) or (alike and value.dim()):
                    if not alike:
                        raise ValueError(f"the optimizer's {key} is not sharded like {name}")
                    entry["tensors"].append(key)
                    folded = view.folded.get(parameter)
                    tensors[f"optimizer.{name}.{key}"] = pieces_of(value, folded)
                elif isinstance(parameter, DTensor) and not is_scalar(value):
                    raise ValueError(f"the optimizer's {key} is not sharded like {name}")
                else:
                    entry["values"][key] = value
    groups = [{k: v for k, v in g.items() if k not in _MEMBERSHIP} for g in optimizer.param_groups]
    return {"class": type(optimizer).__name__, "groups": groups, "parameters": entries}


def is_scalar(value: Any) -> bool:
    """Whether an optimizer's state is one number for the whole parameter, like a step count."""
    return value.dim() == 0 if isinstance(value, Tensor) else isinstance(value, int | float | None)


def _prepare(
    optimizer: Optimizer, view: _View, tensors: dict[str, Pieces], reader: storage.Reader
) -> dict[str, Any]:
    """The optimizer's state dict, whose large tensors are yet to be read through ``tensors``."""
    groups, saved = view.groups(optimizer), reader.state["optimizer"]
    if saved is None:
        raise ValueError("the checkpoint has no optimizer; load it without one")
    if saved["class"] != type(optimizer).__name__:
        raise ValueError(
            f"optimizer is {type(optimizer).__name__}, but the checkpoint's is {saved['class']}"
        )
    entries = saved["parameters"]
    if odd := sorted({name for members in groups for name, _ in members} ^ set(entries)):
        raise ValueError(f"only one of optimizer and the checkpoint's optimizer trains {odd[0]}")
    result: dict[str, Any] = {"state": {}, "param_groups": []}
    for group, members in zip(optimizer.param_groups, groups, strict=True):
        origins = [saved["groups"][entries[name]["group"]] for name, _ in members]
        if any(repr(settings) != repr(origins[0]) for settings in origins):
            raise ValueError(
                f"the group of {members[0][0]} holds parameters that were saved with different "
                "settings; group them as they were"
            )
        settings = origins[0] if origins else {}
        result["param_groups"].append({**group, **settings, "params": [n for n, _ in members]})
        for name, parameter in members:
            state = dict(entries[name]["values"])
            if isinstance(parameter, DTensor) and not all(map(is_scalar, state.values())):
                raise ValueError(f"the saved optimizer state of {name} cannot be sharded")
            for key in entries[name]["tensors"]:
                stored = f"optimizer.{name}.{key}"
                dtype = reader.tensors[stored].properties.dtype
                state[key] = torch.zeros_like(parameter, dtype=dtype)
                tensors[stored] = pieces_of(state[key], view.folded.get(parameter))
            if state:
                result["state"][name] = state
    return result


def _undo_casts(
    optimizer: Optimizer, saved: dict[str, Any], view: _View, reader: storage.Reader
) -> None:
    """torch casts state to its parameter's dtype, which rounds fp32 state beside bf16 weights."""
    for parameter, state in optimizer.state.items():
        name = view.names[parameter]
        if reader.tensors[f"model.{name}"].properties.dtype == parameter.dtype:
            for key, value in saved[name].items():
                if isinstance(value, Tensor) and value.dtype != state[key].dtype:
                    state[key] = value.to(state[key].device)


def _check_model(
    path: Any, view: _View, tensors: dict[str, Pieces], reader: storage.Reader
) -> None:
    saved = {k.removeprefix("model.") for k in reader.tensors if k.startswith("model.")}
    saved |= set(reader.state["objects"])
    if missing := sorted(set(view.keys) - saved):
        raise ValueError(f"{path} is of another model: it lacks {_some(missing)}")
    if unknown := sorted(saved - set(view.keys)):
        raise ValueError(f"{path} is of another model: this one lacks {_some(unknown)}")
    for key, pieces in tensors.items():
        if (size := reader.tensors[key].size) != pieces.shape:
            raise ValueError(
                f"{path} is of another model: its {key.removeprefix('model.')} has shape "
                f"{tuple(size)}, not {tuple(pieces.shape)}"
            )


def _read_buffers(view: _View, reader: storage.Reader) -> tuple[dict[str, Tensor], list[str]]:
    """The values to give to non-persistent buffers, and the names of those that may be wrong."""
    values = {}
    for name, buffer in view.buffers.items():
        saved = reader.tensors.get(f"buffer.{name}")
        if saved is not None and saved.size == buffer.tensor.shape:
            values[name] = torch.empty(saved.size, dtype=saved.properties.dtype, device="cpu")
    if pieces := {f"buffer.{name}": pieces_of(value) for name, value in values.items()}:
        reader.verify(pieces)
        reader.fill(pieces)
    restored, doubtful = buffers.plan(view.buffers, values, reader.state.get("buffers", {}))
    return {name: values[name] for name in restored}, doubtful


def _warn_of_changes(path: Any, view: _View, reader: storage.Reader, doubtful: list[str]) -> None:
    caller = 4  # Beyond load_checkpoint and its decorator.
    if changes := differences(reader.state.get("settings", {}), settings_of(view.modules)):
        warnings.warn(
            f"the model will not compute what the one in {path} did: it has {'; '.join(changes)}",
            stacklevel=caller,
        )
    if doubtful:
        warnings.warn(
            f"the non-persistent buffer {_some(doubtful)} is left as it is, though {path} holds "
            "another value or none; after to_empty it is uninitialised, unless you set it",
            stacklevel=caller,
        )


def _some(names: list[str]) -> str:
    return names[0] + (f" and {len(names) - 1} more" if names[1:] else "")


def _check_loadable(name: str, value: Any) -> None:
    """Find out now, and not when the checkpoint is needed."""
    try:
        torch.save(value, buffer := io.BytesIO())
        buffer.seek(0)
        torch.load(buffer, "cpu", weights_only=True)
    except (pickle.PickleError, AttributeError, TypeError) as error:
        raise TypeError(
            f"{name} holds an object that could not be loaded safely; use only Python's numbers, "
            "strings, tensors, and lists, tuples and dicts of them"
        ) from error


def _has_first_batch(ledger: Ledger) -> bool:
    """The saved counts are a sum over batches, so only one batch may take them back."""
    if isinstance(ledger.dispatcher, ParallelDispatcher):
        batches = ledger.dispatcher.layout.batches
        return batches is None or batches.get_local_rank() == 0
    return not dist.is_initialized() or dist.get_rank() == 0
