"""Pretrain the demo model with pipeline, expert and FSDP dimensions, and resume in any layout.

torchrun --nproc-per-node 8 examples/pipeline.py runs/pipeline --pp 2 --ep 2
torchrun --nproc-per-node 4 examples/pipeline.py runs/pipeline --pp 1 --ep 4

The ranks that are left over hold replicas, over which FSDP shards. A step has the same sequences in
every layout, and the balance loss is of each sequence, so all layouts train the same model.
"""

import argparse
import re
from pathlib import Path
from pydoc_data import topics

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.pipelining import PipelineStage, ScheduleZBVZeroBubble
from torch.nn import functional

import moe_torch
from moe_torch import MLPExperts, MoEBlock, Router, SparseMLP
from moe_torch import distributed as md

BYTES, HIDDEN, HEADS, EXPERTS, LAYERS = 256, 96, 3, 8, 4
CONTEXT, SEQUENCES, MICROBATCHES = 64, 32, 4


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(HIDDEN)
        self.qkv = nn.Linear(HIDDEN, 3 * HIDDEN, bias=False)
        self.out = nn.Linear(HIDDEN, HIDDEN, bias=False)
        gate = Router(HIDDEN, EXPERTS, 2, bias_rule="quantile", sequence_balance_coef=1e-3)
        layer = SparseMLP.from_parts(gate, MLPExperts(EXPERTS, HIDDEN, 96))
        self.moe = MoEBlock(layer, pre_norm=True)

    def forward(self, x):
        q, k, v = self.qkv(self.norm(x)).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        places = torch.arange(CONTEXT, device=x.device)
        back, slopes = places[:, None] - places, torch.logspace(0.5, -4, HEADS, 2, device=x.device)
        alibi = (-slopes[:, None, None] * back).masked_fill(back < 0, -torch.inf)
        mixed = functional.scaled_dot_product_attention(q, k, v, alibi[None].to(x.dtype))
        return self.moe(x + self.out(mixed.transpose(1, 2).flatten(2)))


def whole_model(dtype):
    torch.manual_seed(0)
    head = nn.Sequential(nn.LayerNorm(HIDDEN), nn.Linear(HIDDEN, BYTES))
    blocks = [Block() for _ in range(LAYERS)]
    return nn.Sequential(nn.Embedding(BYTES, HIDDEN), *blocks, head).to(dtype)


def stage_of(model, number, count):
    """A slice of a ``Sequential`` keeps its layers' names, which checkpoints go by."""
    cuts = [0, *(1 + LAYERS * n // count for n in range(1, count)), len(model)]
    return model[cuts[number] : cuts[number + 1]]


def demo_windows():
    parts = (part.strip("\n") for text in topics.topics.values() for part in text.split("\n\n"))
    data = re.sub(" +", " ", "\n\n".join(dict.fromkeys(parts))).encode()
    return torch.tensor(list(data)).unfold(0, CONTEXT + 1, 1)


def loss_of(logits, targets):
    return functional.cross_entropy(logits.flatten(0, 1), targets.flatten())


def train(args):
    device = torch.device("cuda" if dist.get_backend() == "nccl" else "cpu")
    batches = dist.get_world_size() // args.pp
    shape = (args.pp, batches // args.ep, args.ep)
    mesh = init_device_mesh(device.type, shape, mesh_dim_names=("pp", "dp", "ep"))
    rank, batch = mesh.get_local_rank("pp"), dist.get_rank() % batches

    # In a V, each rank has two stages, and the first rank has both ends of the model.
    model, count = whole_model(getattr(torch, args.dtype)), 2 * args.pp
    modules, stages = [], []
    for number in (rank, count - 1 - rank):
        module = md.parallelize(stage_of(model, number, count).to(device), mesh, pipeline_dim="pp")
        modules.append(md.fsdp(module, units=[Block]))
        stages.append(PipelineStage(module, number, count, device, group=mesh.get_group("pp")))
    schedule = ScheduleZBVZeroBubble(stages, MICROBATCHES, loss_fn=loss_of)
    moe_torch.set_aux_loss_scale(modules, 1.0)  # The schedule divides the gradients itself.
    optimizer = torch.optim.AdamW(md.parameter_groups(modules), lr=0.003)

    done, windows = 0, demo_windows()
    if (args.folder / "checkpoint.json").exists():
        done = md.load_checkpoint(args.folder, modules, optimizer)["step"]
    for step in range(done + 1, args.steps + 1):
        torch.manual_seed(step)
        own = windows[torch.randint(len(windows), (SEQUENCES,)).chunk(batches)[batch]].to(device)
        losses = []
        if rank == 0:
            schedule.step(own[:, :-1].contiguous(), target=own[:, 1:].contiguous(), losses=losses)
        else:
            schedule.step()
        parameters = [parameter for module in modules for parameter in module.parameters()]
        md.clip_grad_norm_(parameters, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        moe_torch.update_bias(modules)

        if step % args.save_every == 0 or step == args.steps:
            md.save_checkpoint(args.folder, modules, optimizer, extra={"step": step})
        total = sum(losses, torch.zeros((), dtype=torch.float64, device=device)).detach()
        dist.all_reduce(total)
        if dist.get_rank() == 0:
            print(f"step {step}: loss {total.item() / MICROBATCHES / batches:.9f}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="for the checkpoint")
    parser.add_argument("--pp", type=int, choices=(1, 2), default=2, help="ranks in a pipeline")
    parser.add_argument("--ep", type=int, default=2, help="ranks that share out the experts")
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--save-every", type=int, default=5)
    parser.add_argument("--dtype", choices=("float32", "float64"), default="float32")
    parser.add_argument("--cpu", action="store_true", help="even if there are GPUs")
    arguments = parser.parse_args()
    dist.init_process_group("gloo" if arguments.cpu or not torch.cuda.is_available() else "nccl")
    train(arguments)
    dist.destroy_process_group()
