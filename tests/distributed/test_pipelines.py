"""Pipelines and split sequences, beside every other dimension, equal one process.

``LAYOUTS=200 pytest tests/distributed/test_pipelines.py -k any_layout`` is a long run, with fresh
random numbers.
"""

import copy
import os

import pytest
import torch
import torch.distributed as dist
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.distributed import pipelining
from torch.distributed.fsdp import MixedPrecisionPolicy
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    RowwiseParallel,
    parallelize_module,
)
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

import moe_torch
from moe_torch import MLPExperts, MoEBlock, Router, SparseMLP
from moe_torch import distributed as md
from tests.distributed import ranks
from tests.distributed.models import EXACT, assert_same, gradients, weights
from tests.distributed.pipelines import (
    MICROBATCHES,
    SCHEDULES,
    SPLIT,
    OneProcess,
    OneRank,
    Run,
    Stage,
    loss_of,
)
from tests.distributed.ranks import mesh_of, on_ranks

LONG = int(os.environ.get("LAYOUTS", 0))


def two_steps(run):
    rank = OneRank(run)
    return [{key: value.tolist() for key, value in rank.step(step).items()} for step in range(2)]


def assert_steps(found, expected):
    """Each rank has its stages' part of each step."""
    for step, wanted in enumerate(expected):
        assert {key for rank in found for key in rank[step]} == wanted.keys()
        for rank in found:
            own = {k: torch.tensor(v, dtype=wanted[k].dtype) for k, v in rank[step].items()}
            assert_same(own, {key: wanted[key] for key in own})


SPLITS = torch.__version__ >= "2.12"
splitting = pytest.mark.skipif(not SPLITS, reason="torch 2.11 cannot split our backward")


def check(run):
    if run.schedule in SPLIT and not SPLITS:
        pytest.skip(splitting.kwargs["reason"])
    one = OneProcess(run)
    expected = [one.step(step) for step in range(2)]
    assert expected[0]["norm"] > 0.5, "nothing was clipped"
    assert_steps(ranks.run(run.ranks, two_steps, run=run), expected)


@pytest.mark.sampled(2)
@pytest.mark.parametrize(
    "run",
    [
        Run("pp2 ep2", "gpipe", "ddp", dense=(0, 1)),
        Run("pp2 ep2", "1f1b", mixed=True, checkpoint=False),
        Run("pp2 dp2 ep2", "interleaved", "ddp", dense=(1,)),
        Run("pp2 dp2 ep2", "zero-bubble", mixed=True),
        Run("pp2 sp2 ep2", "zbv", mixed=True, dense=(0, 3), uneven=True),
        Run("sp2 ep2", None, "ddp", checkpoint=True, uneven=True),
        Run("pp2 ep2", "1f1b", "ddp", checkpoint=False, spares=1),
        Run("pp2 tp2 ep1", "zero-bubble", lora=True),
    ],
    ids=str,
)
def test_each_schedule_equals_one_process(run):
    check(run)


@st.composite
def runs(draw):
    schedule = draw(st.sampled_from([*SCHEDULES, None]))
    names = draw(
        st.lists(st.sampled_from(["dp", "sp", "tp"]), unique=True, max_size=2 - bool(schedule))
    )
    sizes = draw(st.permutations([f"{name}2" for name in ["ep", *names, *["pp"] * bool(schedule)]]))
    splits = schedule in SPLIT
    return Run(
        " ".join(sizes),
        schedule,
        draw(st.sampled_from(["fsdp"] if splits else ["fsdp", "ddp"])),
        draw(st.sampled_from([(), (0,), (2, 3), (1, 2)])),
        draw(st.sampled_from(["alltoall", "allgather"])),
        # A schedule finds its shapes with autograd.grad, which a reentrant checkpoint refuses.
        draw(st.sampled_from([None, False] if schedule else [None, False, True])),
        mixed=draw(st.booleans()),
        uneven=draw(st.booleans()),
    )


@pytest.mark.long
@pytest.mark.timeout(600 + 30 * LONG)
@settings(
    max_examples=LONG or 5, deadline=None, derandomize=not LONG, database=None, phases=["generate"]
)
@given(runs())
def test_any_layout_equals_one_process(run):
    check(run)


def step_save_or_load(run, path, saves):
    rank = OneRank(run)
    if saves:
        rank.step(0)
        changes = md.LoadBalancer(rank.stages, rank.optimizers, tolerance=0).step()
        md.save_checkpoint(path, rank.stages, rank.optimizers, extra={"step": 1})
        return sum(change.moved for change in changes.values())
    assert md.load_checkpoint(path, rank.stages, rank.optimizers) == {"step": 1}
    return [{key: value.tolist() for key, value in rank.step(step).items()} for step in (1, 2)]


