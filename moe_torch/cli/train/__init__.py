"""Train a small MoE language model on the bytes of a text."""

import argparse
import sys
import time
import warnings
from contextlib import nullcontext
from typing import Any

import torch
from rich import progress
from rich.console import Console

from moe_torch import record_routing, routing_stats
from moe_torch.cli.options import chosen_device, naming
from moe_torch.cli.train import log, validation
from moe_torch.cli.train.corpus import Corpus
from moe_torch.cli.train.flags import add_arguments
from moe_torch.cli.train.loop import Trainer
from moe_torch.cli.train.ranks import Ranks
from moe_torch.training.heat_map import print_heat_map
from moe_torch.training.stats import RoutingStats

__all__ = ["TO_SAVE_MEMORY", "add_arguments", "run"]

TO_SAVE_MEMORY = "lower --batch, --context, --layers, --hidden, --experts or --width"


def run(args: argparse.Namespace) -> int:
    device = chosen_device(args.device)
    validation.check_values(args, device)
    validation.check_paths(args)
    validation.check_keeps_other_runs(args)
    ranks = Ranks(args, device)
    validation.check_sizes(args, device, ranks.size)

    def show(message: object, *_: Any, **__: Any) -> None:
        if ranks.rank == 0:
            print(f"moe-torch train: warning: {message}", file=sys.stderr)

    with warnings.catch_warnings():
        warnings.showwarning = show
        _run(args, ranks, device)
    return 0


def _run(args: argparse.Namespace, ranks: Ranks, device: torch.device) -> None:
    corpus = Corpus(args.text, args.context)
    console = Console(quiet=ranks.rank != 0, highlight=False, markup=False, emoji=False)
    with ranks.connected():
        trainer = Trainer(args, corpus, ranks, device)
        size = sum(p.numel() for p in trainer.model.parameters())
        console.print(
            f"{size:,} parameters, {len(corpus.bytes):,} bytes of text, "
            f"{ranks.size} process(es) on {device.type}"
        )
        tokens = (args.steps - trainer.steps_done) * args.batch * args.context * ranks.size
        before, start = trainer.held_out_loss(), time.perf_counter()
        stats = _train(trainer, console)
        seconds = time.perf_counter() - start
        console.print(
            f"Held-out loss: {before:.4f} before, {trainer.held_out_loss():.4f} after "
            f"(bigram entropy {corpus.bigram_entropy():.4f})"
        )
        console.print(f"Speed: {tokens / seconds:,.0f} tokens a second")
        if args.rebalance_every:
            console.print(f"Experts moved between ranks: {trainer.experts_moved}")
        _print_load(stats, console)
        console.print(f"\nSample:\n{trainer.sample()}", soft_wrap=True)
        if args.record:
            with record_routing(trainer.model.eval()) as record, torch.no_grad():
                trainer.losses(corpus.held_out(args.batch))
            if ranks.rank == 0:
                with naming("--record", args.record):
                    record.save(args.record)
        if args.heat_map and ranks.rank == 0:
            with naming("--heat-map", args.heat_map):
                stats.heat_map(args.heat_map)


def _train(trainer: Trainer, console: Console) -> RoutingStats:
    """Run the remaining steps, and return the statistics of the last window."""
    args, first = trainer.args, trainer.ranks.rank == 0
    if args.log and first:
        with naming("--log", args.log):
            log.start(args.log, trainer.steps_done if args.resume else None)
    columns = (*progress.Progress.get_default_columns(), progress.TimeElapsedColumn())
    with progress.Progress(*columns, console=console, refresh_per_second=2) as bar:
        task = bar.add_task("training", total=args.steps, completed=trainer.steps_done)
        for step in range(trainer.steps_done + 1, args.steps + 1):
            last = step == args.steps
            profiling = args.profile and last and first
            with torch.profiler.profile() if profiling else nullcontext() as profiler:
                loss = trainer.step()
            if profiler is not None:
                profiler.export_chrome_trace(str(args.profile))
            if last or step % args.log_every == 0:
                stats = routing_stats(trainer.model, reset=True, all_ranks=True)
                bar.update(task, description=f"loss {loss:.3f}")
                if args.log and first:
                    with naming("--log", args.log):
                        log.append(args.log, {"step": step, "loss": float(loss)} | stats.flat())
            # After the log, which a resumed run can shorten but not complete.
            if args.save and (last or step % (args.save_every or args.steps) == 0):
                trainer.save()
            bar.advance(task)
    return stats


def _print_load(stats: RoutingStats, console: Console) -> None:
    console.print("\nExpert load in the last steps, in percent:")
    for number, layer in enumerate(stats.values()):
        shares = " ".join(f"{share:2.0f}" for share in 100 * layer.counts / layer.counts.sum())
        console.print(
            f"layer {number} {shares}   max/mean {layer.max_over_mean:.2f}, "
            f"dropped {layer.dropped_share:.1%}"
        )
    print_heat_map({f"layer {n}": layer.counts for n, layer in enumerate(stats.values())}, console)
