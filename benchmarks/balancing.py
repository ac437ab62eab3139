"""Train the demo from a skewed start with each way of balancing, and plot the load.

Flags other than ``--plot`` and ``--seeds`` go to ``moe-torch train``.
"""

import argparse
import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import mean

from matplotlib.figure import Figure

METHODS = {
    "no balancing": ["--balance=none"],
    "balance loss": ["--balance=loss"],
    "bias, sign rule": ["--balance=bias"],
    "bias, quantile rule": ["--balance=bias", "--bias-rule=quantile"],
}
START = ["--skew=3", "--score=sigmoid"]


def train(flags: list[str]) -> tuple[float, dict[int, list[float]]]:
    """The held-out loss, and each layer's max over mean load by step."""
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder, "log.jsonl")
        command = [sys.executable, "-m", "moe_torch", "train", *START, *flags]
        output = subprocess.check_output([*command, f"--log={log}"], text=True)
        lines = [json.loads(line) for line in log.read_text().splitlines()]
    loads = {
        line["step"]: [value for key, value in line.items() if key.endswith("max_over_mean")]
        for line in lines
    }
    return float(re.findall(r"([\d.]+) after", output)[0]), loads


def spread(values: list[float], digits: int) -> str:
    return f"{mean(values):.{digits}f} ({min(values):.{digits}f} to {max(values):.{digits}f})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--plot", default="balancing.png")
    parser.add_argument("--seeds", type=int, default=3, help="the plot shows the first")
    args, flags = parser.parse_known_args()
    figure = Figure(figsize=(7, 3.4), layout="constrained")
    axes = figure.subplots()
    print(
        "| Balancing | Held-out loss | Load, first window | Load, last window |\n|---|---|---|---|"
    )
    for label, method in METHODS.items():
        runs = [train([*method, *flags, f"--seed={seed}"]) for seed in range(args.seeds)]
        cells = [spread([loss for loss, _ in runs], 3)]
        cells += [spread([max(loads[end(loads)]) for _, loads in runs], 2) for end in (min, max)]
        print(f"| {label} | {' | '.join(cells)} |", flush=True)
        loads = runs[0][1]
        axes.plot(list(loads), [max(layers) for layers in loads.values()], label=label)
    axes.axhline(1, color="grey", linestyle=":", label="even load")
    axes.set(xlabel="step", ylabel="max over mean load, worst layer")
    axes.legend(loc="center right")
    figure.savefig(args.plot, dpi=110)


if __name__ == "__main__":
    main()
