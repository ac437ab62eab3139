"""``ExpertAdapter``: what trains in the place of experts' frozen weights."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from moe_core import Routing, checks
from moe_torch.layers.experts.factors import Factors
from moe_torch.ops.projection import Projection


class ExpertAdapter(nn.Module):
    """The child ``adapter`` of ``MLPExperts``. Its parameters have a row for each of its experts.

    Attributes:
        indices: The experts that it is for, ascending, or None for all. It is a buffer, so a state
            dict never gives its rows to other experts.
    """

    indices: Tensor | None

    def __init__(self, numbers: Sequence[int] | None, device: torch.device) -> None:
        super().__init__()
        indices = None if numbers is None else torch.tensor(list(numbers), device=device)
        self.register_buffer("indices", indices)

    @property
    def numbers(self) -> list[int] | None:
        return None if self.indices is None else self.indices.tolist()

    def forward(self) -> list[Factors]:
        """Its low-rank updates. It is a call so that offloading hooks can bring the parameters."""
        return []

    def copies(self, side: str) -> Projection | None:
        """The weights that take the place of its experts' own, if it has any."""
        return None

    def split(self, routing: Routing) -> tuple[Tensor, Tensor]:
        """Whether each slot is for one of ``indices``, and if so for which of them."""
        checks.check_routing(routing)
        chosen, wanted = self.indices, routing[1].long().contiguous()
        if chosen is None:
            return wanted >= 0, wanted
        checks.check_device("routing", wanted, "the adapter", chosen)
        rows = torch.searchsorted(chosen, wanted).clamp(max=len(chosen) - 1)
        return chosen[rows] == wanted, rows


def has_adapters(model: nn.Module) -> bool:
    """Whether ``add_lora`` or ``train_experts`` has given it any."""
    return any(isinstance(module, ExpertAdapter) for module in model.modules())


def train_only_adapters(model: nn.Module) -> None:
    """Unfreeze our adapters, and freeze the rest."""
    ours = {p for m in model.modules() if isinstance(m, ExpertAdapter) for p in m.parameters()}
    for parameter in model.parameters():
        parameter.requires_grad_(parameter in ours)
