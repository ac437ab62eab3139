"""``check_layer``: the histories, and the checks that need none."""

import pickle
import random
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from hypothesis import Phase, settings
from hypothesis.errors import Flaky
from hypothesis.stateful import run_state_machine_as_test
from torch import Tensor, nn

from moe_core import checks
from moe_core.testing.trial import (
    Trial,
    Violation,
    check_callable,
    check_names,
    quiet_settings,
    running,
)
from moe_torch.layers.router.renumbering import renumber_indices_, router_tensors
from moe_torch.layers.router.router import Router
from moe_torch.layers.sparse_mlp import SparseMLP
from moe_torch.testing.histories import Abilities, TrainingLoop, usual_histories
from moe_torch.testing.reference import Reference, Twin, state_of
from moe_torch.testing.shrinking import shortest
from moe_torch.testing.subject import Subject, seed_all
from moe_torch.training.aux_loss import with_aux_loss
from moe_torch.training.bias import update_bias
from moe_torch.training.gates import needs_update

INVARIANTS = (
    *("outputs", "gradients", "counts", "state", "holds_no_input", "holds_no_graph"),
    *("padding_ignored", "follows_renumbering"),
)
OPTIONAL = ("causal", "batch_independent")
_MANY_TOKENS = (4, 16)  # Enough that experts fill up.


# Each has its invariant, the mode, the tokens that stay, and words for what changes.
_INDEPENDENCES = (
    ("causal", True, (slice(None), slice(8)), "other later tokens"),
    ("causal", False, (slice(None), slice(8)), "other later tokens"),
    ("batch_independent", False, (slice(2, 3),), "other sequences around one"),
)


def check_layer(
    make_layer: Callable[[], nn.Module],
    *,
    make_inputs: Callable[[Tensor], Mapping[str, Any]] | None = None,
    skip: Collection[str] = (),
    require: Collection[str] = (),
    tolerance: float = 1e-6,
    max_examples: int = 100,
) -> None:
    """Train a layer through random histories, and compare it with a twin that is run plainly.

    A history mixes forwards under checkpoints, replay and threads, several of them in flight,
    whole, split and repeated backward passes, optimizer steps, ``update_bias``, new coefficients,
    freezing, copying, and saving and loading. It runs on the CPU in fp64, and is seeded.

    - ``runs``: No move raises, as one does if ``choose`` ignores the replayed indices.
    - ``outputs``, ``gradients``, ``counts``: They are the twin's.
    - ``state``: Buffers and numeric attributes are the twin's, also after saving and loading.
    - ``holds_no_input``, ``holds_no_graph``: No input, and no tensor with a history, stays on a
      module.
    - ``padding_ignored``: What padding holds changes no real output, gradient or state.
    - ``follows_renumbering``: The output is the same after the load balancer's renumbering.

    Args:
        make_layer: Builds a small module with at least one ``Router`` in it, from torch's seed.
            It is called as ``layer(x[2, 3, H], mask, **inputs)``, with the first router's H.
        make_inputs: Gives those inputs for an ``x``. It can draw from torch's generator.
        skip: Invariants that you do not promise: ``"outputs"``, ``"gradients"``, ``"counts"``,
            ``"state"``, ``"holds_no_input"``, ``"holds_no_graph"``, ``"padding_ignored"`` or
            ``"follows_renumbering"``.
        require: Further ones that you do, which are tried on ``x[4, 16, H]``: ``"causal"``, or
            ``"batch_independent"`` in evaluation.
        tolerance: The error that passes, as a share of a tensor's largest expected value.
        max_examples: How many random histories to try, of up to 30 moves, after a few usual ones.

    Raises:
        AssertionError: Names the invariant, and shows the shortest history found that breaks it.

    Example:
        >>> check_layer(lambda: SparseMLP(4, 8, 8, router_noisy_policy="jitter"), max_examples=5)
    """
    __tracebackhide__ = True
    if isinstance(make_layer, nn.Module):
        raise TypeError("make_layer is a layer; pass a function that builds one, such as a lambda")
    check_callable("make_layer", make_layer)
    if make_inputs is not None:
        check_callable("make_inputs", make_inputs)
    checks.check_int("max_examples", max_examples)
    subject = Subject(make_layer, make_inputs, Trial(INVARIANTS, skip, tolerance))
    check_names("require", require, OPTIONAL)
    subject.trial.active |= set(require)
    play(subject, Twin, max_examples)


def play(
    subject: Subject,
    make_reference: Callable[[nn.Module], Reference],
    max_examples: int,
    moves: int = 30,
    seeded: bool = True,
) -> None:
    """Run every check, and raise for the shortest history that fails."""
    __tracebackhide__ = True
    options = settings(
        quiet_settings(max_examples),
        phases=[Phase.generate],
        stateful_step_count=moves,
        derandomize=seeded,
    )
    loops: list[TrainingLoop] = []

    def new_loop() -> TrainingLoop:
        loops[:] = [TrainingLoop(subject, make_reference, abilities)]
        return loops[0]

    with _isolated():
        subject.batch(subject.build(), 0)  # A wrong argument is no broken invariant.
        history = ["forward and backward"]
        try:
            abilities = _abilities(subject)
            try:
                for usual in usual_histories():
                    loop = new_loop()
                    for move in usual:
                        loop.play(move)
                run_state_machine_as_test(new_loop, settings=options)  # type: ignore[arg-type]
            except Violation as violation:
                loop, shorter = shortest(new_loop, loops[0], violation)
                history = loop.history
                raise shorter from shorter.__cause__
            except Flaky:
                history = loops[0].history
                raise Violation(
                    "outputs", "a history failed once, and passed when played again"
                ) from None
            history = ["forward and backward, with two values in a padding token"]
            _check_padding(subject)
            history = ["renumber the experts, as LoadBalancer does", "forward"]
            _check_renumbering(subject)
            for invariant, training, stays, change in _INDEPENDENCES:
                history = [f"layer.train({training})", f"forward, and again with {change}"]
                _check_independence(subject, invariant, training, stays)
        except Violation as broken:
            lines = "".join(f"\n  {line}" for line in history)
            raise AssertionError(f"{broken}\nShortest history:{lines}") from broken.__cause__


