"""One layer: training beside its peers, decoding, adapters over packed experts, and the host."""

import copy
import importlib.util
import os
import tempfile
from functools import partial
from unittest import mock

import torch
from torch import nn

from benchmarks.gpu.timing import check_close
from moe_torch import (
    SparseMLP,
    add_lora,
    dequantize_experts,
    quantize_experts,
    set_expert_precision,
    with_aux_loss,
)
from moe_torch.cli.bench import limit, measure
from moe_torch.cli.bench.cases import DENSE, LIGER, OURS, Case, Shape

PEER, SONIC = "grouped_mm", "sonic"
_TINY = Shape("tiny", 3, 128, 128, 2, 2)


def build(bench, shape):
    return Case(_TINY if bench.tiny else shape, False, "triton", bench.device, bench.dtype)


def step(layer, x, dy):
    y = layer(x)
    return y, *torch.autograd.grad(y, [x, *(p for p in layer.parameters() if p.requires_grad)], dy)


class Sonic(nn.Module):
    """SonicMoE, whose gate and up alternate, and whose experts are the last dimension."""

    def __init__(self, layer, top_k):
        super().__init__()
        up, self.top_k = layer.experts.gate_up_proj.detach(), top_k
        self.router, self.down = layer.gate.weight, layer.experts.down_proj
        self.up = nn.Parameter(up.unflatten(1, (2, -1)).transpose(1, 2).reshape(up.shape))

    def forward(self, x):
        from sonicmoe import moe_TC_softmax_topk_layer as run

        up, down = (weight.permute(1, 2, 0) for weight in (self.up, self.down))
        return run(x[0], self.router, up, None, down, None, self.top_k, 0)[0].view(x.shape)


def installed_peers():
    packages = {LIGER: "liger_kernel", SONIC: "sonicmoe"}
    return [name for name, package in packages.items() if importlib.util.find_spec(package)]


def training(bench, shape, others):
    """Forward and backward beside the ``others``. FP8 rounds, so it is allowed a larger error."""
    case = build(bench, shape)
    layers, shape = case.contenders(case.shape.tokens)[0], case.shape
    makers = {
        SONIC: lambda: Sonic(case.layer, shape.top_k),
        "fp8": lambda: set_expert_precision(copy.deepcopy(case.layer), "fp8"),
    }
    x, dy = case.inputs(shape.tokens).requires_grad_(), case.inputs(shape.tokens)
    steps, errors = {OURS: partial(step, case.layer, x, dy)}, {}
    expected = steps[OURS]()[:2]
    for name in others:
        with bench.trying(name):
            run = partial(step, makers[name]() if name in makers else layers[name], x, dy)
            pairs = zip(run()[:2], expected, strict=True) if name != DENSE else ()
            allowed = 0.15 if name == "fp8" else 0.05
            errors[name] = max((check_close(name, *pair, allowed) for pair in pairs), default=0)
            steps[name] = run
    flops, products = limit.products(3 * shape.forward_flops, bench.device, bench.dtype)
    times = bench.milliseconds(steps | products)
    floor = 3 * shape.forward_flops / flops * min(times.pop(name) for name in products)
    rows = [
        (
            name,
            f"{ms:.3f}",
            f"{ms / times[OURS]:.2f}",
            f"{floor / ms:.2f}",
            f"{errors.get(name, 0):.3f}",
            bench.peak_mib(steps[name]),
        )
        for name, ms in times.items()
    ]
    header = ("", "ms", "our speed over its", "share of the limit", "error", "peak, MiB")
    bench.table("Forward and backward", header, rows)
    for name in (OURS, *(name for name in (LIGER, SONIC, "fp8") if name in steps)):
        bench.table(f"The kernels of {name}", ("Kernel", "µs", "Tile"), bench.kernels(steps[name]))


def _packed(case, formats):
    return {f: quantize_experts(copy.deepcopy(case.layer), f) for f in formats}


