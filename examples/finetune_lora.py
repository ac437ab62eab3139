"""Fine-tune the experts of a pretrained MoE with LoRA on a text file.

    python examples/finetune_lora.py TEXT OUTPUT

OUTPUT/adapter is in PEFT's format, and stock transformers loads OUTPUT/merged.
"""

import argparse
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import moe_torch
from moe_torch.hf import from_pretrained, save_lora


@torch.no_grad()
def held_out_loss(model, windows):
    model.eval()
    return sum(float(model(w, labels=w).loss) for w in windows.split(1)) / len(windows)


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("text", type=Path)
    parser.add_argument("output", type=Path)
    parser.add_argument("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--context", type=int, default=256, help="tokens in a step")
    parser.add_argument("--rank", type=int, default=8)
    parser.add_argument("--lr", type=float, default=3e-4)
    parser.add_argument("--quantize", metavar="FORMAT", help="pack the experts, such as in int4")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    args = parser.parse_args(argv)
    torch.manual_seed(0)

    tokenizer = AutoTokenizer.from_pretrained(args.model)
    text = args.text.read_text(encoding="utf-8-sig")
    tokens = tokenizer(text, return_tensors="pt")["input_ids"][0]
    if len(tokens) < 2 * args.context:
        parser.error(f"{args.text} has {len(tokens)} tokens; it needs twice --context or more")
    windows = tokens.to(args.device).unfold(0, args.context, args.context)
    held = min(max(len(windows) // 5, 1), 8)
    train, held_out = windows[:-held], windows[-held:]

    model = from_pretrained(args.model, quantize=args.quantize, dtype=torch.float32).to(args.device)
    moe_torch.add_lora(model, args.rank, alpha=2 * args.rank)
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], args.lr)

    losses = {"before": held_out_loss(model, held_out)}
    model.train()
    order = torch.randperm(len(train)).tolist()
    for step in range(args.steps):
        window = train[order[step % len(order)]][None]
        loss = model(window, labels=window, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        print(f"step {step + 1}: loss {loss.item():.3f}", flush=True)
    losses["after"] = held_out_loss(model, held_out)

    save_lora(model, args.output / "adapter")
    moe_torch.merge_lora(model).save_pretrained(args.output / "merged", max_shard_size="1GB")
    tokenizer.save_pretrained(args.output / "merged")

    stock = AutoModelForCausalLM.from_pretrained(args.output / "merged").to(args.device)
    losses["merged, in stock transformers"] = held_out_loss(stock, held_out)
    for name, value in losses.items():
        print(f"held-out loss {name}: {value:.4f}")
    return losses


if __name__ == "__main__":
    main()
