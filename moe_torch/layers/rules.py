"""A router's settings, checked once, and the choices that follow from them."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

import moe_core
from moe_core import Routing, checks
from moe_core.capacity import PRIORITIES, capacity_of, token_share
from moe_core.noise import checked_noise_policy
from moe_core.routing import check_route_options
from moe_torch.ops.backend import BACKENDS
from moe_torch.ops.topk import route_logits

# In replayed indices: the record does not cover this token, so it chooses as it would without one.
UNRECORDED = -2


@dataclass(frozen=True)
class Rules:
    """Everything that turns logits into a ``Routing``. ``Router`` documents the fields."""

    num_experts: int
    top_k: int
    policy: str = "top_k"
    score: str = "softmax"
    normalize: bool | None = None
    scale: float = 1.0
    groups: tuple[int, int] | None = None
    group_score: str = "top2_sum"
    noise: str | None = None
    noise_eps: float = 0.01
    capacity_factor_train: float | None = None
    capacity_factor_eval: float | None = None
    min_capacity: int = 4
    drop_priority: str = "position"
    bias_rate: float | None = None
    balance_coef: float = 0.0
    z_coef: float = 0.0
    balance_scope: str = "microbatch"
    backend: str = "auto"
    # Capacity per token as (numerator, denominator), in evaluation and in training.
    _shares: tuple[tuple[int, int] | None, ...] = field(init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        checks.check_int("num_experts", self.num_experts)
        checks.check_int("top_k", self.top_k)
        if self.top_k > self.num_experts:
            raise ValueError(f"top_k={self.top_k} is more than num_experts={self.num_experts}")
        scoring = (self.score, self.normalize, self.scale, self.groups, self.group_score)
        with checks.named_as(k="top_k"):
            check_route_options(self.num_experts, self.top_k, *scoring)
        checks.check_option("policy", self.policy, ("top_k", "sinkhorn", "expert_choice"))
        if self.noise is not None:
            with checks.named_as(eps="noise_eps"):
                checked_noise_policy(self.noise, self.noise_eps, "noise")
        checks.check_int("min_capacity", self.min_capacity, 0)
        checks.check_option("drop_priority", self.drop_priority, PRIORITIES)
        if self.bias_rate is not None:
            checks.check_number("bias_rate", self.bias_rate, 0)
        checks.check_number("balance_coef", self.balance_coef, 0)
        checks.check_number("z_coef", self.z_coef, 0)
        scopes = ("microbatch", "sequence", "global")
        checks.check_option("balance_scope", self.balance_scope, scopes)
        checks.check_option("backend", self.backend, BACKENDS)
        if self.policy != "top_k" and (self.groups is not None or self.bias_rate is not None):
            raise ValueError(
                f"policy={self.policy!r} balances by itself; groups and bias_rate need 'top_k'"
            )
        if self.policy == "expert_choice" and self.normalize:
            raise ValueError("policy='expert_choice' does not normalise; leave normalize unset")
        shares = (self._share("capacity_factor_eval"), self._share("capacity_factor_train"))
        object.__setattr__(self, "_shares", shares)

    def perturbs(self, training: bool) -> bool:
        """Whether the choice differs from a plain top-k of the logits."""
        if self.policy == "expert_choice":
            return True
        return training and (self.noise is not None or self.policy == "sinkhorn")

    def choose(
        self,
        logits: Tensor,
        bias: Tensor | None,
        mask: Tensor | None,
        training: bool,
        replayed: Tensor | None,
    ) -> Routing:
        """The routing before any dropping."""
        if training and self.noise is not None:
            logits = moe_core.add_noise(logits, self.noise, eps=self.noise_eps)
        own = self._select(logits, bias, mask, training)
        return own if replayed is None else self.replay(logits, mask, replayed, own)

    def replay(
        self, logits: Tensor, mask: Tensor | None, replayed: Tensor, own: Routing
    ) -> Routing:
        """Weigh the ``replayed`` indices. A token that is ``UNRECORDED`` keeps its ``own``."""
        unrecorded = (replayed == UNRECORDED).any(-1, keepdim=True)
        by_experts = self.policy == "expert_choice"
        weights, indices = moe_core.route(
            logits,
            self.num_experts if by_experts else self.top_k,
            score=self.score,
            normalize=False if by_experts else self.normalize,
            scale=self.scale,
            mask=mask,
            indices=replayed.masked_fill(unrecorded, -1),
        )
        return Routing(
            torch.where(unrecorded, own.weights, weights),
            torch.where(unrecorded, own.indices, indices),
        )

    def drop(self, routing: Routing, mask: Tensor | None, training: bool) -> Routing:
        """Apply the capacity, if there is one."""
        if self._shares[int(training)] is None or self.policy == "expert_choice":
            return routing
        capacity = self._capacity(routing.indices, mask, training)
        # Evaluation is repeatable, so it draws no lots.
        lots = self.drop_priority == "random"
        priority = "position" if lots and not training else self.drop_priority
        return moe_core.apply_capacity(routing, self.num_experts, capacity, priority=priority)

    def max_rows(self, tokens: int, training: bool) -> int | None:
        """A bound on the filled slots, if a capacity gives one."""
        share = self._shares[int(training)]
        if share is None:
            return None
        rows: int = self.num_experts * capacity_of(tokens, share, self.min_capacity)  # type: ignore[assignment]
        return rows

    def _select(
        self, logits: Tensor, bias: Tensor | None, mask: Tensor | None, training: bool
    ) -> Routing:
        options: dict[str, Any] = {"score": self.score, "scale": self.scale, "mask": mask}
        if self.policy == "expert_choice":
            return moe_core.expert_choice_route(
                logits, self._capacity(logits, mask, training), **options
            )
        options["normalize"] = self.normalize
        if self.policy == "sinkhorn" and training:
            return moe_core.sinkhorn_route(logits, self.top_k, **options)
        options.update(bias=bias, groups=self.groups, group_score=self.group_score)
        return route_logits(logits, self.top_k, backend=self.backend, **options)

    def _capacity(self, rows: Tensor, mask: Tensor | None, training: bool) -> int | Tensor:
        # Padding must not buy room for the real tokens.
        tokens = rows.numel() // rows.shape[-1] if mask is None else torch.count_nonzero(mask)
        return capacity_of(tokens, self._shares[int(training)] or (1, 1), self.min_capacity)

    def _share(self, name: str) -> tuple[int, int] | None:
        factor = getattr(self, name)
        if factor is None and self.policy != "expert_choice":
            return None
        factor = 1.0 if factor is None else factor
        checks.check_number(name, factor, 0, above=True)
        share: tuple[int, int] = token_share(self.num_experts, self.top_k, factor)
        return share


def loss_coefficients(
    balance_coef: float | None, z_coef: float | None, bias_rate: float | None
) -> dict[str, Any]:
    """Fill in the defaults: the usual losses, or none beside a balancing bias."""
    balance, z = (0.01, 0.001) if bias_rate is None else (0.0, 0.0)
    return {
        "balance_coef": balance if balance_coef is None else balance_coef,
        "z_coef": z if z_coef is None else z_coef,
    }
