"""A state machine whose moves are what training loops do to a layer."""

import contextlib
import copy
import functools
import inspect
import pickle
import tempfile
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import torch
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, precondition, rule
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from moe_core.testing.trial import Violation, running
from moe_torch.distributed import load_checkpoint, save_checkpoint
from moe_torch.layers.common.peft_wrappers import router_weight
from moe_torch.testing.reference import Expected, Reference, Term, attributes_of, state_of
from moe_torch.testing.subject import Subject, seed_all
from moe_torch.training.aux_loss import with_aux_loss
from moe_torch.training.bias import update_bias
from moe_torch.training.configure import configure_routers
from moe_torch.training.gates import find_gates, needs_update
from moe_torch.training.record import RoutingRecord
from moe_torch.training.replay import record_routing, replay_routing
from moe_torch.training.stats import routing_stats

_SEEDS, _FLAGS = st.integers(0, 99), st.booleans()
_RARELY = st.sampled_from([False, False, False, True])


class Abilities(NamedTuple):
    """The moves that even a plain call of this layer, or its class, may not allow."""

    twice: bool = True  # Its output can be its input.
    split_backward: bool = True
    pickle: bool = True


class _InFlight(NamedTuple):
    """A forward whose backward may still come."""

    number: int
    loss: Tensor
    leaves: dict[str, Tensor]
    expected: Expected
    reentrant: bool
    threaded: bool


class Move(NamedTuple):
    method: Callable[..., None]
    arguments: dict[str, Any]


def _move(**strategies: Any) -> Callable[[Callable[..., None]], Any]:
    def decorate(method: Callable[..., None]) -> Any:
        @functools.wraps(method)
        def play(loop: "TrainingLoop", **drawn: Any) -> None:
            loop.play(Move(method, drawn))

        return rule(**strategies)(play)  # type: ignore[no-untyped-call]

    return decorate


