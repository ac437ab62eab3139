"""Show which experts of a transformers model a text uses, or where two such profiles differ."""

import argparse
import math
from pathlib import Path

import torch
from rich.console import Console
from rich.progress import track
from rich.table import Table
from torch import Tensor

from moe_core import checks, load_stats
from moe_torch.choosing.profile import ExpertProfile
from moe_torch.cli.files import check_distinct, check_image, check_writable
from moe_torch.cli.limits import LARGEST_INT
from moe_torch.cli.options import naming, require_transformers
from moe_torch.cli.texts import read_records, tokens_of
from moe_torch.formats.packed import FORMATS
from moe_torch.training.heat_map import print_heat_map, save_heat_map

TO_SAVE_MEMORY = "lower --context, or use --offload, --quantize int4 or --dtype bfloat16"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", nargs="?", help="a name on the Hugging Face Hub, or a folder")
    add("--text", metavar="FILE", type=Path, help="UTF-8 text, or a .jsonl of texts or chats")
    add("--max-tokens", type=int, default=4096, help="read this many (default: %(default)s)")
    add("--context", type=int, default=1024, help="tokens in each window (default: %(default)s)")
    add("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    add(
        "--dtype",
        choices=("auto", "float32", "bfloat16", "float16"),
        default="auto",
        help="default: that of the checkpoint",
    )
    add("--quantize", choices=tuple(FORMATS), help="pack the experts as they are read")
    add("--offload", action="store_true", help="leave the experts in a mapped file")
    add("--output", metavar="FILE", type=Path, help="write the profile as JSON")
    add("--compare", metavar="FILE", type=Path, nargs=2, help="two profiles, in place of MODEL")
    add("--plot", metavar="FILE", type=Path, help="also save the heat map as an image (.png)")


def run(args: argparse.Namespace) -> int:
    for flag, value in (("--max-tokens", args.max_tokens), ("--context", args.context)):
        checks.check_int(flag, value)
        if value > LARGEST_INT:
            raise ValueError(f"{flag} {value} must be at most {LARGEST_INT}")
    image = check_image("--plot", args.plot)
    check_writable("--plot", image)
    check_writable("--output", args.output)
    console = Console()
    if args.compare is None:
        check_distinct({"--text": args.text, "--output": args.output, "--plot": image})
        counts, against = _counts(_profile(args, console)), None
        console.print(_table(counts))
    else:
        if args.model or args.text or args.output:
            raise ValueError("--compare reads two profiles; leave MODEL, --text and --output out")
        for file in args.compare:
            check_distinct({"--compare": file, "--plot": image})
        against, counts = _read_pair(*args.compare)
        console.print(_differences(against, counts))
    print_heat_map(counts, console, against)
    if args.plot is not None:
        with naming("--plot", args.plot):
            save_heat_map(counts, args.plot, against)
    return 0


def _profile(args: argparse.Namespace, console: Console) -> ExpertProfile:
    if args.model is None or args.text is None:
        raise ValueError("give MODEL and --text FILE, or --compare with two profiles")
    try:
        torch.empty(1, device=args.device).cpu()
    except (RuntimeError, AssertionError, ImportError) as error:
        raise ValueError(f"--device {args.device} cannot be used: {error}") from error
    if args.model.startswith((".", "/")) and not Path(args.model).is_dir():
        raise ValueError(f"MODEL {args.model} is not a folder")
    records = read_records(args.text)
    require_transformers()
    from moe_torch.choosing.stock import load_for_profiling
    from moe_torch.hf.wrappers import base_of

    with naming("MODEL", args.model):
        options = (args.dtype, args.device, args.quantize, args.offload)
        model, tokenizer, profiling = load_for_profiling(args.model, *options)
    limit = getattr(model.config.get_text_config(), "max_position_embeddings", None)
    windows = [
        window
        for tokens in tokens_of(records, tokenizer, args.max_tokens)
        for window in torch.tensor([tokens]).split(min(args.context, limit or 2**31), 1)
    ]
    if not windows:
        raise ValueError(f"--text {args.text} has no tokens")
    progress = Console(stderr=True)
    with profiling as profile, torch.inference_mode():
        hidden = not progress.is_terminal
        for window in track(windows, "routing", console=progress, transient=True, disable=hidden):
            base_of(model).base_model(input_ids=window.to(args.device), use_cache=False)
    if args.output is not None:
        with naming("--output", args.output):
            profile.save(args.output)
    total = sum(window.numel() for window in windows)
    console.print(f"{args.model}: {total:,} tokens", markup=False, soft_wrap=True)
    return profile


def _counts(profile: ExpertProfile) -> dict[str, Tensor]:
    return {name: usage.counts for name, usage in profile.items() if usage.counts.any()}


def _read_pair(*files: Path) -> list[dict[str, Tensor]]:
    pair = []
    for file in files:
        with naming("--compare", file):
            pair.append(_counts(ExpertProfile.load(file)))
    first, second = ({name: len(row) for name, row in counts.items()} for counts in pair)
    if first != second or not first:
        raise ValueError(
            f"--compare {files[0]} and {files[1]} have different layers or numbers of experts, or "
            "no tokens; make both with one model"
        )
    return pair


def _differences(first: dict[str, Tensor], second: dict[str, Tensor]) -> Table:
    """``moved`` is the share of the slots that would have to change experts."""
    table = _blank_table("moved", "more used", "less used")
    for name, row in first.items():
        change = second[name] / second[name].sum() - row / row.sum()
        ends = (_highest(each, int((each > 0).sum())) for each in (change, -change))
        table.add_row(name, f"{float(change.abs().sum()) / 2:.1%}", *ends)
    return table


def _blank_table(*headings: str) -> Table:
    table = Table(box=None, pad_edge=False)
    table.add_column("layer", overflow="fold")
    for heading in headings:
        table.add_column(heading, justify="right")
    return table


def _highest(row: Tensor, most: int = 3) -> str:
    return ", ".join(map(str, row.argsort(descending=True, stable=True)[: min(most, 3)].tolist()))


def _table(counts: dict[str, Tensor]) -> Table:
    table = _blank_table("max/mean", "entropy/max", "idle", "busiest")
    for name, row in counts.items():
        stats = load_stats(row)
        evenness = float(stats.entropy) / math.log(len(row)) if len(row) > 1 else 1.0
        idle = f"{int(stats.idle_experts)}/{len(row)}"
        table.add_row(
            name, f"{float(stats.max_over_mean):.2f}", f"{evenness:.3f}", idle, _highest(row)
        )
    return table
