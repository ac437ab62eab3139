"""``load_lora``: reading an adapter's folder into a model."""

import os
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from moe_torch.hf.adapters import changes, chosen, layout
from moe_torch.hf.adapters.guard import check_no_peft, watch
from moe_torch.hf.blocks import settings
from moe_torch.hf.folders import files, publishing
from moe_torch.hf.peft.accelerate import accelerate_experts, accelerate_where_needed, peft_layers
from moe_torch.hf.wrappers import (
    PREFIX,
    base_of,
    has_peft_adapter,
    is_peft_model,
    stock_name,
    unwrapped,
)
from moe_torch.layers.experts.adapter import train_only_adapters
from moe_torch.layers.experts.lora import LowRankAdapter, Size
from moe_torch.layers.experts.mlp import MLPExperts, check_can_choose, find_experts

Model = TypeVar("Model", bound=nn.Module)


class _Folder(NamedTuple):
    """An adapter's files, sorted by what each part is for."""

    path: Path
    config: dict[str, Any]
    experts: dict[str, layout.Adapter]  # By the experts' name, for those that have one.
    changed: dict[str, Tensor]
    routers: list[dict[str, Any]]
    roundings: list[str | None]
    rest: dict[str, Tensor]  # These are PEFT's adapters on other modules.


def load_lora(model: Model, path: str | os.PathLike[str]) -> Model:
    """Read a folder that ``save_lora`` or PEFT wrote, in place, with all that changed beside it.

    Experts without adapters get them: PEFT's on a ``PeftModel``, and else those of ``add_lora``,
    which freezes the rest. Adapters that exist are overwritten, so an optimizer stays valid.
    An adapter that was trained for a format sets the experts' precision to it.

    It takes any subset of layers and projections, rank and alpha patterns, and rsLoRA, in the
    layout of PEFT 0.19.1 and later. On a ``PeftModel``, an ``experts/`` subfolder joins the active
    LoRA adapter. Beside DoRA or another kind, it becomes a second active adapter called
    ``experts``.

    Args:
        model: Converted, and not yet wrapped for training on several ranks. If the folder also
            adapts other modules, a ``PeftModel`` with adapters on those.
        path: The folder.

    Raises:
        ValueError: The folder does not fit the model. Nothing has changed.
    """
    inner = unwrapped(model)
    found, path = find_experts(base_of(inner)), Path(path)
    publishing.repair(path)
    if (config := layout.read_config(path))["peft_type"] == chosen.KIND:
        _load_chosen(inner, found, path, config)
        return model
    nested = (
        [path / files.EXPERTS_FOLDER]
        if (path / files.EXPERTS_FOLDER / files.ADAPTER_CONFIG).exists()
        else []
    )
    folders = [_read(base_of(inner), found, each) for each in (path, *nested)]
    # Prompts are no layers, so PEFT has nowhere to add the experts' adapters beside them.
    is_peft = has_peft_adapter(inner) and bool(peft_layers(inner))
    if not (has_peft_adapter(inner) or any(folder.experts for folder in folders)):
        raise ValueError(
            f"path={os.fspath(path)!r} has no adapter for the experts of this model, such as "
            f"{next(iter(found))}; its target_parameters are "
            f"{folders[0].config.get('target_parameters')}"
        )
    if not has_peft_adapter(inner) and (layers := peft_layers(inner)):
        raise ValueError(f"{next(iter(layers))} is a layer of PEFT's; pass its PeftModel")
    for folder in folders:
        _check_rest(inner, folder)
        (_check_pefts if is_peft else _check_ours)(inner, found, folder)
    watch(inner)
    for folder in folders:
        (_load_pefts if is_peft else _load_ours)(inner, found, folder)
        if folder.rest:
            _set_state(inner, folder.rest, _active(inner))
        changes.apply(base_of(inner), folder.changed, folder.routers)
        settings.restore_roundings(base_of(inner), folder.roundings)
    accelerate_where_needed(inner)
    return model


def _read(base: nn.Module, found: Mapping[str, MLPExperts], path: Path) -> _Folder:
    config = layout.read_config(path)
    tensors, metadata = files.read_tensors(path / files.ADAPTER_WEIGHTS)
    if config.get("target_parameters"):
        layout.check_lora(config, path)
    experts = {name: layout.take(name, each, config, tensors) for name, each in found.items()}
    record = changes.read_metadata(metadata)
    routers = record["routers"]
    settings.check_roundings(base, record["roundings"])
    changed = changes.take_tensors(base, tensors, routers, _kept_by_peft(base))
    experts = {name: adapter for name, adapter in experts.items() if adapter}
    return _Folder(path, config, experts, changed, routers, record["roundings"], tensors)


