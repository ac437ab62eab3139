"""How each layer has been routing."""

import os
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from moe_core import load_stats
from moe_torch.layers.ledger.ledger import Window
from moe_torch.layers.router.policy import RoutingPolicy
from moe_torch.training.gates import find_gates
from moe_torch.training.heat_map import print_heat_map, save_heat_map


@dataclass(frozen=True)
class LayerStats:
    """One layer's statistics, as tensors on its device.

    Attributes:
        counts: ``[E]``, each expert's slots before dropping.
        max_over_mean: As in ``moe_core.LoadStats``, like ``entropy``, ``idle_experts`` and
            ``dropped_share``.
        balance_loss: The mean over forwards, without its coefficient; 0 if that is 0.
        z_loss: The same for the z loss.
        losses: The means of those given to ``add_loss``, by name, and of ``"sequence_balance"``.
    """

    counts: Tensor
    max_over_mean: Tensor
    entropy: Tensor
    idle_experts: Tensor
    dropped_share: Tensor
    balance_loss: Tensor
    z_loss: Tensor
    losses: dict[str, Tensor]


class RoutingStats(dict[str, LayerStats]):
    """``{layer name: LayerStats}``."""

    def flat(self, prefix: str = "moe") -> dict[str, float]:
        """Every scalar as ``{"moe/<layer>/<name>": value}``, for TensorBoard or W&B."""
        return {
            "/".join(part for part in (prefix, layer, name) if part): float(value)
            for layer, stats in self.items()
            for name, value in (
                vars(stats) | {f"{k}_loss": v for k, v in stats.losses.items()}
            ).items()
            if name not in ("counts", "losses")
        }

    def heat_map(self, path: str | os.PathLike[str] | None = None) -> None:
        """Show the load by layer and expert: in the terminal, or as an image such as a PNG."""
        counts = {layer: stats.counts for layer, stats in self.items()}
        if path is None:
            print_heat_map(counts)
        else:
            save_heat_map(counts, path)


def routing_stats(
    model: nn.Module, *, reset: bool = False, all_ranks: bool = False
) -> RoutingStats:
    """Statistics of the training steps since the last reset, with no host sync until read.

    A forward in training mode counts once, when a backward first reaches it. To see how a model
    routes without training, use ``record_routing``.

    Args:
        model: Has at least one router.
        reset: Start a new window. The bias update and the load balancer keep their own.
        all_ranks: Sum the counts over the ranks that saw different tokens, which every rank must
            then ask for. The losses stay this rank's.

    Example:
        >>> from moe_torch import SparseMLP
        >>> model = nn.Sequential(SparseMLP(4, 16, 32, router_loss=False))
        >>> model(torch.randn(5, 16)).sum().backward()
        >>> routing_stats(model)["0"].counts.sum()
        tensor(10)
    """
    gates = find_gates(model).items()
    return RoutingStats({name: _read(policy, reset, all_ranks) for name, (_, policy) in gates})


@torch.no_grad()
def _read(policy: RoutingPolicy, reset: bool, all_ranks: bool) -> LayerStats:
    ledger = policy.ledger
    windows = (ledger.counts[Window.STATS], ledger.counts[Window.KEPT])
    both = torch.stack(windows)
    counts, kept = ledger.dispatcher.sum_counts(both) if all_ranks else both
    balance, z = (ledger.losses[:2] / ledger.losses[2].clamp(min=1)).float()
    named = {name: (sums[0] / sums[1]).float() for name, sums in ledger.named_losses.items()}
    if reset:
        ledger.named_losses = {}
        for tensor in (*windows, ledger.losses):
            tensor.zero_()
    return LayerStats(counts, *load_stats(counts, kept=kept), balance, z, named)
