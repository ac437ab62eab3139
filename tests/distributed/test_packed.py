"""Packed experts on many ranks, against their dense twin on one."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy
from torch.testing import assert_close

from moe_torch import SparseMLP, add_lora, dequantize_experts, quantize_experts, with_aux_loss
from moe_torch import distributed as md
from tests.distributed.models import EXACT, Setup
from tests.distributed.ranks import mesh_of, on_ranks


class Model(nn.Module):
    def __init__(self, format, lora=True, seed=0, dtype=torch.float64):
        super().__init__()
        torch.manual_seed(seed)
        size = {"fp8": 128, "int4": 64}.get(format, 32)
        layers = (SparseMLP(8, size, size, mlp_bias=True, dtype=dtype) for _ in range(2))
        self.blocks, self.size = nn.ModuleList(layers), size
        quantize_experts(self, format)
        for block in add_lora(self, 2, 4).blocks if lora else ():
            block.gate.requires_grad_()
            nn.init.normal_(block.experts.adapter.out_b, std=0.3)

    def forward(self, x):
        for block in self.blocks:
            x = x + block(x)
        return x


def batch(model, step, rank):
    generator = torch.Generator().manual_seed(10 * step + rank)
    return torch.randn((5 * rank + 3 * step) % 11, model.size, generator=generator).double()


def optimizer_of(model):
    return torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], 0.02, eps=1e-4)


def train(model, wrapped, optimizer, steps, ranks):
    for step in steps:
        optimizer.zero_grad()
        for rank in ranks:
            loss = wrapped(batch(model, step, rank)).square().sum() / 8
            (with_aux_loss(loss, model) / len(ranks)).backward()
        md.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()


def trained(model):
    named = ((n, p) for n, p in model.named_parameters() if p.requires_grad)
    return {n: p.full_tensor() if hasattr(p, "full_tensor") else p.detach() for n, p in named}


def alone(model, steps):
    twin = dequantize_experts(copy.deepcopy(model))
    train(twin, twin, optimizer_of(twin), steps, range(4))
    return trained(twin)


@pytest.mark.sampled(3)
@pytest.mark.parametrize(
    ("setup", "format", "lora"),
    [
        (Setup("ep4"), "int4", True),
        (Setup("dp2 ep2", chunks=2), "nvfp4", False),
        (Setup("ep4", "fsdp", dispatcher="allgather"), "fp8", True),
        (Setup("dp2 ep2", "fsdp"), "int4", True),
        (Setup("dp2 ep2", "fsdp", chunks=2), "nvfp4", False),
    ],
    ids=str,
)
@on_ranks(4)
def test_training_equals_one_process(setup, format, lora):
    model = Model(format, lora)
    expected = alone(model, range(2))
    wrapped = setup.apply(model)
    train(model, wrapped, optimizer_of(model), range(2), [dist.get_rank()])
    assert_close(trained(model), expected, **EXACT)
    held = model.blocks[0].experts.down_proj.to_local()
    shards_bytes = setup.wrapper == "fsdp" and torch.__version__ >= "2.13"
    assert len(held) == (2 if shards_bytes else 8 // setup.shape["ep"])


@pytest.mark.parametrize("wrapper", ["ddp", "fsdp"])
@on_ranks(4)
def test_data_parallelism_alone_equals_one_process(wrapper):
    model = Model("mxfp4")
    expected = alone(model, range(2))
    wrapped = Setup("dp4", wrapper).wrap(model)
    train(model, wrapped, optimizer_of(model), range(2), [dist.get_rank()])
    assert_close(trained(model), expected, **EXACT)


@pytest.mark.parametrize("sizes", ["ep4", "dp2 ep2"])
@on_ranks(4)
def test_mixed_precision_leaves_the_bytes_alone(sizes):
    packed = Model("fp8", dtype=torch.float32)
    results = []
    for model in (dequantize_experts(copy.deepcopy(packed)), packed):
        Setup(sizes, "fsdp").apply(model, mp_policy=MixedPrecisionPolicy(torch.bfloat16))
        x = batch(model, 1, dist.get_rank()).float()
        with_aux_loss(model(x).square().sum(), model).backward()
        results.append(model.blocks[0].experts.adapter.in_b.grad.full_tensor())
    assert (results[1] - results[0]).norm() < 0.02 * results[0].norm()


@on_ranks(4)
def test_a_checkpoint_resumes_in_another_layout(tmp_path):
    model, rank = Model("int4"), dist.get_rank()
    expected = alone(model, range(2))
    wrapped, optimizer = Setup("dp2 ep2", "fsdp").apply(model), optimizer_of(model)
    train(model, wrapped, optimizer, [0], [rank])
    md.save_checkpoint(tmp_path, model, optimizer)

    other = Model("int4", seed=1)
    wrapped, optimizer = Setup("ep4").apply(other), optimizer_of(other)
    md.load_checkpoint(tmp_path, other, optimizer)
    train(other, wrapped, optimizer, [1], [rank])
    assert_close(trained(other), expected, **EXACT)


@on_ranks(4)
def test_the_load_balancer_moves_values_and_scales_together():
    model = Model("nvfp4", lora=False)
    x = batch(model, 1, 1)[:1].repeat(9, 1)
    expected = model(x).detach()
    wrapped = Setup("ep4").apply(model)
    for token in (x, -x, x.flip(1)):
        with_aux_loss(wrapped(token).sum(), model).backward()
    assert sum(change.moved for change in md.LoadBalancer(model, None).step().values())
    assert_close(model(x), expected, **EXACT)


@on_ranks(4)
def test_what_would_cut_a_block_or_change_a_shard_is_refused():
    model = Model("int4", lora=False)
    with pytest.raises(ValueError, match="packed experts, which tensor_dim='tp' cannot split"):
        md.parallelize(model, mesh_of(ep=2, tp=2), tensor_dim="tp")
    md.parallelize(model, mesh_of(ep=4))
    for call in (dequantize_experts, lambda model: quantize_experts(model, "int8")):
        with pytest.raises(ValueError, match=r"blocks.0.experts is sharded"):
            call(model)