@splitting
def test_a_balanced_checkpoint_loads_under_another_pipeline_and_on_one_process(tmp_path):
    first, second = Run("pp2 ep2", "zbv", dense=(0, 3)), Run("pp2 ep2", "1f1b", "ddp", dense=(0, 3))
    assert any(ranks.run(4, step_save_or_load, run=first, path=tmp_path, saves=True))
    unbroken, resumed = OneProcess(first), OneProcess(first)
    norms = [unbroken.step(step)["norm"] for step in range(3)]
    md.load_checkpoint(tmp_path, resumed.model, resumed.optimizer)
    expected = [resumed.step(step) for step in (1, 2)]
    assert_close([step["norm"] for step in expected], norms[1:], **EXACT)
    assert_steps(ranks.run(4, step_save_or_load, run=second, path=tmp_path, saves=False), expected)


def schedule_of(stages, kind="1f1b", group=None):
    rank, count = dist.get_rank(group), dist.get_world_size(group)
    made = [
        pipelining.PipelineStage(
            stage, rank + i * count, count * len(stages), torch.device("cpu"), group=group
        )
        for i, stage in enumerate(stages)
    ]
    return SCHEDULES[kind](made if made[1:] else made[0], MICROBATCHES, loss_fn=loss_of)


def drive(schedule, is_first, dtype=torch.float64):
    x, target = Run("").data(0, 0).to(dtype)
    schedule.step(x) if is_first else schedule.step(target=target)


@on_ranks(2)
@splitting
def test_a_split_backward_in_bf16_does_each_product_once_and_keeps_every_gradient():
    rank, mesh, results = dist.get_rank(), mesh_of(pp=2, ep=1), []
    for kind in ("interleaved", "zero-bubble"):
        stages = [md.parallelize(Stage(Run(""), [n]).float(), mesh["ep"]) for n in (rank, rank + 2)]
        for stage in stages:
            md.fsdp(
                stage,
                units=[MoEBlock],
                mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32),
            )
        moe_torch.set_aux_loss_scale(stages, 1.0)
        schedule = schedule_of(stages, kind)
        drive(schedule, rank == 0, torch.float32)
        with FlopCounterMode(display=False) as counter:
            counter.mod_tracker.__exit__()  # Its hooks would join the graph that is being split.
            drive(schedule, rank == 0, torch.float32)
        flops = counter.get_flop_counts()["Global"][torch.ops.moe_torch.expert_mlp_backward]
        results.append((flops, [gradients(stage) for stage in stages]))
    assert_close(*results)


@on_ranks(4)
def test_what_a_pipeline_cannot_get_right_is_refused(tmp_path):
    mesh = mesh_of(pp=2, ep=2)
    rank, group = mesh.get_local_rank("pp"), mesh.get_group("pp")
    for options in (
        {"pipeline_dim": "ep"},
        {"sequence_dim": "ep", "replicated_dim": "ep"},
        {"max_tokens": 0},
    ):
        with pytest.raises(ValueError, match=next(iter(options))):
            md.parallelize(Stage(Run("")), mesh, **options)
    torch.manual_seed(rank)
    same_keys = md.parallelize(SparseMLP(4, 4, 4), mesh, pipeline_dim="pp")
    with pytest.raises(ValueError, match=r"ranks 0 and 2 hold different values of gate\.weight"):
        md.save_checkpoint(tmp_path, same_keys)
    twins = [md.parallelize(SparseMLP(4, 4, 4), mesh, pipeline_dim="pp") for _ in range(2)]
    with pytest.raises(ValueError, match=r"several stages of model have gate\.weight"):
        md.save_checkpoint(tmp_path, twins)
    assert not any(tmp_path.iterdir())

    unaware = Stage(Run(""), [rank], balance_coef=0, sequence_balance_coef=0)
    drive(schedule_of([unaware], group=group), rank == 0)
    with pytest.raises(ValueError, match="does not know which ranks hold the same layer"):
        moe_torch.update_bias(unaware)


def ddp_under_zero_bubble():
    stages = [Stage(Run(""), [dist.get_rank() + 2 * i]) for i in range(2)]
    wrapped = [md.ddp(md.parallelize(s, mesh_of(pp=2, ep=1), pipeline_dim="pp")) for s in stages]
    drive(schedule_of(wrapped, "zero-bubble"), dist.get_rank() == 0)


@pytest.mark.skipif(SPLITS, reason="needs torch 2.11")
def test_an_old_torch_is_refused_a_split_backward():
    with ranks.Pool(2) as pool:
        outcome, text = pool.run(two_steps, run=Run("pp2 ep1", "zero-bubble"), until_error=False)[0]
    assert outcome == "raised"
    assert "upgrade torch" in text


@splitting
def test_spare_experts_under_a_split_backward_are_refused():
    with ranks.Pool(4) as pool:
        run = Run("pp2 ep2", "zero-bubble", spares=1)
        outcome, text = pool.run(two_steps, run=run, until_error=False)[0]
    assert outcome == "raised"
    assert "leave spare_experts out" in text


