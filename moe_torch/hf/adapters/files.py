"""Expert adapters in PEFT's format: what ``target_parameters`` saves and loads."""

import json
import math
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from moe_torch import internals
from moe_torch.hf import private_api
from moe_torch.hf.adapters.peft_switches import owners_of
from moe_torch.hf.peft.low_rank import peft_swaps_factors
from moe_torch.hf.saving import check_stock_routing, read_tensors, write_tensors
from moe_torch.layers.experts.factors import SIDES
from moe_torch.layers.experts.lora import (
    LowRankAdapter,
    Size,
    find_adapters,
    train_only_adapters,
)
from moe_torch.layers.experts.mlp import MLPExperts, find_experts
from moe_torch.layers.experts.weights import matrix_shape

# For each side of one layer's experts: its size, A[E, r, in] and B[E, out, r].
_Loaded = dict[str, tuple[Size, Tensor, Tensor]]

_CONFIG, _WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
EXPERTS_FOLDER = "experts"  # Holds ours, beside an adapter of PEFT's that does not.
_PREFIX = "base_model.model."


def save_lora(
    model: nn.Module, path: str | os.PathLike[str], *, allow_stock_mismatch: bool = False
) -> None:
    """Write the experts' adapters to a folder that ``peft.PeftModel.from_pretrained`` loads.

    If ``model`` is a ``PeftModel``, its active LoRA adapter goes into the same files. Under
    ``torch.distributed`` every rank calls this, and rank 0 writes.

    Args:
        model: Has adapters from ``add_lora`` or ``load_lora``.
        path: The folder, which is made if need be.
        allow_stock_mismatch: Save although PEFT's model would route differently, as it would
            without a balancing bias that training has moved.
    """
    model = unwrapped(model)
    adapted = find_adapters(model)
    if not adapted:
        raise ValueError(f"model ({type(model).__name__}) has no expert adapters; see add_lora")
    if not allow_stock_mismatch:
        check_stock_routing(model, with_buffers=False)
    is_first = not (dist.is_available() and dist.is_initialized()) or dist.get_rank() == 0
    write_lora(model, path, {}, is_first)


def write_lora(
    model: nn.Module,
    path: str | os.PathLike[str],
    values: Mapping[Tensor, Tensor],
    writes: bool = True,
) -> None:
    """``values`` stand in for parameters. A rank that does not write still helps to gather them."""
    config, tensors = _peft_part(model)
    sizes: dict[str, Size] = {}
    for name, (experts, adapter) in find_adapters(model).items():
        name = _stock_name(name)
        present = [side for side in SIDES if side in adapter.sizes]
        for side, key in zip(present, _keys(name, len(present)), strict=True):
            sizes[f"{name}.{experts.storage.names[SIDES.index(side)]}"] = adapter.sizes[side]
            a, b = (_whole(values.get(factor, factor)) for factor in adapter.pair(side))
            b = b.flatten(1, -2)  # Under tensor_dim, gate and up have a dimension of their own.
            a, b = (b.mT, a.mT) if _is_swapped(experts) else (a, b)
            tensors[f"{key}.lora_A.weight"] = a.flatten(0, 1)
            tensors[f"{key}.lora_B.weight"] = b.permute(1, 2, 0).flatten(1)
    _describe(config, sizes)
    if not writes:
        return
    text = json.dumps(config, indent=2, default=sorted) + "\n"
    write_tensors(Path(path, _WEIGHTS), tensors)
    Path(path, _CONFIG).write_text(text, encoding="utf-8")


def read_lora(model: nn.Module, path: str | os.PathLike[str]) -> bool:
    """``load_lora``. Returns whether any experts had no adapter before."""
    inner = unwrapped(model)
    found = find_experts(inner)
    for name, experts in found.items():
        experts.storage.check_whole(experts, name, "call load_lora before parallelize or FSDP")
    config = _read_config(Path(path))
    tensors = read_tensors(Path(path, _WEIGHTS))
    loaded = {name: _take(name, experts, config, tensors) for name, experts in found.items()}
    if not any(loaded.values()):
        raise ValueError(
            f"path={os.fspath(path)!r} has no adapter for the experts of this model, such as "
            f"{next(iter(found))}; its target_parameters are {config.get('target_parameters')}"
        )
    for name, experts in found.items():
        sizes = {side: size for side, (size, _, _) in loaded[name].items()}
        if experts.adapter is not None and not _same(getattr(experts.adapter, "sizes", {}), sizes):
            raise ValueError(
                f"{name} has {experts.adapter}, but path={os.fspath(path)!r} has {sizes}; load "
                "into a model without expert adapters"
            )
    _load_peft_part(inner, config, tensors)
    fresh = [name for name, experts in found.items() if loaded[name] and experts.adapter is None]
    for name in fresh:
        sizes = {side: size for side, (size, _, _) in loaded[name].items()}
        found[name].adapter = LowRankAdapter(found[name], sizes)
    with torch.no_grad():
        for name, (_, adapter) in find_adapters(inner).items():
            for side, (_, *factors) in loaded[name].items():
                for parameter, values in zip(adapter.pair(side), factors, strict=True):
                    parameter.copy_(values)
    if fresh:
        train_only_adapters(inner)
    return bool(fresh)


