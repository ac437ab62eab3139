"""Merge a LoRA adapter into a model's folder, or quantise or expand one."""

import argparse
import re

from moe_torch.cli.options import DTYPES, require_transformers
from moe_torch.formats.packed import FORMATS

TO_SAVE_MEMORY = "lower --max-shard-size"
_KEYWORD = re.compile(
    r"\b(quantize|allow_stock_mismatch|allow_other_base)(?:=True|='(\w+)'|(?= out))"
)
_FOLDER = re.compile(r"\b(base|adapter|path)='([^']*)'")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("base", metavar="BASE", help="a name on the Hugging Face Hub, or a folder")
    add("adapter", metavar="ADAPTER", nargs="?", help="the same; leave it out to only convert BASE")
    add("output", metavar="OUTPUT", help="a new or empty folder")
    add("--quantize", choices=tuple(FORMATS), help="pack the experts in this format")
    add("--dtype", choices=tuple(DTYPES), help="of the tensors that change (default: that of BASE)")
    add("--revision", help="of BASE, on the Hub")
    add("--max-shard-size", default="400MB", metavar="SIZE", help="(default: %(default)s)")
    add(
        "--allow-stock-mismatch",
        action="store_true",
        help="write a folder that stock transformers cannot run, for vLLM or moe-torch",
    )
    add(
        "--allow-other-base",
        action="store_true",
        help="merge although the adapter was made for other weights",
    )


def run(args: argparse.Namespace) -> int:
    require_transformers()
    from moe_torch.hf import merge_adapter

    skipped = ("command", "base", "adapter", "output")
    options = {k: v for k, v in vars(args).items() if k not in skipped and v is not None}
    try:
        merge_adapter(args.base, args.adapter, args.output, **options)
    except (ValueError, FileNotFoundError) as error:
        raise ValueError(_in_flags(str(error), args)) from error
    print(f"wrote {args.output}")
    return 0


def _in_flags(message: str, args: argparse.Namespace) -> str:
    """The library's message, with the command's names for its arguments."""
    names = {args.adapter: "ADAPTER", args.base: "BASE", args.output: "OUTPUT"}
    message = _FOLDER.sub(lambda m: f"{names.get(m[2], m[1])} {m[2]}", message)
    return _KEYWORD.sub(lambda m: f"--{m[1].replace('_', '-')} {m[2] or ''}".strip(), message)
