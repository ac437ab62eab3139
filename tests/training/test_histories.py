"""Any history of a training loop leaves the gradients, counts and bias of a plain model.

No move may raise. ``HISTORIES=5000 pytest tests/training/test_histories.py`` is a long run, with
fresh random numbers. It uses public names only, so it runs on any release.
"""

import contextlib
import copy
import os
import pickle
import tempfile
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import pytest
import torch
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

import moe_torch
from moe_torch import MLPExperts, Router, RoutingRecord, SparseMLP, distributed
from tests.layers.toys import checkpointed
from tests.training.plain import BALANCE, RATE, WIDTH, E, H, K, Plain, Z

pytestmark = pytest.mark.filterwarnings("ignore:a router's auxiliary", "ignore:None of the inputs")

TOKENS = (2, 3)
seeds, flags = st.integers(0, 99), st.booleans()
rarely = st.sampled_from([False, False, False, True])
PARTS = {"router": ["gate.weight"], "experts": ["experts.gate_up_proj", "experts.down_proj"]}


class Forward(NamedTuple):
    """One whose backward may still come."""

    losses: tuple  # Ours and the plain model's, like the inputs.
    inputs: tuple
    calls: list
    reentrant: bool
    threaded: bool


def draw(seed, *shape):
    return torch.randn(shape, dtype=torch.float64, generator=torch.Generator().manual_seed(seed))


def run(function, threaded):
    if not threaded:
        return function()
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result()


