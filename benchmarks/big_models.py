"""A transformers model on many ranks, with random weights, 64 experts and top-8.

    torchrun --standalone --nproc-per-node 4 benchmarks/big_models.py CASE

memory    What loading and saving add to a rank's resident memory, mapped files included
trainer   Three steps of SFTTrainer, against stock transformers on one process
exchange  Bytes and time of forward and backward, against transformers' expert parallelism
"""

import argparse
import os
import subprocess
import sys
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import transformers
from ranks import CPU, expert_mesh, gathered, report, shared_folder
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from transformers import Qwen3MoeConfig, Qwen3MoeForCausalLM
from twins import check_equal

from moe_torch import distributed as md
from moe_torch import hf
from moe_torch.cli.bench.measure import interleaved, peak_bytes
from moe_torch.distributed.mesh.traffic import Traffic

BATCH = 8  # Sequences in a step of the trainer, over all ranks.


def write(folder: Path, hidden: int, width: int, layers: int, vocabulary: int) -> None:
    if dist.get_rank() == 0:
        torch.manual_seed(0)
        sizes = {"hidden_size": hidden, "moe_intermediate_size": width, "vocab_size": vocabulary}
        heads = {"num_attention_heads": 8, "num_key_value_heads": 8, "head_dim": hidden // 8}
        config = Qwen3MoeConfig(num_hidden_layers=layers, num_experts=64, **sizes, **heads)
        Qwen3MoeForCausalLM(config).save_pretrained(folder)
    dist.barrier()


def weights(folder: Path) -> dict[str, Tensor]:
    return {k: v for file in folder.glob("*.safetensors") for k, v in load_file(file).items()}


def memory(mesh: DeviceMesh, folder: Path) -> None:
    write(folder / "in", 1024, 256, 8, 4900)
    loaded: list[nn.Module] = []
    loading = peak_bytes(lambda: loaded.append(hf.from_pretrained(folder / "in", mesh=mesh)), CPU)
    saving = peak_bytes(lambda: hf.save_pretrained(loaded[0], folder / "out"), CPU)
    stored = weights(folder / "in")
    torch.testing.assert_close(weights(folder / "out"), stored, rtol=0, atol=0)
    size = sum(tensor.nbytes for tensor in stored.values())
    experts = sum(tensor.nbytes for key, tensor in stored.items() if ".experts." in key)
    report(f"{size / 2**20:.0f} MiB, of which experts {experts / size:.3f}; on the worst rank:")
    for name, rise in (("loading", loading), ("saving", saving)):
        report(f"  {name} adds {max(gathered(rise)) / size:.3f} of it")


def sft(model: nn.Module, output: Path, ranks: int) -> Any:
    from datasets import Dataset, disable_progress_bars
    from tokenizers import Tokenizer, models
    from trl import SFTConfig, SFTTrainer

    disable_progress_bars()
    words = Tokenizer(models.WordLevel({"<end>": 0}, "<end>"))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="<end>")
    ids = torch.randint(1, 256, (3 * BATCH, 64), generator=torch.Generator().manual_seed(0))
    rows = [row[: 16 + 2 * number] for number, row in enumerate(ids.tolist())]
    options = {"use_cpu": True, "bf16": False, "save_strategy": "no", "disable_tqdm": True}
    options |= {"max_steps": 3, "learning_rate": 1e-3, "adam_epsilon": 1e-4}
    # TRL's balance loss is that of a microbatch, so both sides have the same ones.
    options |= {"per_device_train_batch_size": 1, "gradient_accumulation_steps": BATCH // ranks}
    data = Dataset.from_dict({"input_ids": rows})
    return SFTTrainer(model, SFTConfig(str(output), **options), None, data, None, tokenizer)


def train_alone(folder: Path) -> None:
    stock = Qwen3MoeForCausalLM.from_pretrained(folder / "in", experts_implementation="eager")
    alone = sft(stock, folder / "one", 1)
    alone.train()
    alone.save_model()


def trainer(mesh: DeviceMesh, folder: Path) -> None:
    write(folder / "in", 128, 64, 2, 256)
    if dist.get_rank() == 0:
        own = {k: v for k, v in os.environ.items() if "RANK" not in k and "WORLD_SIZE" not in k}
        subprocess.run(
            [sys.executable, __file__, "trainer", "--alone", folder], env=own, check=True
        )
    dist.barrier()
    start, expected = weights(folder / "in"), weights(folder / "one")
    for wrapper in ("ddp", "fsdp"):
        many = sft(hf.from_pretrained(folder / "in", mesh=mesh), folder / wrapper, mesh.size())
        if wrapper == "fsdp":
            md.fsdp(many.model, units=many.model.model.layers)
        hf.attach(many).train()
        many.save_model()
        found = weights(folder / wrapper)
        error, change = (
            torch.stack([(each[key] - expected[key]).norm() for key in start]).norm()
            for each in (found, start)
        )
        report(f"{wrapper}: the saved weights differ by {error / change:.1e} of what they moved")


def exchange(mesh: DeviceMesh, folder: Path) -> None:
    from transformers.distributed import DistributedConfig

    def by_transformers(implementation: str, **options: str) -> nn.Module:
        sizes = {"fsdp_size": mesh.size(), "ep_size": mesh.size()}
        config = DistributedConfig(ep_implementation=implementation, **sizes)
        return Qwen3MoeForCausalLM.from_pretrained(folder, distributed_config=config, **options)

    def step(model: nn.Module) -> Tensor:
        model.zero_grad()
        model.train()(ids, labels=ids).loss.backward()
        dist.barrier()  # The slowest rank sets the time.
        return model.model.embed_tokens.weight.grad

    write(folder, 512, 256, 2, 256)
    hf.register()
    ids = torch.randint(256, (8, 128), generator=torch.Generator().manual_seed(dist.get_rank()))
    ours = hf.from_pretrained(folder, mesh=mesh)
    models = {
        "transformers' all_to_all": by_transformers("all_to_all"),
        "our exchange": by_transformers("moe_torch"),
        "and our experts": by_transformers("moe_torch", experts_implementation="moe_torch"),
        "from_pretrained(mesh=), fsdp": md.fsdp(ours, units=ours.model.layers),
    }
    peer, sent = next(iter(models)), {}
    expected = step(models[peer]).full_tensor()
    for name, model in models.items():
        with Traffic() as traffic:
            gradient = step(model)
        check_equal(name, gradient.full_tensor(), expected)
        own = [traffic.exchanged.total(), traffic.sent.total()]
        sent[name] = torch.tensor(gathered(own)).sum(0)
    times = interleaved({name: partial(step, m) for name, m in models.items()}, 9, CPU)
    for name in models:
        exchanged, everything = sent[name] / sent[peer]
        report(
            f"{name:30} bytes {exchanged:.3f} in the exchange, {everything:.3f} with FSDP's; "
            f"speed {times[peer] / times[name]:.2f}, {times[name]:.2f} s"
        )


def main() -> None:
    cases = {case.__name__: case for case in (memory, trainer, exchange)}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("case", choices=cases)
    parser.add_argument("--alone", type=Path, help=argparse.SUPPRESS)
    args = parser.parse_args()
    transformers.logging.disable_progress_bar()
    if args.alone:
        return train_alone(args.alone)
    with expert_mesh() as mesh, shared_folder() as folder:
        cases[args.case](mesh, folder)


if __name__ == "__main__":
    main()
