"""Held-out loss against experts per token, with Expert Threshold routing in a pretrained model.

The example starts its thresholds as a plain mean, where the paper warms up with expert choice.
"""

import argparse
import runpy
from functools import partial
from pathlib import Path

import torch
from manual import add_text_arguments, held_out_loss, split_text
from rich.console import Console
from rich.table import Table
from twins import GRANITE

from moe_torch import configure_routers, profile_experts, update_bias
from moe_torch.hf import from_pretrained

EXAMPLE = runpy.run_path(str(Path(__file__).parents[1] / "examples" / "custom_routers.py"))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--model", default=GRANITE)
    add_text_arguments(parser)
    add("--steps", type=int, default=6, help="forwards that set the thresholds; nothing trains")
    add("--targets", type=int, nargs="+", default=[4, 8, 12], help="experts a token")
    add("--device", type=torch.device, default="cpu")
    args = parser.parse_args()
    torch.manual_seed(0)
    windows, batches = split_text(args)
    load = partial(from_pretrained, args.model, dtype=torch.float32, device_map=args.device)
    # With the default scoring, it weighs its experts as the family does.
    router = partial(EXAMPLE["ExpertThresholdRouter"], score="softmax", normalize=None, decay=0.6)
    table = Table("target", "loss with top-k", "loss with thresholds", "their experts a token")
    stock, ours = load(), load(router=router).requires_grad_(False)
    for target in args.targets:
        for model in (stock, ours):
            configure_routers(model, top_k=target)
        for layer in (m for m in ours.modules() if hasattr(m, "threshold")):
            layer.steps.zero_()
            layer.threshold.fill_(-torch.tensor(float(layer.num_experts)).log())
        for batch in batches:
            ours.train().base_model(batch, use_cache=False)
            update_bias(ours)
        with profile_experts(ours) as profile:
            loss = held_out_loss(ours, windows)
        slots = sum(usage.counts.sum() for usage in profile.values()) / len(profile)
        figures = (f"{held_out_loss(stock, windows):.3f}", f"{loss:.3f}")
        table.add_row(str(target), *figures, f"{slots / windows.numel():.2f}")
    Console().print(table)


if __name__ == "__main__":
    main()
