"""``add_statistic`` and ``update``, on one process and on several."""

import copy
import warnings
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint

import moe_torch
from examples import custom_routers
from moe_torch import Router, SparseMLP, routing_stats, update_bias, with_aux_loss
from moe_torch import distributed as md
from moe_torch.testing import check_layer
from tests.distributed.ranks import mesh_of, on_ranks
from tests.layers.router.stateful import Centered, ExpertThresholdRouter, layer_with
from tests.layers.toys import only, paired

KINDS = [Centered, ExpertThresholdRouter]
CALLS = {
    "plain": lambda layer: layer,
    "checkpoint": lambda layer: partial(checkpoint, layer, use_reentrant=False),
    "reentrant": lambda layer: partial(checkpoint, layer, use_reentrant=True),
    "compiled": lambda layer: torch.compile(layer, backend="aot_eager", fullgraph=True),
    "compiled inside": lambda layer: partial(
        checkpoint, CALLS["compiled"](layer), use_reentrant=False
    ),
    "compiled around": lambda layer: CALLS["compiled"](lambda *a: CALLS["checkpoint"](layer)(*a)),
}
LONG = {"inductor": lambda layer: torch.compile(layer, fullgraph=True, dynamic=True)}


def seeded(kind, **options):
    torch.manual_seed(0)
    return layer_with(kind, **options)


def tokens(seed, count=12):
    return torch.randn(count, 16, generator=torch.Generator().manual_seed(seed)).requires_grad_()


def learn(layer, call, x, mask=None, scale=1.0):
    (with_aux_loss(call(x, mask).square().sum(), layer) * scale).backward()


@pytest.mark.sampled(3)
@pytest.mark.parametrize("way", [*CALLS, pytest.param("inductor", marks=pytest.mark.long)])
def test_update_gets_the_mean_over_the_forwards_that_had_tokens(way):
    torch.compiler.reset()
    layer, mask = seeded(Centered), torch.arange(12) < 4
    call = (CALLS | LONG)[way](layer)
    for seed, own in enumerate([mask, ~mask, mask & ~mask]):
        learn(layer, call, tokens(seed), own)
    with torch.no_grad():
        layer(tokens(3))
    layer.eval()(tokens(4)).sum().backward()
    assert float(routing_stats(layer)[""].experts_per_token) == 2
    for _ in range(2):  # The second has nothing to tell.
        update_bias(layer)
        mean = (tokens(0)[mask].mean(0) + tokens(1)[~mask].mean(0)) / 2 @ layer.gate.weight.T
        torch.testing.assert_close(layer.gate.center, mean / 2)
        assert layer.gate.seen == 6


@pytest.mark.sampled(3)
@pytest.mark.parametrize(("way", "kind"), paired(CALLS, KINDS))
def test_a_recomputation_sees_the_buffers_of_its_first_run(way, kind):
    if "compiled" in way and kind is ExpertThresholdRouter and torch.__version__ < "2.13":
        pytest.skip("this torch cannot trace nanquantile")
    torch.compiler.reset()
    layer, plain = seeded(kind), seeded(kind)
    for each in (layer, plain):
        learn(each, each, tokens(0) + 1)
    learn(plain, plain, tokens(1))
    loss = with_aux_loss(CALLS[way](layer)(tokens(1), None).square().sum(), layer)
    update_bias(layer)
    if way == "compiled around":  # That graph has saved the buffers themselves.
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()
        return
    loss.backward()
    torch.testing.assert_close(*([p.grad for p in each.parameters()] for each in (layer, plain)))


@pytest.mark.parametrize(
    "write",
    [
        lambda self: self.center.add_(1),
        lambda self: self.center.data.add_(1),
        lambda self: setattr(self, "center", self.center + 1),
        lambda self: setattr(self.center, "data", torch.ones(3)),
        lambda self: self.e_score_correction_bias.sub_(1),
        lambda self: self.norm(torch.randn(3, 2)),
    ],
)
@pytest.mark.parametrize("has_update", [False, True])
def test_a_choose_that_writes_to_a_buffer_names_update(write, has_update):
    class Writing(Router):
        def choose(self, logits, mask, indices=None):
            routing = super().choose(logits, mask, indices)
            write(self)
            return routing

    if has_update:
        Writing.update = lambda self, statistics: None
    router = Writing(16, 8, 2, bias_rate=0.1)
    router.register_buffer("center", torch.zeros(8))
    router.norm = nn.BatchNorm1d(2)
    with pytest.raises(ValueError, match=r"Writing.choose changes the buffer .* update\(self"):
        router(tokens(0))
    assert not torch.cat([router.center, router.e_score_correction_bias]).any()


