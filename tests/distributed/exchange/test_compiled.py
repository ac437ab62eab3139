"""One graph through the exchange, exchanges that a checkpoint keeps, and those of fixed size."""

import functools
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.fsdp import MixedPrecisionPolicy
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import moe_torch
from moe_torch import SparseMLP
from moe_torch import distributed as md
from moe_torch.distributed.mesh.traffic import Traffic
from moe_torch.internals import plain_name
from tests.distributed.models import EXACT, Model, Setup, assert_same, backward, gradients
from tests.distributed.ranks import everyones, on_ranks, run

TWO = {"expert_dims": ("node", "local"), "dispatcher": "hierarchical"}
KEEP = functools.partial(
    create_selective_checkpoint_contexts,
    [
        torch.ops._c10d_functional.all_to_all_single.default,
        torch.ops._c10d_functional.all_gather_into_tensor.default,
        torch.ops._c10d_functional.reduce_scatter_tensor.default,
    ],
)


def tokens(step, batch, empty=False):
    count = 0 if empty and batch == 0 else 9 + (5 * batch + 3 * step) % 7
    x = torch.randn(count, 3, generator=torch.Generator().manual_seed(100 * step + batch)).double()
    return torch.ones_like(x) if step == 2 else x  # All on the same experts.


def check_step(model, twin, setup, step, empty=False):
    batches = [tokens(step, batch, empty) for batch in range(setup.batches)]
    expected = [backward(twin, x, 1 / setup.batches) for x in batches]
    assert_close(backward(model, batches[setup.batch]), expected[setup.batch], **EXACT)
    found = {plain_name(name): grad for name, grad in gradients(model).items()}
    assert_same(found, gradients(twin))
    model.zero_grad()
    twin.zero_grad()


def compile_blocks(model, order, backend, fullgraph=True):
    torch.compiler.reset()
    counter = CompileCounterWithBackend(backend)
    options = {"backend": counter, "fullgraph": fullgraph, "dynamic": True}
    for number, block in enumerate(model.blocks):
        if order == "checkpoint-outside":
            model.blocks[number] = checkpoint_wrapper(torch.compile(block, **options))
        else:
            keep = {"context_fn": KEEP} if order == "selective" else {}
            block = block if order == "plain" else checkpoint_wrapper(block, **keep)
            model.blocks[number] = torch.compile(block, **options)
    return counter


# Each takes one to two minutes, as all ranks compile at once.
FIRST = (Setup("ep2", "fsdp"), "selective", "top1")
CASES = [
    (Setup("ep2"), "plain", "plain"),
    (Setup("dp2 ep2", "fsdp", chunks=2), "checkpoint-inside", "deepseek"),
    (Setup("dp2 ep2", "fsdp", dispatcher="allgather"), "checkpoint-outside", "capacity"),
    (Setup("node2 local2", **TWO), "plain", "sinkhorn"),
    (
        Setup("ep2 tp2", "fsdp", tensor_dim="tp", replicated_dim="tp"),
        "checkpoint-inside",
        "gpt_oss",
    ),
    (Setup("ep2", "fsdp", max_tokens=16), "checkpoint-inside", "capacity"),
]


def check_compiled(setup, order, kind, backend, fullgraph=True):
    model, twin = setup.parallelize(Model(kind)), Model(kind)
    counter = compile_blocks(model, order, backend, fullgraph)
    mixed = {"mp_policy": MixedPrecisionPolicy(torch.float64)} if setup.wrapper == "fsdp" else {}
    model = setup.wrap(model, **mixed)
    with torch._dynamo.config.patch(error_on_recompile=True):  # For the second block either.
        for step in range(3):
            check_step(model, twin, setup, step)
    assert counter.frame_count
    stats = (moe_torch.routing_stats(m, all_ranks=m is model).values() for m in (model, twin))
    assert_close(*([layer.counts for layer in layers] for layers in stats))
    return model, twin


@pytest.mark.parametrize(
    ("setup", "order", "kind"),
    [FIRST, *(pytest.param(*case, marks=pytest.mark.long) for case in CASES)],
    ids=str,
)
def test_a_block_is_one_graph_for_every_load_and_equals_one_process(setup, order, kind):
    run(setup.ranks, compiled_on_rank, setup=setup, order=order, kind=kind)


def compiled_on_rank(setup, order, kind):
    check_compiled(setup, order, kind, "aot_eager")


@pytest.mark.long
@on_ranks(2)
def test_inductor_compiles_it():
    check_compiled(Setup("ep2", "fsdp"), "checkpoint-inside", "plain", "inductor")


@pytest.mark.long
@on_ranks(2)
def test_a_rank_without_tokens_works_where_the_graph_may_break_and_is_else_refused():
    setup = Setup("ep2")
    model = setup.parallelize(Model(depth=1))
    compile_blocks(model, "plain", "eager", fullgraph=False)
    check_step(setup.wrap(model), Model(depth=1), setup, 0, empty=True)
    model = setup.parallelize(Model(depth=1))
    compile_blocks(model, "checkpoint-inside", "eager", fullgraph=False)
    with pytest.raises(ValueError, match="give an empty one a token whose mask is False"):
        model(tokens(0, setup.batch, empty=True))


@pytest.mark.long
@on_ranks(2)
def test_a_checkpointed_block_is_compiled_without_fullgraph_too():
    check_compiled(Setup("ep2"), "checkpoint-inside", "plain", "aot_eager", fullgraph=False)


