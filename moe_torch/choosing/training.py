"""``train_experts``: training some experts, at full rank or with adapters, and no others."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import nn

from moe_torch.choosing.layers import Choice, checked_choice, experts_of, find_layers
from moe_torch.layers.experts.adapter import ExpertAdapter, train_only_adapters
from moe_torch.layers.experts.copies import ExpertCopies
from moe_torch.layers.experts.lora import LowRankAdapter, Size
from moe_torch.layers.experts.mlp import MLPExperts, check_can_choose, find_experts

Model = TypeVar("Model", bound=nn.Module)


def train_experts(model: Model, chosen: Choice) -> Model:
    """Train the chosen experts at full rank, in place, and freeze everything else.

    Each gets a dense copy in the model's dtype, which starts from its present values and takes its
    place. The stacks stay as they are, dense, packed or offloaded, and have no gradient. The copies
    are saved, loaded and merged as adapters are: by ``hf.save_lora``, ``hf.load_lora``,
    ``merge_lora`` and ``hf.merge_adapter``. Build the optimizer afterwards.

    To start a copy from 16 bits while the rest are packed, call this before ``quantize_experts``.
    On a GPU, and when compiled, backward repeats the chosen experts' first product, as saving it
    would take rows for every slot.

    Args:
        model: Holds ``SparseMLP`` layers, has none of PEFT's adapters, and is not sharded. ``ddp``
            and ``fsdp`` can follow, and expert parallelism cannot.
        chosen: The numbers of the experts, by their layer's name, as ``ExpertProfile.select``
            gives. Other layers train nothing. Calling again with the same ones only unfreezes them.

    Example:
        >>> from moe_torch import SparseMLP
        >>> layer = train_experts(SparseMLP(4, 16, 32), {"": [1, 3]})
        >>> [tuple(p.shape) for p in layer.parameters() if p.requires_grad]
        [(2, 64, 16), (2, 16, 32)]

    Reference: Wang et al., Let the Expert Stick to His Last (ESFT), 2024.
    """

    def make(experts: MLPExperts, numbers: list[int]) -> ExpertAdapter:
        copies = ExpertCopies(experts, numbers)
        copies.fill(experts)
        return copies

    _adapt(model, "chosen", chosen, None, make)
    return model


def add_chosen_adapters(
    model: nn.Module, chosen: Choice, sizes: dict[str, Size], dtype: torch.dtype | None
) -> None:
    def make(experts: MLPExperts, numbers: list[int]) -> ExpertAdapter:
        adapter = LowRankAdapter(experts, sizes, dtype, numbers)
        adapter.reset_parameters()
        return adapter

    _adapt(model, "experts", chosen, sizes, make)


def _adapt(
    model: nn.Module,
    argument: str,
    chosen: Choice,
    sizes: dict[str, Size] | None,
    make: Callable[[MLPExperts, list[int]], ExpertAdapter],
) -> None:
    from moe_torch.hf.adapters.guard import check_no_peft, watch

    check_no_peft(model)
    layers = find_layers(model)
    wanted: dict[MLPExperts, list[int]] = {}
    for name, numbers in checked_choice(argument, chosen, layers).items():
        if wanted.setdefault(experts_of(name, layers[name]), numbers) != numbers:
            raise ValueError(f"{name} shares its experts with another layer; choose alike for both")
    for name, experts in find_experts(model).items():
        adapter: Any = experts.adapter
        if adapter is None:
            check_can_choose(name, experts)
        elif (adapter.numbers, getattr(adapter, "sizes", None)) != (wanted.get(experts), sizes):
            raise ValueError(
                f"{name or 'model'} already has {adapter}, which is not what {argument} asks for; "
                "call merge_lora(model) first"
            )
    fresh = {e: make(e, numbers) for e, numbers in wanted.items() if numbers and e.adapter is None}
    for experts, adapter in fresh.items():
        experts.adapter = adapter
    train_only_adapters(model)
    watch(model)
