"""Measure the ways from a fine-tune to a folder: what each keeps of the gain, and what it costs."""

import argparse
import tempfile
from functools import partial
from pathlib import Path

import torch
from manual import add_text_arguments, held_out_loss, split_text, train, trained
from rich.console import Console
from rich.table import Table
from transformers import AutoConfig, AutoModelForCausalLM
from twins import GRANITE, twin

from moe_torch import add_lora, set_expert_precision
from moe_torch.cli.bench.measure import interleaved, peak_bytes, saved_bytes, timed
from moe_torch.hf import from_pretrained, merge_adapter, save_lora
from moe_torch.hf.folders.shards import Shards, name_shards
from moe_torch.hf.private_api import as_stored

RANK, ALPHA, MIB = 8, 16, 2**20


def quality(args, home):
    windows, batches = split_text(args)
    loss = partial(held_out_loss, windows=windows)
    load = partial(from_pretrained, dtype=args.dtype, device_map=args.device)
    table = Table("trained", "before", "tuned", "shipped as", "shipped", title="Held-out loss")

    for way in ("over packed experts", "as ordinary LoRA", "for the format"):
        model = load(args.model, quantize=args.format if "packed" in way else None)
        set_expert_precision(model, args.format if "format" in way else None)
        before = loss(model)
        torch.manual_seed(0)
        train(add_lora(model, RANK, ALPHA), batches, args.lr)
        tuned = loss(model)
        save_lora(model, home / "adapter")
        del model
        with tempfile.TemporaryDirectory(dir=home) as out:
            if "packed" in way:
                merge_adapter(args.model, home / "adapter", out)
                kind, model = (
                    "16 bits, in stock",
                    AutoModelForCausalLM.from_pretrained(out, dtype=args.dtype),
                )
            else:
                merge_adapter(
                    args.model,
                    home / "adapter",
                    out,
                    quantize=args.format,
                    allow_stock_mismatch=True,
                )
                kind, model = args.format, load(out)
            shipped = loss(model.to(args.device))
        table.add_row(way, f"{before:.4f}", f"{tuned:.4f}", kind, f"{shipped:.4f}")
    Console().print(table)


def step(args, home):
    ordinary = add_lora(
        from_pretrained(args.model, dtype=args.dtype, device_map=args.device), RANK, ALPHA
    )
    models = {"ordinary": ordinary.train()}
    models |= {format: set_expert_precision(twin(ordinary), format) for format in args.formats}
    shape = (max(args.tokens // 512, 1), min(args.tokens, 512))
    batch = torch.randint(ordinary.config.vocab_size, shape, device=args.device)

    def forward(model):
        return model(batch, labels=batch, use_cache=False).loss

    def run(model):
        torch.autograd.grad(forward(model), trained(model))

    saved = {n: saved_bytes(partial(forward, m), m.parameters()) for n, m in models.items()}
    times = interleaved({n: partial(run, m) for n, m in models.items()}, args.repeats, args.device)
    title = f"A LoRA step of {args.tokens} tokens in {args.dtype}"
    table = Table("", "s", "time over ordinary", "saved for backward, MiB", title=title)
    for name, seconds in times.items():
        ratio = seconds / times["ordinary"]
        table.add_row(name, f"{seconds:.2f}", f"{ratio:.2f}", f"{saved[name] / MIB:.1f}")
    Console().print(table)


def write_random(config, folder):
    """A checkpoint in bf16, written a tensor at a time."""
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    folder.mkdir()
    shards, noise = Shards(folder, 0, 5 * 10**9), torch.randn(2**20 + 1).div(50).bfloat16()
    for key, like in as_stored(model, dict(model.named_parameters())).items():
        values = noise.repeat(like.numel() // len(noise) + 1)[: like.numel()]
        shards.add([(key, values.view(like.shape))])
    shards.flush()
    name_shards(folder, shards.written)
    config.architectures = [type(model).__name__]
    config.save_pretrained(folder)
    return folder


def memory(args, home):
    config = AutoConfig.from_pretrained(args.model)
    # Twice as wide both ways, so that tensors grow too, and then as deep as --times needs.
    config.hidden_size, config.intermediate_size = (
        2 * config.hidden_size,
        2 * config.intermediate_size,
    )
    config.num_hidden_layers = max(round(config.num_hidden_layers * args.times / 3.75), 1)
    table = Table("base", "GB", "to", "s", "peak, MiB", title="Merging")
    for base in (args.model, write_random(config, home / "random")):
        model = add_lora(from_pretrained(base, offload=True), RANK, ALPHA)
        for parameter in trained(model):
            torch.nn.init.normal_(parameter, std=0.02)
        save_lora(model, home / "adapter")
        size = 2 * model.num_parameters() - 2 * sum(p.numel() for p in trained(model))
        del model
        for format in (None, args.format):
            with tempfile.TemporaryDirectory(dir=home) as out:
                options = {"quantize": format, "allow_stock_mismatch": True}
                merge = partial(merge_adapter, base, home / "adapter", out, **options)
                cpu = torch.device("cpu")
                seconds, peak = timed(partial(peak_bytes, merge, cpu), cpu)
            figures = f"{seconds:.0f}", f"{(peak or torch.nan) / MIB:.0f}"
            table.add_row(Path(base).name, f"{size / 1e9:.1f}", format or "16 bits", *figures)
    Console().print(table)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    benchmarks = {"quality": quality, "step": step, "memory": memory}
    formats = ("int8", "int4", "mxfp4", "nvfp4")
    add = parser.add_argument
    add("--only", choices=benchmarks)
    add("--model", default=GRANITE)
    add("--dtype", choices=("bfloat16", "float32"), default="float32")
    add("--format", choices=formats, default="int4", help="to ship in")
    add("--formats", choices=formats, nargs="+", default=["int4"], help="whose steps are timed")
    add_text_arguments(parser)
    add("--steps", type=int, default=32)
    add("--lr", type=float, default=1e-3, help="it falls to zero")
    add("--tokens", type=int, default=2048, help="in a timed step")
    add("--repeats", type=int, default=3)
    add("--times", type=float, default=10, help="the random checkpoint's size over the model's")
    add("--device", type=torch.device, default="cpu")
    args = parser.parse_args()
    args.dtype = getattr(torch, args.dtype)
    for name, benchmark in benchmarks.items():
        if args.only in (None, name):
            torch.manual_seed(0)
            with tempfile.TemporaryDirectory() as home:
                benchmark(args, Path(home))


if __name__ == "__main__":
    main()
