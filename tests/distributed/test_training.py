"""What surrounds a step: accumulation, precision, recomputation, adapters, balancing, profiling."""

import copy
import pickle

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.testing import assert_close

import moe_core
import moe_torch
from moe_torch import add_lora
from moe_torch import distributed as md
from moe_torch.distributed.mesh.traffic import Traffic
from tests import reference
from tests.distributed.models import (
    EXACT,
    HIDDEN,
    Model,
    Setup,
    assert_same,
    backward,
    bare,
    check_contract,
    gradients,
    held_back,
    one_process,
    steer,
    tokens,
    toy,
    weights,
    whole,
)
from tests.distributed.ranks import everyones, mesh_of, on_ranks, run

WRAPPERS = pytest.mark.parametrize("wrapper", ["ddp", "fsdp"])


def mean_gradients(model, batches, steps=(0,), dtype=torch.float64):
    for step in steps:
        for batch in range(batches):
            backward(model, tokens(step, batch, dtype), 1 / batches)
    return gradients(model)


@pytest.mark.parametrize("dispatcher", ["alltoall", "allgather"])
@on_ranks(4)
def test_outputs_and_input_gradients_equal_a_per_token_reference(dispatcher):
    layer = Model("capacity").blocks[0].moe
    layer.shared_experts = None
    plain = copy.deepcopy(layer)
    Setup("ep2 tp2", tensor_dim="tp", dispatcher=dispatcher, chunks=2).parallelize(layer)
    torch.manual_seed(dist.get_rank())
    x = torch.randn(2, dist.get_rank() + 1, HIDDEN, dtype=torch.float64, requires_grad=True)
    up, down = plain.experts.storage.projections(plain.experts)
    expected = reference.expert_mlp(x, plain.gate(x)[1], up.data, down.data, up.bias, down.bias)
    for model in (layer, plain):
        moe_torch.set_aux_loss_scale(model, 0.0)
    y = layer(x)
    assert_close(y, expected, **EXACT)
    assert_close(*(torch.autograd.grad(t.sin().sum(), x) for t in (y, expected)), **EXACT)


@pytest.mark.sampled(2)
@WRAPPERS
@on_ranks(4)
def test_accumulation_reduces_once_and_chunks_add_no_reduction(wrapper):
    reductions = []
    for chunks, steps in ((1, (0,)), (3, (0, 1, 2))):
        setup = Setup("dp2 ep2", wrapper, chunks=chunks)
        model = setup.apply(Model())
        for step in steps:
            with Traffic() as traffic, held_back(model, step != steps[-1]):
                backward(model, tokens(step, setup.batch))
            count = traffic.calls["allreduce"] + traffic.calls["reduce_scatter_base"]
            assert (count > 0) == (step == steps[-1])
        reductions.append((count, traffic.calls["allgather_base"]))
        assert_same(gradients(model), mean_gradients(Model(), 4, steps))
    assert reductions[0] == reductions[1]


@pytest.mark.parametrize("reentrant", [False, True])
@WRAPPERS
@on_ranks(4)
def test_activation_checkpointing_changes_no_gradient_or_count(wrapper, reentrant):
    setup = Setup("dp2 ep2", wrapper, chunks=2)
    model, expected = Model("deepseek"), Model("deepseek")
    for block in model.blocks:
        block.reentrant = reentrant
    model = setup.apply(model)
    for step in (0, 1):
        backward(model, tokens(step, setup.batch))
    assert_same(gradients(model), mean_gradients(expected, 4, (0, 1)))
    stats = moe_torch.routing_stats(bare(model), all_ranks=True)
    for name, layer in moe_torch.routing_stats(expected).items():
        assert_close(stats[name].counts, layer.counts)


@on_ranks(2)
def test_each_rank_recomputes_alone_and_repeats_no_communication():
    found = []
    for mode in (None, "full", "adaptive", [None, "full"][dist.get_rank()]):
        model = Model(({"noise": "jitter"}, {"recompute": mode, "dropout": 0.2}))
        model = Setup("ep2", chunks=2).apply(model)
        with Traffic() as traffic:
            backward(model, tokens(0, dist.get_rank()))
        found.append((gradients(model), traffic.calls, traffic.sent))
    for grads, *sent in found[1:]:
        assert_same(grads, found[0][0])
        assert sent == list(found[0][1:])


