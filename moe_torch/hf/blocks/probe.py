"""Finding out how a kind of block routes, and checking our block against it, on a replica."""

import inspect
import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from moe_core import Routing, route
from moe_core.scores import SCORES
from moe_torch.hf.blocks.block import ConvertedBlock
from moe_torch.hf.blocks.experts import share_experts
from moe_torch.hf.blocks.families import Family
from moe_torch.hf.blocks.family_forward import (
    InputScalingBlock,
    NativeForwardBlock,
    is_decoder_layer,
    subclass,
)
from moe_torch.hf.blocks.find import refuse
from moe_torch.hf.blocks.probe_copy import replica_of
from moe_torch.layers.common.peft_wrappers import router_weight
from moe_torch.layers.router.policy import RoutingPolicy
from moe_torch.layers.router.rules import Rules

_SCALES = ("routed_scaling_factor", "router_scaling_factor", "route_scale")
_TOLERANCE = 1e-4  # Of a token's largest value.
# What code raises when it meets a structure that it was not written for.
_MISFITS = (AttributeError, IndexError, KeyError, RuntimeError, TypeError, ValueError)


def probe(name: str, block: nn.Module, family: Family) -> tuple[type[ConvertedBlock], Family]:
    """The class that reproduces ``block``, and its family with the router described."""
    try:
        with _isolated():
            found = _probe(block, family)
    except _MISFITS as error:
        refuse(name, block, f"a trial on random weights failed with {error!r}")
    if found is None:
        refuse(name, block, "on random weights, our block's output differs from its own")
    return found


@contextmanager
def _isolated() -> Iterator[None]:
    """Full fp32 on the CPU, whatever the caller has set, and a seed of its own."""
    onednn: Any = torch.backends.mkldnn  # It would follow set_float32_matmul_precision.
    enabled, onednn.enabled = onednn.enabled, False
    try:
        with (
            torch.random.fork_rng(devices=[]),
            torch.device("cpu"),
            torch.autocast("cpu", enabled=False),
            torch.no_grad(),
        ):
            torch.default_generator.manual_seed(0)
            yield
    finally:
        onednn.enabled = enabled


def _probe(block: nn.Module, family: Family) -> tuple[type[ConvertedBlock], Family] | None:
    is_layer = is_decoder_layer(family.native)
    replica = replica_of(block, family, whole=not is_layer).eval()
    router = getattr(replica, family.gate)
    # A layer needs a model around it, so the code that it has between the two parts stands in.
    reference = _Pair(router, replica.experts) if is_layer else replica
    x = torch.randn(2, 32, router_weight(router).shape[1], dtype=torch.float32)
    family = _with_routing(reference, replica, family, x)
    family = family._replace(follows_top_k=_follows_top_k(reference, replica, family, x))

    # Small and large tokens, so that every clamp is both idle and reached.
    x = x[:, :3] * torch.tensor([0.3, 3.0, 30.0], dtype=torch.float32)[:, None]
    expected = [_run(reference, reference, x, training) for training in (False, True)]
    for kind, described in _candidates(reference, family, expected[0]):
        trial = described._replace(native=type(reference))
        ours = _class_of(kind, trial)(reference, trial, share_experts(replica.experts))
        ours._adopt(RoutingPolicy(Rules(**family.scoring), router))
        try:
            actual = [_run(ours, reference, x, training) for training in (False, True)]
        except _MISFITS:
            if kind is not ConvertedBlock:
                raise
            continue
        if _agree(actual, expected):
            return _class_of(kind, family), described
    return None


def _class_of(kind: type, family: Family) -> type[ConvertedBlock]:
    native: type = family.native
    return ConvertedBlock if kind is ConvertedBlock else subclass(kind, native)


class _Pair(nn.Module):
    def __init__(self, router: nn.Module, experts: nn.Module) -> None:
        super().__init__()
        self.router, self.experts = router, experts

    def forward(self, x: Tensor) -> Tensor:
        _, weights, indices = self.router(x.flatten(0, 1))
        y: Tensor = self.experts(x.flatten(0, 1), indices, weights)
        return y


def _candidates(
    block: nn.Module, family: Family, output: Any
) -> Iterator[tuple[type[ConvertedBlock], Family]]:
    if family.format.scales_input:
        yield InputScalingBlock, family
        return
    # The usual block comes first, as it saves memory and overlaps its shared expert with dispatch.
    usual = {family.gate, "experts", family.shared, family.shared_gate}
    has_one_input = len(inspect.signature(block.forward).parameters) == 1
    is_usual = has_one_input and all(name in usual for name, _ in block.named_children())
    if is_usual and not isinstance(block, _Pair):
        yield ConvertedBlock, family._replace(returns_weights=isinstance(output, tuple))
    yield NativeForwardBlock, family