@contextmanager
def _isolated() -> Iterator[None]:
    """Leave the caller's generators alone, and keep quiet about what histories do on purpose."""
    python, numpy = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng([]), torch.enable_grad(), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "a router's auxiliary|None of the inputs|no training")
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)


def _forward(subject: Subject, layer: nn.Module, padding: float | None = None) -> Tensor:
    """The real tokens' output."""
    batch = subject.batch(layer, 0, padding)
    seed_all(0)
    with running("runs"):
        y = batch.run(layer, 1, *batch.leaves(True))
    return y if batch.mask is None else y[batch.mask]


def _backward(layer: nn.Module, y: Tensor, **options: Any) -> None:
    with running("runs"):
        with_aux_loss(y.square().sum(), layer).backward(**options)


def _works(function: Callable[[], Any]) -> bool:
    try:
        function()
    except Exception:
        return False
    return True


def _abilities(subject: Subject) -> Abilities:
    layer = subject.build()
    can_pickle = _works(lambda: pickle.dumps(layer))
    _backward(layer, y := _forward(subject, layer))
    trained = [parameter for parameter in layer.parameters() if parameter.requires_grad]
    splits = _works(lambda: _backward(layer, _forward(subject, layer), inputs=trained))
    return Abilities(y.shape == subject.batch(layer, 0).tensors["x"].shape, splits, can_pickle)


def _check_padding(subject: Subject) -> None:
    if "padding_ignored" not in subject.trial.active:
        return
    layers = subject.build(), subject.build()
    outputs = [_forward(subject, *pair) for pair in zip(layers, (1.0, -3.0), strict=True)]
    subject.compare("padding_ignored", "the real tokens' output", *outputs)
    for layer, y in zip(layers, outputs, strict=True):
        _backward(layer, y)
    for name, parameter in layers[0].named_parameters():
        subject.compare_gradients("padding_ignored", name, parameter, layers[1].get_parameter(name))
    first, second = (state_of(_updated(layer)) for layer in layers)
    for name in (name for name, value in first.items() if isinstance(value, Tensor)):
        subject.compare("padding_ignored", f"after update_bias, {name}", first[name], second[name])


def _updated(layer: nn.Module) -> nn.Module:
    if needs_update(layer):
        with running("runs"):
            update_bias(layer)
    return layer


def _trained(subject: Subject) -> nn.Module:
    """A layer whose state has left its start, at which all experts may be alike."""
    with torch.enable_grad():
        _backward(layer := subject.build(), _forward(subject, layer))
    return _updated(layer)


@torch.no_grad()
def _check_independence(
    subject: Subject, invariant: str, training: bool, stays: tuple[slice, ...]
) -> None:
    if invariant not in subject.trial.active:
        return
    layer, outputs = _trained(subject).train(training), []
    first = subject.batch(layer, 0, tokens=_MANY_TOKENS)
    for seed in range(4):
        batch = subject.batch(layer, seed, tokens=_MANY_TOKENS)
        for name, kept in first.tensors.items():
            is_by_token = kept.shape[:2] == _MANY_TOKENS
            batch.tensors[name][stays if is_by_token else ...] = kept[stays if is_by_token else ...]
        seed_all(0)
        with running("runs"):
            outputs.append(batch._replace(others=first.others).run(layer, 1, *batch.leaves(False)))
        subject.compare(
            invariant, "the output of the unchanged tokens", outputs[-1][stays], outputs[0][stays]
        )


@torch.no_grad()
def _check_renumbering(subject: Subject) -> None:
    """Of the routers that the load balancer would accept."""
    if "follows_renumbering" not in subject.trial.active:
        return
    before, layer = _trained(subject).eval(), _trained(subject).eval()
    for name, part in layer.named_modules():
        if not (
            isinstance(part, SparseMLP) and isinstance(gate := getattr(part, "gate", None), Router)
        ):
            continue
        held, groups = getattr(part.experts, "num_experts", 0), gate.policy.rules.groups
        try:
            rows, indices = router_tensors(name or "the layer", gate)
        except ValueError as error:
            if gate.renumbering is None:
                continue
            raise Violation("follows_renumbering", str(error)) from None
        if not held or (groups and held != gate.num_experts):
            continue
        order = torch.arange(gate.num_experts)
        order[:held] = order[:held].roll(held // groups[0] if groups else 1)
        for tensor in (*rows.values(), *part.experts.parameters()):
            tensor.copy_(tensor[order[: len(tensor)]])
        for tensor in indices.values():
            renumber_indices_(tensor, order)
    outputs = (_forward(subject, each) for each in (layer, before))
    subject.compare("follows_renumbering", "the output", *outputs)