def is_peft_model(model: nn.Module) -> bool:
    return any(kind.__name__ == "PeftModel" for kind in type(model).__mro__)


def has_peft_adapter(model: nn.Module) -> bool:
    """Also true after transformers' ``add_adapter``, which makes no ``PeftModel``."""
    return is_peft_model(model) or private_api.saves_only_adapters(model)


def fits_one_adapter(model: Any) -> bool:
    """Whether PEFT can load the model's own adapter, if it has one, and ours as one."""
    if not is_peft_model(model):
        return not has_peft_adapter(model)
    configs = [model.peft_config[name].to_dict() for name in model.active_adapters]
    if len(configs) != 1 or configs[0]["peft_type"] != "LORA":
        return False
    if owners_of(model) not in ([], model.active_adapters):
        return False
    return not any(configs[0].get(key) for key in ("use_dora", "lora_bias", "target_parameters"))


def unwrapped(model: nn.Module) -> nn.Module:
    while isinstance(model, nn.Module):
        if isinstance(model, nn.parallel.DistributedDataParallel):
            model = model.module
        elif (inner := internals.uncompiled(model)) is not model:
            model = inner
        else:
            break
    return model


def _stock_name(name: str) -> str:
    if not name:
        raise ValueError("PEFT's format cannot hold bare experts; pass the layer around them")
    return internals.plain_name(name).replace(".base_layer", "").removeprefix(_PREFIX)


def _keys(name: str, count: int) -> list[str]:
    """PEFT wraps the module once for each targeted parameter, the first innermost."""
    return [_PREFIX + name + ".base_layer" * depth for depth in reversed(range(count))]


def _whole(tensor: Any) -> Tensor:
    whole: Tensor = tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor
    return whole.detach().cpu()


def _same(first: Mapping[str, Size], second: Mapping[str, Size]) -> bool:
    return first.keys() == second.keys() and all(
        rank == second[side].rank and math.isclose(alpha, second[side].alpha)
        for side, (rank, alpha) in first.items()
    )


def _peft_part(model: Any) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """The configuration and tensors of PEFT's own adapter, or those of none."""
    if not is_peft_model(model):
        config: dict[str, Any] = {"peft_type": "LORA", "target_modules": []}
        config["base_model_name_or_path"] = getattr(model, "name_or_path", None) or None
        config["task_type"] = "CAUSAL_LM" if type(model).__name__.endswith("CausalLM") else None
        return config, {}
    from peft import get_peft_model_state_dict

    name, config = _active_lora(model)
    # PEFT refuses dropout on parameters, and it has no effect on a trained adapter's output.
    config["lora_dropout"] = 0.0
    state = get_peft_model_state_dict(model, adapter_name=name)
    return config, {key: _whole(tensor) for key, tensor in state.items()}


def _active_lora(model: Any) -> tuple[str, dict[str, Any]]:
    if not fits_one_adapter(model):
        raise ValueError(
            "expert adapters share a folder only with the LoRA adapter of PEFT that they belong "
            "to, active alone and without use_dora, lora_bias or target_parameters; let PEFT save "
            "and load its own, and pass model.get_base_model() and another path for the experts'"
        )
    name = model.active_adapters[0]
    return name, model.peft_config[name].to_dict()


def _describe(config: dict[str, Any], sizes: Mapping[str, Size]) -> None:
    """Add the experts' parameters, and any size that is not the default, to ``config``."""
    first = next(iter(sizes.values()))
    default = Size(config.setdefault("r", first.rank), config.setdefault("lora_alpha", first.alpha))
    config["target_parameters"], config["inference_mode"] = list(sizes), True
    for field, own in (("rank_pattern", "rank"), ("alpha_pattern", "alpha")):
        theirs, ours = config.get(field) or {}, {}
        for name, size in sizes.items():
            if config.get("use_rslora"):
                size = Size(size.rank, size.alpha / math.sqrt(size.rank))
            if getattr(size, own) != _lookup(theirs, name, getattr(default, own)):
                ours[re.escape(name)] = getattr(size, own)
        config[field] = {**ours, **theirs}  # The first match counts.


def _lookup(patterns: Mapping[str, Any] | None, name: str, default: Any) -> Any:
    patterns = patterns or {}
    return next((v for k, v in patterns.items() if re.match(rf"(.*\.)?({k})$", name)), default)


