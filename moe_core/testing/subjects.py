"""A router under test, whether it is a function or a module of ``moe_torch``."""

import copy
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from moe_core.testing.trial import Violation, check_callable, checked_pair, checked_routing

Router = Callable[[Tensor, int], tuple[Tensor, Tensor]]


class Module:
    """A copy of a ``moe_torch.Router``, as a function of logits. It is in evaluation.

    This package cannot import that class, so it goes by its methods.
    """

    def __init__(self, router: Any, device: torch.types.Device) -> None:
        for name in set(router._inputs.required) - {"hidden_states"}:
            raise TypeError(
                f"fn needs the input {name!r}, which logits do not give; test it with "
                "moe_torch.testing.check_layer"
            )
        self._router, self.rules = copy.deepcopy(router).to(device).eval(), router.policy.rules
        rules, is_biased = self.rules, router.e_score_correction_bias is not None
        has_rule = rules.groups or rules.capacity_factor_eval or rules.policy == "expert_choice"
        self.is_top_k = not (router._has_own_choice or is_biased or has_rule)

    def __call__(self, logits: Tensor, k: int) -> tuple[Tensor, Tensor]:
        routing: tuple[Tensor, Tensor] = self._router._route_logits(logits)
        return routing

    @torch.no_grad()
    def in_training(self, logits: Tensor, k: int) -> tuple[Tensor, Tensor]:
        """With the same noise in each call."""
        devices = [] if logits.is_cpu else [logits.device]
        with torch.random.fork_rng(devices, device_type=logits.device.type):
            torch.manual_seed(0) if devices else torch.default_generator.manual_seed(0)
            self._router.train()
            try:
                return self(logits, k)
            finally:
                self._router.eval()

    def checked_size(self, name: str, given: int | None, own: int) -> int:
        if given not in (None, own):
            raise ValueError(f"{name}={given}, but the router has {own}; leave it out")
        return own


def as_function(fn: Any, device: torch.types.Device) -> Router:
    if hasattr(fn, "_route_logits"):
        return Module(fn, device)
    check_callable("fn", fn)
    return fn  # type: ignore[no-any-return]


def checked_slots(result: object, tokens: Sequence[int]) -> tuple[Tensor, Tensor]:
    """A routing of these tokens, with any number of slots."""
    weights, _ = checked_pair(result, "weights, indices")
    if isinstance(weights, Tensor) and weights.dim() != len(tokens) + 1:
        expected = ", ".join([*map(str, tokens), "slots"])
        raise Violation(
            "shapes", f"weights has shape {tuple(weights.shape)}; expected ({expected})"
        )
    return checked_routing(
        result, (*tokens, weights.shape[-1] if isinstance(weights, Tensor) else 0)
    )


def padded(*routings: Sequence[Tensor]) -> list[tuple[Tensor, Tensor]]:
    """With equally many slots, of which the new ones are empty."""
    slots = max(indices.shape[-1] for _, indices in routings)
    return [
        (
            functional.pad(w, (0, slots - w.shape[-1])),
            functional.pad(i, (0, slots - i.shape[-1]), value=-1),
        )
        for w, i in routings
    ]
