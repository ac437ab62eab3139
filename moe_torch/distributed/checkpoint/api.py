"""Saving a model and its optimizer in one form, which loads in any layout."""

import io
import os
import pickle
import warnings
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from moe_torch import internals
from moe_torch.distributed.checkpoint import optimizer_state, storage
from moe_torch.distributed.checkpoint.model_state import KEEP_NAMES, Stage, View
from moe_torch.distributed.checkpoint.optimizer_state import Optimizers
from moe_torch.distributed.checkpoint.settings import differences
from moe_torch.distributed.checkpoint.storage import Pieces, pieces_of
from moe_torch.distributed.mesh import meta_buffers
from moe_torch.distributed.mesh.agreement import check_same, gather, together
from moe_torch.distributed.mesh.sharding import layout_of
from moe_torch.distributed.mesh.sync import group_of
from moe_torch.layers.common.protocols import LocalDispatcher, as_one_model
from moe_torch.layers.ledger.ledger import Ledger, Window
from moe_torch.layers.router.policy import RoutingPolicy
from moe_torch.layers.router.router import Router
from moe_torch.training.router_state import summed_statistics

# The counts that steer training. Statistics are each rank's own, and start afresh.
_WINDOWS = [Window.BIAS, Window.BALANCER]
_SAMPLE = 1024


def save_checkpoint(
    path: str | os.PathLike[str],
    model: nn.Module | Sequence[nn.Module],
    optimizer: Optimizers = None,
    *,
    extra: Mapping[str, Any] | None = None,
    group: dist.ProcessGroup | None = None,
    _frozen: bool = True,
) -> None:
    """Save a training run to the directory ``path``, on one process or on many.

    Every rank must call it, and writes only its own shards. A checkpoint that is already there
    stays loadable until the new one is whole, even if the save is killed. Other files in
    ``path`` are left alone.

    It holds the model, the optimizers, and the counts that the bias update and the load balancer
    have yet to use. It holds no statistics, random generators or offloaded experts. A save needs
    room for two, and the next one removes the remains of one that was killed. The directory has:

    - ``checkpoint.json``: The format's version, 2, and the finished save's name, sizes and CRC-32s.
    - ``save-N/*.distcp``, ``save-N/.metadata``: A ``torch.distributed.checkpoint`` of
      ``model.<key>``, ``buffer.<name>`` and ``optimizer.<parameter>.<key>``, in the shapes of one
      process.
    - ``save-N/state.pt``: The rest, which is read with ``weights_only=True``.
    - ``save-N/.moe-torch-save-N``: It marks the folder as one that a later save may remove.

    Args:
        path: On a file system that all ranks share.
        model: With or without its ``ddp`` or ``torch.compile`` wrapper. In a pipeline, this rank's
            stage or a list of them, with the names that their layers have in the whole model.
        optimizer: One or a list. State and settings are stored by the parameters' names.
        extra: Small state, such as the step and a scheduler's ``state_dict()``: numbers, strings,
            tensors, and lists, tuples and dicts of them. The first rank's is kept.
        group: The ranks that call this, if ``model`` is not parallelized. Default: all.

    Example:
        >>> import tempfile
        >>> from moe_torch import SparseMLP
        >>> with tempfile.TemporaryDirectory() as path:
        ...     save_checkpoint(path, SparseMLP(4, 16, 32), extra={"step": 7})
        ...     load_checkpoint(path, SparseMLP(4, 16, 32))
        {'step': 7}
    """
    whole, peers = _groups(model, group)
    with together(whole):
        if extra is not None and not isinstance(extra, Mapping):
            raise TypeError(f"extra must be a dict, got {type(extra).__name__}")
        view, directory = View(model, _frozen), Path(path)
        tensors = view.pieces()
        samples = _samples(view, tensors)
        described = optimizer_state.outline(optimizer_state.as_list(optimizer), view, tensors)
        checked = {"extra": dict(extra or {}), "objects": view.objects, "optimizer": described}
        for name, value in checked.items():
            _check_loadable(name, value)
    check_same({"path": str(directory)}, whole)
    with together(whole if whole is not peers else None):
        check_same({key: str(pieces.shape) for key, pieces in tensors.items()}, peers)
    _check_copies(gather(samples, whole))
    own: dict[str, Any] = {"objects": view.objects, "settings": view.settings}
    own["numbering"] = {name: ledger.numbering for name, ledger in view.ledgers.items()}
    own["counts"] = {
        name: _summed(ledger, ledger.counts[_WINDOWS], group)
        for name, ledger in view.ledgers.items()
    }
    own["histograms"], own["statistics"] = _histograms(view, group), _statistics(view, group)
    found = {name: buffer for stage in view.stages for name, buffer in stage.buffers.items()}
    shared = meta_buffers.replicated(found, peers)
    own["buffers"] = {name: buffer.attributes for name, buffer in shared.items()}
    tensors |= {f"buffer.{name}": pieces_of(buffer.tensor) for name, buffer in shared.items()}
    stages = _of_each_stage((own, described), whole, peers)
    state = {key: {k: v for each, _ in stages for k, v in each[key].items()} for key in own}
    state |= optimizer_state.as_stored([each for _, optimizers in stages for each in optimizers])
    storage.write(directory, tensors, state | {"extra": checked["extra"]}, whole)