@torch.no_grad()
def decoding(bench, shape, formats):
    case = build(bench, shape)
    layers = {OURS: case.layer, PEER: case.contenders(1)[0][PEER], **_packed(case, formats)}
    for tokens in (1,) if bench.tiny else (1, 8, 64):
        # A token would find its experts in the L2 cache if the same batch came again.
        batches = [case.inputs(tokens) for _ in range(1 if bench.tiny else 8)]
        eager, graphs = {}, {}
        for name, layer in layers.items():
            with bench.trying(name):
                twin = dequantize_experts(copy.deepcopy(layer)) if name in formats else case.layer
                check_close(
                    name, *(torch.cat([m.eval()(x) for x in batches]) for m in (layer, twin))
                )
                eager[name] = partial(lambda f, xs: [f(x) for x in xs], layer, batches)
                graphs[name] = bench.graphed(eager[name])
        columns = [bench.milliseconds(calls, 0.02, 3) for calls in (eager, graphs)]
        rows = [
            (name, *(cell for times in columns for cell in _cells(times, name, len(batches))))
            for name in eager
        ]
        header = ("", "eager, µs", "speed over ours", "in a graph, µs", "speed over ours")
        bench.table(f"Decoding {tokens} tokens", header, rows)
        for name in (OURS, *formats[:1]) if tokens == 1 else ():
            kernels = bench.kernels(partial(layers[name], batches[0]))
            bench.table(f"The kernels of {name}", ("Kernel", "µs", "Tile"), kernels)


def _cells(times, name, calls):
    if name not in times:
        return "-", "-"
    return f"{1e3 * times[name] / calls:.1f}", f"{times[OURS] / times[name]:.2f}"


def adapters(bench, shape, formats):
    case = build(bench, shape)
    layers = {"dense": case.layer, **_packed(case, formats)}
    for layer in layers.values():
        torch.manual_seed(0)
        for parameter in add_lora(layer, 16, 32).experts.adapter.parameters():
            nn.init.normal_(parameter, std=0.02)
    x, dy = case.inputs(case.shape.tokens).requires_grad_(), case.inputs(case.shape.tokens)
    steps = {"dense": partial(step, case.layer, x, dy)}
    for format in formats:
        with bench.trying(format):
            twin = dequantize_experts(copy.deepcopy(layers[format]))
            for pair in zip(step(layers[format], x, dy), step(twin, x, dy), strict=True):
                check_close(
                    format,
                    *(t.reshape(len(t), -1) if t.dim() > 2 and len(t) > 1 else t for t in pair),
                )
            steps[format] = partial(step, layers[format], x, dy)
    times = bench.milliseconds(steps, 0.04, 3)
    rows = [
        (n, f"{ms:.3f}", f"{ms / times['dense']:.2f}", bench.peak_mib(steps[n]))
        for n, ms in times.items()
    ]
    bench.table(
        "A step of rank-16 adapters", ("Experts", "ms", "time over dense", "peak, MiB"), rows
    )
    rows = [(n, *row) for n, run in steps.items() for row in bench.kernels(run) if row[2]]
    bench.table("Its products", ("Experts", "Kernel", "µs", "Tile"), rows)


def host(bench):
    """A layer so small that the device waits for the host."""
    case = build(bench, Shape("small", 64, 256, 128, 16, 4))
    _, tokens, hidden, width, experts, top_k = case.shape
    where = {"backend": "triton", "device": bench.device, "dtype": bench.dtype}
    default, x = (
        SparseMLP(experts, hidden, width, top_k, **where),
        case.inputs(tokens).requires_grad_(),
    )
    layers = {name: case.contenders(tokens)[0][name] for name in (OURS, PEER, DENSE)}
    training = {name: partial(lambda f: f(x).sum().backward(), f) for name, f in layers.items()}
    training["ours, with losses"] = lambda: with_aux_loss(default(x).sum(), default).backward()
    rows = [
        (f"training: {name}", f"{bench.host_microseconds(f):.0f}") for name, f in training.items()
    ]
    with torch.no_grad():
        for name, layer in layers.items():
            microseconds = bench.host_microseconds(partial(layer.eval(), x[:, :1].detach()))
            rows.append((f"decoding: {name}", f"{microseconds:.0f}"))
    bench.table("The host's time", ("", "µs"), rows)


def first_step(bench, shape):
    """It needs a new process, in which Triton has compiled nothing."""
    with (
        tempfile.TemporaryDirectory() as cache,
        mock.patch.dict(os.environ, TRITON_CACHE_DIR=cache),
    ):
        case = build(bench, shape)
        x, dy = case.inputs(case.shape.tokens).requires_grad_(), case.inputs(case.shape.tokens)
        run = partial(step, case.layer, x, dy)
        rows = [
            (name, f"{measure.timed(run, bench.device)[0]:.3f}") for name in ("first", "second")
        ]
    bench.table("With an empty cache, and tuning on", ("Step", "s"), rows)
