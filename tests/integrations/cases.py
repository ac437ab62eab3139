"""One small model, its batches, and the plain loop that every trainer must equal."""

import os

import torch
import torch.distributed as dist
from torch import nn

from moe_torch import MLPExperts, MoEBlock, Router, SparseMLP, update_bias, with_aux_loss
from moe_torch.distributed.mesh.sync import state_of
from tests.layers.router.stateful import ExpertThresholdRouter

STEPS, ACCUMULATION, CLIP, ROWS = 3, 2, 0.05, 6


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        gates = (
            Router(16, 8, 2, bias_rate=0.02, balance_coef=0.3),
            ExpertThresholdRouter(16, 8, 2),
        )
        layers = (SparseMLP.from_parts(gate, MLPExperts(8, 16, 8, init_std=0.3)) for gate in gates)
        self.blocks, self.head = nn.Sequential(*map(MoEBlock, layers)), nn.Linear(16, 16)

    def forward(self, x):
        return (self.head(self.blocks(x)) - x.roll(1, -1)).square().mean()


def batches(ranks):
    """Each is one rank's microbatch. They go to the ranks in turn."""
    count = STEPS * ACCUMULATION * ranks
    return list(torch.randn(count, ROWS, 16, generator=torch.Generator().manual_seed(1)))


def optimizer_of(model):
    # With a large epsilon a step follows the gradient's size, and so shows the clipping.
    return torch.optim.AdamW(model.parameters(), 0.05, eps=0.01)


def alone():
    if not dist.is_initialized():
        return None
    return [dist.new_group([rank]) for rank in range(dist.get_world_size())][dist.get_rank()]


def plainly_trained(ranks, autocast=False):
    model, size, group = Model(), ACCUMULATION * ranks, alone()
    optimizer, data = optimizer_of(model), batches(ranks)
    for step in range(STEPS):
        for x in data[step * size : (step + 1) * size]:
            with torch.autocast("cpu", torch.bfloat16, autocast):
                loss = model(x)
            (with_aux_loss(loss, model) / size).backward()
        assert nn.utils.clip_grad_norm_(model.parameters(), CLIP) > CLIP
        optimizer.step()
        optimizer.zero_grad()
        update_bias(model, group=group)
    return model.state_dict()


def whole(model):
    """The state dict, on every rank."""
    return {k: getattr(t, "full_tensor", t.clone)().detach() for k, t in state_of(model)}


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-5)


def as_under_torchrun():
    rank, size = str(dist.get_rank()), str(dist.get_world_size())
    os.environ.update(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE=size, LOCAL_WORLD_SIZE=size)
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="29500", TORCHELASTIC_RUN_ID="test")
