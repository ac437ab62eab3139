"""GRPO on a pretrained MoE, trained with the experts that each token used in its rollout.

    python examples/trl_grpo.py OUTPUT

The reward is for using the letter e. Needs ``pip install trl peft``.

Reference: Ma et al., Stabilizing MoE Reinforcement Learning by Aligning Training and Inference
Routers, 2025.
"""

import argparse

import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import AutoModelForCausalLM, AutoTokenizer
from trl import GRPOConfig, GRPOTrainer

import moe_torch
import moe_torch.hf

PROMPTS = ["the weather", "a short story about the sea", "my favourite food is", "once upon a time"]


class ReplayingTrainer(GRPOTrainer):
    """Replay finds each sequence by its tokens, however GRPO shuffles, splits and pads them."""

    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        generate, self.records = self.model.generate, {}

        def recorded(*args, **kwargs):
            # An evaluation can come between two steps that train on one rollout.
            with moe_torch.record_routing(self.model) as self.records[self.model.training]:
                return generate(*args, **kwargs)

        self.model.generate = recorded

    def compute_loss(self, *args, **kwargs):
        with moe_torch.replay_routing(self.model, self.records[self.model.training]):
            return super().compute_loss(*args, **kwargs)


def share_of_e(completions, **_):
    return [text.count("e") / max(len(text), 1) for text in completions]


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("output")
    parser.add_argument("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct")
    parser.add_argument("--steps", type=int, default=8)
    parser.add_argument("--lr", type=float, default=3e-4)
    args = parser.parse_args(argv)

    gpu = torch.cuda.is_available()
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype="auto" if gpu else torch.float32)
    trainer = ReplayingTrainer(
        moe_torch.hf.replace_moe_layer(model),
        share_of_e,
        GRPOConfig(
            args.output,
            max_steps=args.steps,
            learning_rate=args.lr,
            num_generations=4,
            per_device_train_batch_size=4,
            steps_per_generation=2,
            max_completion_length=12,
            logging_steps=2,
            bf16=gpu,
            use_cpu=not gpu,
            save_strategy="no",
        ),
        train_dataset=Dataset.from_dict({"prompt": PROMPTS}),
        processing_class=AutoTokenizer.from_pretrained(args.model, padding_side="left"),
        peft_config=LoraConfig(
            r=8,
            target_modules=["q_proj", "v_proj"],
            target_parameters=["experts.gate_up_proj", "experts.down_proj"],
        ),
    )
    moe_torch.hf.attach(trainer).train()
    trainer.save_model()
    return trainer


if __name__ == "__main__":
    main()
