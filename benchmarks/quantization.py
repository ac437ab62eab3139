"""Measure packed experts: one layer against dense ones and bitsandbytes, and a pretrained model.

The layer has the shape ``granite``, and a step is forward and backward of rank-8 adapters. The
peer, if bitsandbytes is installed, is PEFT over its ``replace_parameter_4bit``.
"""

import argparse
import copy
import importlib.util
import tempfile
import warnings
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from unittest import mock

import torch
from rich.console import Console
from rich.table import Table
from safetensors import safe_open
from torch import nn
from transformers import AutoTokenizer
from twins import GRANITE

from moe_torch import add_lora, dequantize_experts, quantize_experts
from moe_torch.cli.bench.cases import SHAPES, Case
from moe_torch.cli.bench.measure import interleaved, peak_bytes, saved_bytes
from moe_torch.hf import from_pretrained, save_pretrained

FORMATS = ("int8", "fp8", "int4", "mxfp4", "nvfp4")
RANK, ALPHA, MIB = 8, 16, 2**20
SHAPE = next(shape for shape in SHAPES["cpu"] if shape.name == "granite")


def trained(model):
    return [parameter for parameter in model.parameters() if parameter.requires_grad]


def frozen_bytes(model):
    return sum(
        p.nbytes for n, p in model.named_parameters() if "experts." in n and not p.requires_grad
    )


def adapted(layer):
    torch.manual_seed(0)
    for parameter in trained(add_lora(layer, RANK, ALPHA)):  # B starts as zeros.
        nn.init.normal_(parameter, std=0.02)
    return layer


def step(layer, x, dy):
    y = layer(x)
    return y.detach(), *torch.autograd.grad(y, [x, *trained(layer)], dy)


def difference(got, expected):
    pairs = ((a.double(), b.double()) for a, b in zip(got, expected, strict=True))
    return max(float((a - b).norm() / b.norm()) for a, b in pairs)


def on_bitsandbytes(case, implementation):
    import peft
    from bitsandbytes.nn.parametrize import replace_parameter_4bit

    block, names = copy.deepcopy(case._mixtral(implementation)), ["gate_up_proj", "down_proj"]
    for name in names:
        replace_parameter_4bit(block.experts, name)
    config = peft.LoraConfig(
        r=RANK,
        lora_alpha=ALPHA,
        target_modules=[],
        target_parameters=[f"0.experts.{n}" for n in names],
    )
    stacks, model = (
        block.experts.parametrizations,
        peft.get_peft_model(nn.Sequential(block), config),
    )

    def forward(x):
        # PEFT 0.22 needs both mended: its cache hides one adapter, and it leaves its updates on.
        with mock.patch.object(nn.utils.parametrize, "cached", nullcontext):
            y = model.base_model.model(x)
        for name in names:
            del stacks[name][1:]
        return y

    model.forward = forward
    warnings.filterwarnings("ignore", "Could not find any LoRA parametrization")
    return model


def training(args):
    case = Case(SHAPE, False, "auto", args.device, args.dtype)
    x, dy = case.inputs(args.tokens).requires_grad_(), case.inputs(args.tokens)
    layers, errors = {"dense": adapted(copy.deepcopy(case.layer))}, {}
    for format in args.formats:
        layers[format] = layer = adapted(quantize_experts(copy.deepcopy(case.layer), format))
        twin = dequantize_experts(copy.deepcopy(layer))
        errors[format] = difference(step(layer, x, dy), step(twin, x, dy))
        if not errors[format] < 8 * torch.finfo(args.dtype).eps:
            raise SystemExit(f"{format} differs from its twin by {errors[format]:.1e} of the norm")
    if importlib.util.find_spec("bitsandbytes") is not None:
        layers["bitsandbytes"] = on_bitsandbytes(case, args.peer)
    steps = {name: partial(step, layer, x, dy) for name, layer in layers.items()}
    interleaved(steps, 1, args.device)
    times = interleaved(steps, args.repeats, args.device)

    columns = "ms", "speed over dense", "error to twin", "weights, MiB", "saved, MiB", "peak, MiB"
    table = Table("", *columns, title=f"A LoRA step of {args.tokens} tokens in {args.dtype}")
    for name, layer in layers.items():
        sizes = (
            frozen_bytes(layer),
            saved_bytes(partial(layer, x), layer.parameters()),
            peak_bytes(steps[name], args.device) or torch.nan,
        )
        speed = f"{times[name] * 1e3:.0f}", f"{times['dense'] / times[name]:.2f}"
        error = f"{errors[name]:.0e}" if name in errors else "-"
        table.add_row(name, *speed, error, *(f"{size / MIB:.1f}" for size in sizes))
    Console().print(table)


