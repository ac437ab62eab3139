"""How each layer has been routing."""

import os
import warnings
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
        experts_per_token: The mean number of a real token's slots, before dropping.
    """

    counts: Tensor
    max_over_mean: Tensor
    entropy: Tensor
    idle_experts: Tensor
    dropped_share: Tensor
    balance_loss: Tensor
    z_loss: Tensor
    losses: dict[str, Tensor]
    experts_per_token: Tensor


class RoutingStats(dict[str, LayerStats]):
    """``{layer name: LayerStats}``."""

    _is_empty = False  # A call that only resets the window has no reason to warn until it is read.

    def flat(self, prefix: str = "moe") -> dict[str, float]:
        """Every scalar as ``{"moe/<layer>/<name>": value}``, for TensorBoard or W&B."""
        self._warn_if_empty()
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
        self._warn_if_empty()
        counts = {layer: stats.counts for layer, stats in self.items()}
        if path is None:
            print_heat_map(counts)
        else:
            save_heat_map(counts, path)

    def _warn_if_empty(self) -> None:
        if self._is_empty:
            self._is_empty = False
            warnings.warn(
                "no training forward has been counted since the last reset, so every expert looks "
                "idle; read routing_stats after backward, or for evaluation use profile_experts",
                stacklevel=3,
            )


def routing_stats(
    model: nn.Module, *, reset: bool = False, all_ranks: bool = False
) -> RoutingStats:
    """Statistics of the training steps since the last reset, with no host sync until read.

    A forward in training mode counts once, when a backward first reaches it. To see how a model
    routes without training, use ``profile_experts``.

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
    is_empty = bool(gates) and not any(policy.ledger.progress.forwards for _, (_, policy) in gates)
    stats = RoutingStats({name: _read(policy, reset, all_ranks) for name, (_, policy) in gates})
    stats._is_empty = is_empty
    if not reset:
        stats._warn_if_empty()
    return stats


def take_summary(model: nn.Module, per_layer: bool) -> dict[str, float]:
    """For a trainer's log: means over the layers, of all ranks' window, which then starts anew."""
    stats = routing_stats(model, reset=True, all_ranks=True).flat()
    by_name: dict[str, list[float]] = {}
    for key, value in stats.items():
        by_name.setdefault(key.rpartition("/")[2], []).append(value)
    summary = {f"moe/{name}": sum(values) / len(values) for name, values in by_name.items()}
    summary["moe/worst_max_over_mean"] = max(by_name["max_over_mean"])
    return summary | stats if per_layer else summary


@torch.no_grad()
def _read(policy: RoutingPolicy, reset: bool, all_ranks: bool) -> LayerStats:
    ledger = policy.ledger
    windows = (ledger.counts[Window.STATS], ledger.counts[Window.KEPT])
    sums = torch.cat([*windows, ledger.counts.new_zeros(1) + ledger.progress.tokens])
    sums = ledger.dispatcher.sum_counts(sums) if all_ranks else sums
    counts, kept = sums[:-1].view(2, -1)
    balance, z = (ledger.losses[:2] / ledger.losses[2].clamp(min=1)).float()
    named = {name: (pair[0] / pair[1]).float() for name, pair in ledger.named_losses.items()}
    if reset:
        ledger.named_losses, ledger.progress.forwards, ledger.progress.tokens = {}, 0, 0
        for tensor in (*windows, ledger.losses):
            tensor.zero_()
    each = counts.sum() / sums[-1].clamp(min=1)
    return LayerStats(counts, *load_stats(counts, kept=kept), balance, z, named, each)
