"""What one GPU can check: NCCL on ranks that share it, and the shared expert's stream."""

import pytest
import torch
import torch.distributed as dist
from torch.testing import assert_close

from moe_torch import distributed as md
from tests.conftest import HAS_FP8
from tests.distributed.exchange import test_fp8
from tests.distributed.models import (
    Model,
    Setup,
    adamw,
    assert_same,
    backward,
    gradients,
    tokens,
    train_step,
    weights,
)
from tests.distributed.ranks import Pool
from tests.gpu.test_layer import assert_near

CLOSE = {"rtol": 1e-3, "atol": 1e-4}
GPU = pytest.mark.skipif(
    not (torch.cuda.is_available() and dist.is_nccl_available()), reason="needs a GPU and NCCL"
)


def one_rank(device, path):
    for setup in [
        Setup("ep1", chunks=2),
        Setup("ep1", "fsdp", dispatcher="allgather"),
        Setup("node1 local1", expert_dims=("node", "local"), dispatcher="hierarchical", chunks=3),
        Setup("ep1 tp1", "fsdp", tensor_dim="tp", replicated_dim="tp"),
    ]:
        expected = Model("capacity", torch.float32).to(device)
        model = setup.apply(Model("capacity", torch.float32).to(device))
        optimizers = adamw(model), adamw(expected)
        for step in range(2):
            batches = [tokens(step, batch, torch.float32).to(device) for batch in range(2)]
            found = train_step(model, optimizers[0], batches)
            assert_same(found[1], train_step(expected, optimizers[1], batches)[1], **CLOSE)
            md.save_checkpoint(path, model, optimizers[0])
            md.load_checkpoint(path, model, optimizers[0])
        assert_same(weights(model), weights(expected), **CLOSE)


@pytest.mark.parametrize(
    ("backend", "on"), [("gloo", "cpu"), pytest.param("nccl", "cuda", marks=GPU)]
)
def test_one_rank_runs_every_collective_and_equals_the_plain_model(backend, on, tmp_path):
    with Pool(1, backend) as pool:
        pool.run(one_rank, device=on, path=tmp_path)


SHARING = {
    2: [
        Setup("ep2"),
        Setup("ep2", "fsdp", chunks=2),
        Setup("ep2", dispatcher="allgather"),
        Setup("ep2", max_tokens=12),
        Setup("ep2", spare_experts=1, flops_per_byte=0.001),
        Setup("tp2", expert_dims=(), tensor_dim="tp"),
        Setup("ep2", "fsdp", replicated_dim="ep"),
    ],
    4: [
        Setup("dp2 ep2"),
        Setup("dp2 ep2", "fsdp", chunks=2),
        Setup("ep2 tp2", "fsdp", tensor_dim="tp"),
        Setup("node2 local2", expert_dims=("node", "local"), dispatcher="hierarchical"),
    ],
}


def three_steps(setup, kind, device, path):
    expected = Model(kind, torch.float32).to(device)
    model = setup.apply(Model(kind, torch.float32).to(device))
    ours, theirs = adamw(model), adamw(expected)
    for step in range(3):
        batches = [tokens(step, b, torch.float32).to(device) for b in range(setup.batches)]
        found = train_step(model, ours, [batches[setup.batch]])
        # The plain model's steps involve no other rank.
        wanted = train_step(expected, theirs, batches, torch.nn.utils.clip_grad_norm_)
        assert_same(found[1], wanted[1], **CLOSE)
    md.save_checkpoint(path, model, ours)
    md.load_checkpoint(path, model, ours)
    assert_same(weights(model), weights(expected), **CLOSE)


@pytest.mark.parametrize("size", SHARING)
@pytest.mark.parametrize(
    "backend", [pytest.param("gloo", marks=pytest.mark.long), pytest.param("nccl", marks=GPU)]
)
def test_ranks_that_share_a_device_equal_one_process(backend, size, tmp_path):
    """NCCL then uses loopback sockets, which checks order, streams and values but no speed."""
    with Pool(size, backend) as pool:
        for number, setup in enumerate(SHARING[size]):
            options = {"kind": ("plain", "deepseek")[number % 2], "path": tmp_path / str(number)}
            pool.run(
                three_steps, setup=setup, device="cpu" if backend == "gloo" else "cuda", **options
            )


def compiled_exchange(device):
    has_fp8 = HAS_FP8 or device == "cpu"
    for dispatcher, precision in [("alltoall", None), ("allgather", "fp8" if has_fp8 else None)]:
        torch.compiler.reset()
        expected, model = (test_fp8.build(precision, torch.float32).to(device) for _ in range(2))
        Setup("ep1", dispatcher=dispatcher).parallelize(model)
        model[1].compile(fullgraph=True)
        for step in (0, 3):
            x = tokens(step, 0, torch.float32).to(device)
            found, wanted = ([backward(m, x), *gradients(m).values()] for m in (model, expected))
            assert_near(found, wanted, 2e-2 if precision else 1e-4)


@pytest.mark.parametrize(
    ("backend", "on"),
    [pytest.param("gloo", "cpu", marks=pytest.mark.long), pytest.param("nccl", "cuda", marks=GPU)],
)
def test_the_exchange_compiles_with_inductor(backend, on):
    with Pool(1, backend) as pool:
        pool.run(compiled_exchange, device=on)


def slow_shared_expert():
    expected, model = (Model(dtype=torch.float32).cuda() for _ in range(2))
    streams = []

    def stall(*_):
        # If the main stream did not wait, it would read results that are not there yet.
        streams.append(torch.cuda.current_stream())
        torch.cuda._sleep(50_000_000)

    Setup("ep1", chunks=2).parallelize(model)
    for block in model.blocks:
        block.moe.shared_experts.register_forward_pre_hook(stall)
        block.moe.shared_experts.register_forward_hook(lambda m, a, y: y.register_hook(stall) and y)
    batches = [tokens(0, batch, torch.float32).cuda() for batch in range(2)]
    found, wanted = (train_step(m, adamw(m), batches) for m in (model, expected))
    assert_close(found[0], wanted[0], **CLOSE)
    assert_same(found[1], wanted[1], **CLOSE)
    assert len(streams) == 8
    assert torch.cuda.default_stream() not in streams


@GPU
def test_the_shared_expert_runs_on_a_side_stream_that_both_passes_wait_for():
    with Pool(1, "nccl") as pool:
        pool.run(slow_shared_expert)
