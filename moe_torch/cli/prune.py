"""Keep the experts that a profile uses most, and write the smaller model to a new folder."""

import argparse
from pathlib import Path

from moe_core import ExpertUsage, checks
from moe_torch.choosing.profile import ExpertProfile
from moe_torch.cli.options import naming, require_transformers

TO_SAVE_MEMORY = "close other programs"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help="a name on the Hugging Face Hub, or a folder")
    add("output", metavar="OUTPUT", type=Path, help="a new or empty folder")
    add("--profile", metavar="FILE", type=Path, required=True, help="from moe-torch inspect")
    add("--keep", metavar="N", type=int, required=True, help="experts in each layer")
    add("--by", choices=ExpertUsage._fields, default="saliency", help="(default: %(default)s)")
    add("--revision", help="of MODEL, on the Hub")


def run(args: argparse.Namespace) -> int:
    require_transformers()
    from moe_torch.choosing.folders import prune_folder

    checks.check_int("--keep", args.keep)
    with naming("--profile", args.profile):
        profile = ExpertProfile.load(args.profile)
    options = {} if args.revision is None else {"revision": args.revision}
    try:
        prune_folder(args.model, args.output, profile, args.keep, args.by, **options)
    except (ValueError, FileNotFoundError) as error:
        message = str(error).replace(f"path={str(args.output)!r}", f"OUTPUT {args.output}")
        message = message.replace(f"path={args.model!r}", f"MODEL {args.model}")
        message = message.replace("chosen keeps", "--keep leaves").replace("keep=", "--keep ")
        raise ValueError(message) from error
    print(f"wrote {args.output}")
    return 0
