"""A model's sparse layers by their names, and a user's choice among their experts."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor, nn

from moe_torch.layers.common.peft_wrappers import unwrapped
from moe_torch.layers.common.protocols import as_one_model, is_pipeline_stage
from moe_torch.layers.experts.mlp import MLPExperts
from moe_torch.layers.sparse_mlp import SparseMLP

Choice = Mapping[str, Tensor | Sequence[int]]  # The numbers of some experts, by their layer's name.


def find_layers(model: nn.Module) -> dict[str, SparseMLP]:
    """The names are those of the model without PEFT, DDP and ``torch.compile``."""
    from moe_torch.hf import wrappers

    model = wrappers.unwrapped(as_one_model(model))
    found = {
        wrappers.stock_name(name): module
        for name, module in model.named_modules()
        if isinstance(module, SparseMLP)
    }
    if not (found or is_pipeline_stage(model)):
        raise ValueError(
            f"model ({type(model).__name__}) has no SparseMLP; build it with some, or convert it "
            "with moe_torch.hf.replace_moe_layer"
        )
    return found


def count_experts(name: str, layer: SparseMLP) -> int:
    """Those that compute something."""
    count: int | None = getattr(unwrapped(layer.experts), "num_experts", None)
    if count is None and (policy := layer._policy) is not None:
        count = policy.rules.num_experts
    if count is None:
        raise ValueError(f"the experts of {name or 'model'} need a num_experts attribute")
    return count


def experts_of(name: str, layer: SparseMLP) -> MLPExperts:
    if not isinstance(experts := unwrapped(layer.experts), MLPExperts):
        raise TypeError(
            f"the experts of {name or 'model'} must be MLPExperts, got {type(experts).__name__}"
        )
    return experts


def checked_choice(
    argument: str, chosen: Choice, layers: Mapping[str, SparseMLP]
) -> dict[str, list[int]]:
    """Each named layer's experts, ascending."""
    from moe_torch.hf.wrappers import stock_name

    if not isinstance(chosen, Mapping):
        raise TypeError(
            f"{argument} must be a dict from a layer's name to the numbers of its experts, as "
            f"ExpertProfile.select gives, got {type(chosen).__name__}"
        )
    found = {}
    for key, given in chosen.items():
        name, label = stock_name(str(key)), f"{argument}[{key!r}]"
        if name not in layers:
            raise ValueError(
                f"{argument} names {key!r}, which is no sparse layer of the model; those have "
                f"names such as {next(iter(layers), None)!r}"
            )
        numbers: Any = given.tolist() if hasattr(given, "tolist") else given
        if not isinstance(numbers, (list, tuple, range, set)) or {*map(type, numbers)} - {int}:
            raise TypeError(f"{label} must be the numbers of experts, got {given!r}")
        count = count_experts(name, layers[name])
        for number in (number for number in numbers if not 0 <= number < count):
            raise ValueError(f"{label} holds {number}; expected 0..{count - 1}")
        if name in found or len(set(numbers)) < len(numbers):
            raise ValueError(f"{label} names an expert twice")
        found[name] = sorted(numbers)
    if not any(found.values()):
        raise ValueError(f"{argument} names no expert; choose some with ExpertProfile.select")
    return found
