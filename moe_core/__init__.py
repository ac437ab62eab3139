"""Stateless Mixture-of-Experts math: routing, capacity, permutation, balance and gradients.

Every function takes any leading dimensions and zero tokens, and leaves its inputs alone.
Scores, weights and losses are fp32 (fp64 stays fp64); indices and counts are int64.

Random numbers come only from a function's ``generator``. Values, such as an index's range, are
checked in eager mode on a CPU. Elsewhere the check would stall the device: there a wild index is an
empty slot, and ``permute`` leaves out the slots that exceed its ``capacity`` or ``max_rows``. Only
``plan_placement`` and ``plan_replicas`` run on the host. No function builds a tokens by experts by
capacity tensor, or loops over tokens.
"""

from moe_core.assignment import expert_choice_route, sinkhorn_route
from moe_core.balance import LoadStats, balance_loss, bias_update, load_stats, z_loss
from moe_core.capacity import apply_capacity, expert_capacity
from moe_core.gradients import attach_loss, scale_gradient
from moe_core.noise import add_noise
from moe_core.permutation import Permutation, combine, expert_counts, permute, sort_by_expert
from moe_core.placement import plan_placement
from moe_core.quantiles import quantile_histogram, quantile_update
from moe_core.replicas import ReplicaPlan, plan_replicas
from moe_core.routing import Routing, from_routing_map, route, routing_map
from moe_core.usage import ExpertUsage, expert_usage, select_experts

__all__ = [
    "ExpertUsage",
    "LoadStats",
    "Permutation",
    "ReplicaPlan",
    "Routing",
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
