"""Bad input raises the same error on every rank, and changes nothing."""

import os
import signal

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

from moe_torch import SparseMLP, add_lora
from moe_torch import distributed as md
from tests.distributed.models import Model, Setup, assert_same, backward, tokens, weights
from tests.distributed.ranks import Pool, everyones, mesh_of, on_ranks


def refused(match, function, model, *args, kind=ValueError, **kwargs):
    before = {name: (t, t.clone()) for name, t in model.state_dict(keep_vars=True).items()}
    with pytest.raises(kind, match=match) as caught:
        function(model, *args, **kwargs)
    assert len(set(everyones(str(caught.value)))) == 1
    for name, tensor in model.state_dict(keep_vars=True).items():
        assert tensor is before[name][0]
        assert torch.equal(*(getattr(t, "_local_tensor", t) for t in before[name]))


@on_ranks(4)
def test_parallelize_refuses_bad_arguments():
    mesh, rank = mesh_of(ep=2, tp=2), dist.get_rank()
    torch.manual_seed(rank)
    cases = [
        ("expert_dims='xp' is not one of 'ep', 'tp'", {"expert_dims": ("xp",)}),
        ("tensor_dim='xp' is not one of", {"tensor_dim": "xp"}),
        ("replicated_dim='xp' is not one of", {"replicated_dim": "xp"}),
        ("in the mesh's order", {"expert_dims": ("tp", "ep")}),
        ("each once", {"expert_dims": ("ep", "ep")}),
        ("also in expert_dims", {"tensor_dim": "ep"}),
        ("nothing to shard", {"expert_dims": ()}),
        ("dispatcher='ring' is not one of", {"dispatcher": "ring"}),
        ("needs two expert_dims", {"dispatcher": "hierarchical"}),
        ("chunks=0 must be at least 1", {"chunks": 0}),
        ("on rank 3: chunks=0", {"chunks": int(rank != 3)}),
        ("differ in chunks: 1 on rank 0, 2 on rank 1", {"chunks": rank + 1}),
        ("4 ranks .* do not divide the 6 experts of 1", {"expert_dims": ("ep", "tp")}),
        ("do not divide intermediate_size=3 of 1", {"tensor_dim": "tp"}),
    ]
    model = nn.Sequential(SparseMLP(4, 4, 4), SparseMLP(6, 4, 3))
    for match, options in cases:
        refused(match, md.parallelize, model, mesh, **options)
    refused("a tuple of names", md.parallelize, model, mesh, expert_dims="ep", kind=TypeError)
    refused("must be a DeviceMesh", md.parallelize, model, 4, kind=TypeError)
    refused("no dimension names", md.parallelize, model, DeviceMesh("cpu", [0, 1, 2, 3]))
    shuffled = DeviceMesh("cpu", [[0, 2], [1, 3]], mesh_dim_names=("ep", "tp"))
    refused("must ascend", md.parallelize, model, shuffled)
    refused("already parallelized", md.parallelize, md.parallelize(model, mesh), mesh)


@on_ranks(2)
def test_parallelize_refuses_layers_that_differ_or_cannot_be_sharded():
    mesh, rank = mesh_of(ep=2), dist.get_rank()
    torch.manual_seed(rank)
    custom, tied = SparseMLP(4, 4, 4), nn.Sequential(SparseMLP(4, 4, 4), SparseMLP(4, 4, 4))
    custom.experts = nn.Linear(4, 4)
    tied[1].experts.down_proj = tied[0].experts.down_proj
    for match, model in [
        ("differ in model.experts.num_experts: 4 on rank 0, 6", SparseMLP(4 + 2 * rank, 4, 4)),
        ("differ in experts.gate_up_proj", SparseMLP(4, 4, 4 + rank)),
        ("differ in gate.weight", SparseMLP(4, 4, 4, dtype=[None, torch.float64][rank])),
        ("top_k: 1 on rank 0, 2 on rank 1", SparseMLP(4, 4, 4, 1 + rank)),
        ("activation", SparseMLP(4, 4, 4, mlp_activation=["silu", "relu"][rank])),
        ("trainable", SparseMLP(4, 4, 4).requires_grad_(rank == 0)),
        ("absent on rank 0", nn.Sequential(*(SparseMLP(4, 4, 4) for _ in range(1 + rank)))),
        ("on rank 1: .* has no SparseMLP", [SparseMLP(4, 4, 4), nn.Linear(4, 4)][rank]),
        ("tied", tied),
        ("call parallelize first", DistributedDataParallel(SparseMLP(4, 4, 4))),
        ("call parallelize first", fully_shard(SparseMLP(4, 4, 4), mesh=mesh)),
    ]:
        refused(match, md.parallelize, model, mesh)
    refused("must be MLPExperts", md.parallelize, custom, mesh, kind=TypeError)
    width = {"expert_dims": (), "tensor_dim": "ep"}
    refused("hidden_size=3", md.parallelize, SparseMLP(4, 3, 4, mlp_bias=True), mesh, **width)
    adapted = add_lora(SparseMLP(4, 3, 4), 2, 2)
    refused("hidden_size=3", md.parallelize, adapted, mesh, **width)
    split = md.parallelize(SparseMLP(4, 3, 4), mesh, **width)
    refused("hidden_size=3", add_lora, split, 2, 2)
    refused("add it first", add_lora, Setup("ep2").apply(SparseMLP(4, 4, 4)), 2, 2)


