"""From logits to a ``Routing``, with losses and counts: a router without its projection."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from moe_core import Routing, checks
from moe_torch import internals
from moe_torch.layers.common.first_run import as_in_first_run
from moe_torch.layers.common.peft_wrappers import router_weight
from moe_torch.layers.ledger.autograd import (
    Measures,
    account,
    account_in_forward,
    bias_of_first_run,
    settings_of_first_run,
)
from moe_torch.layers.ledger.ledger import Ledger
from moe_torch.layers.router.custom_choice import Call, OwnChoice
from moe_torch.layers.router.losses import Tokens, measure
from moe_torch.layers.router.replay import Recorder, without_filler
from moe_torch.layers.router.rules import Coefficients, Rules

BIAS_NAME = "e_score_correction_bias"


class RoutingPolicy(nn.Module):
    """The child ``policy`` of a *gate*, which is a ``Router`` or a converted model's own router.

    A gate has a ``router_weight``, and can have ``bias[E]`` and ``e_score_correction_bias[E]``.

    Attributes:
        cannot_replay: Why replay is refused, if the rules cannot give a native gate's weights.
        has_added_bias: Conversion has given the gate a selection bias that its own code ignores.
    """

    cannot_replay: str | None = None
    has_added_bias = False

    def __init__(self, rules: Rules, gate: nn.Module) -> None:
        super().__init__()
        self.ledger = Ledger(rules.num_experts, gate, router_weight(gate).device)
        self.rules = rules
        self.recorder = Recorder()

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name == "rules":
            self.ledger.progress.moves_bias = bool(value.bias_rate)

    def forward(
        self,
        logits: Tensor,
        gate: nn.Module,
        mask: Tensor | None = None,
        native: Routing | None = None,
        *,
        bias: Tensor | None = None,
        route_padding: bool = False,
        sequence_ids: Tensor | None = None,
        own: OwnChoice | None = None,
    ) -> Routing:
        """Route ``logits[..., E]``.

        ``native`` is the gate's own plain top-k, shaped ``[..., k]``. It stands, ties and all,
        unless the rules or a replay call for another choice. With ``route_padding``, padding gets
        that plain top-k in place of empty slots, and still counts nowhere. ``bias`` is the
        selection bias, if the gate does not hold it under the usual name. ``own`` chooses in place
        of the rules.
        """
        compiling = torch.compiler.is_compiling()
        may_repeat = not compiling and internals.may_be_checkpointed()
        rules = self._rules_of_first_run("route") if may_repeat else self.rules
        training, recorder = self.training and not logits.is_meta, self.recorder
        learning = training and torch.is_grad_enabled()
        if compiling and logits.is_cpu and not (own is None and native is None):
            internals.mend_cpu_inductor()
        if mask is not None:
            mask = checks.checked_mask(mask, "x", logits)
        if sequence_ids is not None:
            checks.check_sequence_ids(sequence_ids, "x", logits)
        if learning and (rules.balances_sequences or rules.balance == "global"):
            self._check_scope(rules, logits, gate, sequence_ids)
        if native is not None and native.indices.shape[-1] != rules.top_k:
            raise RuntimeError(
                f"{type(gate).__name__} chose {native.indices.shape[-1]} experts in place of "
                f"top_k={rules.top_k}; change that with configure_routers, after backward"
            )
        if bias is None:
            bias = getattr(gate, BIAS_NAME, None)
        if training and rules.has_bias and bias is not None:
            # The gate's own choice would follow a bias that has moved since the first run.
            bias, native = bias_of_first_run(bias, self.ledger, logits), None
        zero, coefficients = None, rules.coefficients
        if training and compiling:
            zero, coefficients = self._coefficients_as_tensors(rules, logits)
        noisy = logits
        if self.training and rules.noise is not None:
            noisy = rules.add_noise(logits, coefficients)
        # A recomputation must replay what its forward did, although no block is open any more.
        replayed = recorder.replayed(noisy) if may_repeat or recorder.has_replayed else None
        if replayed is not None and own is None and rules.policy != "expert_choice":
            replayed = without_filler(replayed)
        call = None
        if own is not None:
            buffers = own.buffers
            if own.has_state and (training or may_repeat):
                buffers = {n: bias_of_first_run(t, self.ledger, logits) for n, t in buffers.items()}
            call = Call(rules, buffers if bias is None else {**buffers, BIAS_NAME: bias})
            chosen = own(call, noisy, mask, replayed)
        elif native is None or rules.perturbs(self.training):
            chosen = rules.choose(noisy, bias, mask, self.training, replayed)
        else:
            chosen = _keep_native(rules, noisy, mask, native, replayed)
        if recorder.recordings:
            recorder.note(chosen.indices)
        weights, indices = kept = rules.drop(chosen, mask, self.training)
        if route_padding and mask is not None:
            plain = rules.choose(logits, bias, None, False, None) if native is None else native
            pairs = zip(kept, plain, strict=True)
            weights, indices = (torch.where(mask[..., None], *pair) for pair in pairs)
        if zero is not None:
            weights = weights + zero
        if learning:
            ledger, wide = self.ledger, logits if logits.dtype == torch.float64 else logits.float()
            tokens = Tokens(wide, mask, sequence_ids, chosen, kept)
            measured = measure(rules, coefficients, bias, call, gate, tokens, ledger)
            weights = account(weights, ledger, *measured)
        elif training:
            weights = account_in_forward(weights, self.ledger, Measures())
        return kept if weights is kept.weights else Routing(weights, indices)

    def max_rows(self, tokens: int) -> int | None:
        """A bound on the filled slots of so many tokens, if a capacity gives one."""
        may_repeat = not torch.compiler.is_compiling() and internals.may_be_checkpointed()
        rules = self._rules_of_first_run("max_rows") if may_repeat else self.rules
        return rules.max_rows(tokens, self.training)

    def extra_repr(self) -> str:
        defaults = Rules(1, 1).settings()
        shown = {k: v for k, v in self.rules.settings().items() if k == "top_k" or v != defaults[k]}
        return ", ".join(f"{k}={v!r}" for k, v in shown.items())

    def _rules_of_first_run(self, use: str) -> Rules:
        """A schedule may have changed the rules between a forward and its recomputation."""
        rules: Rules = as_in_first_run((self.ledger.number, use), lambda: self.rules)
        return rules

    def _coefficients_as_tensors(self, rules: Rules, logits: Tensor) -> tuple[Tensor, Coefficients]:
        """A zero for the routing weights, and coefficients whose change compiles nothing."""
        settings, zero = settings_of_first_run(torch.stack(rules.as_tensors), self.ledger, logits)
        return zero, Coefficients(*settings[:-1].to(checks.wide_dtype(logits.dtype)).unbind())

    def _check_scope(
        self, rules: Rules, logits: Tensor, gate: nn.Module, sequence_ids: Tensor | None
    ) -> None:
        scope = rules.balance
        if rules.balances_sequences and logits.dim() < 3 and sequence_ids is None:
            setting = "balance_scope='sequence'" if scope == "sequence" else "sequence_balance_coef"
            raise ValueError(
                f"{setting} needs x[batch, sequence, hidden] or sequence_ids, "
                f"got {logits.dim()} dimension(s)"
            )
        if scope != "global":
            return
        self.ledger.watch(gate)
        if not any(parameter.requires_grad for parameter in gate.parameters()):
            raise ValueError(
                "balance_scope='global' tells optimizer steps apart by the router's weight, which "
                "is frozen; train it, or use balance_scope='microbatch'"
            )


def _keep_native(
    rules: Rules, logits: Tensor, mask: Tensor | None, native: Routing, replayed: Tensor | None
) -> Routing:
    """A gate's own choice, with empty slots for padding, unless a replay overrides it."""
    if mask is not None:
        padding = ~mask[..., None]
        native = Routing(native[0].masked_fill(padding, 0), native[1].masked_fill(padding, -1))
    return native if replayed is None else rules.replay(logits, mask, replayed, native)


