"""A few values of a base model's weights, by which an adapter tells that base from another.

A hash would not do, as the base may since have been cast, or cut into other files.
"""

import math
from collections.abc import Iterable, Mapping

from torch import Tensor, nn

from moe_torch.hf.folders.reading import Reader
from moe_torch.hf.wrappers import stock_name
from moe_torch.layers.common.init import is_dtensor
from moe_torch.layers.common.peft_wrappers import base_modules
from moe_torch.layers.experts.adapter import ExpertAdapter

Samples = dict[str, list[float]]  # The first values of some tensors, by the model's names.

_TENSORS, _VALUES = 48, 8  # So many of the experts' tensors are sampled, and as many others.
# A cast to bf16 moves a value by this share at most, and one to fp16 a small value by this much.
_RELATIVE, _ABSOLUTE = 2**-8, 2**-24


def of_model(model: nn.Module) -> Samples:
    found = {
        stock_name(f"{path}.{name}".lstrip(".")): tensor
        for path, module, _ in base_modules(model)
        for name, tensor in module.named_parameters(recurse=False)
        if not (isinstance(module, ExpertAdapter) or tensor.is_meta or is_dtensor(tensor))
        and tensor.is_floating_point()
        and tensor.element_size() > 1
    }
    return {name: _first(found[name]) for name in _spread(found)}


def of_folder(reader: Reader, names: Iterable[str] | None = None) -> Samples:
    """Of those of these tensors that the folder holds unquantised; by default of a choice."""
    keys = reader.first_keys()
    chosen = _spread(keys) if names is None else [name for name in names if name in keys]
    tensors = reader.files.read(keys[name] for name in chosen)
    return {name: _first(tensors[keys[name]]) for name in chosen}


def differing(first: Mapping[str, list[float]], second: Mapping[str, list[float]]) -> list[str]:
    """The tensors that both have, with values that differ by more than a cast."""
    return [
        name
        for name in sorted(first.keys() & second.keys())
        if not all(
            math.isclose(a, b, rel_tol=_RELATIVE, abs_tol=_ABSOLUTE)
            for a, b in zip(first[name], second[name], strict=False)
        )
    ]


def _spread(names: Iterable[str]) -> list[str]:
    ordered = sorted(names)
    kinds = ([n for n in ordered if (".experts." in n) == side] for side in (False, True))
    # The step is odd, so that it does not take the same tensor of each layer.
    return [name for kind in kinds for name in kind[:: len(kind) // _TENSORS | 1]]


def _first(tensor: Tensor) -> list[float]:
    row = tensor.detach()[(0,) * (tensor.dim() - 1)] if tensor.numel() else tensor
    return [float(f"{value:.9g}") for value in row.reshape(-1)[:_VALUES].tolist()]
