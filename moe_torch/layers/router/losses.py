"""A training forward's counts and auxiliary losses."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

import moe_core
from moe_core import Routing
from moe_core.balance import mean_scores
from moe_core.routing import forbid_padding
from moe_core.scores import normalized_scores
from moe_torch.layers.common.init import local_part
from moe_torch.layers.common.peft_wrappers import router_weight
from moe_torch.layers.ledger.autograd import Losses, Measures
from moe_torch.layers.ledger.ledger import Ledger
from moe_torch.layers.ledger.statistics import entries_of
from moe_torch.layers.router.custom_choice import Call
from moe_torch.layers.router.rules import Coefficients, Rules
from moe_torch.layers.router.split_sequence_loss import whole_sequence_loss
from moe_torch.ops import balance as fused


class Tokens(NamedTuple):
    """A forward's tokens, and their routing before and after dropping."""

    logits: Tensor
    mask: Tensor | None
    sequence_ids: Tensor | None
    chosen: Routing
    kept: Routing


def measure(
    rules: Rules,
    coefficients: Coefficients,
    bias: Tensor | None,
    call: Call | None,
    gate: nn.Module,
    tokens: Tokens,
    ledger: Ledger,
) -> tuple[Measures, Losses]:
    """What a forward adds to the ledger, and the losses to train, with those of a ``call``."""
    logits, mask, _, chosen, kept = tokens
    added, statistics = ({}, {}) if call is None else (call.losses, call.statistics)
    real: Tensor | int = logits.numel() // logits.shape[-1] if mask is None else mask.sum()
    if mask is None and (statistics or torch.compiler.is_compiling()):
        real = logits.new_full((), real, dtype=torch.int64)  # type: ignore[arg-type]
    histogram = None
    if rules.bias_rule == "quantile" and bias is not None:
        histogram = moe_core.quantile_histogram(
            logits, rules.top_k, bias, score=rules.score, mask=mask
        )

    scope = rules.balance
    has_more = added or statistics or rules.balances_sequences or scope == "global"
    if not has_more and fused.suits(logits, rules.backend):
        loss, slots, values = _measure_fused(rules, coefficients, tokens)
        return Measures(slots, values, real, histogram), Losses(loss)

    counts = moe_core.expert_counts(chosen.indices, rules.num_experts)
    left = counts if kept is chosen else moe_core.expert_counts(kept.indices, len(counts))
    named = {name: value.to(logits) for name, value in added.items()}
    terms = list(named.values())
    balance = z = logits.new_zeros(())
    if scope == "microbatch":
        balance = moe_core.balance_loss(logits, chosen.indices, score=rules.score, mask=mask)
    elif scope == "sequence":
        balance = _sequence_loss(tokens, rules.score, ledger, "balance")
    if scope in ("microbatch", "sequence"):
        terms.append(coefficients.balance * balance)
    if "sequence_balance" in rules.losses:
        named["sequence_balance"] = _sequence_loss(tokens, rules.score, ledger, "sequence_balance")
        terms.append(coefficients.sequence_balance * named["sequence_balance"])
    if "z" in rules.losses:
        z = moe_core.z_loss(logits, mask=mask)
        terms.append(coefficients.z * z)
    losses = Losses(sum(terms[1:], terms[0]) if terms else None)
    if scope == "global":
        probs = mean_scores(logits, rules.score, mask)
        weighted = coefficients.balance * probs
        losses = Losses(losses.local, weighted, probs.detach(), _trained_weights(gate))
    values = torch.stack([balance, z, torch.ones_like(z), *named.values()]).detach()
    slots = torch.stack([counts, counts, counts, left])
    entries = entries_of(statistics, real > 0, values) if statistics else {}  # type: ignore[arg-type]
    values = torch.cat([values, *entries.values()]) if entries else values
    return Measures(slots, values, real, histogram, " ".join([*named, *entries])), losses


def _measure_fused(
    rules: Rules, coefficients: Coefficients, tokens: Tokens
) -> tuple[Tensor | None, Tensor, Tensor]:
    logits, mask, _, chosen, kept = tokens
    balance = float(coefficients.balance) if rules.balance == "microbatch" else None
    z = float(coefficients.z) if "z" in rules.losses else None
    has_loss = balance is not None or z is not None
    indices = chosen.indices, None if kept is chosen else kept.indices
    logits = logits if has_loss else logits.detach()
    loss, slots, values, _ = fused.measure_routing(logits, mask, *indices, rules.score, balance, z)
    return loss if has_loss else None, slots, values


def _sequence_loss(tokens: Tokens, score: str, ledger: Ledger, name: str) -> Tensor:
    logits, mask, ids, (_, indices), _ = tokens
    if ledger.dispatcher.splits_sequences:
        probs = normalized_scores(forbid_padding(logits, mask), score)
        return whole_sequence_loss(probs, indices, mask, ids, ledger, name)
    return moe_core.balance_loss(
        logits, indices, score=score, mask=mask, per_sequence=True, sequence_ids=ids
    )


def _trained_weights(gate: nn.Module) -> Tensor:
    """A copy of what an optimizer step changes in a gate: its weight, or else its adapters."""
    weight = router_weight(gate)
    if weight.requires_grad:
        return local_part(weight)[0].clone()
    return torch.cat([local_part(p)[0].flatten() for p in gate.parameters() if p.requires_grad])
