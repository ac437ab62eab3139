"""Expert parallelism in a loop of accelerate's.

torchrun --nproc-per-node 2 examples/in_accelerate.py checkpoint
"""

import argparse

import torch
from accelerate import Accelerator
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.utils.data import DataLoader

from moe_torch import MoEBlock, SparseMLP, with_aux_loss
from moe_torch.distributed import parallelize
from moe_torch.integrations.accelerate import prepare


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder")
    parser.add_argument("--steps", type=int, default=200)
    args = parser.parse_args(argv)
    accelerator = Accelerator(cpu=not torch.cuda.is_available(), gradient_accumulation_steps=2)
    ranks = accelerator.num_processes
    mesh = init_device_mesh(accelerator.device.type, (ranks,), mesh_dim_names=("ep",))
    torch.manual_seed(0)
    model = parallelize(nn.Sequential(MoEBlock(SparseMLP(8, 16, 32)), nn.Linear(16, 16)), mesh)
    optimizer = torch.optim.AdamW(model.parameters(), 0.03)
    loader = DataLoader(torch.randn(2 * 64 * ranks * args.steps, 16), 64)
    model, optimizer, loader = prepare(accelerator, model, optimizer, loader)
    for x in loader:
        with accelerator.accumulate(model):
            loss = (model(x) - x.abs()).square().mean()
            accelerator.backward(with_aux_loss(loss, model))
            if accelerator.sync_gradients:
                accelerator.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
    accelerator.save_state(args.folder)
    accelerator.print(f"loss {loss.item():.3f}")
    return loss.item()


if __name__ == "__main__":
    main()