@torch.no_grad()
def load_checkpoint(
    path: str | os.PathLike[str],
    model: nn.Module | Sequence[nn.Module],
    optimizer: Optimizers = None,
    *,
    group: dist.ProcessGroup | None = None,
    _frozen: bool = True,
) -> dict[str, Any]:
    """Load what ``save_checkpoint`` wrote, in whatever layout, and return its ``extra``.

    Every rank must call it, and reads only its own shards. Like every
    ``torch.distributed.checkpoint``, it holds a pickle: load only what you trust. It warns if
    ``model`` has another top-k, activation or other setting that changes its function.

    Each rank checks its bytes first, so it reads its share twice. Version 1 loads too: it holds no
    settings and no non-persistent buffers, routing records from before it are refused, and damage
    to its ``.metadata`` can go unnoticed.

    A non-persistent buffer gets its saved value if it was on the meta device at ``parallelize`` or
    belongs to a module of transformers, and its module's settings are the same. Any other stays,
    with a warning if it differs. One that was on the meta device and gets no value is refused,
    unless you have filled it since ``to_empty``.

    Args:
        path: The directory.
        model: After ``parallelize`` and ``fsdp``, and not on the meta device. Can be a list of
            this rank's pipeline stages.
        optimizer: One or a list, with each parameter in the class that trained it. Gets the saved
            state and settings.
        group: As in ``save_checkpoint``.

    Raises:
        FileNotFoundError: If no save in ``path`` was ever finished.
        ValueError: If the checkpoint is damaged, or of another model or optimizer. Every rank
            raises it, before anything is changed.
    """
    whole, peers = _groups(model, group)
    with together(whole):
        view = View(model, _frozen)
    keys = set().union(*_of_each_stage(view.keys, whole, peers))
    with together(whole):
        reader, tensors = storage.Reader(Path(path)), view.pieces()
        _check_model(path, keys, tensors, reader)
        optimizers = optimizer_state.as_list(optimizer)
        restored = optimizer_state.prepare(optimizers, view, tensors, reader)
        reader.verify(tensors)
        plans = [_read_buffers(stage, reader) for stage in view.stages]
        _warn_of_changes(path, view, reader, [name for _, doubtful in plans for name in doubtful])
    with together(whole):
        reader.fill(tensors)
    for stage, (values, _) in zip(view.stages, plans, strict=True):
        for name, value in values.items():
            stage.buffers[name].restore(value)
        if objects := {stage.keys[name]: reader.state["objects"][name] for name in stage.objects}:
            stage.model.load_state_dict(objects, strict=False)
    for each, state in zip(optimizers, restored, strict=True):
        optimizer_state.restore(each, state, view, reader)
    for name, ledger in view.ledgers.items():
        ledger.reset_parameters()
        # Format version 1 does not say whether the saved experts had been renumbered.
        ledger.numbering = reader.state.get("numbering", {}).get(name, ledger.numbering + 1)
        if name in reader.state["counts"] and _has_first_batch(ledger, group):
            ledger.counts[_WINDOWS] = reader.state["counts"][name].to(ledger.counts.device)
            ledger.histogram = reader.state.get("histograms", {}).get(name)
            if (statistics := reader.state.get("statistics", {}).get(name)) is not None:
                ledger.statistics, ledger.progress.waiting = statistics, 1
    return dict(reader.state["extra"])


def _groups(model: Any, group: dist.ProcessGroup | None) -> tuple[Any, Any]:
    """All ranks that take part, and those that hold the same layers as this one."""
    model = as_one_model(model)
    layout = layout_of(model)
    if group is not None and layout is not None:
        raise ValueError("a parallelized model saves and loads on its mesh; leave group out")
    peers = group or group_of(model)
    return peers if layout is None or layout.pipeline is None else layout.whole.get_group(), peers


def _of_each_stage(value: Any, whole: Any, peers: Any) -> list[Any]:
    """The ``value`` of the first rank of each set of ``peers``."""
    if whole is peers:
        return [value]
    return [
        each for each in gather(value if peers.rank() == 0 else None, whole) if each is not None
    ]


