"""The plain attributes and the config entries that say how many experts there are."""

from collections.abc import Mapping
from typing import Any

from torch import nn

# Families keep a count of their experts, or of the router's outputs, under these names.
_COUNTS = (
    *("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts"),
    *("num_routed_experts", "total_experts"),
)


def follow_count(layer: nn.Module, new_of_old: Mapping[int, int]) -> None:
    """Bring a pruned layer's modules up to date."""
    for module in layer.modules():
        own = vars(module)
        for name in _COUNTS:
            if isinstance(own.get(name), int):
                own[name] = new_of_old.get(own[name], own[name])
        if isinstance(module, nn.Linear) and type(module.weight) is nn.Parameter:
            module.out_features, module.in_features = module.weight.shape


def follow_config(model: nn.Module) -> None:
    """Write the converted layers' count where the family reads it, if its config can hold it."""
    from moe_torch.hf.blocks.block import converted_blocks
    from moe_torch.hf.wrappers import is_transformers_model

    for owner in filter(is_transformers_model, model.modules()):
        counts = {name: b._stacked.num_experts for name, b in converted_blocks(owner).items()}
        config: Any = owner.config
        for holder in (owner, config.get_text_config()) if counts else ():
            for name in _COUNTS:
                if (value := _count_for(vars(holder).get(name), counts)) is not None:
                    setattr(holder, name, value)


def _count_for(old: Any, counts: Mapping[str, int]) -> int | list[int] | None:
    if isinstance(old, (list, tuple)):  # It has an entry for each layer.
        numbers = (next(int(part) for part in name.split(".") if part.isdigit()) for name in counts)
        own = dict(zip(numbers, counts.values(), strict=True))
        return [own.get(layer, count) for layer, count in enumerate(old)]
    return (
        next(iter(counts.values()))
        if isinstance(old, int) and len({*counts.values()}) == 1
        else None
    )
