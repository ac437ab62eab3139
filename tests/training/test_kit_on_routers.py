"""The kit on a ``Router``, on slots that vary, and its invariants of causality and batches."""

from functools import partial
from pathlib import Path

import pytest
import torch

from examples.custom_routers import HashRouter
from moe_core import Routing
from moe_core.testing import check_golden, check_router, record_golden
from moe_torch import Router
from moe_torch.testing import check_layer
from tests.layers.router.stateful import Centered, ExpertThresholdRouter, layer_with

BOTH = ["causal", "batch_independent"]
check = partial(check_router, max_examples=30)


@pytest.mark.parametrize(
    "kind", [partial(Router, score="sigmoid", scale=2.0, noise="jitter"), ExpertThresholdRouter]
)
def test_a_router_passes_and_stays_as_it_was(kind):
    check(router := kind(16, 8, 2), require=BOTH)
    assert router.training
    assert not router.policy.ledger.counts.any()


def test_a_router_with_its_own_choice_promises_only_what_is_required():
    check(Centered(16, 8, 2), forbidden=False)
    check(
        ExpertThresholdRouter(16, 8, 2), require=["best_experts", "weight_values"], empty_slots=True
    )
    with pytest.raises(AssertionError, match="best_experts"):
        check(ExpertThresholdRouter(16, 8, 2), require=["best_experts"])
    with pytest.raises(ValueError, match="k=3, but the router has 2"):
        check(Router(16, 8, 2), k=3)
    with pytest.raises(TypeError, match=r"token_ids.*check_layer"):
        check(HashRouter(16, 8, 2))


def top_p(logits, k, descending=True):
    """With no more slots than its busiest token needs."""
    probs, indices = logits.float().softmax(-1).sort(descending=descending, stable=True)
    is_needed = probs.cumsum(-1) - probs < 0.55
    slots = max(is_needed.sum(-1).tolist(), default=1)
    return (probs * is_needed)[:, :slots], indices.masked_fill(~is_needed, -1)[:, :slots]


def test_a_function_may_leave_slots_empty_if_it_says_so():
    options = {"normalize": False, "forbidden": False}
    check(top_p, empty_slots=True, require=BOTH, **options)
    for wrong, empty_slots in ((top_p, False), (partial(top_p, descending=False), True)):
        with pytest.raises(AssertionError, match="best_experts"):
            check(wrong, empty_slots=empty_slots, **options)


class WarmingUp(ExpertThresholdRouter):
    """In training it takes this batch's own cutoff, which later tokens move."""

    def choose(self, logits, mask, indices=None):
        if self.training and indices is None and mask.numel():
            cutoff = (
                logits.masked_fill(~mask[..., None], torch.nan).flatten(0, -2).nanquantile(0.75, 0)
            )
            indices = torch.where(logits > cutoff, torch.arange(8), -1)
        return super().choose(logits, mask, indices)


class RunningLoad(Router):
    """Causal, and balanced by the earlier tokens: of the sequence, or by mistake of the batch."""

    def __init__(self, *args, flattens=False, **options):
        super().__init__(*args, **options)
        self.flattens = flattens

    def choose(self, logits, mask, indices=None):
        probs = logits.detach().sigmoid() * mask[..., None]
        rows = probs.flatten(0, -2) if self.flattens else probs
        if indices is None:
            indices = (2 * probs - rows.cumsum(-2).view_as(probs)).topk(self.top_k).indices
        return Routing(logits.sigmoid().gather(-1, indices.clamp(min=0)), indices)


@pytest.mark.parametrize(
    ("kind", "broken"),
    [
        (WarmingUp, {"causal"}),
        (RunningLoad, set()),
        (partial(RunningLoad, flattens=True), {"batch_independent"}),
        (partial(Router, policy="expert_choice", min_capacity=1), set(BOTH)),
    ],
)
@pytest.mark.parametrize("name", BOTH)
def test_each_invariant_catches_its_mistake(name, kind, broken):
    router = partial(
        check, kind(16, 8, 2), skip=["independent_tokens", "gradients"], require=[name]
    )
    layer = partial(check_layer, partial(layer_with, kind), require=[name], max_examples=1)
    # In a layer, the later tokens of one sequence come before the next sequence.
    is_flattened = getattr(kind, "keywords", {}).get("flattens")
    for run, fails in ((router, name in broken), (layer, name in broken or is_flattened)):
        if fails:
            with pytest.raises(AssertionError, match=f"invariant '{name}'"):
                run()
        else:
            run()


class Unsaved(Centered):
    def __init__(self, *args, **options):
        super().__init__(*args, **options)
        self.register_buffer("seen", torch.zeros(()), persistent=False)


class Unmasked(ExpertThresholdRouter):
    def choose(self, logits, mask, indices=None):
        return super().choose(logits, torch.ones_like(mask), indices)


class Unmoved(ExpertThresholdRouter):
    renumbering = {"threshold": "unchanged", "steps": "unchanged"}  # noqa: RUF012


@pytest.mark.parametrize(
    ("kind", "name"),
    [(Unsaved, "state"), (Unmasked, "padding_ignored"), (Unmoved, "follows_renumbering")],
)
def test_check_layer_finds_mistakes_that_only_an_update_shows(kind, name):
    with pytest.raises(AssertionError, match=f"invariant '{name}'"):
        check_layer(partial(layer_with, kind), max_examples=1)


def test_golden_files_take_a_router_and_varying_slots(tmp_path):
    torch.manual_seed(0)
    router, logits = ExpertThresholdRouter(16, 8, 2), torch.randn(8, 8)
    record_golden(router, tmp_path / "router.json", logits)
    record_golden(top_p, tmp_path / "function.json", logits, 2)
    check_golden(top_p, tmp_path / "function.json")
    for file in (tmp_path / "router.json", Path(__file__).parents[1] / "core" / "golden_v2.json"):
        check_golden(router, file)
    router.threshold += 0.5
    for changed in (router, top_p):
        with pytest.raises(AssertionError, match="moved to other experts"):
            check_golden(changed, tmp_path / "router.json")