class GateOwner:
    """A layer around a gate that is not ours, and so knows nothing of its policy."""

    def _link_policy(self) -> None:
        """Make the layer's one policy the child of every copy that PEFT has made of the gate."""
        raise NotImplementedError

    def _selection_bias(self) -> Tensor | None:
        """The selection bias, ``[E]`` or ``[1, E]``, wherever the family keeps it."""
        raise NotImplementedError

    def _router_tensors(self, name: str) -> Any:
        """The gate's ``RouterTensors``, or a ``ValueError`` if it cannot be renumbered."""
        raise NotImplementedError

    def _checked_rules(self, name: str, settings: Mapping[str, Any]) -> Rules:
        """The policy's rules with these settings, or an error if the family cannot follow them."""
        raise NotImplementedError

    def _set_rules(self, rules: Rules) -> None:
        raise NotImplementedError


def keeping_fp32(
    cast: internals.Cast,
    bias: Tensor | None,
    parameters: bool = False,
    state: Sequence[Tensor] = (),
) -> internals.Cast:
    """Exempt a selection bias from a module's cast.

    Its ``state`` stays in at least fp32, and with ``parameters`` all else does.
    """

    def convert(tensor: Tensor) -> Tensor:
        result = cast(tensor)
        is_wide = parameters or any(tensor is each for each in state)
        # In bf16, steps of 0.001 vanish from a bias near 1.
        exempt = tensor is bias or (is_wide and result.element_size() < 4)
        changed = result.dtype != tensor.dtype
        return tensor.to(result.device, torch.float32) if exempt and changed else result

    return convert


def policy_of(gate: nn.Module) -> RoutingPolicy | None:
    """The policy of a gate, or None for any other module."""
    policy = internals.child(gate, "policy")
    return policy if isinstance(policy, RoutingPolicy) else None
