"""From logits to a ``Routing``, with losses and counts: a router without its projection."""

import torch
from torch import Tensor, nn

import moe_core
from moe_core import Routing, checks
from moe_core.balance import mean_scores
from moe_torch import internals
from moe_torch.layers.accounting import Losses, account, account_in_forward, bias_of_first_run
from moe_torch.layers.initialization import local_part
from moe_torch.layers.ledger import Ledger
from moe_torch.layers.recorder import Recorder
from moe_torch.layers.rules import Rules
from moe_torch.layers.wrappers import unwrapped

BIAS_NAME = "e_score_correction_bias"


class RoutingPolicy(nn.Module):
    """Lives as the child ``policy`` of a *gate*: ``Router``, or a converted model's own router.

    A gate has a ``router_weight``, and can have ``bias[E]`` and ``e_score_correction_bias[E]``.

    Attributes:
        cannot_replay: Why not, if the rules do not give the weights that a native gate does.
        has_added_bias: Conversion has given the gate a selection bias that its own code ignores.
    """

    cannot_replay: str | None = None
    has_added_bias = False

    def __init__(self, rules: Rules, gate: nn.Module) -> None:
        super().__init__()
        self.rules = rules
        self.ledger = Ledger(rules.num_experts, gate, router_weight(gate).device)
        self.recorder = Recorder()

    def forward(
        self,
        logits: Tensor,
        gate: nn.Module,
        mask: Tensor | None = None,
        native: Routing | None = None,
        *,
        bias: Tensor | None = None,
        route_padding: bool = False,
    ) -> Routing:
        """Route ``logits[..., E]``.

        ``native`` is the gate's own plain top-k, shaped ``[..., k]``. It stands, ties and all,
        unless the rules or a replay call for another choice. With ``route_padding``, padding gets
        that plain top-k in place of empty slots, and still counts nowhere. ``bias`` is the
        selection bias, if the gate does not hold it under the usual name.
        """
        rules, training = self.rules, self.training and not logits.is_meta
        if mask is not None:
            mask = checks.checked_mask(mask, "x", logits)
        if training and torch.is_grad_enabled():
            self._check_scope(logits, gate)
        if bias is None:
            bias = getattr(gate, BIAS_NAME, None)
        if training and rules.bias_rate is not None and bias is not None:
            # The gate's own choice would follow a bias that has moved since the first run.
            bias, native = bias_of_first_run(bias, self.ledger, logits), None
        chosen = self._choose(logits, bias, mask, native)
        self.recorder.note(chosen.indices)
        weights, indices = kept = rules.drop(chosen, mask, self.training)
        if route_padding and mask is not None:
            plain = rules.choose(logits, bias, None, False, None) if native is None else native
            pairs = zip(kept, plain, strict=True)
            weights, indices = (torch.where(mask[..., None], *pair) for pair in pairs)
        if training and torch.is_grad_enabled():
            weights = account(
                weights, self.ledger, *self._measure(logits, gate, mask, chosen, kept)
            )
        elif training:
            weights = account_in_forward(weights, self.ledger)
        return Routing(weights, indices)

    def max_rows(self, tokens: int) -> int | None:
        return self.rules.max_rows(tokens, self.training)

    def extra_repr(self) -> str:
        defaults = vars(Rules(1, 1))
        shown = {k: v for k, v in vars(self.rules).items() if k == "top_k" or v != defaults[k]}
        return ", ".join(f"{k}={v!r}" for k, v in shown.items() if not k.startswith("_"))

    def _check_scope(self, logits: Tensor, gate: nn.Module) -> None:
        if not self.rules.balance_coef:
            return
        if self.rules.balance_scope == "sequence" and logits.dim() < 3:
            raise ValueError(
                "balance_scope='sequence' needs x[batch, sequence, hidden], "
                f"got {logits.dim()} dimension(s)"
            )
        if self.rules.balance_scope != "global":
            return
        self.ledger.watch(gate)
        if not any(parameter.requires_grad for parameter in gate.parameters()):
            raise ValueError(
                "balance_scope='global' tells optimizer steps apart by the router's weight, which "
                "is frozen; train it, or use balance_scope='microbatch'"
            )

    def _choose(
        self, logits: Tensor, bias: Tensor | None, mask: Tensor | None, native: Routing | None
    ) -> Routing:
        replayed = self.recorder.replayed(logits)
        if native is None or self.rules.perturbs(self.training):
            return self.rules.choose(logits, bias, mask, self.training, replayed)
        if mask is not None:
            padding = ~mask[..., None]
            native = Routing(native[0].masked_fill(padding, 0), native[1].masked_fill(padding, -1))
        return native if replayed is None else self.rules.replay(logits, mask, replayed, native)

    def _measure(
        self, logits: Tensor, gate: nn.Module, mask: Tensor | None, chosen: Routing, kept: Routing
    ) -> tuple[Tensor, Tensor, Losses]:
        """What a forward adds to the ledger's counts and losses, and the losses to train."""
        rules = self.rules
        logits = checks.checked_logits(logits)
        counts = moe_core.expert_counts(chosen.indices, rules.num_experts)
        left = counts if kept is chosen else moe_core.expert_counts(kept.indices, len(counts))
        balance = z = logits.new_zeros(())
        is_global = rules.balance_coef != 0 and rules.balance_scope == "global"
        if rules.balance_coef and not is_global:
            by_sequence = rules.balance_scope == "sequence"
            balance = moe_core.balance_loss(
                logits, chosen.indices, score=rules.score, mask=mask, per_sequence=by_sequence
            )
        if rules.z_coef:
            z = moe_core.z_loss(logits, mask=mask)

        has_local = rules.z_coef != 0 or (rules.balance_coef != 0 and not is_global)
        local = rules.balance_coef * balance + rules.z_coef * z if has_local else None
        losses = Losses(local)
        if is_global:
            probs = mean_scores(logits, rules.score, mask)
            losses = Losses(
                local, rules.balance_coef * probs, probs.detach(), _trained_weights(gate)
            )
        values = torch.stack([balance, z, torch.ones_like(z)]).detach()
        return torch.stack([counts, counts, counts, left]), values, losses


