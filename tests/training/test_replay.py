import copy
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
from torch import nn
from torch.autograd.graph import saved_tensors_hooks
from torch.distributed._composable import checkpoint as composable_checkpoint
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from moe_torch import MLPExperts, Router, RoutingRecord, SparseMLP, record_routing, replay_routing
from tests.layers.toys import MODES, checkpointed, compiled, only, router_gradient, tokens, toy

CALLS = {name: MODES[name] for name in ("eager", "checkpoint", "reentrant", "nested")}
CALLS["compiled-in-reentrant"] = lambda layer: checkpointed(compiled(layer, fullgraph=False), True)
MAIN_CALLS = only(CALLS, *list(CALLS)[:-1])


def choice(*experts):
    return RoutingRecord({"": torch.tensor(experts)[:, None]})


@pytest.mark.parametrize("mode", MAIN_CALLS)
@pytest.mark.parametrize("inside", [True, False])
def test_training_uses_the_recorded_expert(mode, inside):
    layer = toy(balance_coef=0)
    with replay_routing(layer, choice(1)):
        y = CALLS[mode](layer)(tokens(1))
        if inside:
            y.sum().backward()
    if not inside:
        y.sum().backward()
    assert y.item() == pytest.approx(0.25)
    assert router_gradient(layer) == pytest.approx([-0.1875, 0.1875])
    assert layer(tokens(1)).item() == pytest.approx(0.75)


@pytest.mark.parametrize("mode", CALLS)
def test_forwards_in_flight_each_recompute_with_their_own_experts(mode):
    layer = toy((0.5, 0.3, 0.2), [1.0] * 3, balance_coef=0)
    call, records = CALLS[mode](layer), [choice(1), choice(2)]
    total = call(tokens(1))
    for factor, record in zip((10, 100), records, strict=True):
        with replay_routing(layer, record):
            total = total + factor * call(tokens(1))
    (total + 1000 * call(tokens(1))).sum().backward()
    assert layer.experts.down_proj.grad.flatten().tolist() == pytest.approx([500.5, 3, 20])


@pytest.mark.parametrize("mode", MAIN_CALLS)
@pytest.mark.parametrize("where", ["outside", "inside", "thread"])
def test_a_recomputation_outlasts_its_block_and_its_record(mode, where):
    layer, record = toy((0.5, 0.3, 0.2), [1.0] * 3, balance_coef=0), choice(1)

    def replayed(function, x):
        with replay_routing(layer, record), ThreadPoolExecutor(1) as pool:
            return pool.submit(function, x).result() if where == "thread" else function(x)

    if where == "inside":
        y = CALLS[mode](lambda x: replayed(layer, x))(tokens(1))
    else:
        y = replayed(CALLS[mode](layer), tokens(1))
    record.indices[""].fill_(2)
    with replay_routing(layer, choice(0)):
        y.sum().backward()
    assert layer.experts.down_proj.grad.flatten().tolist() == pytest.approx([0, 0.3, 0])


def test_selective_and_composable_checkpoints_recompute_with_the_record():
    def selective(layer):
        saved = [torch.ops.aten.clone.default, torch.ops.aten.mm.default]
        contexts = partial(create_selective_checkpoint_contexts, saved)
        return partial(checkpoint, layer, use_reentrant=False, context_fn=contexts)

    for wrap in (selective, composable_checkpoint):
        layer = toy(balance_coef=0, bias_rate=0.1)
        with replay_routing(layer, choice(1)):
            y = wrap(layer)(tokens(1))
        y.sum().backward()
        assert layer.experts.down_proj.grad.flatten().tolist() == pytest.approx([0, 0.25])


def test_a_checkpoint_of_unknown_kind_is_refused_under_replay():
    layer, x = toy(balance_coef=0), tokens(1)

    def recompute(saved):
        layer(x)
        return saved

    with replay_routing(layer, choice(1)), saved_tensors_hooks(torch.detach, recompute):
        y = layer(x)
    with pytest.raises(RuntimeError, match=r"use torch\.utils\.checkpoint"):
        y.sum().backward()


def test_a_layer_that_runs_twice_replays_only_in_the_recorded_pieces(tmp_path):
    layer, x = stack()[0], torch.randn(2, 5, 8)
    model, pieces = nn.Sequential(layer, nn.LayerNorm(8), layer), x.split([3, 1, 1], 1)
    with record_routing(model) as record, torch.no_grad():
        rollout = [model(piece) for piece in pieces]
    record.save(tmp_path / "record.pt")
    for source in (record[:], RoutingRecord.load(tmp_path / "record.pt")):
        with replay_routing(model, source):
            torch.testing.assert_close([model(piece) for piece in pieces], rollout)
        for wrong, tokens_ in ((source, x), (source[:, :3], pieces[0])):
            with pytest.raises(ValueError, match="more than once"), replay_routing(model, wrong):
                model(tokens_)


