"""The kit passes sound implementations, catches broken ones, and says why."""

import math
import subprocess
import sys
from functools import partial

import pytest
import torch
from hypothesis import Phase, find, settings

import moe_core
from moe_core.testing import (
    capacity,
    check_capacity_rule,
    check_experts,
    check_permutation,
    check_router,
    experts,
    permutation,
    router,
    strategies,
)
from tests.core import implementations as made


def caught(invariant):
    return pytest.raises(AssertionError, match=f"^invariant '{invariant}' is broken")


def after(invariant, module):
    """The later invariants, which a fault can break as a consequence."""
    names = module.INVARIANTS
    return names[names.index(invariant) + 1 :] if invariant in names else names


def each(table):
    def label(key):
        return "+".join(f.__name__ for f in key) if isinstance(key, tuple) else key.__name__

    return pytest.mark.parametrize(("fn", "invariant"), table.items(), ids=map(label, table))


def test_plain_softmax_and_topk_pass_with_default_arguments():
    check_router(made.plain_router)


def test_a_router_in_half_precision_is_judged_at_that_precision():
    def in_own_dtype(logits, k):
        weights, indices = logits.softmax(-1).topk(k)
        return weights / weights.sum(-1, keepdim=True), indices

    check_router(in_own_dtype, max_examples=100)


def test_other_plain_implementations_pass():
    check_capacity_rule(made.token_by_token, max_examples=60)
    check_permutation(made.plain_permute, made.plain_combine, max_examples=60)
    check_experts(made.plain_experts, max_examples=40)


@each(made.BROKEN_ROUTERS)
def test_a_broken_router_is_caught(fn, invariant):
    with caught(invariant):
        check_router(fn, skip=after(invariant, router))


@each(made.BROKEN_RULES)
def test_a_broken_capacity_rule_is_caught(fn, invariant):
    with caught(invariant):
        check_capacity_rule(fn, priority="position", skip=after(invariant, capacity))


@each(made.BROKEN_PAIRS)
def test_a_broken_permutation_is_caught(fn, invariant):
    with caught(invariant):
        check_permutation(*fn, skip=after(invariant, permutation))


@each(made.BROKEN_EXPERTS)
def test_broken_experts_are_caught(fn, invariant):
    with caught(invariant):
        check_experts(fn, skip=after(invariant, experts))


def test_dropping_by_position_is_not_dropping_by_weight():
    with caught("priority"):
        check_capacity_rule(moe_core.apply_capacity, priority="weight")


def test_the_failure_shows_a_small_input_that_reproduces_it():
    with caught("weight_values") as failure:
        check_router(made.softmax_twice, skip=["gradients"])
    case = {"torch": torch, "inf": math.inf}
    for line in str(failure.value).partition("Smallest input:\n")[2].splitlines():
        exec(line.strip(), case)
    logits, k = case["logits"], case["k"]
    assert (logits.shape, k) == ((1, 2), 2)
    assert not torch.allclose(made.softmax_twice(logits, k)[0], made.plain_router(logits, k)[0])


def test_rounding_passes_where_terms_cancel():
    sizes = {"hidden_size": 1, "intermediate_size": 1, "num_experts": 16, "k": 16}
    check_experts(made.plain_experts, dtypes=[torch.bfloat16], max_examples=40, **sizes)


def test_an_exception_in_the_router_stays_attached():
    with caught("runs") as failure:
        check_router(made.fails_without_tokens)
    assert isinstance(failure.value.__cause__, RuntimeError)


def test_a_fault_that_strikes_once_is_still_reported():
    calls = []

    def unlucky(logits, k):
        calls.append(k)
        return 1 / 0 if len(calls) == 20 else made.plain_router(logits, k)

    with caught("runs"):
        check_router(unlucky)


def test_invariants_that_are_not_promised_can_be_switched_off():
    check_router(made.softmax_twice, skip=["weight_values"], max_examples=60)
    check_router(made.forgets_to_normalise, normalize=False, max_examples=40)
    check_capacity_rule(made.renormalises, skip=["weights_kept", "gradients"], max_examples=40)


def test_gradients_are_still_tested_without_a_formula():
    with caught("gradients"):
        check_router(made.detaches_the_denominator, skip=["weight_values"])


def last_of_equals(logits, k):
    weights, indices = moe_core.route(logits.flip(-1), k)
    return weights, torch.where(indices < 0, -1, logits.shape[-1] - 1 - indices)


