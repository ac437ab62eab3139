"""``add_lora``: adapters on the experts of a model that has none of PEFT's."""

from typing import TypeVar

import torch
from torch import nn

from moe_core import checks
from moe_torch.choosing.layers import Choice
from moe_torch.choosing.training import add_chosen_adapters
from moe_torch.layers.experts.factors import SIDES
from moe_torch.layers.experts.lora import Size, add_adapters

Model = TypeVar("Model", bound=nn.Module)


def add_lora(
    model: Model,
    rank: int,
    alpha: float,
    *,
    experts: Choice | None = None,
    dtype: torch.dtype | None = None,
) -> Model:
    """Put a low-rank adapter on both projections of every expert, in place.

    The model computes what it did, and everything is frozen but the adapters. Experts that have
    adapters of this size keep them, and they are unfrozen.

    A model has these adapters or PEFT's, never both. To adapt the experts with PEFT, see
    ``moe_torch.hf.accelerate_lora``.

    Products are in the experts' dtype. On a mesh the adapters are sharded like their experts.

    Args:
        model: Holds ``MLPExperts``, as a ``SparseMLP`` or a converted model does.
        rank: Of each expert's update ``alpha / rank * B @ A``, which is never formed.
        alpha: Its scale, as in PEFT.
        experts: Adapt only these, which are given as for ``train_experts``, with its limits.
        dtype: Of the adapters. Default: the experts', but at least fp32.

    Example:
        >>> from moe_torch import SparseMLP
        >>> layer = add_lora(SparseMLP(4, 16, 32), rank=2, alpha=4)
        >>> sum(p.numel() for p in layer.parameters() if p.requires_grad)
        1024

    Reference: Hu et al., LoRA, 2021.
    """
    checks.check_int("rank", rank)
    checks.check_number("alpha", alpha, 0, above=True)
    if experts is not None:
        add_chosen_adapters(model, experts, dict.fromkeys(SIDES, Size(rank, alpha)), dtype)
        return model
    from moe_torch.hf.adapters.guard import check_no_peft, watch

    check_no_peft(model)
    add_adapters(model, Size(rank, alpha), dtype)
    watch(model)
    return model