class TrainingLoop(RuleBasedStateMachine):
    @initialize(is_global=flags, recompute=st.sampled_from([None, "full", "adaptive"]))
    def build(self, is_global, recompute):
        self.options = is_global, recompute
        self.layer = self.new_layer()
        for seed, parameter in enumerate(self.layer.parameters()):
            parameter.data.copy_(draw(seed, *parameter.shape) / 2)
        self.plain = Plain(self.layer.state_dict(), is_global)
        self.in_flight = []
        choices = (draw(seed, *TOKENS, E).argsort()[..., :K] for seed in range(2))
        self.records = [RoutingRecord({"": indices}) for indices in choices]

    def new_layer(self):
        is_global, recompute = self.options
        losses = {"balance_coef": BALANCE, "z_coef": Z, "bias_rate": RATE}
        scope = "global" if is_global else "microbatch"
        gate = Router(H, E, K, score="sigmoid", balance_scope=scope, **losses)
        return SparseMLP.from_parts(gate, MLPExperts(E, H, WIDTH, recompute=recompute)).double()

    def pairs(self):
        return [(p, self.plain.parameters[name]) for name, p in self.layer.named_parameters()]

    @rule(
        seed=seeds,
        padding=st.sampled_from([None, None, 1.0, torch.nan]),
        checkpoints=st.lists(flags, max_size=3),  # Whether each is reentrant, innermost first.
        twice=rarely,
        replay=st.sampled_from([None, None, 0, -1]),
        replay_inside=flags,
        record=rarely,
        threaded=rarely,
        no_grad=rarely,
        constant_input=rarely,
    )
    def forward(self, seed, padding, checkpoints, twice, replay, **how):
        x, mask = draw(seed, *TOKENS, H), torch.ones(TOKENS, dtype=torch.bool)
        if padding is not None:
            x[1, 2], mask[1, 2] = padding, False
        wants_grad = any(checkpoints) or not how["constant_input"]
        inputs = tuple(x.clone().requires_grad_(wants_grad) for _ in range(2))
        source, layer = None if replay is None else self.records[replay], self.layer

        def replaying(inside):
            wanted = source is not None and inside == how["replay_inside"]
            return moe_torch.replay_routing(layer, source) if wanted else contextlib.nullcontext()

        def model(x):
            with replaying(inside=True):
                for _ in range(1 + twice):
                    x = layer(x, None if padding is None else mask).tanh()
            return x

        def call():
            function = model
            for reentrant in checkpoints:
                function = checkpointed(function, reentrant)
            with torch.set_grad_enabled(not how["no_grad"]):
                return function(inputs[0])

        recording = moe_torch.record_routing(layer) if how["record"] else contextlib.nullcontext()
        with replaying(inside=False), recording as record:
            y = run(call, how["threaded"])
        expected, calls = inputs[1], []
        for _ in range(1 + twice):
            forced = None if source is None else source.indices[""].clone()
            expected, plain_call = self.plain.forward(expected, mask, forced)
            expected, calls = expected.tanh(), [*calls, plain_call]
        torch.testing.assert_close(y, expected, rtol=1e-9, atol=1e-12)
        if record is not None:
            assert torch.equal(record.indices[""], torch.cat([c.indices for c in calls], 1))
            self.records += [] if twice else [record]
        if how["no_grad"]:
            return
        for plain_call in calls:
            if not plain_call.reaches_router:  # No backward can tell it to count.
                self.plain.count(plain_call)
        if expected.requires_grad:
            losses = tuple((t * draw(seed + 1, *t.shape)).sum() for t in (y, expected))
            self.in_flight.append(Forward(losses, inputs, calls, any(checkpoints), how["threaded"]))

    @precondition(lambda self: self.in_flight)
    @rule(
        terms=st.lists(
            st.tuples(seeds, st.sampled_from([1.0, 0.25, 3.0]), st.sampled_from([1, 1, 1, 0, 2])),
            min_size=1,
            max_size=3,
        ),
        only=st.sampled_from([None, None, None, "input", "router", "experts"]),
        retain=flags,
        threaded=rarely,
    )
    def backward(self, terms, only, retain, threaded):
        """A term is a forward, a factor, and how often ``with_aux_loss`` is put around its loss."""
        terms = [(number % len(self.in_flight), *rest) for number, *rest in terms]
        if self.plain.is_global and any(self.in_flight[number].threaded for number, *_ in terms):
            terms = terms[:1]  # The engine's order, which the global load follows, is by thread.
        chosen = {number: self.in_flight[number] for number, *_ in sorted(terms, reverse=True)}
        targets = self.targets(only, chosen.values())

        ours = plain = 0
        for number, factor, wraps in terms:
            loss = chosen[number].losses[0]
            for _ in range(wraps):
                loss = moe_torch.with_aux_loss(loss, self.layer)
            ours, plain = ours + factor * loss, plain + factor * chosen[number].losses[1]
        for number, forward in chosen.items():
            scale = sum(factor for n, factor, wraps in terms if n == number and wraps)
            for call in reversed(forward.calls):
                self.plain.count(call)
                # The experts lie behind a router only where the layer has run before it.
                skipped = targets and only == "experts" and call is forward.calls[0]
                if call.reaches_router and not skipped:
                    plain = plain + scale * self.plain.aux_loss(call)
        wanted = [list(side) for side in zip(*targets, strict=True)] or [None, None]
        run(lambda: ours.backward(retain_graph=retain, inputs=wanted[0]), threaded)
        plain.backward(retain_graph=retain, inputs=wanted[1])
        for forward in chosen.values():
            self.assert_same_gradients(*forward.inputs)
        if not retain:
            self.in_flight = [f for n, f in enumerate(self.in_flight) if n not in chosen]

    def targets(self, only, forwards):
        """The pairs of leaves for a split backward; none where torch allows only a whole one."""
        if only is None or any(forward.reentrant for forward in forwards):
            return []
        if only == "input":
            pairs = [forward.inputs for forward in forwards]
        else:
            pairs = [(self.layer.get_parameter(n), self.plain.parameters[n]) for n in PARTS[only]]
        return pairs if all(ours.requires_grad for ours, _ in pairs) else []

    @rule(set_to_none=flags)
    def skip_step(self, set_to_none):
        grad = self.plain.parameters["gate.weight"].grad
        if grad is not None and (set_to_none or grad.any()):
            self.plain.end_step()
        self.layer.zero_grad(set_to_none)
        for _, twin in self.pairs():
            twin.grad = None if set_to_none or twin.grad is None else twin.grad.zero_()

    @rule(clear=flags)
    def take_step(self, clear):
        router = self.plain.parameters["gate.weight"]
        before = router.detach().clone()
        for side in zip(*self.pairs(), strict=True):
            torch.optim.SGD(side, 0.01).step()
        self.weights_changed(not torch.equal(before, router))
        if clear:
            self.skip_step(True)

    @rule()
    def update_by_hand(self):
        """Unseen by autograd, and by any sum of the weights."""
        for router in self.pairs()[0]:
            router.data.copy_(router.data.roll(1, 0))
        self.weights_changed(True)

    def weights_changed(self, router):
        self.in_flight = []  # As for any module, their backward would now be wrong.
        if router:
            self.plain.end_step()

    @rule()
    def update_bias(self):
        moe_torch.update_bias(self.layer)
        self.plain.update_bias()

    @rule(which=st.sampled_from([0, -1]))
    def edit_record(self, which):
        indices = self.records[which].indices[""]
        indices.copy_(indices.where(indices < 0, (indices + 1) % E))

    @rule(part=st.sampled_from(list(PARTS)), frozen=flags)
    def freeze(self, part, frozen):
        if part == "router" and self.plain.is_global:
            return
        self.in_flight = []
        for name in PARTS[part]:
            for parameter in (self.layer.get_parameter(name), self.plain.parameters[name]):
                parameter.requires_grad_(not frozen)

    @rule(pickled=flags, keep=flags)
    def copy(self, pickled, keep):
        twin = pickle.loads(pickle.dumps(self.layer)) if pickled else copy.deepcopy(self.layer)
        if keep:
            self.replace(twin)
        else:  # Training the copy leaves the original alone.
            loss = twin(draw(0, *TOKENS, H).requires_grad_()).sum()
            moe_torch.with_aux_loss(loss, twin).backward()

    @rule()
    def save_and_load(self):
        fresh = self.new_layer()
        for ours, twin in zip(fresh.parameters(), self.layer.parameters(), strict=True):
            ours.requires_grad_(twin.requires_grad)
        with tempfile.TemporaryDirectory() as folder:
            self.records[-1].save(f"{folder}/record.pt")
            distributed.save_checkpoint(f"{folder}/run", self.layer)
            distributed.load_checkpoint(f"{folder}/run", fresh)
            self.records[-1] = RoutingRecord.load(f"{folder}/record.pt")
        self.replace(fresh)
        self.plain.counts.zero_()  # Statistics start afresh; the bias's counts carry over.
        self.plain.end_step()

    def replace(self, layer):
        self.layer, self.in_flight = layer, []
        self.skip_step(True)  # Gradients are neither copied nor saved.

    @invariant()
    def gradients_counts_and_bias_are_the_plain_models(self):
        for pair in self.pairs():
            self.assert_same_gradients(*pair)
        assert moe_torch.routing_stats(self.layer)[""].counts.tolist() == self.plain.counts.tolist()
        assert self.layer.gate.e_score_correction_bias.tolist() == self.plain.bias.tolist()

    def assert_same_gradients(self, *pair):
        grads = (torch.zeros_like(t) if t.grad is None else t.grad for t in pair)
        torch.testing.assert_close(*grads, rtol=1e-9, atol=1e-11)


LONG = int(os.environ.get("HISTORIES", 0))
TestTrainingLoop = TrainingLoop.TestCase
TestTrainingLoop.settings = settings(
    max_examples=LONG or 150,
    stateful_step_count=40,
    derandomize=not LONG,
    deadline=None,
    database=None,
)
