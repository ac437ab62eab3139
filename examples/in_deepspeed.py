"""Fine-tune all of a pretrained MoE on a text file, in ``Trainer`` under DeepSpeed's ZeRO.

torchrun --nproc-per-node 8 examples/in_deepspeed.py TEXT OUTPUT
"""

import argparse
from pathlib import Path

import torch
from transformers import AutoTokenizer, Trainer, TrainingArguments, default_data_collator

from moe_torch import hf


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("output")
    parser.add_argument("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct")
    parser.add_argument("--stage", type=int, choices=(1, 2, 3), default=3)
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--context", type=int, default=256)
    args = parser.parse_args(argv)

    # The model comes first, as once the arguments exist, ZeRO 3 partitions all that is loaded.
    model = hf.replace_moe_layer(hf.from_pretrained(args.model), balance_coef=0.001)
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    ids = tokenizer(args.text.read_text(encoding="utf-8-sig"))["input_ids"]
    windows = torch.tensor(ids).unfold(0, args.context, args.context)
    zero = dict.fromkeys(
        ("train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "gradient_clipping"),
        "auto",
    )
    zero |= {"zero_optimization": {"stage": args.stage}, "bf16": {"enabled": "auto"}}
    arguments = TrainingArguments(
        args.output,
        max_steps=args.steps,
        per_device_train_batch_size=1,
        bf16=torch.cuda.is_available(),
        save_strategy="no",
        deepspeed=zero,
    )
    data = [{"input_ids": window, "labels": window} for window in windows]
    trainer = Trainer(model, arguments, default_data_collator, data, processing_class=tokenizer)
    hf.attach(trainer)
    trainer.train()
    trainer.save_model()


if __name__ == "__main__":
    main()
