"""One LoRA step on a model larger than its memory: Qwen3-30B-A3B's shapes, with random weights.

Writes an int4 checkpoint of 19 GB into FOLDER/model if there is none, and its stacked copy of 16 GB
into FOLDER/experts. It reads the process's memory from Linux's /proc.
"""

import argparse
import json
import re
import threading
import time
from pathlib import Path

import torch
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM, Qwen3MoeConfig

from moe_torch import add_lora
from moe_torch.hf import from_pretrained

GIB, GROUP = 2**30, 32
QWEN3_30B = {
    "vocab_size": 151936,
    "hidden_size": 2048,
    "num_hidden_layers": 48,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "moe_intermediate_size": 768,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "norm_topk_prob": True,
}
_WEIGHTS = {
    "type": "int",
    "num_bits": 4,
    "symmetric": True,
    "strategy": "group",
    "group_size": GROUP,
}
W4A16 = {
    "quant_method": "compressed-tensors",
    "quantization_status": "compressed",
    "format": "pack-quantized",
    "config_groups": {"group_0": {"targets": [r"re:.*\.experts\..*"], "weights": _WEIGHTS}},
}


def random_tensors(name, shape):
    """What the checkpoint holds for one of the model's parameters."""
    if len(shape) < 3:
        # Embeddings outweigh attention's output, so that tokens differ and use every expert.
        std = 1.0 if "embed" in name else 0.02
        yield name, (torch.randn(shape) * std if len(shape) == 2 else torch.ones(shape)).bfloat16()
        return
    path, _, own = name.rpartition(".")
    parts = ("gate_proj", "up_proj") if own == "gate_up_proj" else (own,)
    rows, columns = shape[1] // len(parts), shape[2]
    for key in (f"{path}.{e}.{part}.weight" for e in range(shape[0]) for part in parts):
        data = torch.empty(rows, columns // 16, dtype=torch.int64).random_(-(2**63), None)
        yield f"{key}_packed", data.view(torch.int32)
        yield f"{key}_scale", (torch.randn(rows, columns // GROUP) / 300).bfloat16()
        yield f"{key}_shape", torch.tensor([rows, columns])


def write_checkpoint(folder, sizes):
    config = Qwen3MoeConfig(**sizes, dtype="bfloat16")
    with torch.device("meta"):
        shapes = {
            n: p.shape for n, p in AutoModelForCausalLM.from_config(config).named_parameters()
        }
    files, weight_map = {}, {}
    for name in shapes:
        layer = "".join(re.findall(r"layers\.(\d+)", name)) or "rest"
        files.setdefault(f"model-{layer}.safetensors", []).append(name)
    folder.mkdir(parents=True, exist_ok=True)
    for file, names in files.items():
        tensors = {key: t for name in names for key, t in random_tensors(name, shapes[name])}
        save_file(tensors, folder / file, {"format": "pt"})
        weight_map |= dict.fromkeys(tensors, file)
    index = json.dumps({"metadata": {}, "weight_map": weight_map})
    (folder / "model.safetensors.index.json").write_text(index, encoding="utf-8")
    config.quantization_config = W4A16
    config.save_pretrained(folder)


class PeakMemory(threading.Thread):
    """Samples the process's own pages: all but those of mapped files, which Linux can drop."""

    def __init__(self):
        super().__init__(daemon=True)
        self.peak, self.done = 0, threading.Event()

    def run(self):
        while not self.done.wait(0.005):
            found = re.findall(r"Rss(?:Anon|Shmem):\s*(\d+)", Path("/proc/self/status").read_text())
            self.peak = max(self.peak, 1024 * sum(map(int, found)))


def main(argv=None, sizes=QWEN3_30B):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--tokens", type=int, default=256)
    parser.add_argument("--rank", type=int, default=4)
    args = parser.parse_args(argv)
    torch.manual_seed(0)
    source = args.folder / "model"
    if not (source / "config.json").exists():
        write_checkpoint(source, sizes)
    print(f"checkpoint: {sum(file.stat().st_size for file in source.iterdir()) / 1e9:.1f} GB")

    memory, start = PeakMemory(), time.perf_counter()
    memory.start()
    model = from_pretrained(source, offload=True, offload_folder=args.folder / "experts")
    print(f"loading: {time.perf_counter() - start:.0f} s, peak {memory.peak / GIB:.2f} GiB")
    trained = [p for p in add_lora(model, args.rank, 8).train().parameters() if p.requires_grad]
    optimizer = torch.optim.AdamW(trained, 1e-4, fused=True)
    tokens, start = torch.randint(model.config.vocab_size, (1, args.tokens)), time.perf_counter()
    loss = model(tokens, labels=tokens, use_cache=False).loss
    loss.backward()
    optimizer.step()
    memory.done.set()
    print(f"step: {time.perf_counter() - start:.0f} s, peak {memory.peak / GIB:.2f} GiB")
    norm = torch.nn.utils.get_total_norm([parameter.grad for parameter in trained])
    print(f"loss {loss.item():.3f}, gradient norm {norm:.3g}")


if __name__ == "__main__":
    main()
