"""``save_lora``, and PEFT's own saving with what has changed beside its adapters."""

import operator
import os
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from moe_torch import internals
from moe_torch.hf.adapters import changes, chosen, layout
from moe_torch.hf.folders import files, publishing
from moe_torch.hf.wrappers import (
    PREFIX,
    base_of,
    has_peft_adapter,
    is_transformers_model,
    stock_name,
    unwrapped,
)
from moe_torch.layers.common.init import is_dtensor
from moe_torch.layers.common.peft_wrappers import base_modules
from moe_torch.layers.experts.adapter import has_adapters
from moe_torch.layers.experts.lora import Size, find_adapters

_PICKLED, _CARD = "adapter_model.bin", "README.md"
# Loading would still read these files of an earlier adapter, which the new one need not have.
_STALE = (
    _PICKLED,
    *(f"{files.EXPERTS_FOLDER}/{n}" for n in (files.ADAPTER_CONFIG, files.ADAPTER_WEIGHTS)),
)


def save_lora(
    model: nn.Module, path: str | os.PathLike[str], *, allow_stock_mismatch: bool = False
) -> None:
    """Write a model's adapters to a folder that ``peft.PeftModel.from_pretrained`` loads.

    The folder also holds every other tensor that trains or has changed since the model was loaded,
    such as a router. Under ``torch.distributed`` every rank calls this, and the first one writes.
    A failure leaves an earlier adapter in ``path`` as it was. For chosen experts it holds only
    those, in a format that ``load_lora``, ``from_pretrained`` and ``merge_adapter`` read.

    A checksum of each tensor tells what has changed. It is taken as the model is loaded or
    converted, or for one that came from no folder, as it is first adapted. Casting, sharding, and
    packing or expanding once change nothing. Packed experts that differ from the base's are
    refused, and so is a folder that holds a model, as transformers would load both.

    The adapter records a format that it trained for, which our loaders restore. Stock PEFT gives
    ``W + BA`` without the rounding.

    Args:
        model: Has adapters from ``add_lora``, ``train_experts`` or ``load_lora``, or PEFT's.
        path: The folder, which is made if need be.
        allow_stock_mismatch: Save although PEFT's model would route differently, as it would with
            another ``top_k``. ``load_lora`` and ``from_pretrained`` restore the routing.

    Raises:
        ValueError: Loading would not give this model. Nothing has been written.
    """
    from moe_torch.distributed.mesh.sync import whole_group

    group = whole_group(model := unwrapped(model))
    write_lora(model, Path(path), allow_stock_mismatch, group, group is None or group.rank() == 0)


def write_lora(
    model: Any, path: Path, allow_stock_mismatch: bool, group: Any, writes: bool, **options: Any
) -> None:
    """``save_lora``. All ranks of the ``group`` gather, and learn of an error on any.

    The ``options`` are for PEFT's saving.
    """
    from moe_torch.distributed.mesh.agreement import check_same, gather, together
    from moe_torch.distributed.mesh.sharding import folded_parameters
    from moe_torch.distributed.mesh.sync import state_of

    is_peft, base = isinstance(model, nn.Module) and has_peft_adapter(model), base_of(model)
    if not (is_peft or find_adapters(model)):
        raise ValueError(f"model ({type(model).__name__}) has no expert adapters; see add_lora")
    state, folded = dict(state_of(model)), folded_parameters(model)
    with together(group):
        names = list(changes.changed_tensors(base))
        metadata = changes.metadata(base, allow_stock_mismatch)
    check_same({"path": os.fspath(path)}, group)
    # A change can lie in another rank's part of a tensor.
    names = sorted({name for each in gather(names, group) for name in each})
    changed = {name: whole(operator.attrgetter(name)(base), folded) for name in names}
    if is_peft:
        skipped = _unsaved(base)
        state = {key: t if t in skipped else whole(t, folded) for key, t in state.items()}
        with together(group):
            _write_peft(model, path, changed, metadata, writes, options | {"state_dict": state})
        return
    if chosen.has_chosen(model):
        config, tensors = chosen.stored(model, lambda tensor: whole(tensor, folded))
        tensors |= {PREFIX + stock_name(name): tensor for name, tensor in changed.items()}
    else:
        config, tensors = _as_pefts(model, changed, folded)
    config["base_model_name_or_path"] = vars(model).get("name_or_path") or None
    config["task_type"] = "CAUSAL_LM" if type(model).__name__.endswith("CausalLM") else None
    with together(group):
        if writes:
            _check_folder(path)
            with publishing.staging(path) as folder:
                files.write_tensors(folder / files.ADAPTER_WEIGHTS, tensors, metadata)
                files.write_json(folder / files.ADAPTER_CONFIG, config)
                publishing.publish(folder, _STALE)


