"""Simulate one rank of 256 with DeepSeek-V3's sparse layers, on fake tensors and a fake network.

Nothing is computed or sent. Sizes are those of an even load, and attention is left out.
"""

import argparse
import weakref

import torch
import torch.distributed as dist
from torch import nn
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._pytree import tree_leaves

from moe_torch import MLPExperts, MoEBlock, Router, SharedExpert, SparseMLP, with_aux_loss
from moe_torch import distributed as md
from moe_torch.distributed.mesh.traffic import Traffic
from moe_torch.layers.common.init import local_part

HIDDEN, WIDTH, EXPERTS, TOP_K, GIB = 7168, 2048, 256, 8, 2**30
SHAPE = {"pp": 4, "dp": 2, "node": 4, "local": 8}


def block():
    gate = Router(
        HIDDEN, EXPERTS, TOP_K, score="sigmoid", bias_rate=1e-3, sequence_balance_coef=1e-4
    )
    parts = gate, MLPExperts(EXPERTS, HIDDEN, WIDTH), SharedExpert(HIDDEN, WIDTH)
    return MoEBlock(SparseMLP.from_parts(*parts), pre_norm=True)


class Meter(Traffic):
    """Also adds up the storages that are alive. FSDP resizes some, so it asks each again."""

    def __init__(self, model):
        super().__init__()
        self.storages = weakref.WeakSet(
            local_part(p)[0].untyped_storage() for p in model.parameters()
        )
        self.peak = 0

    def alive(self):
        return sum(storage.nbytes() for storage in self.storages)

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = super().__torch_dispatch__(func, types, args, kwargs)
        for tensor in tree_leaves(result):
            if type(tensor) is FakeTensor and tensor.untyped_storage() not in self.storages:
                self.storages.add(tensor.untyped_storage())
                self.peak = max(self.peak, self.alive())
        return result


def simulate(layers, tokens, dispatcher):
    """Bytes by name, for a step of one microbatch on this rank's stage."""
    mesh = init_device_mesh("cpu", tuple(SHAPE.values()), mesh_dim_names=tuple(SHAPE))
    with torch.device("meta"):
        stage = nn.Sequential(*(block() for _ in range(layers)))
    options = {"expert_dims": ("node", "local"), "dispatcher": dispatcher, "pipeline_dim": "pp"}
    policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
    md.parallelize(stage, mesh, **options)
    md.fsdp(stage, units=[MoEBlock], mp_policy=policy, reshard_after_forward=True)
    with FakeTensorMode(allow_non_fake_inputs=True):
        stage.to_empty(device="cpu")
        optimizer = torch.optim.AdamW(md.parameter_groups(stage))
        with Meter(stage) as meter:
            for _ in range(2):  # The first step makes the optimizer's state.
                meter.peak = resting = meter.alive()
                meter.sent.clear()
                meter.exchanged.clear()
                x = torch.empty(1, tokens, HIDDEN, dtype=torch.bfloat16, requires_grad=True)
                loss = with_aux_loss(stage(x).sum(), stage)
                held = meter.alive() - resting
                loss.backward()
                optimizer.step()
                optimizer.zero_grad()
                del x, loss
    node = dist.get_rank() // SHAPE["local"]
    far = sum(n for rank, n in meter.exchanged.items() if rank // SHAPE["local"] != node)
    return {
        "weights and AdamW": resting,
        "held for backward": held,
        "peak": meter.peak,
        "sent by the exchange": meter.exchanged.total(),
        "of which between nodes": far,
        "sent by FSDP": meter.sent.total() - meter.exchanged.total(),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=15, help="in this stage, of 58 in all")
    parser.add_argument("--tokens", type=int, default=4096)
    args = parser.parse_args()
    dist.init_process_group("fake", rank=77, world_size=256, store=FakeStore())
    for dispatcher in ("alltoall", "hierarchical"):
        found = simulate(args.layers, args.tokens, dispatcher)
        print(f"{dispatcher}, GiB:", ", ".join(f"{k} {v / GIB:.1f}" for k, v in found.items()))


if __name__ == "__main__":
    main()