def assert_near(actual, expected):
    """To a few roundings of bf16, in norm."""
    for name, value in expected.items():
        assert actual[name].dtype == torch.float32
        assert (actual[name].reshape(value.shape) - value).norm() < 0.03 * value.norm(), name


@on_ranks(2)
def test_autocast_sends_half_the_bytes_and_keeps_one_copy_of_the_weights():
    kind, setup, sent = ({"top_k": 8}, {}), Setup("ep2", chunks=3), []
    model, x = setup.apply(Model(kind, torch.float32)), tokens(0, setup.batch, torch.float32)
    for enabled in (False, True):
        model.zero_grad()
        with Traffic() as traffic, torch.autocast("cpu", torch.bfloat16, enabled):
            backward(model, x)
        sent.append(traffic.sent.total())
    assert_near(gradients(model), mean_gradients(Model(kind, torch.float32), 2, dtype=x.dtype))
    rows = sum(len(tokens(0, batch)) for batch in range(2))
    assert sent[0] - sent[1] == 2 * 2 * rows * HIDDEN * 2  # Layers, passes, and 2 bytes fewer.

    copies = set()

    def pack(tensor):
        if tensor.shape == (4, 32, HIDDEN):
            copies.add((tensor.data_ptr(), tensor.dtype))
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda t: t), torch.autocast("cpu"):
        y = model.module.blocks[0].moe(torch.randn(9, HIDDEN))
    assert [dtype for _, dtype in copies] == [y.dtype] == [torch.bfloat16]


@pytest.mark.parametrize("sizes", ["ep4", "dp2 ep2"])
@on_ranks(4)
def test_fsdp_mixed_precision_casts_the_experts_and_not_the_router(sizes):
    kind, setup, seen = ({"top_k": 8}, {}), Setup(sizes, "fsdp"), []
    policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
    model = setup.apply(Model(kind, torch.float32), mp_policy=policy)
    layer = model.blocks[0].moe
    layer.gate.register_forward_pre_hook(lambda gate, _: seen.append(gate.weight.dtype))
    layer.experts.register_forward_pre_hook(lambda _, a: seen.extend([a[0].dtype, a[1][0].dtype]))
    assert backward(model, tokens(0, setup.batch, torch.float32)).dtype == torch.bfloat16
    assert seen == [torch.float32, torch.bfloat16, torch.float32]
    expected = mean_gradients(Model(kind, torch.float32), 4, dtype=torch.float32)
    assert_near(gradients(model), expected)


@on_ranks(4)
def test_rows_from_other_ranks_are_summed_in_fp32():
    layer = toy([1024.0, 4.0, 4.0, -1024.0], top_k=4).bfloat16()
    assert Setup("ep4").parallelize(layer)(torch.ones(1, 1, dtype=torch.bfloat16)).item() == 2


@pytest.mark.parametrize("mode", ["no_grad", "inference_mode"])
@on_ranks(4)
def test_inference_equals_one_process(mode):
    for setup in (Setup("ep2 tp2", tensor_dim="tp", replicated_dim="tp"), Setup("ep4", chunks=2)):
        model, x = setup.parallelize(Model()).eval(), tokens(1, setup.batch)
        with getattr(torch, mode)():
            assert_close(model(x), Model().eval()(x), **EXACT)


@on_ranks(2)
def test_a_rank_whose_input_needs_no_gradient_still_returns_the_others():
    steer(layer := toy([2.0, 3.0]), 1)
    Setup("ep2").parallelize(layer.requires_grad_(False))
    x = torch.ones(2, 1, requires_grad=True) if dist.get_rank() == 0 else torch.empty(0, 1)
    layer(x).sum().backward()
    assert x.grad is None if dist.get_rank() else x.grad.flatten().tolist() == [3, 3]