@pytest.mark.sampled(3)
@pytest.mark.parametrize(
    ("fn", "invariant"),
    [
        (last_of_equals, "ties_to_lowest"),
        (made.plain_router, "forbidden_unused"),
        (lambda logits, k: [t.flip(-1) for t in made.plain_router(logits, k)], "best_first"),
    ],
)
def test_further_invariants_can_be_required(fn, invariant):
    check_router(fn, max_examples=30)
    with caught(invariant):
        check_router(fn, require=[invariant])


def test_a_reference_stands_in_for_the_formula():
    bias = torch.linspace(-0.2, 0.2, 8)

    def biased(logits, k, leak=0.0, factor=1.0):
        scores = logits.float().sigmoid()
        indices = (scores + bias).topk(k).indices
        weights = made.wrong_gradient(scores + leak * bias, factor).gather(-1, indices)
        return weights, indices

    reference = partial(moe_core.route, score="sigmoid", bias=bias, normalize=False)
    options = {"num_experts": 8, "extremes": False, "forbidden": False, "reference": reference}
    check_router(biased, max_examples=40, **options)
    for fn, invariant in [
        (partial(biased, leak=1.0), "matches_reference"),
        (partial(moe_core.route, score="sigmoid", normalize=False), "matches_reference"),
        (partial(biased, factor=0.5), "gradients"),
    ]:
        with caught(invariant):
            check_router(fn, **options)


def test_keywords_fix_the_inputs(device):
    seen = set()

    def spy(logits, k):
        seen.add((logits.shape[1], k, logits.dtype, logits.device.type))
        return moe_core.route(logits, k)

    with torch.no_grad():  # The check turns gradients back on.
        check_router(spy, num_experts=256, k=3, dtypes=[torch.half], device=device, max_examples=20)
    assert seen == {(256, 3, torch.half, device)}


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"skip": ["best"]}, ValueError, "skip='best' is not one of .*'best_experts'"),
        ({"skip": "gradients"}, TypeError, "skip must be a list"),
        ({"require": ["gradients"]}, ValueError, "require='gradients'"),
        ({"k": 5, "num_experts": 4}, ValueError, "k=5 is more than num_experts=4"),
        ({"dtypes": torch.float32}, TypeError, "dtypes must be a list"),
        ({"dtypes": [torch.int64]}, ValueError, "dtypes=torch.int64"),
        ({"max_examples": 0}, ValueError, "max_examples=0"),
        ({"reference": 3}, TypeError, "reference must be callable"),
        ({"score": "tanh"}, ValueError, "score='tanh'"),
        ({"tolerance": -1.0}, ValueError, "tolerance=-1.0"),
    ],
)
def test_bad_options_are_refused(options, error, message):
    with pytest.raises(error, match=message):
        check_router(made.plain_router, **options)


LOGITS, ROUTINGS = strategies.logits(), strategies.routings()
REACHED = {
    "zero tokens": (LOGITS, lambda x: len(x) == 0),
    "ties": (LOGITS, lambda x: (x[:, 1:] == x[:, :-1]).any()),
    "huge": (LOGITS, lambda x: (x > 1e37).any()),
    "tiny": (LOGITS, lambda x: ((x > 0) & (x.double() < 1e-37)).any()),
    "-inf": (LOGITS, lambda x: x.isneginf().any()),
    "bf16": (LOGITS, lambda x: x.dtype == torch.bfloat16),
    "fp16": (LOGITS, lambda x: x.dtype == torch.float16),
    "hot logit": (LOGITS, lambda x: len(x) > 8 and x.argmax(1).min() == x.argmax(1).max() > 0),
    "k = E": (ROUTINGS, lambda pair: pair[0].indices.shape[1] == pair[1] > 2),
    "empty slots": (ROUTINGS, lambda pair: (pair[0].indices < 0).any()),
    "all padding": (strategies.masks((2, 9)), lambda mask: not mask.any()),
    "some padding": (strategies.masks((2, 9)), lambda mask: mask.any() and not mask.all()),
}


@pytest.mark.parametrize("feature", REACHED)
def test_the_strategies_reach(feature):
    strategy, has = REACHED[feature]
    quick = settings(max_examples=1000, derandomize=True, database=None, phases=[Phase.generate])
    assert has(find(strategy, lambda value: bool(has(value)), settings=quick))


def test_only_the_kit_needs_hypothesis():
    code = "import sys; sys.modules['hypothesis'] = None; import moe_core.reference; print('fine')"
    command = [sys.executable, "-c", code + "; import moe_core.testing"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert result.stdout == "fine\n"
    assert "needs Hypothesis; run `pip install hypothesis`" in result.stderr
