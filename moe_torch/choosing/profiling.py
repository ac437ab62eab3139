"""``profile_experts``: metering every layer for the length of a block."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import Tensor, nn

from moe_core import ExpertUsage, checks
from moe_torch.choosing.layers import count_experts, find_layers
from moe_torch.choosing.profile import ExpertProfile
from moe_torch.layers.common.protocols import LocalDispatcher
from moe_torch.layers.experts.meter import Meter


@contextmanager
def profile_experts(model: nn.Module, *, all_ranks: bool = True) -> Iterator[ExpertProfile]:
    """Measure how much the forwards in a ``with`` block use each expert.

    Each forward counts once, however it is recomputed, without its padding and without the slots
    that a capacity drops. In evaluation without gradients, outputs change only by rounding and the
    experts run once. Otherwise outputs and gradients do not change, and the experts' forward runs
    twice. A compiled layer has a graph break while it is profiled.

    Args:
        model: Holds ``SparseMLP`` layers, as a converted model does.
        all_ranks: Sum over the ranks that see different batches, all of which must end the block.

    Example:
        >>> import torch
        >>> from moe_torch import SparseMLP
        >>> layer = SparseMLP(4, 16, 32, 2)
        >>> with profile_experts(layer) as profile:
        ...     y = layer(torch.randn(5, 16))
        >>> int(profile[""].counts.sum())
        10
    """
    checks.check_option("all_ranks", all_ranks, (True, False))
    layers = find_layers(model)
    if any(layer._meter is not None for layer in layers.values()):
        raise RuntimeError("model is already being profiled; end that block first")
    meters = {
        name: Meter(
            layer.experts,
            count_experts(name, layer),
            isinstance(layer._dispatcher, LocalDispatcher),
        )
        for name, layer in layers.items()
    }
    policies = {name: p for name, layer in layers.items() if (p := layer._policy) is not None}
    numberings = {name: policy.ledger.numbering for name, policy in policies.items()}
    profile = ExpertProfile(
        {}, {n: p.rules.groups[0] for n, p in policies.items() if p.rules.groups}
    )
    profile._layers = None
    for name, layer in layers.items():
        layer._meter = meters[name]
    try:
        yield profile
    finally:
        for layer in layers.values():
            del layer._meter
    found = {}
    for name, meter in meters.items():
        # The ledger's is the one that ddp and fsdp give their ranks to.
        ranks = policies[name].ledger.dispatcher if name in policies else layers[name]._dispatcher
        found[name] = usage_of(name, ranks.sum_counts(meter.totals) if all_ranks else meter.totals)
    for name in (name for name, p in policies.items() if p.ledger.numbering != numberings[name]):
        raise RuntimeError(
            f"the experts of {name or 'model'} were moved while they were profiled; call the load "
            "balancer outside the block"
        )
    profile._layers = found


def usage_of(name: str, totals: Tensor) -> ExpertUsage:
    """From a ``Meter``'s totals."""
    if not totals.isfinite().all():
        raise FloatingPointError(
            f"the experts of {name or 'model'} gave NaN or infinite values; check the batches, or "
            "use a wider dtype than float16"
        )
    counts, weight, weighted_norms = totals
    return ExpertUsage(counts.long(), weight.clone(), weighted_norms / counts.clamp(min=1))
