"""Which experts can take an adapter's factors as an argument."""

from typing import Any

from torch import nn

from moe_torch.hf.native import names_of, uses_interface
from moe_torch.layers.experts import SIDES, MLPExperts


def low_rank_side(experts: Any, parameter: str) -> str | None:
    """The side that ``parameter`` is, if these experts now take factors for it."""
    if isinstance(experts, MLPExperts):
        names = experts._names
    elif uses_interface(experts) and experts.config._experts_implementation == "moe_torch":
        names = names_of(experts)
    else:
        return None
    fits = parameter in names and is_plain(getattr(experts, parameter))
    return SIDES[names.index(parameter)] if fits else None


def is_plain(weight: Any) -> bool:
    """Neither sharded, parametrized nor quantized."""
    return type(weight) is nn.Parameter and weight.is_floating_point() and weight.element_size() > 1


def use_our_backend(experts: Any) -> None:
    experts.config._experts_implementation = "moe_torch"
