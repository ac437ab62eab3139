"""Train the demo at H = 128 in bf16 and in FP8, and compare the held-out losses.

Flags other than ``--seeds`` go to ``moe-torch train``.
"""

import argparse
import re
import subprocess
import sys
from statistics import mean

START = [sys.executable, "-m", "moe_torch", "train", "--autocast", "--hidden=128", "--width=128"]


def held_out_loss(flags: list[str]) -> float:
    output = subprocess.check_output([*START, *flags], text=True)
    return float(re.findall(r"([\d.]+) after", output)[0])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=3)
    args, flags = parser.parse_known_args()
    print("| Seed | bf16 | FP8 | Change |\n|---|---|---|---|")
    pairs = []
    for seed in range(args.seeds):
        pairs.append([held_out_loss([*flags, f"--seed={seed}", *more]) for more in ([], ["--fp8"])])
        report(str(seed), *pairs[-1])
    report("Mean", *map(mean, zip(*pairs, strict=True)))


def report(label: str, plain: float, fp8: float) -> None:
    print(f"| {label} | {plain:.3f} | {fp8:.3f} | {fp8 / plain - 1:+.2%} |", flush=True)


if __name__ == "__main__":
    main()