def _size(config: Mapping[str, Any], name: str) -> Size:
    rank = _lookup(config.get("rank_pattern"), name, config["r"])
    alpha = _lookup(config.get("alpha_pattern"), name, config["lora_alpha"])
    return Size(rank, alpha * math.sqrt(rank) if config.get("use_rslora") else alpha)


def _read_config(folder: Path) -> dict[str, Any]:
    try:
        config = json.loads((folder / _CONFIG).read_text(encoding="utf-8"))
    except (OSError, ValueError) as error:
        raise ValueError(f"path={str(folder)!r} has no readable {_CONFIG}: {error}") from error
    lora = isinstance(config, dict) and config.get("peft_type") == "LORA"
    if not lora or not {"r", "lora_alpha"} <= config.keys():
        raise ValueError(f"{folder / _CONFIG} does not describe a LoRA adapter of PEFT")
    start = config.get("init_lora_weights", True)
    if isinstance(start, str) and start.lower().startswith(("pissa", "olora", "corda", "loftq")):
        raise ValueError(
            f"{folder / _CONFIG} has init_lora_weights={start!r}, which changes the base weights; "
            "have PEFT convert it to plain LoRA first"
        )
    return dict(config)


def _take(
    name: str, experts: MLPExperts, config: Mapping[str, Any], tensors: dict[str, Tensor]
) -> _Loaded:
    """Remove one layer's factors from ``tensors``, and return them in our layout."""
    name, targets = _stock_name(name), config.get("target_parameters") or []
    targeted = {
        side: parameter
        for side, parameter in zip(SIDES, experts.storage.names, strict=True)
        if any(f".{name}.{parameter}".endswith(f".{target}") for target in targets)
    }
    loaded: _Loaded = {}
    for (side, parameter), key in zip(targeted.items(), _keys(name, len(targeted)), strict=True):
        _check_layout(config, experts)
        size, count = _size(config, f"{name}.{parameter}"), experts.num_experts
        outputs, inputs = matrix_shape(experts, side)[:: -1 if _is_swapped(experts) else 1]
        shapes = {"A": (count * size.rank, inputs), "B": (outputs, size.rank * count)}
        for factor, shape in shapes.items():
            tensor = tensors.get(f"{key}.lora_{factor}.weight")
            if tensor is None or tensor.shape != shape:
                raise ValueError(
                    f"the adapter's {key}.lora_{factor}.weight is "
                    f"{'missing' if tensor is None else tuple(tensor.shape)}, but {count} experts "
                    f"of rank {size.rank} need {shape}; load it into the model it was trained on"
                )
        a, b = (tensors.pop(f"{key}.lora_{factor}.weight") for factor in shapes)
        b = b.unflatten(1, (size.rank, count)).permute(2, 0, 1)
        a = a.unflatten(0, (count, size.rank))
        loaded[side] = (size, b.mT, a.mT) if _is_swapped(experts) else (size, a, b)
    return loaded


def _is_swapped(experts: MLPExperts) -> bool:
    """Only experts that came from transformers; files of others have always had A on the input."""
    return hasattr(experts, "is_transposed") and peft_swaps_factors(experts)


def _check_layout(config: Mapping[str, Any], experts: MLPExperts) -> None:
    """Older versions exchange A and B for some experts, which a square weight would not show."""
    written = str(config.get("peft_version") or "")
    version = tuple(map(int, re.findall(r"\d+", written)[:3]))
    if version == (0, 19, 0) or (() < version < (0, 19) and not experts.transposed):
        raise ValueError(
            f"the adapter was written by PEFT {written}, which lays out these experts' factors "
            "differently from 0.19.1 and later; merge it with that version"
        )


def _load_peft_part(model: Any, config: Mapping[str, Any], tensors: dict[str, Tensor]) -> None:
    """Hand what does not belong to our experts to PEFT, if all of it fits."""
    if not tensors:
        return
    if not is_peft_model(model):
        raise ValueError(
            f"the adapter also holds {next(iter(tensors))}, which is not of this model's experts; "
            "for adapters on other modules, pass a PeftModel that has them, as from get_peft_model"
        )
    from peft import get_peft_model_state_dict, set_peft_model_state_dict

    name, own = _active_lora(model)
    present = get_peft_model_state_dict(model, adapter_name=name)
    for key in sorted(tensors.keys() | present.keys()):
        module = key.removeprefix(_PREFIX).partition(".lora_")[0]
        fits = key in tensors and key in present and tensors[key].shape == present[key].shape
        if not fits or (".lora_" in key and _size(config, module) != _size(own, module)):
            raise ValueError(
                f"the adapter and model's PEFT adapter differ at {key}; give get_peft_model the "
                "target_modules, r and lora_alpha of adapter_config.json"
            )
    set_peft_model_state_dict(model, tensors, adapter_name=name)
