"""The load balancer evens out the ranks, and changes nothing else."""

import itertools

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.testing import assert_close

import moe_torch
from moe_torch import MLPExperts, Router, SparseMLP, add_lora
from moe_torch import distributed as md
from tests.distributed.models import (
    EXACT,
    Model,
    Setup,
    adamw,
    assert_same,
    backward,
    bare,
    gradients,
    held_back,
    one_process,
    tokens,
    toy,
    train_step,
    weights,
)
from tests.distributed.ranks import everyones, on_ranks, run


def best_peak(loads, per_rank):
    """The least load of the busiest rank, over all placements."""
    if not loads:
        return 0
    first, *rest = loads
    return min(
        max(
            first + sum(rest[i] for i in mates),
            best_peak([load for i, load in enumerate(rest) if i not in mates], per_rank),
        )
        for mates in itertools.combinations(range(len(rest)), per_rank - 1)
    )


def sorter(experts):
    """A layer that sends the one-hot token ``e`` to expert ``e``."""
    gate = Router(experts, experts, 1, balance_coef=0, z_coef=0)
    gate.weight.data = 5 * torch.eye(experts)
    return SparseMLP.from_parts(gate, MLPExperts(experts, experts, 2, init_std=1.0))


@on_ranks(4)
def test_one_step_reaches_the_tolerance_or_the_best_placement_on_zipf_loads():
    for seed, (experts, power) in enumerate(itertools.product((8, 12), (0.4, 0.7, 1.0, 1.4))):
        torch.manual_seed(seed)
        layer = Setup("ep4").parallelize(sorter(experts))
        odds = (torch.randperm(experts) + 1.0) ** -power
        choices = torch.multinomial(odds, 2000, replacement=True)
        x, loads = torch.eye(experts)[choices[dist.get_rank() :: 4]], choices.bincount()
        (y := layer(x)).sum().backward()
        change = md.LoadBalancer(layer, None, tolerance=0.05).step()[""]

        received = []
        layer.experts.register_forward_pre_hook(lambda _, a, to=received: to.append(len(a[0])))
        assert_close(layer(x), y)
        peak = max(everyones(received[0]))
        assert peak <= max(1.05 * 500, 1.02 * best_peak(loads.tolist(), experts // 4))
        assert change.before == loads.view(4, -1).sum(1).max().item() / 500
        assert change.after == peak / 500
        ranks = torch.arange(experts) // (experts // 4)
        assert change.moved == (ranks[change.permutation] != ranks).sum()


def renumbered(tensors, orders):
    def follow(name, tensor):
        layer = name[: len("blocks.0.moe")]
        return tensor[orders[layer]] if ".gate." in name or ".experts." in name else tensor

    return {name: follow(name, tensor) for name, tensor in tensors.items()}


def train_and_balance(setup, kind, path):
    steps, final, stats = one_process(kind, setup.batches)
    model = setup.apply(Model(kind))
    optimizer = adamw(model)
    balancer = md.LoadBalancer(bare(model), optimizer, tolerance=0.0)
    orders, moved = dict.fromkeys(stats, torch.arange(8)), 0
    for step, (outputs, grads, _) in enumerate(steps):
        found = train_step(model, optimizer, [tokens(step, setup.batch)])
        assert_close(found[0][0], outputs[setup.batch], **EXACT)
        assert_same(found[1], renumbered(grads, orders))
        with torch.no_grad():  # FSDP leaves its root gathered after this.
            model(tokens(0, 0))
        for name, change in balancer.step().items():
            assert change.after <= change.before
            orders[name] = orders[name][change.permutation]
            moved += change.moved * (step < 2)
    assert moved
    assert not any(change.moved for change in balancer.step().values())
    for name, layer in moe_torch.routing_stats(bare(model), all_ranks=True).items():
        assert_close(layer.counts, stats[name].counts[orders[name]])
    md.save_checkpoint(path, model, optimizer)
    return renumbered(final, orders)


@pytest.mark.sampled(3)
@pytest.mark.parametrize(
    ("setup", "kind"),
    [
        (Setup("ep4"), "gpt_oss"),
        (Setup("dp2 ep2"), "deepseek"),
        (Setup("dp2 ep2", "fsdp"), "deepseek"),
        (Setup("ep2 tp2", "fsdp", tensor_dim="tp"), "capacity"),
        (Setup("ep2 tp2", expert_dims=("ep", "tp"), replicated_dim="tp"), "gpt_oss"),
    ],
    ids=str,
)
def test_training_goes_on_as_without_the_move_and_loads_on_one_process(setup, kind, tmp_path):
    expected = run(4, train_and_balance, setup=setup, kind=kind, path=tmp_path)[0]
    model, unmoved = Model(kind), Model(kind)
    md.load_checkpoint(tmp_path, model, adamw(model))
    assert_same(weights(model), expected)
    unmoved.load_state_dict(one_process(kind, setup.batches)[1])
    assert_close(model(tokens(0, 1)), unmoved(tokens(0, 1)), **EXACT)


@on_ranks(2)
def test_gradients_follow_their_experts_and_old_routing_records_are_refused():
    layer = Setup("ep2").parallelize(sorter(4))
    x = torch.eye(4)[[0, 0, 1, 1]]
    with moe_torch.record_routing(layer) as record:
        layer(x).sum().backward()
    before = gradients(layer)
    order = md.LoadBalancer(layer, [adamw(layer.gate), adamw(layer.experts)]).step()[""].permutation
    assert order.tolist() != [0, 1, 2, 3]
    assert_same(gradients(layer), {name: grad[order] for name, grad in before.items()})
    with pytest.raises(ValueError, match="renumber"), moe_torch.replay_routing(layer, record):
        layer(x)


@on_ranks(2)
def test_state_that_cannot_move_is_refused_before_anything_moves():
    model = Setup("ep2").apply(Model())
    optimizer = adamw(model)
    balancer = md.LoadBalancer(model, optimizer, tolerance=0.0)
    train_step(model, optimizer, [tokens(2, dist.get_rank())])
    state, before = optimizer.state[model.module.blocks[1].moe.experts.down_proj], weights(model)
    if dist.get_rank() == 1:
        state["block_scales"] = torch.ones(3)
    with pytest.raises(ValueError, match=r"on rank 1: .* block_scales is not shaped"):
        balancer.step()
    assert_same(weights(model), before, rtol=0, atol=0)
    state.pop("block_scales", None)
    assert any(change.moved for change in balancer.step().values())


@on_ranks(4)
def test_a_step_in_the_middle_of_fsdps_accumulation_is_refused():
    model = Setup("dp2 ep2", "fsdp").apply(Model())
    with held_back(model, True):
        backward(model, tokens(2, 0))
    with pytest.raises(ValueError, match="FSDP is accumulating"):
        md.LoadBalancer(model, None).step()


@on_ranks(8)
def test_experts_move_between_shards_that_come_out_uneven():
    layer = toy([0.0, 1.0, 2.0, 3.0, 4.0, 5.0], top_k=2)
    layer.gate.weight.data = torch.tensor([[1.0], [1.0], [0.0], [0.0], [0.0], [0.0]])
    Setup("dp4 ep2", "fsdp").apply(layer)(torch.ones(1, 1)).sum().backward()
    change = md.LoadBalancer(layer, None).step()[""]
    assert (change.moved, change.before, change.after) == (2, 2, 1)
    assert weights(layer)["experts.down_proj"].flatten().tolist() == change.permutation.tolist()
    assert layer(torch.ones(1, 1)).item() == 0.5


@on_ranks(2)
def test_models_and_optimizers_that_cannot_be_balanced_are_refused():
    def refused(match, model, optimizer=None, **options):
        with pytest.raises((ValueError, TypeError), match=match):
            md.LoadBalancer(model, optimizer, **options)

    setup, shared, custom = Setup("ep2"), Model(), SparseMLP(4, 4, 4)
    stale = adamw(model := Model())
    refused("no experts on different ranks", model)
    refused("no experts on different ranks", Setup("tp2", "", (), "tp").parallelize(Model()))
    refused("no optimizer holds blocks.0.moe.experts", setup.parallelize(model), stale)
    refused("LBFGS cannot be moved", model, torch.optim.LBFGS(model.parameters()))
    refused("must be an Optimizer", model, model)
    refused("tolerance=-1", model, tolerance=-1)
    refused("has adapters", add_lora(model, 2, 2))
    shared.blocks[1].moe.experts = shared.blocks[0].moe.experts
    refused("share a router or experts", setup.parallelize(shared))
    custom.gate = nn.Linear(4, 4)
    refused("custom gate", setup.parallelize(custom))
