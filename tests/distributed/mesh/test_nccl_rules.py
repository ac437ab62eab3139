"""What NCCL demands and gloo does not: one order of collectives, and no tensor on the CPU.

Each rank of a layout runs a step on a fake accelerator, in a process group that moves nothing.
"""

import importlib
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._pytree import tree_leaves

import moe_torch
from moe_torch import MLPExperts, Router, SharedExpert, SparseMLP, internals
from moe_torch import distributed as md
from tests.distributed import fake_accelerator
from tests.distributed.fake_accelerator import DEVICE
from tests.distributed.models import Model, Setup, backward, tokens
from tests.distributed.ranks import Pool, everyones, mesh_of, on_ranks


class Recorder(internals.TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if any(issubclass(kind, DTensor) for kind in types):
            return NotImplemented
        if "c10d" in func.namespace and "wait" not in func.__name__ and "wrap" not in func.__name__:
            boxed = [
                dist.ProcessGroup.unbox(a)
                for a in args
                if isinstance(a, torch.ScriptObject) and "ProcessGroup" in str(a._type())
            ]
            group = boxed[0] if boxed else args[-1]
            group = internals.group_named(group) if isinstance(group, str) else group
            devices = {t.device.type for t in tree_leaves(args) if isinstance(t, torch.Tensor)}
            self.calls.append((func.__name__, tuple(dist.get_process_group_ranks(group)), devices))
        return func(*args, **kwargs or {})


# The package's attributes of these names are the functions.
ddp, fsdp = (importlib.import_module(f"moe_torch.distributed.{name}") for name in ("ddp", "fsdp"))


def assert_one_order(ranks):
    """Even if every collective blocked, whatever its communicator, all would finish."""
    queues = [[call[:2] for call in calls] for calls in ranks]
    while any(queues):
        heads = [queue[0] if queue else None for queue in queues]
        ready = [head for head in heads if head and all(heads[rank] == head for rank in head[1])]
        assert ready, f"the ranks wait for each other in {heads}"
        for rank in ready[0][1]:
            queues[rank].pop(0)


def test_the_check_sees_two_communicators_in_different_orders():
    first, second = ("alltoall", (0, 1)), ("allreduce", (0, 1))
    assert_one_order([[first, second]] * 2)
    with pytest.raises(AssertionError, match="wait for each other"):
        assert_one_order([[first, second], [second, first]])


def layer():
    gate = Router(8, 8, 2, bias_rule="quantile", balance_coef=0.1, balance_scope="global")
    return SparseMLP.from_parts(gate, MLPExperts(8, 8, 8), SharedExpert(8, 4))


def fake_step(rank, shape, wrapper, options):
    mesh = init_device_mesh(DEVICE, tuple(shape.values()), mesh_dim_names=tuple(shape))
    with torch.device("meta"):
        model = nn.Sequential(nn.Linear(8, 8), layer(), layer())
    md.parallelize(model, mesh, **options)
    with fake_accelerator.fake_tensors():
        model.to_empty(device=DEVICE)
        if wrapper == "fsdp":
            with mock.patch.object(fsdp, "sync_parameters"):  # It reads values.
                md.fsdp(model, units=[SparseMLP])
        if wrapper == "ddp":  # Its reducer is C++ that reads values, so ours takes all gradients.
            with (
                mock.patch.object(ddp, "_ReducingAtEnd", lambda m, **_: ddp._OnlyExperts(m)),
                mock.patch.object(ddp._Reducer, "_average_used", average_all),
            ):
                return record_step(
                    md.ddp(model, init_sync=False, find_unused_parameters=True), mesh, rank
                )
        return record_step(model, mesh, rank)


def average_all(reducer, parameters, group):
    for parameter in parameters:
        reducer._average(parameter)


def record_step(model, mesh, rank):
    names = mesh.mesh_dim_names
    tokens = 5 if "tp" in names else 2 * rank
    stacks = [p for p in model.parameters() if p.dim() > 1]
    with Recorder() as recorder:
        y = model(torch.empty(1, tokens, 8, device=DEVICE))
        moe_torch.with_aux_loss(y.sum(), model).backward()
        md.clip_grad_norm_(
            model.parameters(), 1.0, pipeline_mesh=mesh["pp"] if "pp" in names else None
        )
        moe_torch.Muon(stacks, model=model, ns_steps=0).step()
        moe_torch.update_bias(model)
        moe_torch.routing_stats(model, all_ranks=True)
    return recorder.calls


LAYOUTS = [
    ({"dp": 2, "ep": 2}, "ddp", {"chunks": 2}),
    ({"dp": 2, "ep": 2}, "fsdp", {"dispatcher": "allgather"}),
    ({"pp": 2, "ep": 2}, "fsdp", {"pipeline_dim": "pp", "max_tokens": 8}),
    ({"ep": 2, "tp": 2}, "fsdp", {"tensor_dim": "tp", "replicated_dim": "tp", "max_tokens": 8}),
    (
        {"node": 2, "local": 2},
        "fsdp",
        {"expert_dims": ("node", "local"), "dispatcher": "hierarchical"},
    ),
]


def step_in_every_layout():
    rank = dist.get_rank()
    dist.barrier()
    dist.destroy_process_group()
    fake_accelerator.register()
    dist.init_process_group(f"{DEVICE}:fake,cpu:fake", rank=rank, world_size=4, store=FakeStore())
    return [fake_step(rank, *layout) for layout in LAYOUTS]


def test_every_rank_has_one_order_of_collectives_and_no_cpu_tensor_in_any():
    with Pool(4) as pool:
        found = [calls for _, calls in pool.run(step_in_every_layout)]
    for layout, *ranks in zip(LAYOUTS, *found, strict=True):
        assert len(ranks[0]) > 20, layout
        assert_one_order(ranks)
        on_cpu = [call for calls in ranks for call in calls if call[2] != {DEVICE}]
        assert not on_cpu, (layout, on_cpu[0])


@on_ranks(4)
def test_lenders_borrowers_and_idle_ranks_keep_that_order():
    model = Model("one_expert")
    model.blocks[0].reentrant = False
    model = Setup("ep4", chunks=2, spare_experts=1, flops_per_byte=0).apply(model)
    with Recorder() as recorder:
        backward(model, tokens(1, dist.get_rank())[:1])
    assert_one_order(everyones(recorder.calls))


@on_ranks(4)
def test_fsdp_gathers_the_experts_before_the_exchange_in_both_passes():
    model = Setup("dp2 ep2", "fsdp").apply(Model(depth=2), reshard_after_forward=True)
    for _ in range(2):
        with Recorder() as recorder:
            backward(model, tokens(0, dist.get_rank()))
    replicas = tuple(dist.get_process_group_ranks(mesh_of(dp=2, ep=2).get_group("dp")))
    steps = [
        "exchange" if "all_to_all" in name else "gather"
        for name, ranks, _ in recorder.calls
        if "all_to_all" in name or ("allgather" in name and ranks == replicas)
    ]
    # Each layer has 5 exchanges in forward, with its header and its indices, and 3 in backward.
    gathered = [steps[:i].count("gather") for i, step in enumerate(steps) if step == "exchange"]
    needed = [1] * 5 + [2] * 5 + [3] * 3 + [4] * 3
    assert all(done >= least for done, least in zip(gathered, needed, strict=True)), steps
    assert steps.count("gather") == 4


def compile_after_assignment():
    fake_accelerator.register()
    with torch.device("meta"):
        model = SparseMLP(8, 8, 8)
    with FakeTensorMode(allow_non_fake_inputs=True):
        state = {k: torch.empty(v.shape, device=DEVICE) for k, v in model.state_dict().items()}
        model.load_state_dict(state, assign=True)
        y = torch.compile(model, backend="eager", fullgraph=True)(torch.empty(5, 8, device=DEVICE))
    return y.device.type


def test_a_layer_whose_weights_were_assigned_on_a_device_compiles():
    with Pool(1) as pool:
        assert pool.run(compile_after_assignment)[0][1] == DEVICE


class SomeImages(nn.Module):
    def __init__(self):
        super().__init__()
        self.vision, self.moe, self.head = nn.Linear(8, 8), layer(), nn.Linear(8, 8)

    def forward(self, x, has_image):
        return self.head(self.moe(self.vision(x) if has_image else x))


@pytest.mark.parametrize("skips", [False, True])
@on_ranks(4)
def test_ddps_own_buckets_keep_that_order_also_with_unused_parameters(skips):
    model = Setup("dp2 ep2").apply(SomeImages(), find_unused_parameters=skips, bucket_cap_mb=1e-4)
    for _ in range(2):  # DDP rebuilds its buckets after the first step.
        with Recorder() as recorder:
            y = model(torch.randn(6, 8), not skips or dist.get_rank() == 1)
            moe_torch.with_aux_loss(y.sum(), model).backward()
        assert_one_order(everyones(recorder.calls))
    grads = everyones(model.module.vision.weight.grad)
    assert all(grad.any() and torch.equal(grad, grads[0]) for grad in grads)
