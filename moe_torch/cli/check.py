"""Compare the backend with a plain reference on this machine, and give a verdict."""

import argparse
import importlib.metadata
import platform
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from rich.console import Console
from rich.progress import track
from rich.table import Table
from torch import Tensor

from moe_core import Routing, route
from moe_torch.cli.limits import MOST_REPEATS, positive
from moe_torch.cli.options import DTYPES, check_backend, chosen_device
from moe_torch.ops import torch_backend
from moe_torch.ops.activations import Activation, ClampedSwiGLU, activate
from moe_torch.ops.backend import BACKENDS
from moe_torch.ops.mlp import expert_mlp
from moe_torch.ops.selection import select_backend
from moe_torch.ops.topk import route_logits

TO_SAVE_MEMORY = "stop other programs that use the device"

# Of the error's norm, relative to the reference's: a few roundings of each dtype.
TOLERANCES = {torch.float32: 1e-5, torch.bfloat16: 1e-2, torch.float16: 1.5e-3}
_TF32_TOLERANCE = 5e-3

Results = dict[str, Tensor]


class Case(NamedTuple):
    tokens: int
    hidden: int
    width: int
    experts: int
    k: int
    activation: Activation = "silu"
    gated: bool = True
    gpt_oss: bool = False  # Transposed and interleaved weights, with biases.
    skewed: bool = False  # One expert takes every token, one none, and some slots are empty.
    fused: bool = True
    recompute: bool = False