def test_ddp_under_a_split_backward_is_refused():
    with ranks.Pool(2) as pool:
        outcome, text = pool.run(ddp_under_zero_bubble, until_error=False)[0]
    assert outcome == "raised"
    assert "use fsdp, or a schedule that does not split backward" in text


@pytest.mark.parametrize("wrapper", ["ddp", "fsdp"])
@on_ranks(4)
def test_stages_that_are_not_parallelized_keep_to_the_ranks_of_their_wrapper(wrapper, tmp_path):
    mesh = mesh_of(pp=2, dp=2)
    rank, peers = mesh.get_local_rank("pp"), mesh.get_group("dp")
    torch.manual_seed(rank)
    layer = SparseMLP(4, 4, 4, router_loss=False)
    before = weights(layer)
    stage = (
        md.ddp(layer, process_group=peers) if wrapper == "ddp" else md.fsdp(layer, mesh=mesh["dp"])
    )
    stage(torch.randn(3 + rank, 4)).sum().backward()
    assert moe_torch.routing_stats(layer, all_ranks=True)[""].counts.sum() == 4 * (3 + rank)
    with pytest.raises(ValueError, match="only one would be saved"):
        md.save_checkpoint(tmp_path, stage)
    md.save_checkpoint(tmp_path / str(rank), stage, group=peers)
    layer.reset_parameters()
    md.load_checkpoint(tmp_path / str(rank), stage, group=peers)
    assert_same(weights(layer), before)


def sequence_block():
    torch.manual_seed(0)
    gate = Router(4, 4, 2, balance_scope="sequence", balance_coef=1.0, z_coef=0.0, init_std=1.0)
    return MoEBlock(SparseMLP.from_parts(gate, MLPExperts(4, 4, 4, init_std=0.5))).double()


@pytest.mark.parametrize("compiles", [False, pytest.param(True, marks=pytest.mark.long)])
@on_ranks(2)
def test_documents_and_padding_across_pieces_have_their_whole_loss(compiles):
    block, twin, x = sequence_block(), sequence_block(), torch.randn(2, 9, 4).double()
    ids = torch.tensor([[1, 1, 1, 1, 1, 2, 2, 2, 0], [7, 7, 3, 3, 3, 3, 3, 3, 3]])
    md.fsdp(md.parallelize(block, mesh_of(ep=2), sequence_dim="ep"))
    if compiles:
        block.compile(backend="aot_eager", fullgraph=True, dynamic=True)
    own = slice(3) if dist.get_rank() == 0 else slice(3, None)
    for model, part, share in ((twin, slice(None), 0.5), (block, own, 1.0)):
        y = model(x[:, part], ids[:, part] > 0, sequence_ids=ids[:, part])
        moe_torch.with_aux_loss(share * y.pow(3).sum(), model).backward()
    assert_same(gradients(block), gradients(twin))
    assert_close(*(moe_torch.routing_stats(m)["layer"].balance_loss for m in (block, twin)))
    with pytest.raises(ValueError, match=r"pieces of the same sequences, but have \[1, 2\]"):
        moe_torch.with_aux_loss(block(x[dist.get_rank() :]).sum(), block).backward()


class TensorParallel(nn.Module):
    def __init__(self):
        super().__init__()
        self.block, self.up, self.down = sequence_block(), nn.Linear(4, 8), nn.Linear(8, 4)
        self.double()

    def forward(self, x):
        return self.block(self.down(self.up(x).tanh()))


@on_ranks(4)
def test_a_sequence_sharded_dtensor_from_torchs_tensor_parallelism_is_an_input():
    mesh, model, x = mesh_of(ep=2, tp=2), TensorParallel(), torch.randn(2, 2, 6, 4).double()
    twin, mine = copy.deepcopy(model), mesh.get_local_rank("ep")
    for batch in x:
        (moe_torch.with_aux_loss(twin(batch).pow(3).sum(), twin) / 2).backward()
    md.parallelize(model, mesh, sequence_dim="tp")
    plan = {
        "up": ColwiseParallel(),
        "down": RowwiseParallel(output_layouts=Shard(1), use_local_output=False),
    }
    md.fsdp(parallelize_module(model, mesh["tp"], plan))
    y = model(x[mine])
    assert y.placements == (Shard(1),)
    moe_torch.with_aux_loss(y.full_tensor().pow(3).sum(), model).backward()
    assert_close(y.full_tensor(), twin(x[mine]), **EXACT)
    assert_same(gradients(model), gradients(twin))
    layer = md.parallelize(sequence_block(), mesh, sequence_dim="tp").layer
    for cut in (Shard(2), Replicate()):
        with pytest.raises(ValueError, match=r"takes Shard\(1\) along the sequence_dim"):
            layer(distribute_tensor(x[0], mesh["tp"], [cut]))
    with pytest.raises(ValueError, match="call parallelize with the sequence_dim"):
        sequence_block()(distribute_tensor(x[0], mesh["tp"], [Shard(1)]))
