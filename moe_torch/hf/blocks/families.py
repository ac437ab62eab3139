"""What conversion finds out about a kind of block, and the table of what it cannot find out."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from moe_core import Routing
from moe_core.barrier import barrier
from moe_torch.layers.router.rules import Rules

# They need a formula for the router's choice.
_CHOICE_OPTIONS = (
    *("policy", "noise", "capacity_factor_train", "capacity_factor_eval"),
    *("bias_rate", "bias_rule"),
)


class RouterFormat:
    """How to read a native router's output, and how to put another routing in its place.

    Attributes:
        refused: Options that cannot work, each with the reason.
        score: For the balance loss, where no formula of ``route`` gives the weights.
        per_expert: The router's tensors with an entry for each expert, beside its projection.
        per_feature: Its tensors that do not depend on how the experts are numbered.
        expert_numbers: Its tensors that hold the numbers of experts.
        has_zero_experts: Its last outputs stand for experts that compute nothing.
        is_hashed: The token's id decides, so there is no choice that a bias could move.
        scales_input: A weight multiplies the expert's input, and not its output.
    """

    refused: tuple[tuple[str, str], ...] = ()
    score = "softmax"
    per_expert: tuple[str, ...] = ()
    per_feature: tuple[str, ...] = ()
    expert_numbers: tuple[str, ...] = ()
    has_zero_experts = False
    is_hashed = False
    scales_input = False

    def read(self, router: Any, output: Any) -> tuple[Tensor, Routing]:
        logits, weights, indices = output[:3]
        if not logits.is_floating_point():  # Granite's order in early versions.
            logits, indices = indices, logits
        return logits, Routing(weights, indices)

    def write(self, router: Any, output: Any, routing: Routing) -> Any:
        weights, indices = (part.reshape(*output[1].shape[:-1], -1) for part in routing)
        if not output[0].is_floating_point():
            return indices, weights, *output[2:]
        return output[0], weights, indices, *output[3:]


class _Gemma(RouterFormat):
    """Returns probabilities in place of logits, and has a learned scale for each expert."""

    refused = tuple((name, "returns no logits") for name in ("z_coef", "noise"))
    per_expert, per_feature = ("per_expert_scale",), ("scale",)

    def read(self, router: Any, output: Any) -> tuple[Tensor, Routing]:
        probs, _, indices = output
        picked = barrier(probs).gather(-1, indices)
        logits = probs.clamp(min=torch.finfo(probs.dtype).tiny).log()
        return logits, Routing(picked / picked.sum(-1, keepdim=True), indices)

    def write(self, router: Any, output: Any, routing: Routing) -> Any:
        scales = barrier(router.per_expert_scale)[routing.indices.clamp(min=0)]
        return super().write(router, output, Routing(routing.weights * scales, routing.indices))


class _Llama4(RouterFormat):
    """Returns a weight for every expert, and no indices."""

    scales_input = True

    def read(self, router: Any, output: Any) -> tuple[Tensor, Routing]:
        scores, logits = output
        indices = logits.topk(router.top_k, dim=1).indices
        return logits, Routing(barrier(scores).gather(1, indices), indices)


class _Zaya(RouterFormat):
    """Its last logit skips the experts, which it reports as expert 0 with weight 0."""

    def read(self, router: Any, output: Any) -> tuple[Tensor, Routing]:
        logits, weights, indices = output[:3]
        skipped = weights == 0
        indices = indices.masked_fill(skipped, logits.shape[-1] - 1)
        return logits, Routing(torch.where(skipped, logits.softmax(-1)[:, -1:], weights), indices)

    def write(self, router: Any, output: Any, routing: Routing) -> Any:
        weights, indices = routing
        skipped = indices == output[0].shape[-1] - 1
        routing = Routing(weights.masked_fill(skipped, 0), indices.masked_fill(skipped, -1))
        return super().write(router, output, routing)


class _Hash(RouterFormat):
    is_hashed = True
    expert_numbers = ("tid2eid",)


class _LongCat(RouterFormat):
    has_zero_experts = True


class _Inkling(RouterFormat):
    """Normalises the routed and the shared experts' weights together."""

    score = "sigmoid"


# By the class name of the router.
FORMATS: dict[str, type[RouterFormat]] = {
    "DeepseekV4HashRouter": _Hash,
    "DiffusionGemmaTextRouter": _Gemma,
    "Gemma4TextRouter": _Gemma,
    "InklingTopkRouter": _Inkling,
    "Llama4Router": _Llama4,
    "LongcatFlashTopkRouter": _LongCat,
    "ZayaRouter": _Zaya,
}

# By the class name of the block: what looks convertible from inside, and is not.
REFUSED_BLOCKS = {
    "Ernie4_5_VLMoeSparseMoeBlock": "it gets one modality's tokens, without their positions",
}


class Family(NamedTuple):
    """A kind of native block.

    Attributes:
        native: Its class.
        gate: Its attribute for the router, like ``shared`` and ``shared_gate``.
        bias: The path from the block to the selection bias that the native router applies.
        scoring: The fields of ``Rules`` that describe the router.
        weighs: Those rules give the native weights to any choice, as replay needs.
        chooses: They also make the native choice, so that options can change it.
        follows_top_k: Its code reads the number of slots from an attribute ``top_k``.
        returns_weights: The block returns ``(y, routing weights)``.
        projection: The child of the router whose ``weight`` and ``bias`` alone give the logits;
            ``""`` for the router's own, and None if none do.
        outputs: What the router returns, in order, if that is ``"logits"``, ``"weights"`` and
            ``"indices"``, or only the first.
    """

    native: type[nn.Module]
    gate: str
    format: RouterFormat
    bias: str | None
    shared: str | None
    shared_gate: str | None
    scoring: dict[str, Any]
    weighs: bool = False
    chooses: bool = False
    follows_top_k: bool = False
    returns_weights: bool = False
    projection: str | None = None
    outputs: tuple[str, ...] = ()


def check_honoured(name: str, family: Family, settings: Mapping[str, Any]) -> dict[str, Any]:
    """The settings as they apply to this family's rules, or a ``ValueError``."""
    given = dict(settings)
    if family.format.is_hashed:
        given = {key: value for key, value in given.items() if not key.startswith("bias_")}
    refused = dict(family.format.refused)
    if not family.chooses:
        refused |= dict.fromkeys(_CHOICE_OPTIONS, "chooses experts by a rule of its own")
    defaults = Rules(1, 1)
    for option, reason in refused.items():
        if given.get(option, default := getattr(defaults, option)) != default:
            raise ValueError(
                f"{option}={given[option]!r} cannot work on {name} ({family.native.__name__}), "
                f"whose router {reason}; leave it out, and balance with balance_coef"
            )
    if given.get("policy") == "expert_choice":
        given["normalize"] = None
    elif "policy" in given:
        given["normalize"] = family.scoring["normalize"]
    return given


def stock_name(module: nn.Module) -> str | None:
    """The name of a module's class if transformers defines it. Remote code reuses such names."""
    kind = type(module)
    return kind.__name__ if kind.__module__.startswith("transformers.models.") else None
