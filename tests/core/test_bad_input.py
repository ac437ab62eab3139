"""A wrong argument gets an error that names it and its value."""

import math
import re

import pytest
from torch import ones, tensor, zeros

import moe_core as core

LOGITS = zeros(3, 4)
ROUTING = WEIGHTS, INDICES = core.route(LOGITS, 2)
SORTED = core.sort_by_expert(INDICES, 4)
COUNTS, META = SORTED.counts, {"device": "meta"}

# Each function's sound arguments, by keyword.
SOUND = {
    core.route: {"logits": LOGITS, "k": 2},
    core.sinkhorn_route: {"logits": LOGITS, "k": 2},
    core.expert_choice_route: {"logits": LOGITS, "capacity": 2},
    core.add_noise: {"logits": LOGITS, "policy": "jitter"},
    core.routing_map: {"routing": ROUTING, "num_experts": 4},
    core.from_routing_map: {"probs": LOGITS, "chosen": LOGITS == 0},
    core.expert_capacity: {"num_tokens": 8, "num_experts": 4, "k": 2, "factor": 1.0},
    core.apply_capacity: {"routing": ROUTING, "num_experts": 4, "capacity": 2},
    core.expert_counts: {"indices": INDICES, "num_experts": 4},
    core.sort_by_expert: {"indices": INDICES, "num_experts": 4},
    core.permute: {"x": zeros(3, 5), "permutation": SORTED},
    core.combine: {"rows": zeros(6, 5), "permutation": SORTED, "weights": WEIGHTS},
    core.quantile_histogram: {"logits": LOGITS, "k": 2, "bias": zeros(4)},
    core.quantile_update: {"bias": zeros(4), "histogram": zeros(4, 1024).long(), "k": 2},
    core.balance_loss: {"logits": LOGITS, "indices": INDICES},
    core.z_loss: {"logits": LOGITS},
    core.bias_update: {"bias": zeros(4), "counts": COUNTS, "rate": 0.1},
    core.load_stats: {"counts": COUNTS},
    core.scale_gradient: {"x": LOGITS, "factor": 2.0},
    core.attach_loss: {"x": LOGITS, "loss": zeros(())},
    core.plan_placement: {"loads": COUNTS, "num_ranks": 2},
    core.plan_replicas: {"counts": COUNTS.expand(2, 4), "spare_experts": 1},
    core.expert_usage: {"routing": ROUTING, "norms": WEIGHTS, "num_experts": 4},
    core.select_experts: {"scores": COUNTS, "keep": 2},
}
WRONG_VALUES = [
    (core.expert_usage, {"norms": LOGITS}, "norms has shape (3, 4); expected (3, 2)"),
    (core.expert_usage, {"num_experts": 1}, "routing.indices holds 1"),
    (core.expert_usage, {"mask": ones(4)}, "mask has shape (4,); expected (3,)"),
    (core.select_experts, {"keep": 5}, "keep=5 is more than the 4 experts"),
    (core.select_experts, {"keep": 3, "groups": 2}, "multiples of groups=2"),
    (core.select_experts, {"share": 0.5}, "keep or share must be given"),
    (core.select_experts, {"keep": None, "share": 20}, "share=20 must lie in (0, 1]"),
    (core.select_experts, {"keep": None, "share": 0.5, "groups": 2}, "groups=2 needs keep"),
    (core.select_experts, {"scores": tensor([1.0, math.nan])}, "scores holds nan"),
    (core.route, {"k": 9}, "k=9 is more than the 4 experts in logits.shape[-1]"),
    (core.route, {"k": 0}, "k=0 must be at least 1"),
    (core.route, {"logits": zeros(())}, "logits has shape ()"),
    (core.route, {"logits": zeros(3, 0)}, "at least one expert"),
    (core.route, {"score": "Softmax"}, "score='Softmax' is not one of 'softmax'"),
    (core.route, {"normalize": "yes"}, "normalize='yes'"),
    (core.route, {"scale": math.nan}, "scale=nan"),
    (core.route, {"bias": zeros(3)}, "bias has shape (3,); expected (4,)"),
    (core.route, {"bias": zeros(4, **META)}, "bias is on meta but logits is on cpu"),
    (core.route, {"groups": (3, 1)}, "3 does not divide 4 experts"),
    (core.route, {"groups": (2, 3)}, "cannot keep 3 of 2 groups"),
    (core.route, {"groups": (4, 1)}, "k=2 is more than the 1 experts"),
    (core.route, {"group_score": "sum"}, "group_score='sum'"),
    (core.route, {"mask": ones(4)}, "mask has shape (4,); expected (3,)"),
    (core.route, {"mask": tensor([0, 0, -math.inf])}, "mask holds -inf"),
    (core.route, {"mask": ones(3, **META)}, "mask is on meta"),
    (core.route, {"indices": INDICES[:, :1]}, "indices has shape (3, 1); expected (3, 2)"),
    (core.route, {"indices": INDICES + 3}, "indices holds 4; expected 0..3"),
    (core.sinkhorn_route, {"iterations": 0}, "iterations=0"),
    (core.expert_choice_route, {"capacity": -1}, "capacity=-1"),
    (core.expert_choice_route, {"capacity": tensor(-1)}, "capacity holds -1"),
    (core.expert_choice_route, {"capacity": tensor([1])}, "capacity has shape (1,)"),
    (core.add_noise, {"policy": "uniform"}, "policy='uniform'"),
    (core.add_noise, {"eps": 1.0}, "eps=1.0 must lie in [0, 1)"),
    (core.routing_map, {"num_experts": 1}, "routing.indices holds 1"),
    (core.routing_map, {"routing": (WEIGHTS[:1], INDICES)}, "routing.weights has shape (1, 2)"),
    (core.from_routing_map, {"k": 3}, "k=3 is too few"),
    (core.expert_capacity, {"factor": 0}, "factor=0"),
    (core.expert_capacity, {"factor": math.inf}, "factor=inf"),
    (core.expert_capacity, {"k": 5}, "k=5 is more than num_experts=4"),
    (core.expert_capacity, {"num_tokens": -1}, "num_tokens=-1"),
    (core.expert_capacity, {"multiple_of": 0}, "multiple_of=0"),
    (core.apply_capacity, {"priority": "probs"}, "priority='probs'"),
    (core.expert_counts, {"indices": INDICES - 2}, "indices holds -2"),
    (core.sort_by_expert, {"num_experts": 0}, "num_experts=0"),
    (core.permute, {"x": zeros(4, 5)}, "x has 4 tokens"),
    (core.permute, {"capacity": 2}, "capacity=2 is less than an expert's 3 slots"),
    (core.permute, {"max_rows": 5}, "6 slots are filled, but max_rows leaves only 5"),
    (core.permute, {"max_rows": 6, "capacity": 3}, "pass only one"),
    (core.combine, {"rows": zeros(5, 5)}, "6 slots are filled"),
    (core.combine, {"rows": zeros(7, 5)}, "rows has shape (7, 5); expected (6, 5)"),
    (core.combine, {"rows": zeros(4, 3, 5)}, "capacity=None"),
    (core.combine, {"weights": zeros(3, 1)}, "weights has shape (3, 1)"),
    (core.balance_loss, {"indices": INDICES[:2]}, "indices has shape (2, 2)"),
    (core.balance_loss, {"counts": COUNTS[:2]}, "counts has shape (2,)"),
    (core.balance_loss, {"counts": COUNTS, "per_sequence": True}, "cannot go with per_sequence"),
    (core.balance_loss, {"per_sequence": "batch"}, "per_sequence='batch'"),
    (core.balance_loss, {"counts": tensor([1, 1, 1, math.inf])}, "counts holds inf"),
    (core.balance_loss, {"sequence_ids": INDICES[:, 0]}, "needs per_sequence=True"),
    (core.add_noise, {"std": -1}, "std=-1"),
    (core.quantile_histogram, {"bias": zeros(3)}, "bias has shape (3,)"),
    (core.quantile_update, {"histogram": INDICES}, "histogram has shape (3, 2)"),
    (core.quantile_update, {"k": 5}, "k=5 is more than the 4 experts"),
    (core.quantile_update, {"rate": 1.5}, "rate=1.5"),
    (core.bias_update, {"rate": -0.1}, "rate=-0.1"),
    (core.bias_update, {"counts": -COUNTS}, "counts holds -3"),
    (core.bias_update, {"counts": COUNTS * math.nan}, "counts holds nan"),
    (core.load_stats, {"kept": COUNTS + 1}, "kept exceeds counts for expert 0"),
    (core.scale_gradient, {"factor": ones(2)}, "factor has shape (2,)"),
    (core.scale_gradient, {"factor": ones((), requires_grad=True)}, "pass factor.detach()"),
    (core.attach_loss, {"loss": ones(1)}, "loss has shape (1,)"),
    (core.plan_placement, {"num_ranks": 3}, "num_ranks=3 does not divide the 4 experts"),
    (core.plan_placement, {"num_groups": 3}, "num_groups=3 does not divide"),
    (core.plan_placement, {"loads": tensor([1, math.inf])}, "loads holds inf"),
    (core.plan_placement, {"loads": LOGITS}, "loads has shape (3, 4)"),
    (core.plan_placement, {"tolerance": -1}, "tolerance=-1"),
    (core.plan_placement, {"beam_width": 0}, "beam_width=0"),
    (core.plan_replicas, {"counts": COUNTS}, "counts has shape (4,)"),
    (core.plan_replicas, {"counts": COUNTS.expand(3, 4)}, "counts has shape (3, 4)"),
    (core.plan_replicas, {"counts": -COUNTS.expand(2, 4)}, "counts holds -3"),
    (core.plan_replicas, {"counts": COUNTS[0].expand(2048, 2048)}, "at most 1024"),
    (core.plan_replicas, {"spare_experts": 5}, "spare_experts=5 is more than the 4 experts"),
    (core.plan_replicas, {"cost": -1}, "cost=-1"),
]
WRONG_TYPES = [
    (core.route, {"logits": INDICES}, "logits has dtype torch.int64"),
    (core.route, {"k": 2.0}, "k must be an int, got 2.0"),
    (core.route, {"k": True}, "k must be an int, got True"),
    (core.route, {"groups": 2}, "groups must be a pair"),
    (core.route, {"indices": WEIGHTS}, "indices has dtype torch.float32"),
    (core.add_noise, {"generator": 0}, "generator must be a torch.Generator"),
    (core.apply_capacity, {"routing": (INDICES, WEIGHTS)}, "routing.weights has dtype torch.int64"),
    (core.apply_capacity, {"capacity": 1.25}, "capacity must be an int, got 1.25"),
    (core.from_routing_map, {"chosen": LOGITS}, "expected torch.bool"),
    (core.load_stats, {"counts": COUNTS > 0}, "counts has dtype torch.bool"),
]


def test_every_function_is_listed():
    functions = {name for name in core.__all__ if name.islower()}
    assert {function.__name__ for function in SOUND} == functions


@pytest.mark.parametrize(
    ("error", "function", "wrong", "message"),
    [(ValueError, *row) for row in WRONG_VALUES] + [(TypeError, *row) for row in WRONG_TYPES],
)
def test_the_error_names_the_argument(error, function, wrong, message):
    with pytest.raises(error, match=re.escape(message)):
        function(**SOUND[function] | wrong)


@pytest.mark.parametrize("function", SOUND)
def test_no_argument_takes_a_list_or_none(function):
    function(**SOUND[function])
    for name in SOUND[function]:
        for wrong in ([1, 2], None):
            with pytest.raises((TypeError, ValueError), match=f"^{name}"):
                function(**SOUND[function] | {name: wrong})