@on_ranks(4)
def test_torchs_own_wrappers_are_refused_and_do_no_harm():
    setup, mesh = Setup("dp2 ep2"), mesh_of(dp=2, ep=2)
    model = setup.parallelize(Model())
    with pytest.raises(ValueError, match=r"moe_torch\.distributed\.ddp or fsdp"):
        DistributedDataParallel(model)
    with pytest.raises(ValueError, match=r"moe_torch\.distributed\.ddp or fsdp"):
        DistributedDataParallel(nn.Sequential(model))
    assert_same(weights(model), weights(Model()))
    with pytest.raises(ValueError, match=r"moe_torch\.distributed\.fsdp instead"):
        fully_shard(model, mesh=mesh["dp"])(tokens(0, 0))


@on_ranks(4)
def test_the_wrappers_refuse_what_would_reduce_wrongly():
    setup, mesh = Setup("dp2 ep2"), mesh_of(dp=2, ep=2)
    model = setup.parallelize(Model())
    refused("process_group has 2 ranks", md.ddp, model, process_group=mesh.get_group("dp"))
    refused("device_mesh does not work", md.ddp, model, device_mesh=mesh["dp"])
    refused("mesh has 2 ranks", md.fsdp, model, mesh=mesh["dp"])
    refused("holds experts", md.fsdp, model, ignored_params=set(model.parameters()))
    refused("Conv1d that is not in the model", md.fsdp, model, units=[nn.Conv1d])
    refused("pass what is inside it", md.fsdp, model, units=[model.blocks])
    wrapper = md.ddp(model)
    for function in (md.ddp, md.fsdp):
        refused("already wrapped", function, wrapper)
        refused("already wrapped", function, model)
    with pytest.raises(ValueError, match="call to_empty"):
        md.ddp(setup.parallelize(SparseMLP(4, 4, 4, device="meta")))


@on_ranks(2)
def test_ranks_that_call_a_layer_differently_get_an_error_and_can_go_on():
    rank, x = dist.get_rank(), torch.ones(3, 4)
    layer = Setup("ep2").parallelize(SparseMLP(4, 4, 4))
    with torch.autocast("cpu", enabled=rank == 1):
        refused(
            "rank 0 has torch.float32 .* rank 1 has torch.bfloat16", SparseMLP.__call__, layer, x
        )
    with torch.set_grad_enabled(rank == 0), pytest.raises(ValueError, match="grad mode False"):
        layer(x)
    assert layer(x).shape == x.shape
    layer = Setup("ep2", replicated_dim="ep").parallelize(SparseMLP(4, 4, 4))
    refused(r"same tokens, but have \[3, 2\]", SparseMLP.__call__, layer, x[rank:])
    assert layer(x).shape == x.shape


@on_ranks(2)
def test_a_second_derivative_is_refused():
    layer = Setup("ep2").parallelize(Model("sinkhorn")).blocks[0].moe.eval()
    x = torch.randn(3, 8, dtype=torch.float64, requires_grad=True)
    (slope,) = torch.autograd.grad(layer(x).square().sum(), x, create_graph=True)
    with pytest.raises(RuntimeError, match="differentiate twice"):
        slope.sum().backward()


@on_ranks(4)
def test_node_mesh_follows_torchrun_and_refuses_sizes_that_do_not_fit():
    os.environ.pop("LOCAL_WORLD_SIZE", None)
    with pytest.raises(ValueError, match="LOCAL_WORLD_SIZE is not set"):
        md.node_mesh("cpu")
    with pytest.raises(ValueError, match="ranks_per_node=3 does not divide 4 ranks"):
        md.node_mesh("cpu", ranks_per_node=3)
    os.environ["LOCAL_WORLD_SIZE"] = "2"
    assert md.node_mesh("cpu").mesh.tolist() == [[[0, 1], [2, 3]]]
    assert md.node_mesh("cpu", replicas=2).shape == (2, 1, 2)


def test_clipping_refuses_bad_arguments():
    layer = nn.Linear(2, 2)
    with pytest.raises(TypeError, match=r"pass model.parameters\(\)"):
        md.clip_grad_norm_(layer, 1.0)
    with pytest.raises(ValueError, match="max_norm=-1"):
        md.clip_grad_norm_(layer.parameters(), -1)
    with pytest.raises(ValueError, match="norm_type=0"):
        md.clip_grad_norm_(layer.parameters(), 1.0, 0)


def lose_a_rank():
    model = Setup("ep4", chunks=2).apply(Model())
    backward(model, tokens(0, 0))
    if dist.get_rank() == 2:
        os.kill(os.getpid(), signal.SIGKILL)
    backward(model, tokens(0, 0))


def test_a_killed_rank_ends_the_others_with_an_error():
    with Pool(4) as pool:
        results = pool.run(lose_a_rank, until_error=False)
    assert [outcome for outcome, _ in results] == ["raised", "raised", "died", "raised"]
    assert not any("timed out" in text.lower() for _, text in results)