def test_a_compiled_write_is_refused_too():
    class Writing(Centered):
        def choose(self, logits, mask, indices=None, *, hidden_states):
            self.center.add_(1)
            return super().choose(logits, mask, indices, hidden_states=hidden_states)

    with pytest.raises(RuntimeError, match="changes the buffer center"):
        CALLS["compiled"](seeded(Writing))(tokens(0))


def test_misuse_is_named():
    class Unread(Router):
        def choose(self, logits, mask, indices=None):
            self.add_statistic("all", logits)
            return super().choose(logits, mask, indices)

    class ByToken(Unread):
        def update(self, statistics):
            pass

    class Counting(Centered):
        def update(self, statistics):
            self.rate *= 0.5

    with pytest.raises(TypeError, match=r"give the class a method update"):
        seeded(Unread)(tokens(0))
    with pytest.raises(RuntimeError, match="only inside choose"):
        seeded(Centered).gate.add_statistic("mean", torch.zeros(()))
    for kind, message in (
        (ByToken, "in several shapes"),
        (Counting, "changes rate.*register_buffer"),
    ):
        layer = seeded(kind)
        for count in (3, 4):
            learn(layer, layer, tokens(0, count))
        with pytest.raises((ValueError, TypeError), match=message):
            update_bias(layer)


def test_state_stays_in_fp32_and_hidden_states_hide_padding():
    layer, mask = seeded(Centered).bfloat16(), torch.arange(12) < 9
    learn(layer, layer, tokens(0).masked_fill(~mask[:, None], torch.nan).bfloat16(), mask)
    update_bias(layer)
    assert layer.gate.center.dtype == torch.float32
    assert layer.gate.center.isfinite().all()
    assert layer.gate.extra.weight.grad.isfinite().all()
    assert layer.gate.extra.weight.grad.any()


@pytest.mark.parametrize(("kind", "options"), [(Centered, {}), (Router, {"bias_rate": 0.01})])
def test_a_forgotten_update_is_named(kind, options, monkeypatch):
    monkeypatch.setattr("moe_torch.layers.ledger.ledger._PATIENCE", 3)
    layer, still = seeded(kind, **options), seeded(Router, bias_rate=0.0)
    with warnings.catch_warnings(action="error"):
        for step in range(4):
            for each in (layer, still):
                learn(each, each, tokens(0))
            if step == 1:
                update_bias(layer)
    with pytest.warns(UserWarning, match="update_bias"):
        learn(layer, layer, tokens(0))


def test_statistics_say_when_no_training_forward_ran():
    layer = SparseMLP(8, 16, 8).eval()
    layer(tokens(0))
    with warnings.catch_warnings(action="error"):
        cleared = routing_stats(layer, reset=True)
    for read in (cleared.flat, partial(routing_stats, layer)):
        with pytest.warns(UserWarning, match="no training forward"):
            read()


def test_experts_per_token_counts_filled_slots_of_real_tokens():
    layer, mask = seeded(ExpertThresholdRouter), torch.arange(12) < 9
    learn(layer, layer, tokens(0), mask)
    learn(layer, layer, tokens(1))
    expected = (torch.cat([tokens(0)[mask], tokens(1)]) @ layer.gate.weight.T > 0).sum() / 21
    assert routing_stats(layer, reset=True).flat()["moe/experts_per_token"] == pytest.approx(
        expected
    )
    learn(layer, layer, -layer.gate.weight.pinverse().sum(1)[None].detach())
    assert routing_stats(layer)[""].experts_per_token == 0


@pytest.mark.parametrize(
    ("keyword", "advice"),
    [
        ("top_k", "router_top_k"),
        ("noise", "router_noisy_policy"),
        ("bias", "mlp_bias"),
        ("balance_coef", "give it to Router.*from_parts"),
    ],
)
def test_a_keyword_of_a_part_is_pointed_to_its_place(keyword, advice):
    with pytest.raises(TypeError, match=advice):
        SparseMLP(8, 16, 8, **{keyword: 1})


def test_pruning_moves_the_state_after_an_update():
    layer = seeded(ExpertThresholdRouter)
    learn(layer, layer, tokens(0))
    with pytest.raises(ValueError, match="call update_bias first"):
        moe_torch.prune_experts(layer, {"": [0, 3, 5]})
    update_bias(layer)
    before = layer.gate.threshold.clone()
    assert torch.equal(
        moe_torch.prune_experts(layer, {"": [0, 3, 5]}).gate.threshold, before[[0, 3, 5]]
    )


@pytest.mark.sampled(2)
@pytest.mark.parametrize("kind", KINDS)
def test_it_passes_the_kit(kind):
    check_layer(partial(layer_with, kind), require=["causal", "batch_independent"], max_examples=8)


class Checkpointed(nn.Module):
    def __init__(self, kind):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.ModuleList(layer_with(kind).double() for _ in range(2))

    def forward(self, x, mask=None):
        for layer in self.layers:
            x = x + checkpoint(layer, x, mask, use_reentrant=False)
        return x


