"""Time our layer against transformers' experts and a dense MLP, and measure its memory."""

import argparse
import itertools
import json
import os
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from rich.console import Console
from rich.progress import track

from moe_torch.cli.bench import report, runs
from moe_torch.cli.bench.cases import INFERENCE_TOKENS, SHAPES, Case, Shape
from moe_torch.cli.files import check_writable
from moe_torch.cli.limits import MOST_EXPERTS, MOST_RANKS, MOST_REPEATS, check_memory, positive
from moe_torch.cli.options import DTYPES, check_backend, chosen_device, naming
from moe_torch.ops.backend import BACKENDS

TO_SAVE_MEMORY = "lower --shape, --tokens or --ranks"
_DISTRIBUTED = Shape("distributed", 2048, 1024, 512, 64, 8)
_ROWS = {"training": runs.training_row, "inference": runs.inference_row}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    tables = (*_ROWS, "distributed")
    add("--table", nargs="+", choices=tables, default=["training"], help="default: training")
    add("--shape", nargs="+", help="names, or sizes as T,H,I,E,k; default: all named ones")
    add("--tokens", nargs="+", type=positive, help="token counts, in place of the table's own")
    add("--routing", nargs="+", choices=("even", "skewed"), default=["even", "skewed"])
    add("--device", choices=("cpu", "cuda"), help="default: a GPU if there is one")
    add("--dtype", choices=DTYPES, help="default: float32 on a CPU, bfloat16 on a GPU")
    add("--backend", choices=BACKENDS, default="auto")
    repeats, ranks = (partial(positive, most=most) for most in (MOST_REPEATS, MOST_RANKS))
    add("--repeats", type=repeats, default=5, help="timed runs of each layer; default: 5")
    add("--ranks", type=ranks, default=4, help="processes of the distributed table; default: 4")
    add("--json", type=Path, default=Path("bench.json"), help="default: bench.json")


def run(args: argparse.Namespace) -> int:
    check_writable("--json", args.json)
    device = chosen_device(args.device)
    dtype = args.dtype or ("float32" if device.type == "cpu" else "bfloat16")
    named = SHAPES[device.type]
    shapes = [shape for text in args.shape or () for shape in _parse(text, named)] or named
    spread = shapes if args.shape else [_DISTRIBUTED]
    for table in args.table:
        for shape in spread if table == "distributed" else shapes:
            _check_size(args, table, shape, device, DTYPES[dtype])
        if table != "distributed":
            check_backend(args.backend, device, DTYPES[dtype])
    console = Console()
    machine = report.describe_machine(device) | {"dtype": dtype}
    console.print(", ".join(f"{key}: {value}" for key, value in machine.items()), highlight=False)

    results: dict[str, Any] = {"machine": machine}
    for table in args.table:
        if table == "distributed":
            results[table] = _distributed(args, spread, device.type, dtype)
            if not results[table]:  # Under torchrun, the first rank reports.
                return 0
        else:
            training, rows = table == "training", []
            # Shapes that differ only in their tokens are one layer at inference.
            layers = shapes if training else list({s._replace(tokens=0): s for s in shapes})
            cases = list(itertools.product(layers, args.routing))
            for shape, routing in track(cases, table, console=console, transient=True):
                case = Case(shape, routing == "skewed", args.backend, device, DTYPES[dtype])
                counts = args.tokens or ([shape.tokens] if training else INFERENCE_TOKENS)
                rows += [_ROWS[table](case, routing, tokens, args.repeats) for tokens in counts]
            report.print_rows(rows, training, DTYPES[dtype], machine["device"], console)
            results[table] = [
                vars(row) | {"shape": row.shape._asdict(), "peer": row.peer} for row in rows
            ]
        with naming("--json", args.json):
            args.json.write_text(json.dumps(results, indent=1) + "\n")
    console.print(f"Wrote {args.json}", highlight=False, markup=False)
    return 0


def _parse(text: str, named: list[Shape]) -> list[Shape]:
    if found := [shape for shape in named if shape.name == text]:
        return found
    sizes = [int(size) if size.isdecimal() else 0 for size in text.split(",")]
    if len(sizes) != 5 or min(sizes) == 0 or not 2 <= sizes[4] <= sizes[3]:
        names = ", ".join(dict.fromkeys(shape.name for shape in named))
        raise ValueError(f"--shape {text}: expected one of {names}, or T,H,I,E,k with 2 <= k <= E")
    if sizes[3] > MOST_EXPERTS:
        raise ValueError(f"--shape {text}: E must be at most {MOST_EXPERTS}")
    return [Shape("custom", *sizes)]


def _check_size(
    args: argparse.Namespace, table: str, shape: Shape, device: torch.device, dtype: torch.dtype
) -> None:
    flags = f"--shape {','.join(map(str, shape[1:])) if shape.name == 'custom' else shape.name}"
    tokens = max(args.tokens or (INFERENCE_TOKENS if table == "inference" else [shape.tokens]))
    flags += f" --tokens {tokens}" if args.tokens else ""
    weights = 3 * shape.experts * shape.hidden * shape.width
    saved = shape._replace(tokens=tokens).least_saved
    elements = (1 if table == "inference" else 2) * weights + saved
    if table == "distributed":
        launched = dist.is_torchelastic_launched()
        ranks = int(os.environ["WORLD_SIZE"]) if launched else args.ranks
        given = f"torchrun's {ranks} processes" if launched else f"--ranks {ranks}"
        if ranks < 2 or shape.experts % ranks:
            raise ValueError(
                f"{given} must be 2 or more, and divide the {shape.experts} experts of --shape"
            )
        if device.type == "cuda" and not launched and (gpus := torch.cuda.device_count()) < ranks:
            raise ValueError(f"{given} needs as many GPUs, not {gpus}; use --device cpu")
        elements = 2 * weights // ranks + saved
        if device.type == "cpu" and not launched:  # The ranks share this machine's memory.
            elements, flags = elements * ranks, f"{flags} {given}"
    check_memory(flags, elements * dtype.itemsize, device)


def _distributed(
    args: argparse.Namespace, shapes: list[Shape], device: str, dtype: str
) -> list[dict[str, Any]]:
    from moe_torch.cli.bench.distributed import bench_distributed

    rows = []
    for shape in shapes:
        for tokens in args.tokens or [shape.tokens]:
            rows += bench_distributed(
                ranks=args.ranks,
                tokens=tokens,
                hidden_size=shape.hidden,
                intermediate_size=shape.width,
                num_experts=shape.experts,
                top_k=shape.top_k,
                dtype=dtype,
                device=device,
                repeats=args.repeats,
            )
    return rows
