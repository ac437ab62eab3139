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

from moe_torch.distributed import buffers, optimizer_state, storage
from moe_torch.distributed.agreement import check_same, together
from moe_torch.distributed.dispatcher import ParallelDispatcher
from moe_torch.distributed.model_state import View
from moe_torch.distributed.optimizer_state import Optimizers
from moe_torch.distributed.replicas import group_of
from moe_torch.distributed.settings import differences, settings_of
from moe_torch.distributed.storage import Pieces, pieces_of
from moe_torch.layers.ledger import Ledger, Window
from moe_torch.layers.policy import RoutingPolicy

# The counts that steer training. Statistics are each rank's own, and start afresh.
_WINDOWS = [Window.BIAS, Window.BALANCER]


def save_checkpoint(
    path: str | os.PathLike[str],
    model: nn.Module,
    optimizer: Optimizers = None,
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
        optimizer: One or a list. State and settings are stored by the parameters' names.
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
        view, directory = View(model), Path(path)
        tensors = view.pieces()
        state: dict[str, Any] = {"extra": dict(extra or {}), "objects": view.objects}
        state |= optimizer_state.describe(optimizer_state.as_list(optimizer), view, tensors)
        for name, value in state.items():
            _check_loadable(name, value)
        state["settings"] = settings_of(view.modules)
        state["numbering"] = {name: ledger.numbering for name, ledger in view.ledgers.items()}
    check_same({"path": str(directory)} | {k: str(v.shape) for k, v in tensors.items()}, group)
    state["counts"] = {
        name: ledger.dispatcher.sum_counts(ledger.counts[_WINDOWS]).cpu()
        for name, ledger in view.ledgers.items()
    }
    state["histograms"] = _histograms(view)
    shared = buffers.replicated(view.buffers, group)
    state["buffers"] = {name: buffer.attributes for name, buffer in shared.items()}
    tensors |= {f"buffer.{name}": pieces_of(buffer.tensor) for name, buffer in shared.items()}
    storage.write(directory, tensors, state, group)


@torch.no_grad()
def load_checkpoint(
    path: str | os.PathLike[str], model: nn.Module, optimizer: Optimizers = None
) -> dict[str, Any]:
    """Load what ``save_checkpoint`` wrote, in whatever layout, and return its ``extra``.

    Every rank must call it, and reads only its own shards. Like every
    ``torch.distributed.checkpoint``, it holds a pickle: load only what you trust. It warns if
    ``model`` has another top-k, activation or other setting that changes its function.

    Args:
        path: The directory.
        model: After ``parallelize`` and ``fsdp``, and not on the meta device.
        optimizer: Of the class that was saved, or a list in the saved order. Gets the saved
            state and settings.

    Raises:
        FileNotFoundError: If no save in ``path`` was ever finished.
        ValueError: If the checkpoint is damaged, or of another model or optimizer. Every rank
            raises it, before anything is changed.
    """
    group = group_of(model)
    with together(group):
        view, reader = View(model), storage.Reader(Path(path))
        tensors = view.pieces()
        _check_model(path, view, tensors, reader)
        optimizers = optimizer_state.as_list(optimizer)
        restored = optimizer_state.prepare(optimizers, view, tensors, reader)
        reader.verify(tensors)
        values, doubtful = _read_buffers(view, reader)
        _warn_of_changes(path, view, reader, doubtful)
    with together(group):
        reader.fill(tensors)
    for name, value in values.items():
        view.buffers[name].restore(value)
    if objects := {view.keys[name]: value for name, value in reader.state["objects"].items()}:
        view.model.load_state_dict(objects, strict=False)
    for each, state in zip(optimizers, restored, strict=True):
        optimizer_state.restore(each, state, view, reader)
    for name, ledger in view.ledgers.items():
        ledger.reset_parameters()
        # Format version 1 does not say whether the saved experts had been renumbered.
        ledger.numbering = reader.state.get("numbering", {}).get(name, ledger.numbering + 1)
        if name in reader.state["counts"] and _has_first_batch(ledger):
            ledger.counts[_WINDOWS] = reader.state["counts"][name].to(ledger.counts.device)
            ledger.histogram = reader.state.get("histograms", {}).get(name)
    return dict(reader.state["extra"])


def _histograms(view: View) -> dict[str, Tensor]:
    """The quantile rule's, by the name of their ledger, if the save falls inside a step."""
    found = {}
    for name, policy in view.modules.items():
        if isinstance(policy, RoutingPolicy) and policy.rules.bias_rule == "quantile":
            total = policy.ledger.dispatcher.sum_counts(policy.ledger.current_histogram())
            if total.any():
                found[f"{name}.ledger"] = total.cpu()
    return found


def _check_model(path: Any, view: View, tensors: dict[str, Pieces], reader: storage.Reader) -> None:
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


def _read_buffers(view: View, reader: storage.Reader) -> tuple[dict[str, Tensor], list[str]]:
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


def _warn_of_changes(path: Any, view: View, reader: storage.Reader, doubtful: list[str]) -> None:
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