def save_peft(
    model: Any, path: str | os.PathLike[str], allow_stock_mismatch: bool, options: dict[str, Any]
) -> None:
    """A model's own ``save_pretrained``, if it has PEFT's adapters.

    It is a collective only if those are sharded, as PEFT's own saving is.
    """
    base, writes = base_of(model), options.pop("is_main_process", True)
    skipped = _unsaved(base)
    names = {t: key for key, t in model.state_dict(keep_vars=True).items()}
    state = options.get("state_dict") or {key: t for t, key in names.items()}
    if any(is_dtensor(state.get(key)) for t, key in names.items() if t not in skipped):
        from moe_torch.distributed.mesh.sync import whole_group

        group = whole_group(model)
        writes = writes and (group is None or group.rank() == 0)
        write_lora(model, Path(path), allow_stock_mismatch, group, writes, **options)
        return
    changed = {
        name: state.get(names.get(t), t) for name, t in changes.changed_tensors(base).items()
    }
    for name in (name for name, tensor in changed.items() if is_dtensor(tensor)):
        raise ValueError(
            f"{stock_name(name)} has changed beside the adapters, and is sharded; call "
            "moe_torch.hf.save_lora(model, path) on every rank"
        )
    metadata = changes.metadata(base, allow_stock_mismatch)
    _write_peft(model, Path(path), changed, metadata, writes, options)


def whole(tensor: Any, folded: Mapping[Tensor, int]) -> Tensor:
    """All of a tensor that may be sharded, in its usual shape. It is a collective if so."""
    values: Tensor = tensor.detach().full_tensor() if is_dtensor(tensor) else tensor.detach()
    return values.flatten(folded[tensor], folded[tensor] + 1) if tensor in folded else values


def _unsaved(base: Any) -> set[Tensor]:
    """The base's parameters that PEFT never saves: those that are frozen, and of no embedding."""
    ends = (
        (base.get_input_embeddings(), base.get_output_embeddings())
        if is_transformers_model(base)
        else ()
    )
    saved = {parameter for end in ends if end is not None for parameter in end.parameters()}
    own = {p for _, module, _ in base_modules(base) for p in module.parameters(recurse=False)}
    return {parameter for parameter in own - saved if not parameter.requires_grad}


def _as_pefts(
    model: Any, changed: Mapping[str, Tensor], folded: Mapping[Tensor, int]
) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """The config and the tensors that PEFT would have for the adapters of ``add_lora``."""
    tensors: dict[str, Tensor] = {}
    sizes: dict[str, Size] = {}
    depths = {}
    adapter: Any
    for name, (experts, adapter) in find_adapters(model).items():
        pairs = {side: [whole(t, folded) for t in adapter.pair(side)] for side in adapter.sizes}
        factors = {side: (adapter.sizes[side], a, b) for side, (a, b) in pairs.items()}
        tensors |= layout.stored(name, experts, factors)
        sizes |= layout.sizes_by_parameter(name, experts, factors)
        depths[stock_name(name)] = len(factors)
    for name, tensor in changed.items():
        module, _, leaf = stock_name(name).rpartition(".")
        parts = [module, *["base_layer"] * depths.get(module, 0), leaf]
        tensors[PREFIX + ".".join(filter(None, parts))] = tensor
    config: dict[str, Any] = {"peft_type": "LORA", "target_modules": []}
    layout.describe(config, sizes)
    return config, tensors


def _write_peft(
    model: Any,
    path: Path,
    changed: Mapping[str, Tensor],
    metadata: Mapping[str, str],
    writes: bool,
    options: dict[str, Any],
) -> None:
    base, save = base_of(model), type(model).save_pretrained
    if has_adapters(model):
        raise ValueError(
            "the experts have adapters that are not PEFT's, which it would leave out; call "
            "moe_torch.merge_lora(model) first"
        )
    if changed and options.get("safe_serialization") is False:
        raise ValueError(f"{next(iter(changed))} has changed too; leave safe_serialization on")
    if options.get("push_to_hub"):
        raise ValueError("push_to_hub does not work here; save, and upload the folder")
    if not writes:  # PEFT may still gather its own tensors.
        save(model, path, is_main_process=False, **options)
        return
    prefix = next((f"{n}." for n, m in model.named_modules() if m is base and n), PREFIX)
    extra = {internals.plain_name(prefix + name): tensor for name, tensor in changed.items()}
    _check_folder(path)
    with publishing.staging(path) as folder:
        if (path / _CARD).is_file():  # PEFT adds to it.
            shutil.copyfile(path / _CARD, folder / _CARD)
        save(model, folder, **options)
        for file in list(folder.rglob(files.ADAPTER_WEIGHTS)) if extra or metadata else ():
            tensors, _ = files.read_tensors(file)
            files.write_tensors(draft := file.with_suffix(".draft"), extra | tensors, metadata)
            del tensors
            draft.replace(file)
        # With only adapters of other names, the folder's own stays.
        has_own = (folder / files.ADAPTER_CONFIG).exists()
        stale = [
            (file.parent / name).relative_to(folder).as_posix()
            for file in folder.rglob(files.ADAPTER_CONFIG)
            for name in (files.ADAPTER_WEIGHTS, _PICKLED)
        ]
        publishing.publish(folder, [*stale, *(_STALE if has_own else ())])


def _check_folder(path: Path) -> None:
    publishing.repair(path)
    if files.holds_model(path):
        raise ValueError(
            f"{path} holds a model, which would then always load with this adapter; save to "
            "another folder"
        )
