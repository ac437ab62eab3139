"""Optimizers' state in a checkpoint, by the names of their parameters."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from moe_torch.distributed.checkpoint import storage
from moe_torch.distributed.checkpoint.model_state import View
from moe_torch.distributed.checkpoint.storage import Pieces, pieces_of

# The keys of an optimizer's group that say what is in it, and not how it is trained.
_MEMBERSHIP = ("params", "param_names", "name")

Optimizers = Optimizer | Sequence[Optimizer] | None


def as_list(optimizer: Optimizers) -> list[Optimizer]:
    given = optimizer if isinstance(optimizer, Sequence) else [optimizer]
    found: list[Any] = [] if optimizer is None else list(given)
    for each in found:
        if not isinstance(each, Optimizer):
            raise TypeError(
                f"optimizer must be an Optimizer or a list of them, got {type(each).__name__}"
            )
    return found


def outline(
    optimizers: list[Optimizer], view: View, tensors: dict[str, Pieces]
) -> list[dict[str, Any]]:
    """Their small state. The large goes into ``tensors``."""
    found = [_describe(optimizer, view, tensors) for optimizer in optimizers]
    names = Counter(name for each in found for name in each["parameters"])
    if twice := [name for name, count in names.items() if count > 1]:
        raise ValueError(f"several optimizers hold {twice[0]}; give each parameter to one")
    return found


def as_stored(found: list[dict[str, Any]]) -> dict[str, Any]:
    """The entries of a checkpoint's state, for all ranks' results of ``outline``."""
    if len(found) > 1:
        return {"optimizer": None, "optimizers": found}
    return {"optimizer": found[0] if found else None}


def prepare(
    optimizers: list[Optimizer], view: View, tensors: dict[str, Pieces], reader: storage.Reader
) -> list[dict[str, Any]]:
    """Their state dicts, whose large tensors are yet to be read through ``tensors``.

    Parameters are matched by name, as another pipeline layout divides them in another way.
    """
    lone = reader.state["optimizer"]
    saved = reader.state.get("optimizers", [] if lone is None else [lone])
    if not optimizers:
        return []
    if not saved:
        raise ValueError("the checkpoint has no optimizer; load it without one")
    entries = {
        name: entry | {"class": each["class"], "settings": each["groups"][entry["group"]]}
        for each in saved
        for name, entry in each["parameters"].items()
        if name in view.keys
    }
    ours = {
        name: type(each).__name__ for each in optimizers for g in view.groups(each) for name, _ in g
    }
    for name, kind in ours.items():
        if name in entries and entries[name]["class"] != kind:
            raise ValueError(
                f"optimizer is {kind}, but the checkpoint's is {entries[name]['class']} for {name}"
            )
    if odd := sorted(ours.keys() ^ entries.keys()):
        raise ValueError(
            f"only one of optimizer and the checkpoint's optimizer trains {odd[0]}"
            + "; pass a list of all" * (len(saved) > len(optimizers))
        )
    return [_prepare(optimizer, entries, view, tensors, reader) for optimizer in optimizers]


def restore(
    optimizer: Optimizer, state: dict[str, Any], view: View, reader: storage.Reader
) -> None:
    optimizer.load_state_dict(state)
    _undo_casts(optimizer, state["state"], view, reader)


def _describe(optimizer: Optimizer, view: View, tensors: dict[str, Pieces]) -> dict[str, Any]:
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
    optimizer: Optimizer,
    entries: dict[str, Any],
    view: View,
    tensors: dict[str, Pieces],
    reader: storage.Reader,
) -> dict[str, Any]:
    groups = view.groups(optimizer)
    result: dict[str, Any] = {"state": {}, "param_groups": []}
    for group, members in zip(optimizer.param_groups, groups, strict=True):
        origins = [entries[name]["settings"] for name, _ in members]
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
    optimizer: Optimizer, saved: dict[str, Any], view: View, reader: storage.Reader
) -> None:
    """torch casts state to its parameter's dtype, which rounds fp32 state beside bf16 weights."""
    for parameter, state in optimizer.state.items():
        name = view.names[parameter]
        if reader.tensors[f"model.{name}"].properties.dtype == parameter.dtype:
            for key, value in saved[name].items():
                if isinstance(value, Tensor) and value.dtype != state[key].dtype:
                    state[key] = value.to(state[key].device)
