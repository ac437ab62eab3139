"""Running a ``Router`` subclass's ``choose``: its inputs, what it adds, and checks of it."""

import inspect
import threading
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from moe_core import Routing, checks
from moe_torch import internals
from moe_torch.layers.router.rules import UNRECORDED, Rules

_OWN_LOSSES = ("balance", "sequence_balance", "z")


class Inputs(NamedTuple):
    """The keywords that a ``choose`` takes."""

    names: tuple[str, ...]
    required: tuple[str, ...]
    takes_any: bool

    @classmethod
    def of(cls, owner: str, choose: Callable[..., Any]) -> "Inputs":
        signature = inspect.signature(choose)
        try:
            bound = signature.bind_partial(None, None, None).arguments
        except TypeError:
            raise TypeError(
                f"{owner}.choose must start with (self, logits, mask, indices=None), "
                f"got {signature}"
            ) from None
        rest = [p for name, p in signature.parameters.items() if name not in bound]
        named = [p for p in rest if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)]
        required = tuple(p.name for p in named if p.default is p.empty)
        takes_any = any(p.kind is p.VAR_KEYWORD for p in rest)
        return cls(tuple(p.name for p in named), required, takes_any)

    def check(self, owner: str, given: Mapping[str, Any]) -> None:
        for name in given:
            if name not in self.names and not self.takes_any:
                known = ", ".join(dict.fromkeys([*self.names, "router_input", "sequence_ids"]))
                raise TypeError(
                    f"{owner} got the unknown input {name!r}, and a layer with it takes {known}; "
                    "to add one, make it a keyword of choose in a subclass of Router"
                )
        for name in self.required:
            if name not in given:
                raise TypeError(f"{owner} needs the input {name!r}; call layer(x, {name}=...)")


class Call:
    """What ``choose`` reads from its router and adds to it, for the length of one call."""

    def __init__(self, rules: Rules, buffers: Mapping[str, Tensor]) -> None:
        self.rules, self.buffers = rules, buffers
        # It reads these, so that a write changes nothing, and shows however it was made.
        self.copies = {name: tensor.clone() for name, tensor in buffers.items()}
        self.losses: dict[str, Tensor] = {}
        self.statistics: dict[str, Tensor] = {}

    def add_statistic(self, owner: str, name: str, value: Tensor) -> None:
        if not (isinstance(name, str) and name.isidentifier()) or name in self.statistics:
            raise ValueError(
                f"{owner}.add_statistic got name={name!r}; use a word such as 'cutoff', once in a "
                "call of choose"
            )
        if not isinstance(value, Tensor) or value.is_complex():
            raise TypeError(
                f"{owner}.add_statistic got {_described(value)} for {name!r}; pass a real tensor"
            )
        self.statistics[name] = value.detach().clone()

    def add_loss(self, owner: str, name: str, value: Tensor) -> None:
        if not (isinstance(name, str) and name.isidentifier()) or name in _OWN_LOSSES:
            raise ValueError(
                f"{owner}.add_loss got name={name!r}; use a word such as 'entropy', other than "
                f"{', '.join(_OWN_LOSSES)}"
            )
        if not (isinstance(value, Tensor) and value.is_floating_point() and value.numel() == 1):
            raise ValueError(
                f"{owner}.add_loss got {_described(value)} for {name!r}; reduce it to one "
                "floating-point number, in a tensor"
            )
        value = value.reshape(())
        self.losses[name] = self.losses[name] + value if name in self.losses else value


class RunningCall:
    """A router's ``Call`` on this thread, if there is one. A copy has none."""

    def __init__(self) -> None:
        self._thread = threading.local()
        self._set(None)  # Or a graph would be compiled again once the attribute is there.

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), ()

    def get(self) -> Call | None:
        call: Call | None = getattr(self._thread, "call", None)
        return call

    def run(self, call: Call, function: Callable[[], Any]) -> Any:
        outer = self.get()
        internals.with_side_effects(self._set, call)
        try:
            return function()
        finally:
            internals.with_side_effects(self._set, outer)

    def _set(self, call: Call | None) -> None:
        self._thread.call = call


