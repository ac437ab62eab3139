"""Time LoRA on the experts: against frozen experts, and against PEFT's on a layer and on a model.

All sides start from the same adapters, and share the frozen weights. A step is forward, backward
and AdamW. PEFT runs on ``grouped_mm``; ``--peer`` tries another backend of transformers.
"""

import argparse
import copy
import tempfile
from functools import partial
from itertools import pairwise

import peft
import torch
from rich.console import Console
from rich.table import Table
from torch import nn
from transformers import AutoModelForCausalLM, MixtralConfig
from transformers.models.mixtral.modeling_mixtral import MixtralSparseMoeBlock
from twins import GRANITE, check_equal, twin

from moe_torch import add_lora
from moe_torch.cli.bench.cases import SHAPES, Case
from moe_torch.cli.bench.measure import interleaved, peak_bytes, saved_bytes
from moe_torch.hf import accelerate_lora, replace_moe_layer, save_lora

RANK, ALPHA = 8, 16


def adapted(stock):
    ours = add_lora(replace_moe_layer(twin(stock)), RANK, ALPHA)
    for parameter in ours.parameters():
        if parameter.requires_grad:  # B starts as zeros, which would hide a difference.
            nn.init.normal_(parameter, std=0.02)
    with tempfile.TemporaryDirectory() as folder:
        save_lora(ours, folder)
        fast, theirs = (
            peft.PeftModel.from_pretrained(base, folder, is_trainable=True)
            for base in (twin(stock), stock)
        )
    models = {"PEFT": theirs, "accelerate_lora": accelerate_lora(fast), "add_lora": ours}
    return {name: model.train() for name, model in models.items()}


def compare(title, stock, loss_of, repeats, device):
    models, steps, saved, results = adapted(stock), {}, {}, {}
    for name, model in models.items():
        trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
        optimizer = torch.optim.AdamW(trained, 1e-5, fused=True)

        def step(model=model, optimizer=optimizer):
            loss_of(model).backward()
            optimizer.step()
            optimizer.zero_grad()

        def first(name=name, model=model):
            results[name] = loss_of(model)

        steps[name], saved[name] = step, saved_bytes(first, model.parameters())
        # The layouts differ, so the gradients are compared by their sorted norms.
        norms = [grad.norm() for grad in torch.autograd.grad(results[name], trained)]
        results[name] = torch.stack(sorted(norms)), results[name].detach()
    for name, result in results.items():
        for actual, expected in zip(result, results["PEFT"], strict=True):
            check_equal(name, actual, expected)

    peaks = {name: peak_bytes(step, device) for name, step in steps.items()}
    times = interleaved(steps, repeats, device)
    weights = sum(p.nbytes for p in models["add_lora"].parameters() if not p.requires_grad)
    table = Table("", *models, "PEFT / acc.", "acc. / add_lora", title=title)
    table.caption = f"weights: {weights / 2**20:.0f} MiB; {torch.get_num_threads()} threads"
    rows = {
        "step, ms": (times, 1e-3),
        "saved for backward, MiB": (saved, 2**20),
        "peak over weights, MiB": (peaks, 2**20),
    }
    for label, (values, unit) in rows.items():
        if all(values.values()):
            cells = [f"{value / unit:.1f}" for value in values.values()]
            ratios = (f"{first / second:.2f}" for first, second in pairwise(values.values()))
            table.add_row(label, *cells, *ratios)
    Console().print(table)


def over_frozen(args):
    """What the adapters add to a step through frozen experts, and to decoding one token."""
    shape = next(shape for shape in SHAPES["cpu"] if shape.name == "granite")
    case = Case(shape, False, "auto", args.device, torch.float32)
    layers = {"frozen": case.layer.requires_grad_(False)}
    layers["LoRA"] = add_lora(copy.deepcopy(case.layer), RANK, ALPHA)
    x, dy = case.inputs(shape.tokens).requires_grad_(), case.inputs(shape.tokens)
    tokens = [case.inputs(1) for _ in range(32)]  # Several, so that no expert stays in cache.

    def step(layer):
        torch.autograd.grad(layer(x), [x, *(p for p in layer.parameters() if p.requires_grad)], dy)

    @torch.no_grad()
    def decode(layer):
        for token in tokens:
            layer(token)

    table = Table("", *layers, "LoRA / frozen", title=f"{shape.name}, rank {RANK}")
    for label, function, calls in (("step, ms", step, 1), ("one token, ms", decode, len(tokens))):
        runs = {name: partial(function, layer.train(calls == 1)) for name, layer in layers.items()}
        interleaved(runs, 1, args.device)
        times = interleaved(runs, 3 * args.repeats, args.device)
        cells = [f"{1e3 * time / calls:.2f}" for time in times.values()]
        table.add_row(label, *cells, f"{times['LoRA'] / times['frozen']:.2f}")
    Console().print(table)


def one_layer(args):
    sizes = {"hidden_size": 256, "intermediate_size": 256}
    config = MixtralConfig(
        **sizes, num_local_experts=64, num_experts_per_tok=4, experts_implementation=args.peer
    )
    layer = nn.Sequential(MixtralSparseMoeBlock(config)).to(args.device)
    for parameter in layer.parameters():
        nn.init.normal_(parameter, std=0.05)
    x = torch.randn(1, 128, 256, device=args.device, requires_grad=True)
    title = f"One layer: H=256, I=256, E=64, k=4, rank {RANK}, 128 tokens"
    compare(title, layer, lambda model: model(x).square().mean(), 10 * args.repeats, args.device)


def whole_model(args):
    stock = AutoModelForCausalLM.from_pretrained(
        args.model, dtype=torch.float32, experts_implementation=args.peer, attention_dropout=0.0
    ).to(args.device)
    tokens = torch.randint(stock.config.vocab_size, (1, args.tokens), device=args.device)

    def loss_of(model):
        return model(input_ids=tokens, labels=tokens, use_cache=False).loss

    title = f"{args.model}: rank {RANK}, {args.tokens} tokens"
    compare(title, stock, loss_of, args.repeats, args.device)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=("frozen", "layer", "model"))
    parser.add_argument("--model", default=GRANITE)
    parser.add_argument("--tokens", type=int, default=256)
    parser.add_argument("--repeats", type=int, default=5, help="ten times as many on one layer")
    parser.add_argument("--peer", default="grouped_mm", help="PEFT's experts_implementation")
    parser.add_argument("--device", type=torch.device, default="cpu")
    args = parser.parse_args()
    for name, benchmark in (("frozen", over_frozen), ("layer", one_layer), ("model", whole_model)):
        if args.only in (None, name):
            torch.manual_seed(0)
            benchmark(args)


if __name__ == "__main__":
    main()