def train(model, optimizer, steps, microbatches, **update):
    for step in steps:
        for number in microbatches:
            learn(model, model, tokens(10 * step + number).double(), scale=1 / len(microbatches))
        optimizer.step()
        optimizer.zero_grad()
        update_bias(model, **update)


def alone():
    return [dist.new_group([rank]) for rank in range(dist.get_world_size())][dist.get_rank()]


@pytest.mark.sampled(2)
@pytest.mark.parametrize("kind", only(KINDS, ExpertThresholdRouter))
# DDP's own buckets, and so the order of its sums, change after its first step.
@pytest.mark.parametrize("wrap", [partial(md.ddp, find_unused_parameters=True), md.fsdp])
@on_ranks(4)
def test_four_ranks_equal_one_process_and_resume_exactly(wrap, kind, tmp_path):
    def start():
        model = wrap(md.parallelize(Checkpointed(kind), mesh_of(dp=2, ep=2), expert_dims=["ep"]))
        return model, torch.optim.AdamW(md.parameter_groups(model), 0.01)

    own, plain, x = [dist.get_rank(), 4 + dist.get_rank()], Checkpointed(kind), tokens(99).double()
    train(plain, torch.optim.AdamW(plain.parameters(), 0.01), range(3), range(8), group=alone())
    (model, optimizer), (resumed, again) = start(), start()
    train(model, optimizer, range(2), own)
    md.save_checkpoint(tmp_path, model, optimizer)
    md.load_checkpoint(tmp_path, resumed, again)
    train(model, optimizer, [2], own)
    train(resumed, again, [2], own)
    torch.testing.assert_close(list(model.buffers()), list(plain.buffers()))
    assert all(map(torch.equal, resumed.buffers(), model.buffers()))
    with torch.no_grad():
        torch.testing.assert_close(model(x), plain(x))
        assert torch.equal(resumed(x), model(x))


@on_ranks(2)
def test_a_rank_without_tokens_a_save_inside_a_step_and_the_balancer(tmp_path):
    def start():
        return md.parallelize(seeded(ExpertThresholdRouter), mesh_of(ep=2))

    plain, layer, x = seeded(ExpertThresholdRouter), start(), tokens(0) + 1
    optimizer = torch.optim.SGD(layer.parameters())
    learn(plain, plain, x)
    learn(layer, layer, x if dist.get_rank() else x[:0])
    md.save_checkpoint(tmp_path, layer)
    md.load_checkpoint(tmp_path, resumed := start())
    with pytest.raises(ValueError, match="call update_bias first"):
        md.LoadBalancer(layer, optimizer).step()
    update_bias(plain, group=alone())
    for each in (layer, resumed):
        update_bias(each)
        torch.testing.assert_close(each.gate.threshold, plain.gate.threshold)
    layer.gate.policy.ledger.counts[:] = torch.arange(8) ** 2
    assert md.LoadBalancer(layer, optimizer).step()[""].moved
    torch.testing.assert_close(layer.eval()(x), plain.eval()(x))


@pytest.mark.parametrize("schedule", ["ScheduleGPipe", "Schedule1F1B"])
@on_ranks(2)
def test_each_microbatch_of_a_pipeline_counts_once(schedule):
    from torch.distributed import pipelining

    mesh, plain, rank = mesh_of(pp=2, ep=1), Checkpointed(Centered), dist.get_rank()
    layer, x = copy.deepcopy(plain.layers[rank]), tokens(0).detach().double()
    for part in x.chunk(4):
        plain.layers[1](plain.layers[0](part)).sum().backward()
    update_bias(plain, group=alone())
    moe_torch.set_aux_loss_scale(md.parallelize(layer, mesh, pipeline_dim="pp"), 0.25)
    stage = pipelining.PipelineStage(
        layer, rank, 2, torch.device("cpu"), group=mesh.get_group("pp")
    )
    runner = getattr(pipelining, schedule)(stage, 4, loss_fn=nn.functional.mse_loss)
    runner.step(target=x) if rank else runner.step(x)
    update_bias(layer)
    torch.testing.assert_close(list(layer.buffers()), list(plain.layers[rank].buffers()))


@pytest.mark.long
def test_the_example_holds_its_load_on_the_demo_text():
    _, shares = custom_routers.train("threshold", 600)
    assert ((shares * 4 - 1).abs() < 0.1).all()


def test_a_stored_checkpoint_has_the_statistics_of_its_unfinished_step():
    layer = layer_with(Centered, balance_coef=0.0, z_coef=0.0)
    md.load_checkpoint(Path(__file__).parents[2] / "distributed" / "stored" / "statistics", layer)
    update_bias(layer)
    assert layer.gate.seen == 5
    torch.testing.assert_close(layer.gate.center, 0.5 * layer.gate.weight.sum(1))
