"""Checking the flags of ``train`` before any work, in the words that the user wrote."""

import argparse
import os

import torch

from moe_core import checks
from moe_core.quantiles import check_share
from moe_torch.cli.files import check_distinct, check_image, check_writable
from moe_torch.cli.limits import check_memory
from moe_torch.cli.options import check_backend, naming
from moe_torch.cli.train.corpus import VOCABULARY
from moe_torch.cli.train.model import HEAD_SIZE, bias_rate
from moe_torch.distributed.checkpoint import directory
from moe_torch.formats.fp8_training import TILE

_LARGEST_FLOAT = 1e38  # About fp32's.


def check_values(args: argparse.Namespace, device: torch.device) -> None:
    checks.check_number("--seed", args.seed, 0, 2**64)
    checks.check_number("--lr", args.lr, 0, _LARGEST_FLOAT, above=True)
    checks.check_number("--skew", args.skew, -_LARGEST_FLOAT, _LARGEST_FLOAT)
    checks.check_number("--dropout", args.dropout, 0, 1)
    checks.check_number("--recompute-threshold", args.recompute_threshold, 1)
    if args.capacity_factor is not None:
        checks.check_number("--capacity-factor", args.capacity_factor, 0, above=True)
    if args.bias_rule == "quantile":
        if args.balance != "bias":
            raise ValueError(f"--bias-rule quantile needs --balance bias, not {args.balance}")
        check_share("--bias-rate", bias_rate(args))
    if args.balance == "bias":
        checks.check_number("--bias-rate", bias_rate(args), 0, _LARGEST_FLOAT)
        if args.policy != "top_k":
            raise ValueError(
                f"--policy {args.policy} balances by itself; --balance bias needs --policy top_k"
            )
    if args.hidden % HEAD_SIZE:
        raise ValueError(f"--hidden {args.hidden} must be a multiple of {HEAD_SIZE}")
    if args.top_k > args.experts:
        raise ValueError(f"--top-k {args.top_k} is more than --experts {args.experts}")
    if args.experts % args.ep:
        raise ValueError(f"--ep {args.ep} must divide --experts {args.experts}")
    if args.width % args.tp:
        raise ValueError(f"--tp {args.tp} must divide --width {args.width}")
    if args.fp8 and (args.hidden % TILE or args.width // args.tp % TILE):
        raise ValueError(
            f"--fp8 needs --hidden {args.hidden} and --width {args.width} (over --tp) to be "
            f"multiples of {TILE}"
        )
    check_backend(args.backend, device, torch.bfloat16 if args.autocast else torch.float32)


def check_sizes(args: argparse.Namespace, device: torch.device, ranks: int) -> None:
    widths = args.experts * args.width + (args.shared_width or 0)
    parameters = args.layers * args.hidden * (4 * args.hidden + 3 * widths)
    model = _spelled(args, "layers", "hidden", "experts", "width", "shared_width")
    # Each rank builds all weights. They, their gradients and Adam's moments may then be sharded.
    check_memory(model, max(4 * parameters, 16 * parameters // ranks), device)
    for_token = 8 * VOCABULARY + args.layers * (12 * args.hidden + 4 * args.experts)
    if args.recompute is None and args.capacity_factor is None:
        for_token += args.layers * 4 * args.top_k * args.width
    attention = 4 * (args.hidden // HEAD_SIZE + 2) * args.context**2
    batch = f"{_spelled(args, 'batch', 'context')} with {model}"
    check_memory(batch, max(args.batch * args.context * for_token, attention), device)


def check_paths(args: argparse.Namespace) -> None:
    if args.save_every and not args.save:
        raise ValueError("--save-every needs --save DIR")
    if args.save:
        nearest = next(path for path in (args.save, *args.save.absolute().parents) if path.exists())
        if not nearest.is_dir():
            raise ValueError(f"--save {args.save} must name a directory, but {nearest} is a file")
        if not os.access(nearest, os.W_OK):
            raise ValueError(f"--save {args.save}: {nearest} is read-only; name another directory")
        with naming("--save", args.save):
            directory.check_replaceable(args.save)
    outputs = {"--log": args.log, "--profile": args.profile, "--record": args.record}
    outputs["--heat-map"] = check_image("--heat-map", args.heat_map)
    for flag, path in outputs.items():
        check_writable(flag, path)
        for other, run in (("--resume", args.resume), ("--save", args.save)):
            if path and run and directory.holds(run, path):
                raise ValueError(
                    f"{flag} {path} is part of the checkpoint in {other} {run}; name another file"
                )
    check_distinct({"--text": args.text, "--save": args.save, **outputs})


def check_keeps_other_runs(args: argparse.Namespace) -> None:
    if not (args.save and (args.save / directory.MANIFEST).exists()):
        return
    if not (args.resume and args.resume.exists() and args.save.samefile(args.resume)):
        raise ValueError(
            f"--save {args.save} holds another run's checkpoint; add --resume {args.save} to go on "
            "with that run, or name another directory"
        )


def _spelled(args: argparse.Namespace, *names: str) -> str:
    given = {name: value for name in names if (value := getattr(args, name)) is not None}
    return " ".join(f"--{name.replace('_', '-')} {value}" for name, value in given.items())
