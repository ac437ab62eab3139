"""The folder of an adapter for chosen experts, which holds their rows and no others.

It has PEFT's two files. The config has a ``peft_type`` that PEFT refuses, and the tensors have the
names of the state dict, such as ``adapter.indices``.
"""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from moe_torch.hf.wrappers import PREFIX, stock_name
from moe_torch.layers.experts.adapter import ExpertAdapter
from moe_torch.layers.experts.copies import ExpertCopies
from moe_torch.layers.experts.factors import SIDES
from moe_torch.layers.experts.lora import LowRankAdapter, Size, find_adapters
from moe_torch.layers.experts.mlp import MLPExperts
from moe_torch.layers.experts.weights import matrix_shape

KIND, _VERSION = "MOE_TORCH_CHOSEN_EXPERTS", 1
_ANOTHER = "load it into the model it was trained on"


class Chosen(NamedTuple):
    """One layer's adapter. Copies at full rank have no ``sizes``."""

    numbers: list[int]
    sizes: dict[str, Size]
    tensors: dict[str, Tensor]

    def build(self, experts: MLPExperts) -> ExpertAdapter:
        """With undefined values."""
        if self.sizes:
            return LowRankAdapter(experts, self.sizes, None, self.numbers)
        return ExpertCopies(experts, self.numbers)

    def fits(self, adapter: ExpertAdapter) -> bool:
        return (adapter.numbers, getattr(adapter, "sizes", {})) == (self.numbers, self.sizes)


def has_chosen(model: nn.Module) -> bool:
    return any(adapter.indices is not None for _, adapter in find_adapters(model).values())


def stored(
    model: nn.Module, whole: Callable[[Tensor], Tensor]
) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """The config's own part, and the adapters' tensors."""
    layers, tensors = {}, dict[str, Tensor]()
    for name, (experts, adapter) in find_adapters(model).items():
        sizes = {side: size._asdict() for side, size in getattr(adapter, "sizes", {}).items()}
        layers[stock_name(name)] = {"num_experts": experts.num_experts, "lora": sizes}
        own = dict(adapter.named_parameters())
        every = torch.arange(experts.num_experts, device="cpu")
        own["indices"] = every if adapter.indices is None else adapter.indices  # type: ignore[assignment]
        tensors |= {key_of(name, leaf): whole(tensor) for leaf, tensor in own.items()}
    return {"peft_type": KIND, "version": _VERSION, "layers": layers}, tensors


def check_config(config: Mapping[str, Any], file: Path) -> None:
    if not (isinstance(config.get("version"), int) and isinstance(config.get("layers"), dict)):
        raise ValueError(f"{file} lacks its version or its layers; fetch it again")
    if config["version"] > _VERSION:
        raise ValueError(
            f"{file} has format version {config['version']}, and this release reads up to "
            f"{_VERSION}; upgrade moe-torch"
        )


def take(
    found: Mapping[str, MLPExperts], config: Mapping[str, Any], tensors: dict[str, Tensor]
) -> dict[str, Chosen]:
    """Remove the adapters' tensors from ``tensors``, and return them by their experts' names."""
    names = {stock_name(name): name for name in found}
    for name in config["layers"].keys() - names.keys():
        raise ValueError(
            f"the adapter is for {name}, and the model has no such experts; {_ANOTHER}"
        )
    return {
        names[name]: _take(name, found[names[name]], layer, tensors)
        for name, layer in config["layers"].items()
    }


def _take(
    name: str, experts: MLPExperts, layer: Mapping[str, Any], tensors: dict[str, Tensor]
) -> Chosen:
    if (count := layer["num_experts"]) != experts.num_experts:
        raise ValueError(
            f"the adapter chooses among {count} experts, and {name} has {experts.num_experts}; "
            f"{_ANOTHER}"
        )
    numbers = tensors.pop(key_of(name, "indices"), torch.empty(0)).tolist()
    if not numbers or numbers != sorted(set(numbers) & set(range(count))):
        raise ValueError(f"the adapter's {key_of(name, 'indices')} is {numbers}; fetch it again")
    sizes = {side: Size(**size) for side, size in layer["lora"].items()}
    shapes: dict[str, tuple[int, ...]] = {}
    for side, leaf in zip(SIDES, experts.storage.names, strict=True):
        outputs, inputs = matrix_shape(experts, side)
        if side in sizes:
            rank = sizes[side].rank
            shapes |= {f"{side}_a": (rank, inputs), f"{side}_b": (outputs, rank)}
        elif not sizes:
            has_bias = getattr(experts, f"{leaf}_bias") is not None
            shapes |= {f"{side}_weight": (outputs, inputs)}
            shapes |= {f"{side}_bias": (outputs,)} if has_bias else {}
    for leaf, shape in shapes.items():
        tensor, wanted = tensors.get(key_of(name, leaf)), (len(numbers), *shape)
        if tensor is None or tensor.shape != wanted:
            raise ValueError(
                f"the adapter's {key_of(name, leaf)} is "
                f"{'missing' if tensor is None else tuple(tensor.shape)}, and the model needs "
                f"{wanted}; {_ANOTHER}"
            )
    return Chosen(numbers, sizes, {leaf: tensors.pop(key_of(name, leaf)) for leaf in shapes})


def key_of(name: str, leaf: str) -> str:
    return PREFIX + f"{stock_name(name)}.adapter.{leaf}".lstrip(".")