class GateOwner:
    """A layer around a gate that is not ours, and so knows nothing of its policy."""

    def _link_policy(self) -> None:
        """Make the layer's one policy the child of every copy that PEFT has made of the gate."""
        raise NotImplementedError

    def _selection_bias(self) -> Tensor | None:
        """``[E]`` or ``[1, E]``, wherever the family keeps it."""
        raise NotImplementedError

    def _expert_rows(self, name: str) -> dict[str, Tensor]:
        """The gate's tensors with a row for each expert, or a ``ValueError`` if it has others."""
        raise NotImplementedError


def router_weight(gate: nn.Module) -> Tensor:
    """``weight[E, H]``, or else the gate's first matrix."""
    gate = unwrapped(gate)
    weight = getattr(gate, "weight", None)
    if isinstance(weight, Tensor):
        return weight
    linears = (module for module in gate.modules() if hasattr(module, "in_features"))
    return router_weight(next(linears))


def _trained_weights(gate: nn.Module) -> Tensor:
    """A copy of what an optimizer step changes in a gate: its weight, or else its adapters."""
    weight = router_weight(gate)
    if weight.requires_grad:
        return local_part(weight)[0].clone()
    return torch.cat([local_part(p)[0].flatten() for p in gate.parameters() if p.requires_grad])


def keeping_fp32(
    cast: internals.Cast, bias: Tensor | None, parameters: bool = False
) -> internals.Cast:
    """Exempt a selection bias from a module's cast; with ``parameters``, keep all else in fp32."""

    def convert(tensor: Tensor) -> Tensor:
        result = cast(tensor)
        # In bf16, steps of 0.001 vanish from a bias near 1.
        exempt = tensor is bias or (parameters and result.element_size() < 4)
        changed = result.dtype != tensor.dtype
        return tensor.to(result.device, torch.float32) if exempt and changed else result

    return convert


def policy_of(gate: nn.Module) -> RoutingPolicy | None:
    """The policy of a gate, or None for any other module."""
    policy = internals.child(gate, "policy")
    return policy if isinstance(policy, RoutingPolicy) else None


def find_gates(model: nn.Module) -> dict[str, tuple[nn.Module, RoutingPolicy]]:
    """Every gate in ``model`` with its policy, by the name of the layer that holds it.

    Of the copies that PEFT makes of a gate, this is the one that is switched on.
    """
    return {name: (gate, policy) for name, (_, gate, policy) in _find(model).items()}


def find_biases(model: nn.Module) -> dict[str, Tensor]:
    """The selection bias of each layer that has a ``bias_rate``, by the names of ``find_gates``."""
    found = {}
    for name, (layer, gate, policy) in _find(model).items():
        bias = layer._selection_bias() if isinstance(layer, GateOwner) else None
        if policy.rules.bias_rate is not None:
            found[name] = getattr(gate, BIAS_NAME) if bias is None else bias
    return found


def _find(model: nn.Module) -> dict[str, tuple[nn.Module | None, nn.Module, RoutingPolicy]]:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    found, seen = {}, set()
    pending: list[tuple[str, nn.Module, nn.Module | None]] = [("", model, None)]
    while pending:
        name, module, parent = pending.pop()
        if (module := unwrapped(module)) in seen:
            continue
        seen.add(module)
        if isinstance(module, GateOwner):
            module._link_policy()
        if (policy := policy_of(module)) is not None:
            found[name] = (parent, module, policy)
        children = reversed(list(module.named_children()))
        pending += [(f"{name}.{key}" if name else key, child, module) for key, child in children]
    if not found:
        raise ValueError(
            f"model ({type(model).__name__}) has no moe_torch router; build it with SparseMLP or "
            "Router, or convert it with moe_torch.hf.replace_moe_layer"
        )
    owners = [name.rpartition(".")[0] for name in found]
    # Routers that share a parent keep their own names.
    return {
        owner if owners.count(owner) == 1 else name: entry
        for owner, (name, entry) in zip(owners, found.items(), strict=True)
    }
