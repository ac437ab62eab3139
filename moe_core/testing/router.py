"""The invariants of a router, ``fn(logits, k) -> (weights, indices)``."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from hypothesis import strategies as st
from torch import Tensor

from moe_core import checks
from moe_core.routing import check_route_options, routing_map, weigh
from moe_core.scores import scores
from moe_core.testing import strategies
from moe_core.testing.subjects import Module, Router, as_function, checked_slots, padded
from moe_core.testing.trial import (
    Trial,
    check_callable,
    check_names,
    cotangent_like,
    gradients,
    wide,
)

INVARIANTS = (
    "inputs_unchanged",
    "indices_in_range",
    "distinct_indices",
    "finite_weights",
    "repeatable",
    "independent_tokens",
    "best_experts",
    "weight_sum",
    "weight_values",
    "matches_reference",
    "gradients",
)
OPTIONAL = ("best_first", "ties_to_lowest", "forbidden_unused", "causal", "batch_independent")
_OF_A_TOP_K = ("best_experts", "weight_sum", "weight_values")


def check_router(
    fn: Router | torch.nn.Module,
    *,
    num_experts: int | None = None,
    k: int | None = None,
    dtypes: Sequence[torch.dtype] = strategies.DTYPES,
    device: torch.types.Device = "cpu",
    score: str = "softmax",
    normalize: bool | None = None,
    scale: float = 1.0,
    reference: Router | None = None,
    ties: bool = True,
    extremes: bool = True,
    forbidden: bool = True,
    empty_slots: bool = False,
    skip: Collection[str] = (),
    require: Collection[str] = (),
    tolerance: float | None = None,
    max_examples: int = 200,
) -> None:
    """Test ``fn(logits[T, E], k) -> (weights[T, slots], indices[T, slots])``.

    Scores that differ only by rounding count as tied. The invariants are:

    - ``indices_in_range``: 0 to E - 1, or -1 with weight 0.
    - ``distinct_indices``, ``finite_weights``: No expert twice for one token; no NaN or infinity.
    - ``repeatable``: The same result from a second call. Check a noisy router with its noise off.
    - ``independent_tokens``: The same result for a token alone, or in another place.
    - ``best_experts``: No allowed expert outscores a chosen one, or waits while a slot is empty.
    - ``weight_sum``, ``weight_values``: The weights sum as promised, and are the experts' scores.
    - ``gradients``: They equal the formula's. With ``weight_values`` skipped, they equal finite
      differences in fp32, and in half precision are only finite.

    These hold only if you ``require`` them:

    - ``best_first``, ``ties_to_lowest``, ``forbidden_unused``: The order of slots, the tie rule of
      ``route``, and no slot for a logit of -inf.
    - ``causal``: Later tokens change no earlier one's choice. A threshold from the batch breaks it.
    - ``batch_independent``: In evaluation, other sequences change no choice.

    Args:
        fn: The router. An empty slot has index -1 and weight 0. A ``moe_torch.Router`` is tested
            in evaluation, with its own sizes and scoring; unless it is a plain top-k, it promises
            ``best_experts``, ``weight_sum`` and ``weight_values`` only if you ``require`` them.
        num_experts: Fixes E.
        k: Fixes k.
        dtypes: Of the logits.
        device: Of the logits.
        score: What ``fn`` promises, as in ``route``.
        normalize: Likewise. ``None`` means normalised for ``k > 1``, and either way for ``k = 1``.
        scale: Likewise.
        reference: A differentiable router to agree with, for rules such as a bias or groups.
            ``matches_reference`` then replaces ``best_experts``, ``weight_sum`` and
            ``weight_values``. Pass ``ties=False`` unless both break ties alike.
        ties: As in ``strategies.logits``.
        extremes: Likewise.
        forbidden: Likewise.
        empty_slots: A token can have any number of experts, and ``best_experts`` asks only that
            they be its best.
        skip: Invariants that ``fn`` does not promise.
        require: Further ones that it does: ``best_first``, ``ties_to_lowest``,
            ``forbidden_unused``, ``causal``, ``batch_independent``.
        tolerance: Relative. Default: 256 roundings of the weights' dtype, or 4 in half precision.
        max_examples: Inputs to try.

    Raises:
        AssertionError: Names the broken invariant and shows a shrunk input.

    Example:
        >>> def top_k(logits, k):
        ...     weights, indices = logits.float().softmax(-1).topk(k)
        ...     return weights / weights.sum(-1, keepdim=True), indices
        >>> check_router(top_k, max_examples=20)
    """
    __tracebackhide__ = True
    fn, unpromised = as_function(fn, device), set[str]()
    if isinstance(fn, Module):
        num_experts = fn.checked_size("num_experts", num_experts, fn.rules.num_experts)
        k = fn.checked_size("k", k, fn.rules.top_k)
        if (score, normalize, scale) == ("softmax", None, 1.0):
            score, normalize, scale = fn.rules.score, fn.rules.normalize, fn.rules.scale
        unpromised = set() if fn.is_top_k else set(_OF_A_TOP_K)
    checks.check_option("empty_slots", empty_slots, (True, False))
    strategies.check_sizes(None, num_experts, k, dtypes)
    check_route_options(1, 1, score, normalize, scale)
    checks.check_number("scale", scale, 0, above=True)
    check_names("require", require, (*OPTIONAL, *sorted(unpromised)))
    trial = Trial(INVARIANTS, skip, tolerance)
    trial.active = trial.active - unpromised | set(require)
    if reference is not None:
        check_callable("reference", reference)
        trial.active -= set(_OF_A_TOP_K)

    @st.composite
    def cases(draw: st.DrawFn) -> dict[str, Any]:
        experts, slots = draw(strategies.experts_and_k(num_experts, k))
        kinds = {"ties": ties, "extremes": extremes, "forbidden": forbidden}
        logits = strategies.logits(None, experts, dtypes=dtypes, device=device, **kinds)
        return {"logits": draw(logits), "k": slots}

    judge = _Judge(trial, fn, reference, score, normalize, scale, empty_slots)
    trial.search(cases(), judge.test, max_examples)


@dataclass
class _Judge:
    trial: Trial
    fn: Router
    reference: Router | None
    score: str
    normalize: bool | None
    scale: float
    empty_slots: bool

    def test(self, logits: Tensor, k: int) -> None:
        leaf = logits.clone().requires_grad_("gradients" in self.trial.active)
        weights, indices = self._run(leaf, k)
        self._slots(wide(weights), indices, logits.shape[1])
        if ((indices < -1) | (indices >= logits.shape[1])).any():
            return  # That invariant is skipped, and the others have no meaning without it.
        self._stability(logits, k, weights, indices)
        self._causality(logits, k)
        self._batches(logits, k)
        self._choices(wide(logits), k, indices, weights.dtype)
        exact = wide(logits).requires_grad_()
        if self.reference is None:
            expected = self._weights(exact, k, weights, indices)
        else:
            exact = logits.clone().requires_grad_()
            expected = self._agreement(self.reference(exact.clone(), k), logits, weights, indices)
        if "gradients" in self.trial.active:
            self._gradients(leaf, k, weights, indices, exact, expected)

    def _run(self, logits: Tensor, k: int, fn: Router | None = None) -> tuple[Tensor, Tensor]:
        return checked_slots(self.trial.call(fn or self.fn, logits, k), logits.shape[:-1])

    def _slots(self, weights: Tensor, indices: Tensor, num_experts: int) -> None:
        expect, shown = self.trial.expect, {"weights": weights, "indices": indices}
        valid = ((indices >= 0) & (indices < num_experts)) | ((indices == -1) & (weights == 0))
        expect("indices_in_range", valid, "token {} has a slot that is no expert's", **shown)
        ordered = indices.sort().values
        distinct = (ordered[:, 1:] != ordered[:, :-1]) | (ordered[:, 1:] < 0)
        expect("distinct_indices", distinct, "token {} has an expert twice", **shown)
        expect("finite_weights", weights.isfinite(), "token {} has a weight of NaN or inf", **shown)

    def _stability(self, logits: Tensor, k: int, weights: Tensor, indices: Tensor) -> None:
        trial = self.trial
        if "repeatable" in trial.active:
            again = self._run(logits.clone().requires_grad_(weights.requires_grad), k)
            again, (weights, indices) = padded(again, (weights, indices))
            same = (again[0] == weights).cpu() | weights.isnan().cpu()
            fault = "token {} is routed differently by a second call"
            shown = {"first": indices, "then": again[1], "weights": weights, "and": again[0]}
            trial.expect("repeatable", same & (again[1] == indices), fault, **shown)
        if "independent_tokens" in trial.active and len(logits) > 1:
            # The last token alone, and the others in reverse.
            alone, others = padded(self._run(logits[-1:], k), self._run(logits[:-1].flip(0), k))
            moved = [torch.cat([b.flip(0), a]) for a, b in zip(alone, others, strict=True)]
            fault = "the other tokens change token {}'s"
            self._alike("independent_tokens", logits, moved, (weights, indices), fault)

    def _causality(self, logits: Tensor, k: int) -> None:
        """The tokens are one sequence. Its first half stays, and the rest is cut or changed."""
        if "causal" not in self.trial.active or (half := len(logits) // 2) == 0:
            return
        others = [torch.cat([logits[:half], rest]) for rest in _rivals(logits[half:])]
        ways = [(self.fn, [logits[:half], *others], "")]
        if isinstance(self.fn, Module):  # Its noise depends on the shape.
            ways.append((self.fn.in_training, others, "in training, "))
        for fn, changed, when in ways:
            first, *rest = (
                [t[:half] for t in self._run(each, k, fn)] for each in (logits, *changed)
            )
            for other in rest:
                self._alike(
                    "causal", logits[:half], other, first, when + "later tokens change token {}'s"
                )

    def _batches(self, logits: Tensor, k: int) -> None:
        """The tokens are one sequence, alone and between two others."""
        if "batch_independent" not in self.trial.active or not len(logits):
            return
        before, after = _rivals(logits)
        if isinstance(self.fn, Module):
            alone = [t[0] for t in self._run(logits[None], k)]
            among = [t[1] for t in self._run(torch.stack([before, logits, after]), k)]
        else:
            alone = list(self._run(logits, k))
            among = [t.chunk(3)[1] for t in self._run(torch.cat([before, logits, after]), k)]
        fault = "the rest of the batch changes token {}'s"
        self._alike("batch_independent", logits, among, alone, fault)

    def _alike(
        self, name: str, logits: Tensor, one: Sequence[Tensor], other: Sequence[Tensor], fault: str
    ) -> None:
        """Require the same weights and scores, in any order, so that a tie may go either way."""
        dtype, (one, other) = one[0].dtype, padded(one, other)
        got, expected = (wide(r[0]).sort().values for r in (one, other))
        self.trial.expect_close(name, got, expected, dtype, fault + " weights")
        merits = scores(wide(logits), self.score)
        got, expected = (_at(merits, r[1], -1).sort().values for r in (one, other))
        same = ~self._beats(got, expected, dtype) & ~self._beats(expected, got, dtype)
        self.trial.expect(name, same, fault + " experts", got=one[1], expected=other[1])

    def _beats(self, a: Tensor, b: Tensor, dtype: torch.dtype) -> Tensor:
        return a - b > self.trial.tolerance(dtype) * a.abs() + torch.finfo(dtype).tiny

    def _choices(self, logits: Tensor, k: int, indices: Tensor, dtype: torch.dtype) -> None:
        expect, shown = self.trial.expect, {"logits": logits, "indices": indices}
        merits, chosen = scores(logits, self.score), _at(logits, indices, math.nan)
        taken = routing_map((chosen, indices), logits.shape[1])[1]  # type: ignore[arg-type]
        passed = ~taken & (logits > -math.inf)
        rival = merits.masked_fill(~passed, -1).amax(1, keepdim=True)
        held = _at(merits, indices, -1)
        count = (indices >= 0).sum(1, keepdim=True)
        is_short = (count < k) & (not self.empty_slots)
        best = ~self._beats(rival, held, dtype) | (indices < 0) & ~is_short
        expect("best_experts", best, "token {} passes over a better expert", **shown)
        is_right = (count == k) | (count < k) & (rival < 0) | self.empty_slots
        fault = f"token {{}} has not k={k} experts; if that is meant, pass empty_slots=True"
        expect("best_experts", is_right | (indices.shape[1] == k), fault, **shown)
        descending = ~self._beats(held[:, 1:], held[:, :-1], dtype)
        expect("best_first", descending, "token {} lists a worse expert first", **shown)
        expect("forbidden_unused", chosen != -math.inf, "token {} uses a logit of -inf", **shown)
        if "ties_to_lowest" in self.trial.active:
            lower = torch.arange(logits.shape[1]) < indices[..., None]
            jumped = lower & passed[:, None] & (logits[:, None] == chosen[..., None])
            fault = "token {} passes over an equal expert of lower index"
            expect("ties_to_lowest", ~jumped, fault, **shown)

    def _weights(self, exact: Tensor, k: int, weights: Tensor, indices: Tensor) -> Tensor | None:
        """Test the weights against the promised formula, and return its values if it is one."""
        trial, normalize = self.trial, self.normalize
        if normalize is None:
            whole = (wide(weights) / self.scale - 1).abs() <= torch.finfo(weights.dtype).eps
            normalize = k > 1 or bool(whole.all())
        expected = weigh(exact, indices, self.score, normalize, self.scale).weights
        sums = wide(weights).sum(1), wide(expected).sum(1)
        trial.expect_close("weight_sum", *sums, weights.dtype, "token {}'s weights sum wrongly")
        fault = f"token {{}}'s weights are not its {'normalised ' * normalize}{self.score} scores"
        trial.expect_close("weight_values", weights, wide(expected), weights.dtype, fault)
        return expected if "weight_values" in trial.active else None

    def _agreement(
        self, theirs: tuple[Tensor, Tensor], logits: Tensor, weights: Tensor, indices: Tensor
    ) -> Tensor | None:
        """Test against the reference, and return its weights in the order of ``indices``."""
        if "matches_reference" not in self.trial.active:
            return None
        checks.check_routing(theirs)
        theirs = theirs[0].cpu(), theirs[1].cpu()
        pair = padded((weights, indices), theirs)
        same = pair[0][1].sort().values == pair[1][1].sort().values
        fault = "token {} has other experts than in the reference"
        self.trial.expect("matches_reference", same, fault, got=indices, expected=theirs[1])
        expected = _at(routing_map(theirs, logits.shape[1])[0], indices, 0)  # type: ignore[arg-type]
        dtype = min(weights.dtype, theirs[0].dtype, key=lambda dtype: dtype.itemsize)
        fault = "token {} has other weights than in the reference"
        self.trial.expect_close("matches_reference", weights, wide(expected), dtype, fault)
        return expected

    def _gradients(
        self,
        leaf: Tensor,
        k: int,
        weights: Tensor,
        indices: Tensor,
        exact: Tensor,
        expected: Tensor | None,
    ) -> None:
        cotangent = cotangent_like(weights) * (indices >= 0)
        (got,) = gradients(weights, cotangent, leaf)
        self.trial.expect("gradients", got.isfinite(), "token {} gets NaN or inf", gradient=got)
        dtype = min(leaf.dtype, weights.dtype, key=lambda dtype: dtype.itemsize)
        if expected is not None:
            (wanted,) = gradients(expected, cotangent, exact)
            fault = "token {}'s logits get a wrong gradient"
            self.trial.expect_close("gradients", got, wanted, dtype, fault)
        elif dtype.itemsize >= 4:
            self._slopes(leaf.detach(), k, indices, cotangent, got)

    def _slopes(
        self, logits: Tensor, k: int, indices: Tensor, cotangent: Tensor, got: Tensor
    ) -> None:
        """With no formula to follow, compare with differences of ``fn`` where its choices hold."""
        step, direction = 2**-8, cotangent_like(logits.T).T
        moved = [logits + sign * step * direction.to(logits) for sign in (1, -1)]
        runs = (self._run(values, k) for values in moved)
        ahead, behind, (cotangent, indices) = padded(*runs, (cotangent, indices))
        moderate = ((wide(logits).abs() <= 16) | wide(logits).isneginf()).all(1)
        steady = ((ahead[1] == indices) & (behind[1] == indices)).all(1)
        slope = ((wide(ahead[0]) - wide(behind[0])) * cotangent).sum(1) / (2 * step)
        claimed = (got * direction).sum(1)
        close = (claimed - slope).abs() <= 0.01 * slope.abs() + 0.002 * wide(ahead[0]).abs().sum(1)
        fault = "token {}'s gradient differs from finite differences"
        self.trial.expect(
            "gradients", close | ~(moderate & steady), fault, got=claimed, expected=slope
        )


def _rivals(logits: Tensor) -> tuple[Tensor, Tensor]:
    """Other tokens: some that want each expert more than these do, and some that want it less."""
    finite = logits.nan_to_num(neginf=0).clamp(-1e3, 1e3)
    return finite.flip(-1).abs() + 8, -finite.abs() - 8


def _at(values: Tensor, indices: Tensor, empty: float) -> Tensor:
    """``values[token, index]`` for each slot."""
    return values.gather(1, indices.clamp(0, values.shape[1] - 1)).masked_fill(indices < 0, empty)
