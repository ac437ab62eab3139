"""One row of the benchmark: check that the layers agree, then measure them."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from moe_core import expert_counts, load_stats
from moe_torch.cli.bench import limit, measure
from moe_torch.cli.bench.cases import DENSE, LIGER, OURS, Case, Shape

# Of the error's norm, relative to the result's.
_TOLERANCE = {torch.float32: 1e-4, torch.bfloat16: 5e-2, torch.float16: 1e-2}
# A peer whose checked run takes seconds, and twice as long as an earlier peer's, runs only then.
_HOPELESS, _CHEAP_SECONDS = 2, 2.0
# A timed sample of inference covers about this many tokens, in at most this many calls.
_SAMPLE_TOKENS, _SAMPLE_CALLS = 128, 32


@dataclass
class Row:
    """The figures of one shape, by contender."""

    shape: Shape
    routing: str
    max_over_mean: float
    skipped: dict[str, str]
    seconds: dict[str, float] = field(default_factory=dict)
    saved_bytes: dict[str, int] = field(default_factory=dict)
    peak_bytes: dict[str, int] = field(default_factory=dict)
    limit: float | None = None  # FLOP/s of one large product, timed in turn with a training step.

    @property
    def peer(self) -> str | None:
        """The fastest of transformers' backends."""
        peers = [name for name in self.seconds if name not in (OURS, DENSE, LIGER)]
        return min(peers, key=self.seconds.__getitem__, default=None)

    def speed(self, other: str | None) -> float | None:
        """Our speed as a multiple of the other's."""
        return self.seconds[other] / self.seconds[OURS] if other in self.seconds else None


def training_row(case: Case, routing: str, tokens: int, repeats: int) -> Row:
    """Forward plus backward, with gradients that start as None, as after ``zero_grad``."""
    x, dy = case.inputs(tokens).requires_grad_(), case.inputs(tokens)
    layers, row, agreed = _prepare(case, routing, x)

    def step(layer: nn.Module, dy: Tensor = dy) -> list[Tensor]:
        y = layer(x)
        parameters = [p for _, p in sorted(layer.named_parameters())]
        return [y.detach(), *torch.autograd.grad(y, [x, *parameters], dy)]

    def comparable(layer: nn.Module) -> list[Tensor]:
        y, *grads = step(layer, dy * agreed)
        return [y * agreed, *grads]

    flops, products = limit.products(3 * row.shape.forward_flops, x.device, x.dtype)
    _check_and_time(row, layers, comparable, step, repeats, x.device, products)
    row.limit = flops / min(row.seconds.pop(name) for name in products)
    del products
    for name, layer in layers.items():
        if name in (OURS, DENSE, LIGER, row.peer):
            row.saved_bytes[name] = measure.saved_bytes(partial(layer, x), layer.parameters())
            if (peak := measure.peak_bytes(partial(step, layer), x.device)) is not None:
                row.peak_bytes[name] = peak - sum(p.nbytes for p in layer.parameters())
    return row


@torch.no_grad()
def inference_row(case: Case, routing: str, tokens: int, repeats: int) -> Row:
    """Each sample runs several inputs, so that few tokens do not find their experts in cache."""
    calls = min(max(_SAMPLE_TOKENS // tokens, 1), _SAMPLE_CALLS)
    batches = [case.inputs(tokens) for _ in range(calls)]
    layers, row, agreed = _prepare(case, routing, torch.cat(batches, 1), tokens)

    def sample(layer: nn.Module) -> list[Tensor]:
        return [layer(x) for x in batches]

    def comparable(layer: nn.Module) -> list[Tensor]:
        return [torch.cat(sample(layer), 1) * agreed]

    for layer in layers.values():
        layer.eval()
    repeats *= 3 if tokens <= _SAMPLE_TOKENS else 1  # Short samples are noisy, and cheap.
    _check_and_time(row, layers, comparable, sample, repeats, agreed.device)
    row.seconds = {name: total / calls for name, total in row.seconds.items()}
    case.layer.train()
    return row


@torch.no_grad()
def _prepare(
    case: Case, routing: str, x: Tensor, tokens: int | None = None
) -> tuple[dict[str, nn.Module], Row, Tensor]:
    """The layers, an empty row, and 1 for each token that all routers send the same way."""
    shape = case.shape._replace(tokens=tokens or x.shape[1])
    layers, skipped = case.contenders(shape.tokens)
    indices = case.layer.gate(x)[1].indices[0].sort().values
    load = float(load_stats(expert_counts(indices, shape.experts)).max_over_mean)
    # transformers rounds its logits to the weights' dtype, which decides near ties differently.
    peer: Any = layers.get("eager")
    theirs = indices if peer is None else peer.gate(x)[2].sort().values
    agreed = (indices == theirs).all(-1, keepdim=True).to(x.dtype)
    if agreed.float().mean() < 0.5:
        raise RuntimeError(f"the routers disagree on most tokens of {shape}")
    return layers, Row(shape, routing, load, skipped), agreed


def _check_and_time(
    row: Row,
    layers: dict[str, nn.Module],
    comparable: Callable[[nn.Module], list[Tensor]],
    timed: Callable[[nn.Module], object],
    repeats: int,
    device: torch.device,
    beside: Mapping[str, Callable[[], object]] | None = None,
) -> None:
    expected, close = comparable(layers[OURS]), {}
    for name, layer in layers.items():
        try:
            time, results = measure.timed(partial(comparable, layer), device)
        except (RuntimeError, ImportError) as error:
            row.skipped[name] = str(error).partition("\n")[0]
            continue
        for ours, theirs in zip(expected, results, strict=True) if name != DENSE else ():
            gap = float((ours - theirs).float().norm() / theirs.float().norm())
            if not gap <= _TOLERANCE[ours.dtype]:
                raise RuntimeError(f"{name} and our layer differ by {gap:.1e} on {row.shape}")
        del results
        best = math.inf if name == LIGER or row.peer is None else row.seconds[row.peer]
        if time < max(_HOPELESS * best, _CHEAP_SECONDS):
            close[name] = partial(timed, layer)
        row.seconds[name] = time
    del expected
    row.seconds |= measure.interleaved({**close, **(beside or {})}, repeats, device)