def _samples(view: View, tensors: dict[str, Pieces]) -> dict[tuple[Any, ...], int]:
    """A checksum of some elements of each part of a parameter, by its name and place."""
    found = {}
    for name in view.names.values():
        for offsets, part in getattr(tensors.get(f"model.{name}"), "parts", {}).items():
            while part.dim() > 1 and part.numel() > _SAMPLE:
                part = part[len(part) // 2]
            sample = part.flatten()[:_SAMPLE].cpu().contiguous()
            found[name, *offsets] = zlib.crc32(sample.view(torch.uint8).numpy().data)
    return found


def _check_copies(ranks: list[dict[tuple[Any, ...], int]]) -> None:
    """Only one copy of a part is written, so all must be the same."""
    first: dict[tuple[Any, ...], tuple[int, int]] = {}
    for rank, samples in enumerate(ranks):
        for key, sample in samples.items():
            other, expected = first.setdefault(key, (rank, sample))
            if sample != expected:
                raise ValueError(
                    f"ranks {other} and {rank} hold different values of {key[0]}, and only one "
                    "would be saved. If they are replicas, call sync_parameters; if they are "
                    f"pipeline stages, {KEEP_NAMES}, or give each its own path and group"
                )


def _summed(ledger: Ledger, counts: Tensor, group: dist.ProcessGroup | None) -> Tensor:
    dispatcher = ledger.dispatcher if group is None else LocalDispatcher([group])
    return dispatcher.sum_counts(counts).cpu()


def _histograms(view: View, group: dist.ProcessGroup | None) -> dict[str, Tensor]:
    """The quantile rule's, by the name of their ledger, if the save falls inside a step."""
    found = {}
    for name, policy in (item for stage in view.stages for item in stage.modules.items()):
        if isinstance(policy, RoutingPolicy) and policy.rules.bias_rule == "quantile":
            total = _summed(policy.ledger, policy.ledger.current_histogram(), group)
            if total.any():
                found[f"{name}.ledger"] = total
    return found


def _statistics(view: View, group: dist.ProcessGroup | None) -> dict[str, dict[str, Tensor]]:
    """What routers with state have gathered, if the save falls inside a step."""
    modules = (module for stage in view.stages for module in stage.modules.values())
    stateful = {m.policy.ledger for m in modules if isinstance(m, Router) and m._has_state}
    sums = summed_statistics(
        {n: each for n, each in view.ledgers.items() if each in stateful}, group
    )
    return {name: {key: t.cpu().clone() for key, t in own.items()} for name, own in sums.items()}


def _check_model(
    path: Any, keys: set[str], tensors: dict[str, Pieces], reader: storage.Reader
) -> None:
    saved = {k.removeprefix("model.") for k in reader.tensors if k.startswith("model.")}
    saved |= set(reader.state["objects"])
    if missing := sorted(keys - saved):
        raise ValueError(f"{path} is of another model: it lacks {_some(missing)}")
    if unknown := sorted(saved - keys):
        raise ValueError(f"{path} is of another model: this one lacks {_some(unknown)}")
    for key, pieces in tensors.items():
        if (size := reader.tensors[key].size) != pieces.shape:
            raise ValueError(
                f"{path} is of another model: its {key.removeprefix('model.')} has shape "
                f"{tuple(size)}, not {tuple(pieces.shape)}"
            )


def _read_buffers(stage: Stage, reader: storage.Reader) -> tuple[dict[str, Tensor], list[str]]:
    """The values to give to non-persistent buffers, and the names of those that may be wrong."""
    values = {}
    for name, buffer in stage.buffers.items():
        saved = reader.tensors.get(f"buffer.{name}")
        if saved is not None and saved.size == buffer.tensor.shape:
            values[name] = torch.empty(saved.size, dtype=saved.properties.dtype, device="cpu")
    if pieces := {f"buffer.{name}": pieces_of(value) for name, value in values.items()}:
        reader.verify(pieces)
        reader.fill(pieces)
    restored, doubtful = meta_buffers.plan(stage.buffers, values, reader.state.get("buffers", {}))
    # to_empty gives a buffer that nothing has written to yet.
    blank = [n for n in doubtful if stage.buffers[n].from_meta]
    if blank := [n for n in blank if not internals.version_of(stage.buffers[n].tensor)]:
        raise ValueError(
            f"the non-persistent buffer {_some(blank)} is uninitialised since to_empty, and the "
            "checkpoint has no value that fits it; fill it in place first, as with copy_"
        )
    return {name: values[name] for name in restored}, doubtful


def _warn_of_changes(path: Any, view: View, reader: storage.Reader, doubtful: list[str]) -> None:
    caller = 4  # Beyond load_checkpoint and its decorator.
    if changes := differences(reader.state.get("settings", {}), view.settings):
        warnings.warn(
            f"the model will not compute what the one in {path} did: it has {'; '.join(changes)}",
            stacklevel=caller,
        )
    if doubtful:
        warnings.warn(
            f"the non-persistent buffer {_some(doubtful)} is left as it is, though {path} holds "
            "another value or none",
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


def _has_first_batch(ledger: Ledger, group: dist.ProcessGroup | None) -> bool:
    """The saved counts are a sum over batches, so only one batch may take them back."""
    dispatcher = ledger.dispatcher if group is None else LocalDispatcher([group])
    return all(each.rank() == 0 for each in dispatcher.batch_groups())
