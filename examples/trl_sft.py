"""Fine-tune a pretrained MoE on a text file with TRL, and PEFT's LoRA on its experts.

    python examples/trl_sft.py TEXT OUTPUT
    torchrun --standalone --nproc-per-node 2 examples/trl_sft.py TEXT OUTPUT

Under torchrun each rank reads and holds only its share of the experts. OUTPUT is a PEFT adapter,
which stock transformers and PEFT load. Needs ``pip install trl peft``.
"""

import argparse
from pathlib import Path

import torch
import torch.distributed as dist
from datasets import Dataset
from peft import LoraConfig
from torch.distributed.device_mesh import init_device_mesh
from transformers import AutoModelForCausalLM, AutoTokenizer
from trl import SFTConfig, SFTTrainer

import moe_torch.hf


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("text", type=Path)
    parser.add_argument("output")
    parser.add_argument("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--context", type=int, default=256, help="tokens in a step, on each rank")
    parser.add_argument("--lr", type=float, default=3e-4)
    args = parser.parse_args(argv)

    tokenizer = AutoTokenizer.from_pretrained(args.model)
    ids = tokenizer(args.text.read_text(encoding="utf-8-sig"))["input_ids"]
    if len(ids) < 2 * args.context:
        parser.error(f"{args.text} has {len(ids)} tokens; it needs twice --context or more")
    windows = torch.tensor(ids).unfold(0, args.context, args.context).tolist()
    held = min(max(len(windows) // 5, 1), 8)

    gpu = torch.cuda.is_available()
    dtype = "auto" if gpu else torch.float32
    if dist.is_torchelastic_launched():
        dist.init_process_group("nccl" if gpu else "gloo")
        ranks = (dist.get_world_size(),)
        mesh = init_device_mesh("cuda" if gpu else "cpu", ranks, mesh_dim_names=("ep",))
        model = moe_torch.hf.from_pretrained(args.model, mesh=mesh, dtype=dtype)
    else:
        model = AutoModelForCausalLM.from_pretrained(args.model, dtype=dtype)
    trainer = SFTTrainer(
        model,
        SFTConfig(
            args.output,
            max_steps=args.steps,
            learning_rate=args.lr,
            per_device_train_batch_size=1,
            per_device_eval_batch_size=1,
            gradient_checkpointing=False,
            bf16=gpu,
            use_cpu=not gpu,
            save_strategy="no",
        ),
        train_dataset=Dataset.from_dict({"input_ids": windows[:-held]}),
        eval_dataset=Dataset.from_dict({"input_ids": windows[-held:]}),
        processing_class=tokenizer,
        peft_config=LoraConfig(
            r=8,
            lora_alpha=16,
            target_modules=["q_proj", "v_proj"],
            target_parameters=["experts.gate_up_proj", "experts.down_proj"],
        ),
    )
    moe_torch.hf.attach(trainer)

    before = trainer.evaluate()["eval_loss"]
    trainer.train()
    after = trainer.evaluate()["eval_loss"]
    trainer.save_model()
    if trainer.is_world_process_zero():
        print(f"held-out loss: {before:.4f} before, {after:.4f} after")
    return before, after


if __name__ == "__main__":
    main()
    if dist.is_initialized():
        dist.destroy_process_group()