def _run(block: nn.Module, native: nn.Module, x: Tensor, training: bool) -> Any:
    parameters = inspect.signature(native.forward).parameters
    extra: dict[str, Any] = {
        n: None for n, p in list(parameters.items())[1:] if p.default is p.empty
    }
    if "input_ids" in parameters:
        extra["input_ids"] = torch.zeros(x.shape[:-1], dtype=torch.int64)
    torch.default_generator.manual_seed(1)
    return block.train(training)(x.clone(), **extra)


def _with_routing(block: nn.Module, replica: nn.Module, family: Family, x: Tensor) -> Family:
    """Add the options of ``route`` that come closest to the native router."""
    router = getattr(replica, family.gate)
    seen: dict[str, Any] = {}
    with (
        router.register_forward_hook(lambda _, args, output: seen.update(router=output, args=args)),
        replica.get_submodule("experts").register_forward_pre_hook(
            lambda _, args: seen.update(experts=args)
        ),
    ):
        _run(block, block, x, False)
    if isinstance(seen["router"], Tensor):
        logits, native = seen["router"], Routing(seen["experts"][2], seen["experts"][1])
    else:
        logits, native = family.format.read(router, seen["router"])
    logits, native = logits.flatten(0, -2), Routing(*(part.flatten(0, -2) for part in native))
    k, bias = native.indices.shape[-1], None
    if family.bias is not None:
        bias = replica.get_buffer(family.bias).flatten()

    projection = _projection(router, seen["args"][:1], logits)
    family = family._replace(projection=projection, outputs=_outputs(seen["router"]))
    sizes = {"num_experts": logits.shape[-1], "top_k": k}
    formulas = list(_formulas(router, replica))
    found = family._replace(scoring={**sizes, **formulas[0], "score": family.format.score})
    for formula in formulas:
        weights = route(logits, k, indices=native.indices, **formula).weights
        if not _agree(weights, native.weights):
            continue
        chosen = route(logits, k, bias=bias, **formula).indices
        chooses = torch.equal(chosen.sort().values, native.indices.sort().values)
        if chooses or not found.weighs:
            found = family._replace(scoring={**sizes, **formula}, weighs=True, chooses=chooses)
        if chooses:
            break
    return found


def _projection(router: nn.Module, inputs: tuple[Tensor, ...], logits: Tensor) -> str | None:
    for name, module in (("", router), *router.named_children()) if inputs else ():
        weight, bias = (getattr(module, key, None) for key in ("weight", "bias"))
        x = inputs[0].flatten(0, -2)
        if weight is not None and weight.shape == (logits.shape[1], x.shape[1]):
            return name if _agree(nn.functional.linear(x, weight, bias), logits) else None
    return None


def _outputs(output: Any) -> tuple[str, ...]:
    if isinstance(output, Tensor):
        return ("logits",)
    names = ("logits", "weights", "indices") if len(output) == 3 else ()
    return names if output[0].is_floating_point() else names[::-1]


def _follows_top_k(block: nn.Module, replica: nn.Module, family: Family, x: Tensor) -> bool:
    """Whether a new ``top_k`` changes the number of slots, and nothing else."""
    k = family.scoring["top_k"]
    holders = [m for m in (getattr(replica, family.gate), replica) if "top_k" in vars(m)]
    if not holders or any(vars(m)["top_k"] != k for m in holders):
        return False
    other = k + 1 if k < min(3, family.scoring["num_experts"]) else k - 1
    try:
        for module in holders:
            vars(module)["top_k"] = other
        found = _with_routing(block, replica, family, x)
    except _MISFITS:
        return False
    finally:
        for module in holders:
            vars(module)["top_k"] = k
    return found == family._replace(scoring=family.scoring | {"top_k": other})


def _formulas(router: nn.Module, block: nn.Module) -> Iterator[dict[str, Any]]:
    def setting(name: str, default: Any) -> Any:
        return getattr(router, name, getattr(block, name, default))

    count, kept = setting("num_group", setting("n_group", None)), setting("topk_group", None)
    is_limited = count and kept and kept != count and setting("topk_method", None) != "greedy"
    groups = (count, kept) if is_limited else None
    normalizes = bool(setting("norm_topk_prob", True))
    scales = dict.fromkeys([*(s for name in _SCALES if (s := setting(name, None))), 1.0])
    for score, normalize, scale, group_score in itertools.product(
        SCORES, (normalizes, not normalizes), scales, ("top2_sum", "max")
    ):
        scoring = {"score": score, "normalize": normalize, "scale": scale}
        yield {**scoring, "groups": groups, "group_score": group_score}


def _agree(actual: Any, expected: Any) -> bool:
    if isinstance(expected, (tuple, list)):
        same_form = isinstance(actual, (tuple, list)) and len(actual) == len(expected)
        return same_form and all(map(_agree, actual, expected))
    if not isinstance(actual, Tensor) or actual.shape != expected.shape:
        return False
    bound = _TOLERANCE * expected.abs().amax(-1, keepdim=True)
    return bool(((actual - expected).abs() <= bound).all())