class TrainingLoop(RuleBasedStateMachine):
    """After every move, the layer's gradients, counts and state must be the reference's."""

    def __init__(
        self,
        subject: Subject,
        make_reference: Callable[[nn.Module], Reference],
        abilities: Abilities,
    ) -> None:
        super().__init__()
        self.subject, self.abilities = subject, abilities
        self.layer, self.reference = subject.build(), make_reference(subject.build())
        self.moves: list[Move] = []
        self.history: list[str] = []
        self.in_flight: list[_InFlight] = []
        self.forwards = 0
        gates = find_gates(self.layer).values()
        self.is_global = any(policy.rules.balance_scope == "global" for _, policy in gates)
        self.can_repeat = self.reference.is_independent or not self.is_global
        trained: dict[Tensor, str] = {
            p: name for name, p in self.layer.named_parameters() if p.requires_grad
        }
        router = [trained[p] for gate, _ in gates for p in gate.parameters() if p in trained]
        self.parts = {"router": router, "experts": [n for n in trained.values() if n not in router]}
        self.router_weights = [trained[w] for g, _ in gates if (w := router_weight(g)) in trained]
        self.records: list[RoutingRecord] = []

    def play(self, move: Move) -> None:
        """Make a move, if it applies, and check the invariants."""
        self.moves.append(move)
        with running("runs"):
            move.method(self, **move.arguments)
            self.compare()

    @_move(
        seed=_SEEDS,
        padding=st.sampled_from([None, None, 0, -1]),
        checkpoints=st.lists(_FLAGS, max_size=3),  # Whether each is reentrant, innermost first.
        twice=_RARELY,
        replay=st.sampled_from([None, None, 0, -1]),
        replay_inside=_FLAGS,
        record=_RARELY,
        threaded=_RARELY,
        no_grad=_RARELY,
        constant_input=_RARELY,
    )
    def forward(
        self,
        seed: int,
        padding: int | None,
        checkpoints: list[bool],
        replay: int | None,
        **how: bool,
    ) -> None:
        layer, subject = self.layer, self.subject
        how["twice"] &= self.abilities.twice
        how["constant_input"] &= not any(checkpoints)
        how["replay_inside"] &= replay is not None and bool(checkpoints)
        self.forwards += 1
        seed += 100 * self.forwards  # No two have the same tokens.
        options = [f"padding={subject.padding[padding]}"] if padding is not None else []
        options += [f"checkpoint(use_reentrant={reentrant})" for reentrant in checkpoints]
        options += ["replay"] * (replay is not None) + [name for name, on in how.items() if on]
        self.history.append(f"loss{self.forwards} = forward({', '.join(options)})")
        batch = subject.batch(layer, seed, None if padding is None else subject.padding[padding])
        leaves, twins = (batch.leaves(not how["constant_input"]) for _ in range(2))
        source = None if replay is None else self._record(replay)
        times = 1 + how["twice"]

        def replaying(inside: bool) -> Any:
            if source is None or inside != how["replay_inside"]:
                return contextlib.nullcontext()
            return replay_routing(layer, source)

        def model(*tensors: Tensor) -> Tensor:
            with replaying(inside=True):
                return batch.run(layer, times, *tensors)

        def call() -> Tensor:
            function: Callable[..., Tensor] = model
            for reentrant in checkpoints:
                function = functools.partial(checkpoint, function, use_reentrant=reentrant)
            with torch.set_grad_enabled(not how["no_grad"]):
                seed_all(seed)
                return function(*leaves)

        recording = record_routing(layer) if how["record"] else contextlib.nullcontext()
        with replaying(inside=False), recording as record:
            y = _run(call, how["threaded"])
        self._check_holdings(leaves)
        forced = None if source is None else {k: v.clone() for k, v in source.indices.items()}
        with torch.set_grad_enabled(not how["no_grad"]):
            expected = self.reference.forward(batch, twins, times, forced)
        subject.compare("outputs", "the output", y, expected.y)
        if record is not None:
            for name, indices in record.indices.items():
                subject.compare("outputs", "the record", indices, expected.indices[name])
            self.records += [] if how["twice"] else [record]
        if y.requires_grad:
            named = dict(zip(batch.tensors, leaves, strict=True))
            facts = (expected, any(checkpoints), how["threaded"])
            self.in_flight.append(_InFlight(self.forwards, batch.loss(y), named, *facts))

    @precondition(lambda self: self.in_flight)
    @_move(
        terms=st.lists(
            st.tuples(_SEEDS, st.sampled_from([1.0, 0.25, 3.0]), st.sampled_from([1, 1, 1, 0, 2])),
            min_size=1,
            max_size=3,
        ),
        only=st.sampled_from([None, None, None, "input", "router", "experts"]),
        retain=_FLAGS,
        threaded=_RARELY,
    )
    def backward(
        self, terms: list[tuple[int, float, int]], only: str | None, retain: bool, threaded: bool
    ) -> None:
        """A term is a forward, a factor, and how often ``with_aux_loss`` is put around its loss."""
        if not self.in_flight:
            return
        terms = [(place % len(self.in_flight), *rest) for place, *rest in terms]  # type: ignore[misc]
        if self.is_global and any(self.in_flight[place].threaded for place, *_ in terms):
            terms = terms[:1]  # The engine's order, which the global load follows, is by thread.
        chosen = {place: self.in_flight[place] for place, *_ in sorted(terms, reverse=True)}
        targets, retain = self._targets(only, chosen.values()), retain and self.can_repeat
        only = only if targets else None

        total, words = torch.zeros((), dtype=torch.float64), []
        for place, factor, wraps in terms:
            loss, word = chosen[place].loss, f"loss{chosen[place].number}"
            for _ in range(wraps):
                loss, word = with_aux_loss(loss, self.layer), f"with_aux_loss({word})"
            total = total + factor * loss
            words.append(word if factor == 1 else f"{factor} * {word}")
        options = [f"inputs={only}"] * bool(only) + ["retain_graph"] * retain
        self.history.append(
            f"backward({', '.join([' + '.join(words), *options, *['threaded'] * threaded])})"
        )
        ours, theirs = ([pair[side] for pair in targets] or None for side in (0, 1))
        _run(lambda: total.backward(retain_graph=retain, inputs=ours), threaded)
        expected = [
            Term(
                forward.expected,
                sum(factor for p, factor, _ in terms if p == place),
                sum(factor for p, factor, wraps in terms if p == place and wraps),
            )
            for place, forward in chosen.items()
        ]
        self.reference.backward(expected, only, theirs)
        for forward in chosen.values():
            for (name, leaf), twin in zip(
                forward.leaves.items(), forward.expected.leaves, strict=True
            ):
                self.subject.compare_gradients("gradients", name, leaf, twin)
        if not retain:
            self.in_flight = [f for place, f in enumerate(self.in_flight) if place not in chosen]

    @_move(set_to_none=_FLAGS)
    def zero_grad(self, set_to_none: bool) -> None:
        self.history.append(f"zero_grad(set_to_none={set_to_none})")
        self._zero_grad(set_to_none)

    @_move(clear=_FLAGS)
    def step(self, clear: bool) -> None:
        self.history.append("optimizer.step()" + "; zero_grad()" * clear)
        routers = [self.reference.parameters[name] for name in self.router_weights]
        before = [router.detach().clone() for router in routers]
        for side in zip(*self._pairs().values(), strict=True):
            torch.optim.SGD(side, 0.01).step()
        self._weights_changed(not all(map(torch.equal, before, routers)))
        if clear:
            self._zero_grad(True)

    @_move()
    def update_by_hand(self) -> None:
        """Unseen by autograd, and by any sum of the weights."""
        self.history.append("change the router's weight.data")
        for name in self.router_weights:
            for weight in self._pairs()[name]:
                weight.data.copy_(weight.data.roll(1, 0))
        self._weights_changed(True)

    @_move()
    def update_bias(self) -> None:
        if not needs_update(self.layer):
            return
        self.history.append("update_bias(layer)")
        update_bias(self.layer)
        self.reference.update_bias()

    @_move(
        name=st.sampled_from(["z_coef", "balance_coef"]), value=st.sampled_from([0.5, 0.125, 0.0])
    )
    def configure(self, name: str, value: float) -> None:
        if self.is_global and name == "balance_coef":
            value = value or 1.0  # Passes without the global loss do not show where a step ends.
        self.history.append(f"configure_routers(layer, {name}={value})")
        configure_routers(self.layer, **{name: value})
        self.reference.configure(**{name: value})

    @_move(which=st.sampled_from([0, -1]))
    def edit_record(self, which: int) -> None:
        if not self.records:
            return
        self.history.append("edit a record in place")
        for name, (_, policy) in find_gates(self.layer).items():
            indices = self.records[which].indices[name]
            indices.copy_(indices.where(indices < 0, (indices + 1) % policy.rules.num_experts))

    @_move(part=st.sampled_from(["router", "experts"]), frozen=_FLAGS)
    def freeze(self, part: str, frozen: bool) -> None:
        if part == "router" and self.is_global:
            return
        self.history.append(f"{part}.requires_grad_({not frozen})")
        self.in_flight = []
        for name in self.parts[part]:
            for parameter in self._pairs()[name]:
                parameter.requires_grad_(not frozen)

    @_move(pickled=_FLAGS, keep=_FLAGS)
    def copy(self, pickled: bool, keep: bool) -> None:
        pickled &= self.abilities.pickle
        made = "pickle and unpickle layer" if pickled else "deepcopy(layer)"
        self.history.append(f"layer = {made}" if keep else f"train {made}")
        twin = pickle.loads(pickle.dumps(self.layer)) if pickled else copy.deepcopy(self.layer)
        if keep:
            self._replace(twin)
        else:  # Training the copy leaves the original alone.
            batch = self.subject.batch(twin, 0)
            with_aux_loss(batch.run(twin, 1, *batch.leaves(True)).sum(), twin).backward()

    @_move()
    def save_and_load(self) -> None:
        self.history.append("save_checkpoint(layer); layer = make_layer(); load_checkpoint(layer)")
        fresh = self.subject.build(seed=1)
        for ours, twin in zip(fresh.parameters(), self.layer.parameters(), strict=True):
            ours.requires_grad_(twin.requires_grad)
        gates = find_gates(self.layer)
        for name, (_, policy) in find_gates(fresh).items():
            policy.rules = gates[name][1].rules  # A resumed schedule sets them again.
        with tempfile.TemporaryDirectory() as folder:
            save_checkpoint(f"{folder}/run", self.layer)
            load_checkpoint(f"{folder}/run", fresh)
            if self.records:
                self.records[-1].save(f"{folder}/record.pt")
                self.records[-1] = RoutingRecord.load(f"{folder}/record.pt")
        self._replace(fresh)
        self.reference.restart()

    def compare(self) -> None:
        compare = self.subject.compare
        for name, pair in self._pairs().items():
            self.subject.compare_gradients("gradients", name, *pair)
        counts = self.reference.counts()
        for name, stats in routing_stats(self.layer).items():
            compare("counts", f"the load of {name or 'the layer'}", stats.counts, counts[name])
        state = state_of(self.layer)
        for name, expected in self.reference.state().items():
            if name in state:
                compare("state", name, *(torch.as_tensor(v) for v in (state[name], expected)))

    def _check_holdings(self, inputs: list[Tensor]) -> None:
        active = self.subject.trial.active
        given = {tensor.untyped_storage().data_ptr() for tensor in inputs}
        for name, _, _, value in attributes_of(self.layer):
            for tensor in _tensors_in(value):
                if "holds_no_input" in active and tensor.untyped_storage().data_ptr() in given:
                    raise Violation(
                        "holds_no_input",
                        f"{name} keeps an input, which the next forward replaces before this one "
                        "is recomputed; pass it on as an argument",
                    )
                if "holds_no_graph" in active and tensor.grad_fn is not None:
                    raise Violation(
                        "holds_no_graph",
                        f"{name} keeps a tensor with a history, which checkpointing and copying "
                        "break; give a loss to add_loss, and detach anything else",
                    )

    def _record(self, which: int) -> RoutingRecord:
        if not self.records:  # Of other tokens, in a layer with other weights.
            other = self.subject.build(seed=1)
            batch = self.subject.batch(other, 1)
            with record_routing(other) as record, torch.no_grad():
                batch.run(other, 1, *batch.leaves(False))
            self.records.append(record)
        return self.records[which]

    def _pairs(self) -> dict[str, tuple[Tensor, Tensor]]:
        return {n: (p, self.reference.parameters[n]) for n, p in self.layer.named_parameters()}

    def _targets(self, only: str | None, forwards: Iterable[_InFlight]) -> list[tuple[Tensor, ...]]:
        """The pairs of leaves for a split backward; none where torch allows only a whole one."""
        forwards = list(forwards)
        if only is None or not self.abilities.split_backward or any(f.reentrant for f in forwards):
            return []
        pairs: list[tuple[Tensor, ...]]
        if only == "input":
            pairs = [(forward.leaves["x"], forward.expected.leaves[0]) for forward in forwards]
        else:
            pairs = [self._pairs()[name] for name in self.parts[only]]
        return pairs if all(ours.requires_grad for ours, _ in pairs) else []

    def _zero_grad(self, set_to_none: bool) -> None:
        grads = [self.reference.parameters[name].grad for name in self.router_weights]
        cleared = any(grad is not None and (set_to_none or grad.any()) for grad in grads)
        self.reference.weights_or_gradients_changed(cleared)
        self.layer.zero_grad(set_to_none)
        for _, twin in self._pairs().values():
            twin.grad = None if set_to_none or twin.grad is None else twin.grad.zero_()

    def _weights_changed(self, router: bool) -> None:
        self.in_flight = []  # As for any module, their backward would now be wrong.
        self.reference.weights_or_gradients_changed(router)

    def _replace(self, layer: nn.Module) -> None:
        self.layer, self.in_flight = layer, []
        self._zero_grad(True)  # Gradients are neither copied nor saved.