def test_a_damaged_record_is_refused_or_unchanged(tmp_path):
    path, record = tmp_path / "record.pt", choice(*range(40))
    record.save(path)
    whole, refused = path.read_bytes(), 0
    for position in range(len(whole)):
        path.write_bytes(whole[:position] + bytes([whole[position] ^ 1]) + whole[position + 1 :])
        try:
            assert torch.equal(RoutingRecord.load(path).indices[""], record.indices[""])
        except ValueError:
            refused += 1
    assert refused >= 40 * 4


def test_different_renumberings_are_told_apart():
    models = stack(), stack()
    for model, order in zip(models, ([1, 0, 2, 3], [0, 1, 3, 2]), strict=True):
        model[0].gate.policy.ledger.renumber(torch.tensor(order))
    with record_routing(models[0]) as record:
        models[0](torch.randn(2, 5, 8))
    with pytest.raises(ValueError, match="renumbered"), replay_routing(models[1], record):
        pass


@pytest.mark.parametrize("mode", MAIN_CALLS)
def test_recomputation_records_nothing(mode):
    layer = toy(balance_coef=0)
    with record_routing(layer) as record:
        CALLS[mode](layer)(tokens(1, -1)).sum().backward()
    layer(tokens(1))
    assert record.indices[""].tolist() == [[0], [1]]


def stack(experts=4, k=2, **router):
    torch.manual_seed(0)
    gates = [Router(8, experts, k, balance_coef=0, z_coef=0, **router) for _ in range(2)]
    return nn.Sequential(*(SparseMLP.from_parts(g, MLPExperts(experts, 8, 8)) for g in gates))


def test_decoding_steps_join_and_replay_whole_or_step_by_step(tmp_path):
    model, x = stack().eval(), torch.randn(3, 6, 8)
    with torch.inference_mode(), record_routing(model) as record:
        for piece in x.split([4, 1, 1], 1):
            model(piece)
    record.save(tmp_path / "record.pt")
    for layer in model:
        layer.gate.weight.data.neg_()
    wrapped = nn.ModuleDict({"module": model})
    for source in (record, RoutingRecord.load(tmp_path / "record.pt")):
        with replay_routing(wrapped, source[1:]):
            with record_routing(model) as whole:
                model(x[1:]).sum().backward()
            with record_routing(model) as pieces, torch.no_grad():
                for piece in x[1:].split([3, 2, 1], 1):
                    model(piece)
        for again in (whole, pieces):
            torch.testing.assert_close(again.indices, record[1:].indices)


@pytest.mark.parametrize(
    "router",
    [
        {"policy": "sinkhorn"},
        {"policy": "expert_choice"},
        {"capacity_factor_train": 0.5},
        {"groups": (2, 1), "score": "sigmoid"},
    ],
    ids=str,
)
def test_replaying_its_own_record_changes_nothing(router):
    model, x = stack(**router), torch.randn(2, 20, 8)
    with record_routing(model) as record:
        expected = model(x)
    with replay_routing(model, record):
        torch.testing.assert_close(model(x), expected, rtol=1e-5, atol=1e-9)


def test_a_copy_made_during_replay_routes_by_itself():
    layer = toy()
    with replay_routing(layer, choice(1)):
        assert copy.deepcopy(layer)(tokens(1)).item() == pytest.approx(0.75)


def test_a_record_that_does_not_fit_is_refused_and_changes_nothing(tmp_path):
    model, x = stack(), torch.randn(2, 5, 8)
    with record_routing(model) as record:
        model(x)
    renumbered = stack()
    renumbered[1].gate.policy.ledger.renumber(torch.arange(4))
    others = {"holds the layers": model[:1], "2 of 5": stack(5), "1 of 4": stack(k=1)}
    for message, other in (others | {"renumbered": renumbered}).items():
        with pytest.raises(ValueError, match=message), replay_routing(other, record):
            pass
        assert other(x[:1]).shape == (1, 5, 8)
    for call in (model, checkpointed(model, True)):
        for wrong in (x[:1], x[:, :4], x.repeat(1, 2, 1)):
            with pytest.raises(ValueError, match="record has"), replay_routing(model, record):
                call(wrong.clone().requires_grad_())
    with pytest.raises(ValueError, match=r"record\.indices"), replay_routing(toy(), choice(2)):
        pass
    with record_routing(model):
        model(x)
        with pytest.raises(ValueError, match="batch changed"):
            model(x[:1])

    path = tmp_path / "record.pt"
    record.save(path)
    for content in (path.read_bytes()[:200], b"", b"hello"):
        path.write_bytes(content)
        with pytest.raises(ValueError, match="not a whole file"):
            RoutingRecord.load(path)