@on_ranks(2)
def test_replicated_tokens_get_the_same_noise_whatever_the_seeds():
    kind = ({"noise": "jitter", "noise_eps": 0.9}, {})
    model, expected = (
        Setup("ep2", replicated_dim="ep").apply(Model(kind, depth=1)),
        Model(kind, depth=1),
    )
    torch.manual_seed(dist.get_rank())
    y = backward(model, tokens(0, 0))
    assert len(set(everyones(torch.rand(()).item()))) == 2, "the ranks' own generators stay apart"
    torch.manual_seed(0)
    torch.manual_seed(int(torch.randint(2**62, ())))
    assert_close(y, backward(expected, tokens(0, 0)), **EXACT)
    assert_same(gradients(model), gradients(expected))


def global_balance(setup):
    def build(coef=1.0):
        return Model(
            ({"balance_scope": "global", "balance_coef": coef, "z_coef": 0.0}, {}), depth=1
        )

    # The loss by its formula: f from all batches so far, and P from one.
    expected, counts = build(0.0), 0
    gate, seen = expected.blocks[0].moe.gate, []
    gate.register_forward_hook(lambda _, args, output: seen.append(output))
    model = setup.apply(build())
    for step in (0, 2):
        seen.clear()
        loss = sum(expected(tokens(step, b)).square().sum() / 8 for b in range(setup.batches))
        counts += sum(moe_core.expert_counts(routing.indices, 8) for _, routing in seen)
        shares = counts.double() / counts.sum()
        loss += sum(8 * shares @ logits.softmax(-1).mean(0) for logits, _ in seen)
        (loss / setup.batches).backward()
        backward(model, tokens(step, setup.batch))
    assert_same(gradients(model), gradients(expected))


@pytest.mark.parametrize(
    "setup",
    [
        Setup("dp2 ep2"),
        Setup("dp2 ep2", "fsdp"),
        Setup("ep2 tp2", tensor_dim="tp"),
        Setup("ep2 tp2", "fsdp", expert_dims=("ep", "tp"), replicated_dim="tp"),
    ],
    ids=str,
)
def test_the_global_balance_loss_counts_each_batch_once(setup):
    run(setup.ranks, global_balance, setup=setup)


@pytest.mark.parametrize("first", ["add_lora", "parallelize"])
@WRAPPERS
@on_ranks(4)
def test_adapters_are_sharded_like_their_experts(wrapper, first):
    def adapt(model):
        torch.manual_seed(1)
        add_lora(model, 2, 4)
        for name, parameter in model.named_parameters():
            if name.endswith("_b"):
                parameter.data.add_(0.1)
        return model

    setup, model = Setup("dp2 ep2", wrapper, chunks=2), Model()
    model = (
        adapt(setup.parallelize(model))
        if first == "parallelize"
        else setup.parallelize(adapt(model))
    )
    assert model.blocks[0].moe.experts.adapter.in_a.to_local().shape[0] == 4
    model = setup.wrap(model)
    for step in (1, 2):
        with held_back(model, step == 1):
            backward(model, tokens(step, setup.batch))
    assert_same(gradients(model), mean_gradients(adapt(Model()), 4, (1, 2)))


class Skipping(Model):
    def forward(self, x):
        return self.blocks[len(x) % 2](self.embed(x))


@on_ranks(4)
def test_replicas_may_skip_different_layers_with_find_unused_parameters():
    def batch(rank):
        return tokens(0, 0)[: 3 + rank // 2] * (rank + 1)

    model, expected = Setup("dp2 ep2").apply(Skipping(), find_unused_parameters=True), Skipping()
    backward(model, batch(dist.get_rank()))
    for rank in range(4):
        backward(expected, batch(rank), 1 / 4)
    assert_same(gradients(model), gradients(expected))


@on_ranks(4)
def test_dense_layers_can_use_torchs_tensor_parallelism_along_replicated_dim():
    def build():
        model = Model()
        model.embed = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, HIDDEN)).double()
        return model

    setup, model = Setup("ep2 tp2", "fsdp", expert_dims=("ep", "tp"), replicated_dim="tp"), build()
    plan = {"0": ColwiseParallel(), "2": RowwiseParallel()}
    parallelize_module(model.embed, mesh_of(ep=2, tp=2)["tp"], plan)
    backward(setup.apply(model), tokens(0, setup.batch))
    expected = mean_gradients(build(), 2)
    assert_same(gradients(model), expected)
    norm = nn.utils.get_total_norm(expected.values())
    assert_close(md.clip_grad_norm_(model.parameters(), 1.0), norm, **EXACT)


