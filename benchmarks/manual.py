"""Text for benchmarks of quality: by default the manual, which no pretrained model has seen."""

from pathlib import Path

import torch
from transformers import AutoTokenizer


def add_text_arguments(parser):
    add, manual = parser.add_argument, sorted((Path(__file__).parents[1] / "docs").glob("*.md"))
    add("--text", type=Path, nargs="+", default=manual, help="default: the manual")
    add("--context", type=int, default=256, help="tokens in a window")
    add("--held-out", type=int, default=16, help="windows")
    add("--batch", type=int, default=2, help="windows in a step of training")


def split_text(args):
    """The held-out windows, and ``args.steps`` batches of others."""
    text = "\n".join(file.read_text(encoding="utf-8-sig") for file in args.text)
    tokens = AutoTokenizer.from_pretrained(args.model)(text, return_tensors="pt")["input_ids"][0]
    windows = tokens.unfold(0, args.context, args.context)
    windows = windows[torch.randperm(len(windows))].to(args.device)
    if len(windows) < args.held_out + args.steps * args.batch:
        raise SystemExit(f"--text has only {len(windows)} windows; lower --steps or --held-out")
    return windows[: args.held_out], windows[args.held_out :].split(args.batch)[: args.steps]


def trained(model):
    return [parameter for parameter in model.parameters() if parameter.requires_grad]


@torch.no_grad()
def held_out_loss(model, windows):
    losses = (len(w) * float(model.eval()(w, labels=w).loss) for w in windows.split(4))
    return sum(losses) / len(windows)


def train(model, batches, lr):
    """With AdamW, whose rate falls to zero."""
    optimizer = torch.optim.AdamW(trained(model.train()), lr)
    for number, batch in enumerate(batches):
        optimizer.param_groups[0]["lr"] = lr * (1 - number / len(batches))
        model(batch, labels=batch, use_cache=False).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
