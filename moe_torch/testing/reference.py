"""What a history should give: by default, the result of a twin layer that is run plainly."""

import contextlib
import copy
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn

from moe_torch.layers.ledger.ledger import Ledger
from moe_torch.layers.router.policy import RoutingPolicy
from moe_torch.testing.subject import Batch, seed_all
from moe_torch.training.aux_loss import with_aux_loss
from moe_torch.training.bias import update_bias
from moe_torch.training.configure import configure_routers
from moe_torch.training.gates import find_gates
from moe_torch.training.record import RoutingRecord
from moe_torch.training.replay import record_routing, replay_routing
from moe_torch.training.stats import routing_stats

_OF_EVERY_MODULE = frozenset(vars(nn.Module()))


class Expected(NamedTuple):
    """A forward of the reference. ``memo`` is what its backward needs."""

    y: Tensor
    indices: Mapping[str, Tensor]
    leaves: list[Tensor]
    memo: Any


class Term(NamedTuple):
    """A forward's part in a backward: the factors on its loss, and on its auxiliary losses."""

    forward: Expected
    factor: float
    aux_factor: float


class Reference(Protocol):
    """Follows a history without checkpoints, threads, copies or files.

    Attributes:
        parameters: By the layer's names.
        is_independent: It works out the counts and the global load by itself. Otherwise they come
            from plain passes, which cannot mimic every order of backward.
    """

    parameters: Mapping[str, Tensor]
    is_independent: bool

    def forward(
        self, batch: Batch, leaves: list[Tensor], times: int, replayed: Mapping[str, Tensor] | None
    ) -> Expected: ...

    def backward(
        self, terms: Sequence[Term], only: str | None, inputs: list[Tensor] | None
    ) -> None:
        """The terms are in the engine's order: the latest forward first."""

    def weights_or_gradients_changed(self, router: bool) -> None:
        """``router`` says that its weight has changed, or its gradient has been cleared."""

    def update_bias(self) -> None: ...

    def configure(self, **settings: Any) -> None: ...

    def restart(self) -> None:
        """The layer has been loaded from a checkpoint."""

    def counts(self) -> Mapping[str, Tensor]: ...

    def state(self) -> Mapping[str, Any]:
        """As ``state_of`` the layer."""


class _Memo:
    def __init__(self, run: Any, batch: Batch, before: dict[str, Any]) -> None:
        self.run, self.batch, self.before = run, batch, before
        self.counted = False


class Twin:
    """The same layer, with one forward in flight: a backward first repeats its forward."""

    is_independent = False

    def __init__(self, layer: nn.Module) -> None:
        self.layer = layer
        self.parameters: Mapping[str, Tensor] = dict(layer.named_parameters())
        self._ledgers = [policy.ledger for _, policy in find_gates(layer).values()]

    def forward(
        self, batch: Batch, leaves: list[Tensor], times: int, replayed: Mapping[str, Tensor] | None
    ) -> Expected:
        def run() -> Tensor:
            seed_all(batch.seed)
            if replayed is None:
                return batch.run(self.layer, times, *leaves)
            with replay_routing(self.layer, RoutingRecord(replayed)):
                return batch.run(self.layer, times, *leaves)

        memo = _Memo(run, batch, _snapshot(self.layer))
        with record_routing(self.layer) as record:
            y = run()
        return Expected(y.detach(), record.indices, leaves, memo)

    def backward(
        self, terms: Sequence[Term], only: str | None, inputs: list[Tensor] | None
    ) -> None:
        now = _snapshot(self.layer)
        for (*_, memo), factor, aux_factor in terms:
            _restore(self.layer, memo.before)
            with self._not_counting():
                loss = memo.batch.loss(memo.run())
            loss = (factor - aux_factor) * loss + aux_factor * with_aux_loss(loss, self.layer)
            with self._not_counting() if memo.counted else contextlib.nullcontext():
                loss.backward(inputs=inputs)
            memo.counted = True
        _restore(self.layer, now)

    def weights_or_gradients_changed(self, router: bool) -> None:
        """Its own routers see that."""

    def update_bias(self) -> None:
        update_bias(self.layer)

    def configure(self, **settings: Any) -> None:
        configure_routers(self.layer, **settings)

    def restart(self) -> None:
        routing_stats(self.layer, reset=True)
        for ledger in self._ledgers:
            ledger.end_step()

    def counts(self) -> Mapping[str, Tensor]:
        return {name: stats.counts for name, stats in routing_stats(self.layer).items()}

    def state(self) -> Mapping[str, Any]:
        return state_of(self.layer)

    @contextlib.contextmanager
    def _not_counting(self) -> Iterator[None]:
        names = ("counts", "histogram", "statistics", "progress")
        saved = [
            copy.deepcopy({name: vars(each)[name] for name in names}) for each in self._ledgers
        ]
        yield
        for ledger, own in zip(self._ledgers, saved, strict=True):
            vars(ledger).update(own)


def attributes_of(layer: nn.Module) -> Iterator[tuple[str, nn.Module, str, Any]]:
    """``(full name, module, name, value)`` of all that the modules hold beside parameters."""
    for prefix, module in layer.named_modules():
        own = {**vars(module), **dict(module.named_buffers(recurse=False))}
        for name, value in () if isinstance(module, Ledger) else own.items():
            if name not in _OF_EVERY_MODULE:
                yield f"{prefix}.{name}".lstrip("."), module, name, value


def state_of(layer: nn.Module) -> dict[str, Any]:
    """Buffers and other tensors, and the numbers that modules of the user's own hold."""
    return {
        key: value
        for key, module, _, value in attributes_of(layer)
        if isinstance(value, Tensor)
        or (isinstance(value, int | float) and not type(module).__module__.startswith("moe_torch."))
    }


def _snapshot(layer: nn.Module) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, module, _, value in attributes_of(layer):
        if isinstance(value, Tensor):
            found[key] = value.detach().clone()
        elif isinstance(value, torch.Generator):
            found[key] = value.get_state()
        elif isinstance(value, int | float) or isinstance(module, RoutingPolicy):
            found[key] = value
    return found


def _restore(layer: nn.Module, snapshot: dict[str, Any]) -> None:
    for key, module, name, value in list(attributes_of(layer)):
        if key not in snapshot:
            continue
        if isinstance(value, torch.Generator):
            value.set_state(snapshot[key])
        else:
            saved = snapshot[key]
            setattr(module, name, saved.clone() if isinstance(saved, Tensor) else saved)