@on_ranks(4)
def test_dense_layers_can_be_sharded_within_a_replica_only():
    setup = Setup("dp2 ep2", "fsdp")
    model = setup.apply(Model(), mesh=mesh_of(dp=2, ep=2))
    check_contract(setup, "plain", one_process("plain", 4), model)


@on_ranks(4)
def test_each_pipeline_stage_can_have_a_submesh_and_a_checkpoint(tmp_path):
    stage, batch = divmod(dist.get_rank(), 2)
    model = md.ddp(md.parallelize(Model(seed=stage), mesh_of(pp=2, ep=2)["ep"]))
    backward(model, tokens(0, batch))
    assert_same(gradients(model), mean_gradients(Model(seed=stage), 2))
    md.save_checkpoint(tmp_path / str(stage), model)
    md.load_checkpoint(tmp_path / str(stage), loaded := Model(seed=9))
    assert_same(weights(loaded), weights(Model(seed=stage)))


@WRAPPERS
@on_ranks(2)
def test_the_wrappers_also_take_a_model_that_is_not_parallelized(wrapper):
    model = Setup("dp2", wrapper).wrap(Model(seed=dist.get_rank()))
    backward(model, tokens(0, dist.get_rank()))
    assert_same(gradients(model), mean_gradients(Model(), 2))


@on_ranks(4)
def test_sync_parameters_copies_each_expert_from_its_own_first_replica():
    model = Setup("dp2 ep2").parallelize(Model("deepseek", seed=dist.get_rank()))
    expected = weights(Model("deepseek"))
    assert_same(weights(model), expected)
    first = 4 * (dist.get_rank() % 2)
    assert model.blocks[0].moe.experts.local_expert_indices == list(range(first, first + 4))
    for name, tensor in model.state_dict().items():
        tensor.add_(dist.get_rank() // 2 if ".experts." in name else dist.get_rank())
    md.sync_parameters(model)
    assert_same(weights(model), expected)


@on_ranks(2)
def test_a_parallelized_layer_can_be_copied_pickled_and_compiled():
    model, x = Setup("ep2", replicated_dim="ep", chunks=2).parallelize(Model(depth=1)), tokens(0, 0)
    expected = mean_gradients(Model(depth=1), 1)
    compiled = copy.deepcopy(model)
    compiled.compile(backend="aot_eager")
    for other in (copy.deepcopy(model), pickle.loads(pickle.dumps(model)), compiled):
        backward(other, x)
        assert_same(gradients(other), expected)
    assert all(parameter.grad is None for parameter in model.parameters())


@on_ranks(2)
def test_profiler_ranges_cover_the_collectives_and_change_no_value():
    model = Setup("ep2", chunks=2).parallelize(Model())
    backward(model, tokens(0, dist.get_rank()))
    expected = gradients(model)
    model.zero_grad()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        backward(model, tokens(0, dist.get_rank()))
    assert_same(gradients(model), expected, rtol=0, atol=0)
    ranges = set()
    for event in (e for e in profile.events() if e.name.startswith("c10d::alltoall")):
        while not event.name.startswith("moe."):
            event = event.cpu_parent
        ranges.add(event.name)
    assert ranges == {f"moe.{s}{end}" for s in ("dispatch", "combine") for end in ("", ".backward")}


@on_ranks(2)
def test_every_rank_applies_the_same_bias_update_from_the_summed_counts():
    layer = Setup("ep2").parallelize(toy([1.0, 1.0]))
    with torch.no_grad():
        layer.gate.weight.copy_(torch.tensor([[1.0], [-1.0]]))
    layer([torch.ones(3, 1), -torch.ones(1, 1)][dist.get_rank()]).sum().backward()
    moe_torch.update_bias(layer)
    assert_close(whole(layer.gate.e_score_correction_bias), torch.tensor([-0.001, 0.001]))