CASES = {
    "decoding": Case(1, 256, 96, 16, 4),
    "odd widths": Case(37, 5, 3, 4, 2, "gelu", gated=False),
    "hot and idle experts": Case(200, 144, 80, 5, 2, skewed=True, recompute=True),
    "GPT-OSS layout": Case(70, 80, 48, 4, 2, ClampedSwiGLU(limit=1.0), gpt_oss=True),
    "composed path": Case(50, 72, 40, 4, 2, skewed=True, fused=False),
}
# Enough to fill a GPU many times over, as a race needs, and to cut the hot expert in pieces.
GPU_CASES = {"large": Case(16384, 1024, 768, 32, 4, skewed=True)}
ROUTERS: dict[str, dict[str, Any]] = {
    "top-k": {},
    "top-k in groups": {"score": "sigmoid", "groups": (6, 3), "scale": 2.5},
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", choices=("cpu", "cuda"), help="default: a GPU if there is one")
    parser.add_argument("--backend", choices=BACKENDS, default="auto")
    parser.add_argument("--dtype", choices=DTYPES, nargs="+", default=list(DTYPES))
    parser.add_argument(
        "--repeats",
        type=partial(positive, most=MOST_REPEATS),
        default=10,
        help="further runs that must agree bit for bit",
    )


def run(args: argparse.Namespace) -> int:
    device = chosen_device(args.device)
    for label in args.dtype:
        check_backend(args.backend, device, DTYPES[label])
    chosen = select_backend(args.backend, torch.empty(0, device=device).device, torch.float32)
    backend = "torch" if chosen is torch_backend else "triton"
    console = Console(highlight=False)
    console.print(_describe(device, backend), markup=False)

    trials = [
        (name, label, partial(_try_experts, case, DTYPES[label]))
        for name, case in (CASES | (GPU_CASES if device.type == "cuda" else {})).items()
        for label in args.dtype
    ]
    trials += [(name, "float32", partial(_try_router, rules)) for name, rules in ROUTERS.items()]
    table = Table("Case", "dtype", "Worst error", "Allowed", "Result")
    failures = 0
    for name, label, trial in track(
        trials, "Checking", console=console, transient=True, disable=not console.is_terminal
    ):
        allowed = _tolerance(DTYPES[label], device)
        error, fault = _judge(partial(trial, device, backend), allowed, args.repeats)
        failures += fault is not None
        table.add_row(name, label, f"{error:.1e}", f"{allowed:.1e}", fault or "ok")
    console.print(table)
    if failures:
        console.print(f"[red]FAILED[/]: {failures} of {len(trials)} cases, {backend} backend")
    else:
        console.print(f"[green]PASSED[/]: all {len(trials)} cases, {backend} backend")
    return int(failures > 0)


def _judge(
    prepare: Callable[[], tuple[Results, Callable[[], Results]]], allowed: float, repeats: int
) -> tuple[float, str | None]:
    """The worst error among a trial's results, and what is wrong, if anything."""
    expected, compute = prepare()
    got = compute()
    errors = {
        name: float(((got[name] - value).norm() / value.norm()).nan_to_num(torch.inf, torch.inf))
        for name, value in expected.items()
    }
    worst = max(errors, key=errors.__getitem__)
    if errors[worst] > allowed:
        return errors[worst], f"wrong {worst}"
    for _ in range(repeats):
        for name, value in compute().items():
            if not torch.equal(value, got[name]):
                return errors[worst], f"{name} varies"
    return errors[worst], None


def _try_experts(
    case: Case, dtype: torch.dtype, device: torch.device, backend: str
) -> tuple[Results, Callable[[], Results]]:
    generator = torch.Generator().manual_seed(0)
    tokens, hidden, width, experts, k = case[:5]
    columns = width * (1 + case.gated)

    def draw(*shape: int, unit: float = 1 / 8) -> Tensor:
        # So coarse that fp32 sums the first projection exactly: both sides meet the same kinks.
        return (torch.randint(-8, 9, shape, generator=generator) * unit).to(device, dtype)

    leaves = {"x": draw(tokens, hidden), "weights": draw(tokens, k).float()}
    leaves["w_in"] = draw(experts, columns, hidden, unit=1 / 32)
    leaves["w_out"] = draw(experts, hidden, width, unit=1 / 32)
    if case.gpt_oss:
        leaves |= {name: leaves[name].mT.contiguous().mT for name in ("w_in", "w_out")}
        leaves |= {"b_in": draw(experts, columns), "b_out": draw(experts, hidden)}
    keys = torch.rand(tokens, experts, generator=generator)
    if case.skewed:
        keys[:, 1], keys[:, 2] = 2, -1
    indices = keys.topk(k).indices.to(device)
    if case.skewed:
        indices[::3, -1] = -1
    upstream = draw(tokens, hidden)

    def reference(x: Tensor, weights: Tensor, **stacks: Tensor) -> Tensor:
        y = torch.zeros_like(x)
        for e in range(experts):
            own = {name: stack[e] for name, stack in stacks.items()}
            token, slot = (indices == e).nonzero(as_tuple=True)
            h = x[token] @ own["w_in"].T + own.get("b_in", 0)
            h = h + (h.to(dtype) - h).detach()  # Any backend rounds h to its dtype.
            a = activate(h, case.activation, case.gated, case.gpt_oss)
            out = a @ own["w_out"].T + own.get("b_out", 0)
            y = y.index_add(0, token, weights[token, slot, None] * out)
        return y

    def ours(x: Tensor, weights: Tensor, **options: Any) -> Tensor:
        options.update(activation=case.activation, gated=case.gated, interleaved=case.gpt_oss)
        options.update(fused=case.fused, recompute=case.recompute, backend=backend)
        return expert_mlp(x, Routing(weights, indices), **options)

    expected = _differentiate(reference, {n: t.double() for n, t in leaves.items()}, upstream)
    return expected, partial(_differentiate, ours, leaves, upstream)


def _try_router(
    rules: dict[str, Any], device: torch.device, backend: str
) -> tuple[Results, Callable[[], Results]]:
    generator = torch.Generator().manual_seed(0)
    logits = (torch.randint(-20, 20, (300, 60), generator=generator) / 4).to(device)  # With ties.
    upstream = torch.randn(300, 6, generator=generator).to(device)
    if "groups" in rules:
        rules = rules | {"bias": torch.linspace(-0.1, 0.1, 60, device=device)}
    indices = route(logits, 6, **rules).indices

    def reference(logits: Tensor) -> Tensor:
        return route(logits, 6, indices=indices, **rules).weights

    def ours(logits: Tensor) -> Tensor:
        routing = route_logits(logits, 6, backend=backend, **rules)
        return routing.weights.masked_fill(routing.indices != indices, torch.nan)

    expected = _differentiate(reference, {"logits": logits.double()}, upstream)
    return expected, partial(_differentiate, ours, {"logits": logits}, upstream)


def _differentiate(function: Callable[..., Tensor], leaves: Results, upstream: Tensor) -> Results:
    leaves = {name: leaf.detach().requires_grad_() for name, leaf in leaves.items()}
    y = function(**leaves)
    grads = torch.autograd.grad(y, list(leaves.values()), upstream.to(y.dtype))
    return {"output": y.detach()} | {f"{n}.grad": g for n, g in zip(leaves, grads, strict=True)}


def _tolerance(dtype: torch.dtype, device: torch.device) -> float:
    tf32 = device.type == "cuda" and torch.backends.cuda.matmul.fp32_precision == "tf32"
    return _TF32_TOLERANCE if tf32 and dtype == torch.float32 else TOLERANCES[dtype]


def _describe(device: torch.device, backend: str) -> str:
    versions = [f"Python {platform.python_version()}", f"torch {torch.__version__}"]
    for package in ("triton", "moe-torch"):
        try:
            versions.append(f"{package} {importlib.metadata.version(package)}")
        except importlib.metadata.PackageNotFoundError:
            versions.append(f"{package} not installed")
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else platform.machine()
    return f"{', '.join(versions)}\nThe {backend} backend on {device} ({name})"