@torch.no_grad()
def _load_chosen(
    model: nn.Module, found: Mapping[str, MLPExperts], path: Path, config: Mapping[str, Any]
) -> None:
    check_no_peft(model)
    tensors, metadata = files.read_tensors(path / files.ADAPTER_WEIGHTS)
    loaded, record = chosen.take(found, config, tensors), changes.read_metadata(metadata)
    settings.check_roundings(model, record["roundings"])
    changed = changes.take_tensors(model, tensors, record["routers"], ())
    for key in tensors:
        raise ValueError(f"the adapter also holds {key}; load it into the model it was trained on")
    for name, experts in found.items():
        check_can_choose(name, experts)
        if experts.adapter is not None and not (
            name in loaded and loaded[name].fits(experts.adapter)
        ):
            raise ValueError(
                f"{name} has {experts.adapter}, but path={str(path)!r} has another adapter or "
                "other experts; load into a model without expert adapters"
            )
    fresh = {
        name: each.build(found[name])
        for name, each in loaded.items()
        if found[name].adapter is None
    }
    watch(model)
    for name, each in loaded.items():
        adapter: Any = fresh.get(name, found[name].adapter)
        for leaf, values in each.tensors.items():
            adapter.get_parameter(leaf).copy_(values)
        found[name].adapter = adapter
    if fresh:
        train_only_adapters(model)
    changes.apply(model, changed, record["routers"])
    settings.restore_roundings(model, record["roundings"])


def _kept_by_peft(base: nn.Module) -> tuple[str, ...]:
    """The modules of which PEFT trains a copy, which its file holds under the module's own name."""
    return tuple(
        f"{stock_name(name)}."
        for name, layer in peft_layers(base).items()
        if hasattr(layer, "original_module")
    )


def _check_ours(model: nn.Module, found: Mapping[str, MLPExperts], folder: _Folder) -> None:
    for name, experts in found.items() if folder.experts else ():
        sizes = {side: size for side, (size, _, _) in folder.experts.get(name, {}).items()}
        if experts.adapter is not None or experts.storage.sharding is None:
            experts.storage.check_whole(experts, name, "call load_lora before parallelize or FSDP")
        if (own := experts.adapter) is not None and not (
            own.indices is None and layout.is_same(getattr(own, "sizes", {}), sizes)
        ):
            raise ValueError(
                f"{name} has {experts.adapter}, but path={str(folder.path)!r} has {sizes}; load "
                "into a model without expert adapters"
            )


@torch.no_grad()
def _load_ours(model: nn.Module, found: Mapping[str, MLPExperts], folder: _Folder) -> None:
    fresh = {}
    for name, loaded in folder.experts.items():
        experts, sizes = found[name], {side: size for side, (size, _, _) in loaded.items()}
        adapter: Any = experts.adapter
        if adapter is None:
            adapter = fresh[experts] = LowRankAdapter(experts, sizes)
        for side, (_, *factors) in loaded.items():
            for parameter, values in zip(adapter.pair(side), factors, strict=True):
                parameter.copy_(values)
        if experts in fresh and experts.storage.sharding is not None:
            experts.storage.sharding.distribute(adapter)
    for experts, adapter in fresh.items():
        experts.adapter = adapter
    if fresh:
        train_only_adapters(base_of(model))


def _check_pefts(model: Any, found: Mapping[str, MLPExperts], folder: _Folder) -> None:
    own = model.peft_config.get(_owner(model))
    if not (folder.experts and own is not None and own.to_dict().get("target_parameters")):
        return
    present, theirs = _state(model, _owner(model)), own.to_dict()
    for name, adapter in folder.experts.items():
        sizes = layout.sizes_by_parameter(name, found[name], adapter)
        has_keys = layout.stored(name, found[name], adapter).keys() <= present.keys()
        if not (has_keys and layout.is_same(sizes, {n: layout.size_of(theirs, n) for n in sizes})):
            raise ValueError(
                f"the adapter and model's PEFT adapter differ at {stock_name(name)}; give "
                f"get_peft_model the target_parameters, r and lora_alpha of {files.ADAPTER_CONFIG}"
            )