@torch.no_grad()
def decoding(args):
    case = Case(SHAPE, False, "auto", args.device, args.dtype)
    layers = {"dense": case.layer.eval()}
    layers |= {
        format: quantize_experts(copy.deepcopy(case.layer), format) for format in args.formats
    }
    table = Table(
        "tokens", "dense, ms", *args.formats, title=f"Decoding in {args.dtype}: speed over dense"
    )
    for count in (1, 8):
        inputs = [case.inputs(count) for _ in range(16 // count)]  # So that none stays in cache.
        runs = {
            n: partial(lambda f, xs: list(map(f, xs)), layer, inputs) for n, layer in layers.items()
        }
        interleaved(runs, 1, args.device)
        dense, *others = interleaved(runs, 3 * args.repeats, args.device).values()
        ratios = (f"{dense / time:.2f}" for time in others)
        table.add_row(str(count), f"{1e3 * dense / len(inputs):.2f}", *ratios)
    Console().print(table)


@torch.no_grad()
def held_out_loss(model, windows):
    return sum(float(model.eval()(w, labels=w).loss) for w in windows.split(1)) / len(windows)


def stored_expert_bytes(model):
    """With the files' headers."""
    with tempfile.TemporaryDirectory() as folder:
        save_pretrained(model, folder, allow_stock_mismatch=True)
        total = 0
        for file in Path(folder).glob("*.safetensors"):
            with safe_open(file, "pt") as stored:
                total += file.stat().st_size * any(".experts." in key for key in stored.keys())  # noqa: SIM118
        return total


def whole_model(args):
    text = "\n".join(file.read_text(encoding="utf-8-sig") for file in args.text)
    tokens = AutoTokenizer.from_pretrained(args.model)(text, return_tensors="pt")["input_ids"][0]
    windows = tokens.unfold(0, args.context, args.context)
    windows = windows[torch.randperm(len(windows))].to(args.device)
    if len(windows) < 2 * args.steps:
        raise SystemExit(f"--text has {len(tokens)} tokens; it needs 2 x --steps x --context")
    held_out, train = windows[: args.steps], windows[args.steps : 2 * args.steps]
    options, models = {"dtype": torch.bfloat16, "device_map": args.device}, []

    def load():  # And read every weight, so that those which are mapped count.
        models.append(from_pretrained(args.model, quantize=args.format, **options))
        for parameter in models[0].parameters():
            parameter.amax()

    peak = peak_bytes(load, args.device) or torch.nan
    model, dense = models[0], from_pretrained(args.model, **options).requires_grad_(False)
    whole, experts = sum(p.nbytes for p in dense.parameters()), frozen_bytes(dense)
    table = Table("", "bf16", args.format, "ratio", title=args.model)
    rows = {
        "experts in memory, MiB": (experts / MIB, frozen_bytes(model) / MIB),
        "experts on disk, MiB": (experts / MIB, stored_expert_bytes(model) / MIB),
        "the model's size, and the peak of loading, MiB": (whole / MIB, peak / MIB),
    }
    # In fp32, whose rounding is far below the differences that matter here.
    base = held_out_loss(dense.float(), held_out)
    rows["held-out loss"] = base, held_out_loss(model.float(), held_out)
    optimizer = torch.optim.AdamW(trained(add_lora(model, RANK, ALPHA).train()), 3e-4)
    for window in train.split(1):
        model(window, labels=window, use_cache=False).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    rows[f"held-out loss after {args.steps} steps of LoRA"] = base, held_out_loss(model, held_out)
    for label, (first, second) in rows.items():
        table.add_row(label, f"{first:.4g}", f"{second:.4g}", f"{second / first:.4f}")
    Console().print(table)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    benchmarks = {"model": whole_model, "training": training, "decoding": decoding}
    parser.add_argument("--only", choices=benchmarks)
    parser.add_argument("--dtype", choices=("bfloat16", "float32"), default="bfloat16")
    parser.add_argument(
        "--formats", choices=FORMATS, nargs="+", default=FORMATS, help="of the layer"
    )
    parser.add_argument("--tokens", type=int, default=SHAPE.tokens, help="in a step of the layer")
    parser.add_argument("--repeats", type=int, default=5, help="three times as many in decoding")
    parser.add_argument("--peer", default="grouped_mm", help="PEFT's experts_implementation")
    parser.add_argument("--model", default=GRANITE)
    parser.add_argument("--format", choices=FORMATS, default="int4", help="of the model")
    manual = sorted((Path(__file__).parents[1] / "docs").glob("*.md"))
    parser.add_argument("--text", type=Path, nargs="+", default=manual, help="default: the manual")
    parser.add_argument("--context", type=int, default=256, help="tokens in a step of the model")
    parser.add_argument("--steps", type=int, default=16, help="and as many windows are held out")
    parser.add_argument("--device", type=torch.device, default="cpu")
    args = parser.parse_args()
    args.dtype = getattr(torch, args.dtype)
    for name, benchmark in benchmarks.items():
        if args.only in (None, name):
            torch.manual_seed(0)
            benchmark(args)


if __name__ == "__main__":
    main()
