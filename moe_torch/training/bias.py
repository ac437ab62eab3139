"""Moving the routers' biases and other state, once in a step."""

import torch
import torch.distributed as dist
from torch import nn

from moe_core import bias_update, quantile_update
from moe_torch.layers.common.protocols import LocalDispatcher
from moe_torch.training.gates import find_biases, find_gates, find_stateful
from moe_torch.training.router_state import update_routers


@torch.no_grad()
def update_bias(model: nn.Module, *, group: "dist.ProcessGroup | None" = None) -> None:
    """Step every selection bias towards an even load, and call each ``Router.update``.

    Call it once per optimizer step. The counts and the statistics cover all microbatches since the
    last call, on all ranks that saw different tokens, so every rank must call it.

    Between a forward and its backward, it is refused for a checkpoint inside a compiled function,
    and for a non-reentrant checkpoint that is not torch's.

    Args:
        model: Has a router with a ``bias_rate`` or an ``update``; or a list of pipeline stages.
        group: Sum the counts over these ranks, such as those of one pipeline stage. Default: the
            mesh given to ``parallelize``, or else all ranks.

    Example:
        >>> from moe_torch import MLPExperts, Router, SparseMLP
        >>> layer = SparseMLP.from_parts(Router(16, 4, 1, bias_rate=0.5), MLPExperts(4, 16, 32))
        >>> layer(torch.ones(3, 16)).sum().backward()
        >>> update_bias(layer)
        >>> layer.gate.e_score_correction_bias.sort().values
        tensor([-0.5000,  0.5000,  0.5000,  0.5000])
    """
    biases, gates = find_biases(model), find_gates(model)
    biased = [(biases[name], policy) for name, (_, policy) in gates.items() if name in biases]
    if not (stateful := find_stateful(model)) and gates and not biased:
        raise ValueError(
            "model has no balancing bias, and no router with an update; pass bias_rate to Router "
            "or to replace_moe_layer"
        )
    update_routers(stateful, group)
    for bias, policy in biased:
        rules, rate = policy.rules, policy.rules.bias_rate or 0.0
        load = policy.ledger.take_bias_window(rules.bias_rule).to(bias.device)
        if group is None:
            load = policy.ledger.dispatcher.sum_counts(load)
        else:
            load = LocalDispatcher([group]).sum_counts(load)
        if rules.bias_rule == "quantile":
            updated = quantile_update(bias.view(-1), load, rules.top_k, rate).view_as(bias)
        else:
            updated = bias_update(bias.view(-1), load, rate).view_as(bias)
        if updated.dtype == bias.dtype:
            bias.copy_(updated)
        else:  # A converted model's own router lets the buffer be cast to half precision.
            bias.data = updated
    for _, policy in gates.values():
        policy.ledger.note_update()