@pytest.mark.sampled(3)
@pytest.mark.parametrize(
    "setup",
    [
        Setup("ep4", chunks=2),
        Setup("ep4", max_tokens=20),
        Setup("ep2 tp2", tensor_dim="tp", replicated_dim="tp"),
    ],
    ids=str,
)
@on_ranks(4)
def test_a_selective_checkpoint_keeps_the_exchange_and_sends_nothing_again(setup):
    model, x, results = setup.parallelize(Model()), tokens(0, setup.batch), []
    for options in (None, {"context_fn": KEEP}, {}):
        wrap = functools.partial(checkpoint, model, use_reentrant=False, **options or {})
        with Traffic() as traffic:
            moe_torch.with_aux_loss((model if options is None else wrap)(x).sum(), model).backward()
        results.append((traffic.sent.total(), gradients(model)))
        model.zero_grad()
    assert_close(results[1], results[0], rtol=0, atol=0)
    assert results[2][0] > 1.3 * results[0][0]
    assert torch._C._distributed_c10d._get_work_registry_size() == 0


FIXED = [
    Setup("ep4", max_tokens=16),
    Setup("node2 local2", "fsdp", chunks=3, max_tokens=15, **TWO),
    Setup("ep2 tp2", tensor_dim="tp", replicated_dim="tp", max_tokens=15),
]


@pytest.mark.sampled(3)
@pytest.mark.parametrize("kind", ["plain", "capacity"])
@pytest.mark.parametrize("setup", FIXED, ids=str)
@on_ranks(4)
def test_an_exchange_of_fixed_size_equals_one_process_and_never_reads_the_device(setup, kind):
    class NoReads(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            assert func.__name__ not in ("tolist", "item", "nonzero", "cpu", "__int__", "__bool__")
            return func(*args, **kwargs or {})

    model, twin, sent = setup.apply(Model(kind)), Model(kind), set()
    for step in range(3):
        check_step(model, twin, setup, step, empty=step == 1)
    layer = setup.parallelize(SparseMLP(8, 3, 4, router_loss=False).double())
    for step in range(3):
        routing = layer.gate(x := tokens(step, setup.batch))[1]
        # As on a GPU, where values cannot be read for free.
        with (
            mock.patch("moe_core.checks.is_readable", return_value=False),
            Traffic() as traffic,
            NoReads(),
        ):
            layer._dispatcher(x, routing, lambda x, *_: x, lambda _: None, None)
        sent.add(traffic.sent.total())
    assert len(sent) == 1


@pytest.mark.parametrize(
    "how", ["eager", "device", pytest.param("compiled", marks=pytest.mark.long)]
)
@on_ranks(2)
def test_more_than_max_tokens_is_an_error_on_every_rank(how):
    layer = Setup("ep2", max_tokens=4).parallelize(SparseMLP(4, 3, 4))
    call = torch.compile(layer, backend="aot_eager", fullgraph=True) if how == "compiled" else layer
    readable = mock.patch("moe_core.checks.is_readable", return_value=how != "device")
    error = RuntimeError if how == "device" else ValueError
    with (
        readable if how == "device" else torch.enable_grad(),
        pytest.raises(error, match="max_tokens"),
    ):
        call(torch.randn(4 + dist.get_rank(), 3))
    assert layer(torch.randn(4, 3)).shape == (4, 3)


@pytest.mark.parametrize("max_tokens", [None, 8])
@on_ranks(2)
def test_ranks_that_would_hang_or_mix_layers_all_raise(max_tokens):
    setup, rank, x = Setup("ep2", max_tokens=max_tokens), dist.get_rank(), torch.randn(5, 3)
    pair = nn.ModuleList(SparseMLP(4, 3, 4) for _ in range(2))
    apart = [setup.parallelize(SparseMLP(4, 3, 4)) for _ in range(2)]
    for layers in (setup.parallelize(pair), apart):
        with pytest.raises(ValueError, match="ranks 0 and 1 are in different sparse layers"):
            layers[rank](x)
    moe_torch.configure_routers(pair, balance_scope="global")
    with pytest.raises(ValueError, match=r"only some of the ranks \[0, 1\] train a balance loss"):
        pair.train(rank == 0)[0](x)
    call = apart[0] if max_tokens else torch.compile(apart[0], backend="aot_eager", fullgraph=True)
    with pytest.raises(ValueError, match="set requires_grad alike"):
        call(x.requires_grad_(rank == 0))


@pytest.mark.long
@on_ranks(2)
def test_a_compiled_layer_refuses_plain_ddp():
    layer = Setup("ep2").parallelize(SparseMLP(4, 3, 4))
    layer.compile(backend="aot_eager", fullgraph=True)
    with pytest.raises(ValueError, match="does not reduce sharded experts"):
        nn.parallel.DistributedDataParallel(layer)(torch.randn(5, 3))


@pytest.mark.parametrize(
    "setup", [Setup("dp2 ep2"), Setup("dp2 ep2", "fsdp"), Setup("ep4", "fsdp")], ids=str
)
@on_ranks(4)
def test_a_gradient_scaler_skips_the_same_steps_on_all_ranks(setup):
    model, scaler = setup.apply(Model(dtype=torch.float32)), torch.amp.GradScaler("cpu", 8.0)
    optimizer, moved = torch.optim.SGD(md.parameter_groups(model), 0.1), []
    experts = optimizer.param_groups[1]["params"][0]
    for overflows in (False, True):
        before = experts.full_tensor().clone()
        loss = model(tokens(0, setup.batch).float()).square().mean()
        scaler.scale(moe_torch.with_aux_loss(loss, model)).backward()
        if overflows and dist.get_rank() % setup.shape["ep"] == 1:
            experts.grad.to_local().view(-1)[0] = torch.inf
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        moved.append(not torch.equal(experts.full_tensor(), before))
    assert everyones((moved, scaler.get_scale())) == [([True, False], 4.0)] * 4
