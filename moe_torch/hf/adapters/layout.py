"""Expert adapters as PEFT's ``target_parameters`` describes and stores them."""

import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from moe_torch.hf.adapters import chosen
from moe_torch.hf.folders import files
from moe_torch.hf.peft.low_rank import has_swapped_factors
from moe_torch.hf.wrappers import PREFIX, stock_name
from moe_torch.layers.experts.factors import SIDES
from moe_torch.layers.experts.lora import Size
from moe_torch.layers.experts.mlp import MLPExperts
from moe_torch.layers.experts.weights import matrix_shape

# For each side of one layer's experts: its size, A[E, r, in] and B[E, out, r].
Adapter = dict[str, tuple[Size, Tensor, Tensor]]

# These ways to initialise an adapter leave the base weights as they are.
_PLAIN_STARTS = ("gaussian", "orthogonal", "eva", "nora", "mica")


def stored(name: str, experts: MLPExperts, adapter: Adapter) -> dict[str, Tensor]:
    """One layer's factors, by the keys and in the layout of PEFT's file."""
    tensors, present = {}, [side for side in SIDES if side in adapter]
    for side, key in zip(present, _keys(name, len(present)), strict=True):
        _, a, b = adapter[side]
        a, b = (b.mT, a.mT) if _is_swapped(experts) else (a, b)
        tensors[f"{key}.lora_A.weight"] = a.flatten(0, 1)
        tensors[f"{key}.lora_B.weight"] = b.permute(1, 2, 0).flatten(1)
    return tensors


def sizes_by_parameter(name: str, experts: MLPExperts, adapter: Adapter) -> dict[str, Size]:
    pairs = zip(SIDES, experts.storage.names, strict=True)
    return {f"{stock_name(name)}.{own}": adapter[side][0] for side, own in pairs if side in adapter}


def _keys(name: str, count: int) -> list[str]:
    """PEFT wraps the module once for each targeted parameter, the first innermost."""
    if not name:
        raise ValueError("PEFT's format cannot hold bare experts; pass the layer around them")
    return [PREFIX + stock_name(name) + ".base_layer" * depth for depth in reversed(range(count))]


def is_same(first: Mapping[str, Size], second: Mapping[str, Size]) -> bool:
    return first.keys() == second.keys() and all(
        rank == second[side].rank and math.isclose(alpha, second[side].alpha)
        for side, (rank, alpha) in first.items()
    )


def describe(config: dict[str, Any], sizes: Mapping[str, Size]) -> None:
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


def size_of(config: Mapping[str, Any], name: str) -> Size:
    rank = _lookup(config.get("rank_pattern"), name, config["r"])
    alpha = _lookup(config.get("alpha_pattern"), name, config["lora_alpha"])
    return Size(rank, alpha * math.sqrt(rank) if config.get("use_rslora") else alpha)


def read_config(folder: Path) -> dict[str, Any]:
    config = files.read_json(folder / files.ADAPTER_CONFIG)
    if not (isinstance(config, dict) and "peft_type" in config):
        raise ValueError(f"{folder / files.ADAPTER_CONFIG} does not describe an adapter of PEFT")
    if config["peft_type"] == chosen.KIND:
        chosen.check_config(config, folder / files.ADAPTER_CONFIG)
    return config


def check_lora(config: Mapping[str, Any], folder: Path) -> None:
    """Require plain LoRA, over base weights that stay as they are."""
    file = folder / files.ADAPTER_CONFIG
    if config["peft_type"] != "LORA" or not {"r", "lora_alpha"} <= config.keys():
        raise ValueError(
            f"{file} does not describe a LoRA adapter of PEFT; load it with "
            "moe_torch.hf.from_pretrained"
        )
    start = config.get("init_lora_weights", True)
    if isinstance(start, str) and start.lower() not in _PLAIN_STARTS:
        raise ValueError(
            f"{file} has init_lora_weights={start!r}, which can change the base weights; have PEFT "
            "convert it to plain LoRA first"
        )


def is_targeted(config: Mapping[str, Any], parameter: str) -> bool:
    return any(f".{parameter}".endswith(f".{end}") for end in config.get("target_parameters") or [])


def take(
    name: str, experts: MLPExperts, config: Mapping[str, Any], tensors: dict[str, Tensor]
) -> Adapter:
    """Remove one layer's factors from ``tensors``, and return them in our layout."""
    name = stock_name(name)
    targeted = {
        side: parameter
        for side, parameter in zip(SIDES, experts.storage.names, strict=True)
        if is_targeted(config, f"{name}.{parameter}")
    }
    loaded: Adapter = {}
    for (side, parameter), key in zip(targeted.items(), _keys(name, len(targeted)), strict=True):
        _check_layout(config, experts)
        size, count = size_of(config, f"{name}.{parameter}"), experts.num_experts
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
    return hasattr(experts, "is_transposed") and has_swapped_factors(experts)


def _check_layout(config: Mapping[str, Any], experts: MLPExperts) -> None:
    """Older versions exchange A and B for some experts, which a square weight would not show."""
    written = str(config.get("peft_version") or "")
    version = tuple(map(int, re.findall(r"\d+", written)[:3]))
    if version == (0, 19, 0) or (() < version < (0, 19) and not experts.transposed):
        raise ValueError(
            f"the adapter was written by PEFT {written}, which lays out these experts' factors "
            "differently from 0.19.1 and later; merge it with that version"
        )
