"""A router's settings, checked once, and the choices that follow from them."""

import zlib
from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

import moe_core
from moe_core import Routing, checks
from moe_core.capacity import PRIORITIES, capacity_of, token_share
from moe_core.noise import checked_noise_policy, perturb
from moe_core.quantiles import check_share
from moe_core.routing import check_route_options
from moe_torch.ops.backend import BACKENDS
from moe_torch.ops.topk import route_logits

# In replayed indices: the record does not cover this token, so it chooses as it would without one.
UNRECORDED = -2
# The settings that a compiled graph does not depend on.
_SCHEDULED = (
    "balance_coef",
    "sequence_balance_coef",
    "z_coef",
    "noise_eps",
    "noise_std",
    "bias_rate",
)


class Coefficients(NamedTuple):
    """What a schedule changes. A compiled graph has them as tensors, so it need not recompile."""

    balance: float | Tensor
    sequence_balance: float | Tensor
    z: float | Tensor
    noise: float | Tensor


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
    noise_std: float | None = None
    capacity_factor_train: float | None = None
    capacity_factor_eval: float | None = None
    min_capacity: int = 4
    drop_priority: str = "position"
    bias_rate: float | None = None
    bias_rule: str = "sign"
    balance_coef: float = 0.0
    sequence_balance_coef: float = 0.0
    z_coef: float = 0.0
    balance_scope: str = "microbatch"
    backend: str = "auto"
    # A forward reads these in place of the scheduled settings.
    has_bias: bool = field(init=False, repr=False, compare=False)
    losses: tuple[str, ...] = field(init=False, repr=False, compare=False)
    # This is the scope of the balance loss, if that is on.
    balance: str | None = field(init=False, repr=False, compare=False)
    balances_sequences: bool = field(init=False, repr=False, compare=False)
    coefficients: Coefficients = field(init=False, repr=False, compare=False)
    # These hold, on the CPU, the coefficients and then a digest of all other settings. Each is
    # 0-d, as the compiler would tie a dimension to any dynamic one of the same size.
    as_tensors: tuple[Tensor, ...] = field(init=False, repr=False, compare=False)
    _has_noise_size: bool = field(init=False, repr=False, compare=False)
    # These are the capacity per token as (numerator, denominator), in evaluation and in training.
    _shares: tuple[tuple[int, int] | None, ...] = field(init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        checks.check_int("num_experts", self.num_experts)
        checks.check_int("top_k", self.top_k)
        if self.top_k > self.num_experts:
            raise ValueError(f"top_k={self.top_k} is more than num_experts={self.num_experts}")
        with checks.named_as(k="top_k"):
            self.check_experts(self.num_experts)
        checks.check_option("policy", self.policy, ("top_k", "sinkhorn", "expert_choice"))
        if self.noise is not None:
            with checks.named_as(eps="noise_eps", std="noise_std"):
                noise = checked_noise_policy(self.noise, self.noise_eps, self.noise_std, "noise")
            object.__setattr__(self, "noise", noise)
        if self.noise_std is not None and self.noise != "gaussian":
            raise ValueError(
                f"noise_std={self.noise_std} needs noise='gaussian', not {self.noise!r}; set that, "
                "or noise_std=None"
            )
        checks.check_int("min_capacity", self.min_capacity, 0)
        checks.check_option("drop_priority", self.drop_priority, PRIORITIES)
        if self.bias_rate is not None:
            checks.check_number("bias_rate", self.bias_rate, 0)
        checks.check_number("balance_coef", self.balance_coef, 0)
        checks.check_option("bias_rule", self.bias_rule, ("sign", "quantile"))
        if self.bias_rule == "quantile":
            self._check_quantile()
        checks.check_number("sequence_balance_coef", self.sequence_balance_coef, 0)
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
        self._derive()

    def settings(self) -> dict[str, Any]:
        return {each.name: getattr(self, each.name) for each in fields(self) if each.init}

    def changed(self, owner: str, settings: Mapping[str, Any]) -> "Rules":
        """These rules with other settings, for a router that exists. Errors name the ``owner``."""
        for name in settings:
            if name not in SETTINGS:
                raise TypeError(f"{owner} has no setting {name!r}; use {', '.join(SETTINGS)}")
        rate = settings.get("bias_rate", self.bias_rate)
        if self.has_bias and rate is None:
            raise ValueError(f"{owner} already has a balancing bias; bias_rate=0.0 holds it still")
        if not self.has_bias and (rate is not None or settings.get("bias_rule", "sign") != "sign"):
            raise ValueError(f"{owner} has no balancing bias; give it bias_rate=0.0 from the start")
        if settings.get("noise", "gaussian") is None:
            settings = {"noise_std": None, **settings}
        try:
            return replace(self, **settings)
        except (TypeError, ValueError) as error:
            raise type(error)(f"{owner}: {error}") from None

    def add_noise(self, logits: Tensor, coefficients: Coefficients) -> Tensor:
        if self.noise is None:
            return logits
        size = coefficients.noise if self._has_noise_size else None
        return perturb(checks.checked_logits(logits), self.noise, size, None)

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
        """The routing before any dropping, of logits and a mask that have been checked."""
        if logits.shape[-1] != self.num_experts:  # The router's weight has been replaced.
            self.check_experts(logits.shape[-1])
        if self.policy == "expert_choice":
            capacity = self._capacity(logits, mask, training)
            own = moe_core.expert_choice_route(
                logits, capacity, score=self.score, scale=self.scale, mask=mask
            )
        elif self.policy == "sinkhorn" and training:
            options: dict[str, Any] = {"score": self.score, "normalize": self.normalize}
            own = moe_core.sinkhorn_route(
                logits, self.top_k, scale=self.scale, mask=mask, **options
            )
        else:
            own = route_logits(
                logits,
                self.top_k,
                backend=self.backend,
                score=self.score,
                normalize=self.normalize,
                scale=self.scale,
                bias=bias,
                groups=self.groups,
                group_score=self.group_score,
                mask=mask,
            )
        return own if replayed is None else self.replay(logits, mask, replayed, own)

    def check_experts(self, count: int) -> None:
        """Require that these rules can choose among ``count`` experts."""
        scoring = (self.score, self.normalize, self.scale, self.groups, self.group_score)
        check_route_options(count, self.top_k, *scoring)

    def replay(
        self, logits: Tensor, mask: Tensor | None, replayed: Tensor, own: Routing
    ) -> Routing:
        """Weigh the ``replayed`` indices. A token that is ``UNRECORDED`` keeps its ``own``."""
        unrecorded = (replayed == UNRECORDED).any(-1, keepdim=True)
        weights, indices = self.weigh(logits, mask, replayed.masked_fill(unrecorded, -1))
        return Routing(
            torch.where(unrecorded, own.weights, weights),
            torch.where(unrecorded, own.indices, indices),
        )

    def weigh(self, logits: Tensor, mask: Tensor | None, indices: Tensor) -> Routing:
        """For any number of slots, which a ``choose`` of the user's own can have."""
        checks.check_integer("indices", indices)
        normalize = self.top_k > 1 if self.normalize is None else self.normalize
        return moe_core.route(
            logits,
            indices.shape[-1] if indices.dim() else self.top_k,
            score=self.score,
            normalize=normalize and self.policy != "expert_choice",
            scale=self.scale,
            mask=mask,
            indices=indices,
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

    def _check_quantile(self) -> None:
        if self.bias_rate is None:
            object.__setattr__(self, "bias_rate", 1.0)
        check_share("bias_rate", self.bias_rate or 0.0)
        if self.groups is not None:
            raise ValueError(
                f"bias_rule='quantile' assumes a plain top-k, not groups={self.groups}; use 'sign'"
            )

    def _derive(self) -> None:
        size = self.noise_eps if self.noise == "jitter" else self.noise_std
        sizes = (self.balance_coef, self.sequence_balance_coef, self.z_coef, size or 0)
        coefficients = Coefficients(*map(float, sizes))
        losses = tuple(n for n, c in zip(Coefficients._fields[:3], sizes, strict=False) if c)
        fixed = [value for name, value in self.settings().items() if name not in _SCHEDULED]
        digest = zlib.crc32(repr([fixed, losses, size is None]).encode())
        balance = self.balance_scope if "balance" in losses else None
        derived = {
            "balance": balance,
            "balances_sequences": balance == "sequence" or "sequence_balance" in losses,
            "has_bias": self.bias_rate is not None,
            "losses": losses,
            "coefficients": coefficients,
            "as_tensors": tuple(
                torch.tensor(n, dtype=torch.float64, device="cpu") for n in (*coefficients, digest)
            ),
            "_has_noise_size": size is not None,
            "_shares": (self._share("capacity_factor_eval"), self._share("capacity_factor_train")),
        }
        for name, value in derived.items():
            object.__setattr__(self, name, value)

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


SETTINGS = tuple(each.name for each in fields(Rules) if each.init and each.name != "num_experts")


def loss_coefficients(
    balance_coef: float | None, z_coef: float | None, has_bias: bool
) -> dict[str, Any]:
    """Fill in the defaults: the usual losses, or none beside a balancing bias."""
    balance, z = (0.0, 0.0) if has_bias else (0.01, 0.001)
    return {
        "balance_coef": balance if balance_coef is None else balance_coef,
        "z_coef": z if z_coef is None else z_coef,
    }
