"""Measure profiling, pruning and training chosen experts on a pretrained model."""

import argparse
import gc
from functools import partial

import torch
from manual import add_text_arguments, held_out_loss, split_text, train, trained
from rich.console import Console
from rich.table import Table
from twins import GRANITE

from moe_torch import profile_experts, prune_experts, train_experts
from moe_torch.cli.bench.measure import interleaved, peak_bytes
from moe_torch.hf import from_pretrained

MIB = 2**20


def load(args, **options):
    gc.collect()  # A converted model refers to itself, so the last one may still hold its memory.
    return from_pretrained(args.model, **{"dtype": args.dtype} | options, device_map=args.device)


@torch.no_grad()
def profile_of(model, batches):
    with profile_experts(model.eval()) as profile:
        for batch in batches:
            model.base_model(batch, use_cache=False)
    return profile


def with_a_quarter(model, batches):
    profile = profile_of(model, batches)
    keep = len(next(iter(profile.values())).counts) // 4
    return train_experts(model, profile.select(keep=keep, by="weight"))


def profiling(args, windows, batches):
    model, table = load(args).eval(), Table("tokens", "time", "peak, MiB", "plain peak, MiB")
    for batch in (windows[:1], windows[:8]):
        runs = {"plain": torch.no_grad()(partial(model.base_model, batch, use_cache=False))}
        runs["profiled"] = partial(profile_of, model, [batch])
        times = interleaved(runs, args.repeats, args.device)
        peaks = [peak_bytes(runs[name], args.device) or torch.nan for name in ("profiled", "plain")]
        ratio = times["profiled"] / times["plain"]
        table.add_row(str(batch.numel()), f"{ratio:.2f}", *(f"{peak / MIB:.0f}" for peak in peaks))
    Console().print("A profiled forward over a plain one, without the head", table)


def pruning(args, windows, batches):
    model, ways = load(args), ("saliency", "counts")
    profile, whole = profile_of(model, batches[: args.profiled]), held_out_loss(model, windows)
    del model
    table = Table("experts", *ways, "at random", title=f"Held-out loss, {whole:.3f} with all")

    def loss(chosen):
        return f"{held_out_loss(prune_experts(load(args), chosen), windows):.3f}"

    for keep in args.keep:
        draws = [
            {name: torch.randperm(len(usage.counts))[:keep] for name, usage in profile.items()}
            for _ in range(args.draws)
        ]
        losses = [loss(profile.select(keep=keep, by=by)) for by in ways]
        table.add_row(str(keep), *losses, ", ".join(map(loss, draws)))
    Console().print(table)


def training_bytes(model):
    """Of weights, gradients and AdamW's state. The last two are made on the meta device."""
    twins = [torch.empty_like(p, device="meta").requires_grad_() for p in trained(model)]
    for twin in twins:
        twin.grad = torch.empty_like(twin)
    (optimizer := torch.optim.AdamW(twins)).step()
    state = (tensor for each in optimizer.state.values() for tensor in each.values())
    return sum(t.nbytes for t in (*model.parameters(), *(twin.grad for twin in twins), *state))


def step(args, windows, batches):
    """The optimizer is left out of the time, which favours training everything."""
    sizes = Table("dtype", "everything, MiB", "a quarter, MiB", "ratio", title="Training state")
    for dtype in dict.fromkeys((torch.bfloat16, args.dtype)):
        models = {
            "all": load(args, dtype=dtype),
            "quarter": load(args, dtype=dtype, quantize="int4"),
        }
        with_a_quarter(
            models["quarter"],
            batches[: args.profiled] if dtype == args.dtype else [windows[:1, :8]],
        )
        whole, part = map(training_bytes, models.values())
        sizes.add_row(str(dtype), f"{whole / MIB:.0f}", f"{part / MIB:.0f}", f"{part / whole:.3f}")

    def run(model, batch):
        torch.autograd.grad(
            model.train()(batch, labels=batch, use_cache=False).loss, trained(model)
        )

    table = Table("tokens", "time over training everything", title="Forward and backward")
    for batch in (windows[:2], windows[:8]):
        runs = {name: partial(run, model, batch) for name, model in models.items()}
        times = interleaved(runs, args.repeats, args.device)
        table.add_row(str(batch.numel()), f"{times['quarter'] / times['all']:.2f}")
    Console().print(sizes, table)


def quality(args, windows, batches):
    before = held_out_loss(model := load(args, quantize="int4"), windows)
    train(with_a_quarter(model, batches[: args.profiled]), batches, args.lr)
    print(f"Held-out loss: {before:.3f} before, and {held_out_loss(model, windows):.3f} after")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    benchmarks = {"profiling": profiling, "step": step, "pruning": pruning, "quality": quality}
    add = parser.add_argument
    add("--only", choices=benchmarks, nargs="+", default=list(benchmarks))
    add("--model", default=GRANITE)
    add("--dtype", choices=("bfloat16", "float32"), default="float32")
    add_text_arguments(parser)
    add("--steps", type=int, default=16)
    add("--profiled", type=int, default=8, help="how many of the training batches")
    add("--keep", type=int, nargs="+", default=[24, 16])
    add("--draws", type=int, default=2, help="random choices")
    add("--lr", type=float, default=1e-4, help="it falls to zero")
    add("--repeats", type=int, default=3)
    add("--device", type=torch.device, default="cpu")
    args = parser.parse_args()
    args.dtype = getattr(torch, args.dtype)
    for name in args.only:
        torch.manual_seed(0)
        benchmarks[name](args, *split_text(args))


if __name__ == "__main__":
    main()
