"""A NumPy twin of each function of ``moe_core``: plain fp64 loops that share no code with it.

They state what the functions mean, for reading and for tests. They are slow and check nothing.
Arguments are those of the original, with arrays for tensors and plain tuples for named ones. A
twin draws no random numbers: it takes them as ``draws``.

Example:
    >>> from moe_core import reference
    >>> weights, indices = reference.route([[1.0, 3.0, 3.0, 0.0]], 2)
    >>> weights.tolist(), indices.tolist()
    ([[0.5, 0.5]], [[1, 2]])
"""

from moe_core.reference.assignment import expert_choice_route, sinkhorn_route
from moe_core.reference.balance import balance_loss, bias_update, load_stats, z_loss
from moe_core.reference.capacity import apply_capacity, expert_capacity
from moe_core.reference.gradients import attach_loss, scale_gradient
from moe_core.reference.permutation import combine, expert_counts, permute, sort_by_expert
from moe_core.reference.placement import plan_placement
from moe_core.reference.quantiles import quantile_histogram, quantile_update
from moe_core.reference.replicas import plan_replicas
from moe_core.reference.routing import add_noise, from_routing_map, route, routing_map
from moe_core.reference.usage import expert_usage, select_experts

__all__ = [
    "add_noise",
    "apply_capacity",
    "attach_loss",
    "balance_loss",
    "bias_update",
    "combine",
    "expert_capacity",
    "expert_choice_route",
    "expert_counts",
    "expert_usage",
    "from_routing_map",
    "load_stats",
    "permute",
    "plan_placement",
    "plan_replicas",
    "quantile_histogram",
    "quantile_update",
    "route",
    "routing_map",
    "scale_gradient",
    "select_experts",
    "sinkhorn_route",
    "sort_by_expert",
    "z_loss",
]