class OwnChoice(NamedTuple):
    """A subclass's ``choose``, with the inputs of one forward.

    Attributes:
        buffers: The router's own, but for the selection bias.
        nested: Those of its children, which ``choose`` reads themselves.
        has_state: Whether the class has an ``update``.
    """

    owner: str
    choose: Callable[..., Any]
    inputs: Mapping[str, Any]
    running: RunningCall
    buffers: Mapping[str, Tensor]
    nested: Mapping[str, Tensor]
    has_state: bool

    def __call__(
        self, call: Call, logits: Tensor, mask: Tensor | None, replayed: Tensor | None
    ) -> Routing:
        """The routing before any dropping. Its losses are left in ``call``."""
        if mask is None:
            mask = torch.ones(logits.shape[:-1], dtype=torch.bool, device=logits.device)
        if replayed is not None:
            replayed = self._completed(call, logits, mask, replayed)
        # A copy, or a change in place would also change what the result is compared with.
        given = None if replayed is None else replayed.clone()
        before = {**call.buffers, **{name: t.clone() for name, t in self.nested.items()}}
        result = self.running.run(call, lambda: self.choose(logits, mask, given, **self.inputs))
        for name, after in {**call.copies, **self.nested}.items():
            _require(is_same(before[name], after), write_refusal(self.owner, name))
        weights, indices = self._checked(result, logits, mask)
        if replayed is not None:
            same = (
                (indices == replayed).all() if indices.shape == replayed.shape else mask.any() < 0
            )
            _require(
                same,
                f"{self.owner}.choose returned other indices than the replayed ones; when its "
                "indices argument is not None, weigh those experts and return them in that order",
            )
        weights = weights.to(logits.dtype).masked_fill(indices < 0, 0)
        if logits.requires_grad and not weights.requires_grad:
            # Backward must still come here to count, and DDP waits for the router's gradient.
            weights = weights + logits[..., :0].sum()
        return Routing(weights, indices)

    def _completed(self, call: Call, logits: Tensor, mask: Tensor, replayed: Tensor) -> Tensor:
        """The replayed indices, with the router's own where the record has none."""
        unrecorded = (replayed == UNRECORDED).any(-1, keepdim=True)
        if unrecorded.any():
            with torch.no_grad():
                own = self(Call(call.rules, call.buffers), logits, mask, None).indices
            checks.check_shape("record.indices", replayed, own.shape, f"as {self.owner} chooses")
            replayed = torch.where(unrecorded, own, replayed)
        return replayed.masked_fill(~mask[..., None], -1)

    def _checked(self, result: Any, logits: Tensor, mask: Tensor) -> Routing:
        tokens, num_experts = tuple(logits.shape[:-1]), logits.shape[-1]
        parts = result if isinstance(result, tuple) else (result,)
        fits = len(parts) == 2 and all(isinstance(part, Tensor) for part in parts)
        if fits:
            weights, indices = parts
            fits = weights.shape == indices.shape and weights.dim() == logits.dim()
            fits = fits and weights.shape[:-1] == tokens and weights.shape[-1] > 0
            fits = fits and weights.device == indices.device == logits.device
            fits = fits and weights.is_floating_point() and indices.dtype in checks.INDEX_DTYPES
        if not fits:
            raise ValueError(
                f"{self.owner}.choose returned {' and '.join(map(_described, parts))}; return "
                f"Routing(weights, indices), floats and signed integers on {logits.device}, both "
                f"of shape ({', '.join([*map(str, tokens), 'slots'])})"
            )
        indices = indices.long().masked_fill(~mask[..., None], -1)
        _require(
            ((indices >= -1) & (indices < num_experts)).all(),
            f"{self.owner}.choose returned an index that is no expert's; use 0 to num_experts - 1, "
            "or -1 for an empty slot",
        )
        return Routing(weights, checks.checked_indices(indices, num_experts))


def write_refusal(owner: str, name: str) -> str:
    return (
        f"{owner}.choose changes the buffer {name}, which a recomputation would change again; give "
        "the value to self.add_statistic, and change it in a method update(self, statistics)"
    )


def is_same(first: Tensor, second: Tensor) -> Tensor:
    if first.shape != second.shape:
        return first.new_zeros((), dtype=torch.bool)
    return ((first == second) | (first != first) & (second != second)).all()


def _require(holds: Tensor, message: str) -> None:
    if checks.is_readable(holds):
        if not holds:
            raise ValueError(message)
    elif not (checks.in_transform(holds) or holds.is_meta):
        internals.assert_on_device(holds, message)


def _described(value: Any) -> str:
    if not isinstance(value, Tensor):
        return f"a {type(value).__name__}"
    return f"{value.dtype} of shape {tuple(value.shape)} on {value.device}"
