"""Which experts can take an adapter's factors as an argument."""

from typing import Any

from torch import nn

from moe_torch.hf import private_api
from moe_torch.hf.interface.experts_layout import names_of, uses_interface
from moe_torch.layers.common.peft_wrappers import peft_swaps_factors
from moe_torch.layers.experts.factors import SIDES
from moe_torch.layers.experts.mlp import MLPExperts


def low_rank_side(experts: Any, parameter: str) -> str | None:
    """The side that ``parameter`` is, if these experts now take factors for it."""
    if isinstance(experts, MLPExperts):
        names = experts.storage.names
        if experts.storage.needs_factors and parameter in names:
            return SIDES[names.index(parameter)]
    elif uses_interface(experts) and private_api.implementation_of(experts) == "moe_torch":
        names = names_of(experts)
    else:
        return None
    fits = parameter in names and is_plain(getattr(experts, parameter))
    return SIDES[names.index(parameter)] if fits else None


def is_plain(weight: Any) -> bool:
    """Neither sharded, parametrized nor quantized."""
    return type(weight) is nn.Parameter and weight.is_floating_point() and weight.element_size() > 1


def has_swapped_factors(experts: Any) -> bool:
    """``peft_swaps_factors``, for our experts and for transformers' own."""
    stored = experts.transposed if isinstance(experts, MLPExperts) else experts.is_transposed
    return peft_swaps_factors(experts, bool(stored))