def _run(function: Callable[[], Any], threaded: bool) -> Any:
    if not threaded:
        return function()
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result()


def _tensors_in(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor) and value.numel():
        yield value
    elif isinstance(value, list | tuple | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _tensors_in(item)


def _forward(*checkpoints: bool, **options: Any) -> Move:
    flags = ("twice", "replay_inside", "record", "threaded", "no_grad", "constant_input")
    plain = {"seed": 0, "padding": None, "replay": None} | dict.fromkeys(flags, False)
    arguments = plain | options | {"checkpoints": list(checkpoints)}
    return Move(inspect.unwrap(TrainingLoop.forward), arguments)


def usual_histories() -> Iterator[list[Move]]:
    """Those that are too common in training to leave to chance."""
    options = {"terms": [(0, 0.25, 1)], "only": None, "retain": False, "threaded": False}
    backward = Move(inspect.unwrap(TrainingLoop.backward), options)
    for kinds in ((), (False,), (True,)):
        yield [_forward(*kinds, padding=0), _forward(*kinds, replay=0), backward, backward]
    update, resume = (
        Move(inspect.unwrap(move), {})
        for move in (TrainingLoop.update_bias, TrainingLoop.save_and_load)
    )
    yield [resume, _forward(), backward]
    yield [_forward(), backward, _forward(False), update, backward, resume, update, _forward()]