def _load_pefts(model: Any, found: Mapping[str, MLPExperts], folder: _Folder) -> None:
    if not folder.experts:
        return
    name = _owner(model)
    tensors: dict[str, Tensor] = {}
    sizes: dict[str, Size] = {}
    for path, adapter in folder.experts.items():
        tensors |= layout.stored(path, found[path], adapter)
        sizes |= layout.sizes_by_parameter(path, found[path], adapter)
    if (own := model.peft_config.get(name)) is None or not own.target_parameters:
        _add_pefts(model, name, sizes)
    _set_state(model, tensors, name)
    accelerate_experts(model)


def _add_pefts(model: Any, name: str, sizes: Mapping[str, Size]) -> None:
    """Give the experts PEFT's adapters: as part of the one called ``name``, or as a new one."""
    import peft

    from moe_torch.hf.peft import peft_internals

    first, own = model.peft_config[_active(model)], model.peft_config.get(name)
    described: dict[str, Any] = {"target_modules": []}
    layout.describe(described, sizes)
    config = peft.LoraConfig(**described | {"inference_mode": first.inference_mode})
    if own is not None:
        peft_internals.inject(model, config, name)
        layout.describe(joined := own.to_dict(), sizes)
        for key in ("target_parameters", "rank_pattern", "alpha_pattern"):
            setattr(own, key, joined[key])
        own.lora_dropout = 0.0  # PEFT would refuse to load it otherwise. Its layers keep theirs.
        return
    active = [*_all_active(model), name]
    config.base_model_name_or_path, config.task_type = (
        first.base_model_name_or_path,
        first.task_type,
    )
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Already found a `peft_config`")
        peft.inject_adapter_in_model(config, base_of(model), name)
    if is_peft_model(model):
        model.base_model.set_adapter(active, inference_mode=first.inference_mode)
    else:
        model.set_adapter(active)


def _owner(model: Any) -> str:
    """The name of the PEFT adapter that has the experts', or that is to get them."""
    own = model.peft_config[name := _active(model)].to_dict()
    if own.get("target_parameters"):
        return name
    is_plain = own["peft_type"] == "LORA" and not (own.get("use_dora") or own.get("lora_bias"))
    return name if is_plain and is_peft_model(model) else files.EXPERTS_FOLDER


def _check_rest(model: Any, folder: _Folder) -> None:
    """What is not for the experts must be just what the model's active PEFT adapter has."""
    if not folder.rest:
        return
    if not has_peft_adapter(model):
        raise ValueError(
            f"the adapter also holds {next(iter(folder.rest))}, which is not of this model's "
            "experts; pass a PeftModel that has adapters on those modules, or load the folder "
            "with moe_torch.hf.from_pretrained"
        )
    own, present = model.peft_config[_active(model)].to_dict(), _state(model, _active(model))
    experts = tuple(f"{PREFIX}{stock_name(name)}." for name in find_experts(base_of(model)))
    wanted = {key for key in present if ".lora_" in key and not key.startswith(experts)}
    for key in sorted(folder.rest.keys() | wanted):
        module = key.removeprefix(PREFIX).partition(".lora_")[0]
        fits = (
            key in folder.rest and key in present and folder.rest[key].shape == present[key].shape
        )
        if not fits or (
            ".lora_" in key and layout.size_of(folder.config, module) != layout.size_of(own, module)
        ):
            raise ValueError(
                f"the adapter and model's PEFT adapter differ at {key}; give get_peft_model the "
                f"target_modules, r and lora_alpha of {files.ADAPTER_CONFIG}"
            )


def _all_active(model: Any) -> list[str]:
    return list(model.active_adapters if is_peft_model(model) else model.active_adapters())


def _active(model: Any) -> str:
    return _all_active(model)[0]


def _state(model: Any, name: str) -> dict[str, Tensor]:
    """An adapter's tensors, by the keys of its file."""
    from peft import get_peft_model_state_dict

    state = get_peft_model_state_dict(model, adapter_name=name, save_embedding_layers=False)
    prefix = "" if is_peft_model(model) else PREFIX
    return {prefix + key: tensor for key, tensor in state.items()}


def _set_state(model: Any, tensors: Mapping[str, Tensor], name: str) -> None:
    from peft import set_peft_model_state_dict

    prefix, state = "" if is_peft_model(model) else PREFIX, _state(model, name) | dict(tensors)
    set_peft_model_state_dict(model, {k.removeprefix(prefix): v for k, v in state.items()}, name)
