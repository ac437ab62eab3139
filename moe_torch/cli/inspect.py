"""Show how a transformers model routes a text."""

import argparse
import math
from pathlib import Path

import torch
from rich.console import Console
from rich.progress import track
from rich.table import Table
from torch import Tensor

from moe_core import checks, load_stats
from moe_torch.cli.files import check_distinct, check_image, check_writable, read_text
from moe_torch.cli.limits import LARGEST_INT
from moe_torch.cli.options import naming
from moe_torch.hf.interface.counting import count_choices, load_model
from moe_torch.training.heat_map import print_heat_map, save_heat_map

TO_SAVE_MEMORY = "lower --context, or use --dtype bfloat16, a shorter --text or a smaller MODEL"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help="a name on the Hugging Face Hub, or a folder")
    add("--text", metavar="FILE", type=Path, required=True, help="UTF-8 text to route")
    add("--max-tokens", type=int, default=4096, help="read this many (default: %(default)s)")
    add("--context", type=int, default=1024, help="tokens in each window (default: %(default)s)")
    add("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    add(
        "--dtype",
        choices=("auto", "float32", "bfloat16", "float16"),
        default="auto",
        help="default: that of the checkpoint",
    )
    add("--plot", metavar="FILE", type=Path, help="also save the heat map as an image (.png)")


def run(args: argparse.Namespace) -> int:
    for flag, value in (("--max-tokens", args.max_tokens), ("--context", args.context)):
        checks.check_int(flag, value)
        if value > LARGEST_INT:
            raise ValueError(f"{flag} {value} must be at most {LARGEST_INT}")
    image = check_image("--plot", args.plot)
    check_writable("--plot", image)
    check_distinct({"--text": args.text, "--plot": image})
    try:
        torch.empty(1, device=args.device).cpu()
    except (RuntimeError, AssertionError, ImportError) as error:
        raise ValueError(f"--device {args.device} cannot be used: {error}") from error
    if args.model.startswith((".", "/")) and not Path(args.model).is_dir():
        raise ValueError(f"MODEL {args.model} is not a folder")
    if not (text := read_text(args.text)).strip():
        raise ValueError(f"--text {args.text} is empty")
    with naming("MODEL", args.model):
        model, tokenizer = load_model(args.model, args.dtype, args.device)
    tokens = tokenizer(text, truncation=True, max_length=args.max_tokens)["input_ids"]
    limit = getattr(model.config.get_text_config(), "max_position_embeddings", None)
    windows = torch.tensor([tokens], device=args.device).split(min(args.context, limit or 2**31), 1)

    progress = Console(stderr=True)
    with count_choices(model) as counts, torch.inference_mode():
        hidden = not progress.is_terminal
        for window in track(windows, "routing", console=progress, transient=True, disable=hidden):
            model.base_model(input_ids=window, use_cache=False)
    counts = {name: row for name, row in counts.items() if row.any()}

    console = Console()
    console.print(f"{args.model}: {len(tokens):,} tokens", markup=False, soft_wrap=True)
    console.print(_table(counts))
    print_heat_map(counts, console)
    if args.plot is not None:
        with naming("--plot", args.plot):
            save_heat_map(counts, args.plot)
    return 0


def _table(counts: dict[str, Tensor]) -> Table:
    table = Table(box=None, pad_edge=False)
    table.add_column("layer", overflow="fold")
    for heading in ("max/mean", "entropy/max", "idle", "busiest"):
        table.add_column(heading, justify="right")
    for name, row in counts.items():
        stats = load_stats(row)
        evenness = float(stats.entropy) / math.log(len(row)) if len(row) > 1 else 1.0
        busiest = ", ".join(map(str, row.argsort(descending=True, stable=True)[:3].tolist()))
        idle = f"{int(stats.idle_experts)}/{len(row)}"
        table.add_row(name, f"{float(stats.max_over_mean):.2f}", f"{evenness:.3f}", idle, busiest)
    return table
