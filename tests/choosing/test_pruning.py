"""``prune_experts`` on our own layers."""

import copy

import pytest
import torch
from torch import nn

import moe_torch
from moe_torch import Router, SparseMLP, add_lora, prune_experts, quantize_experts, train_experts
from moe_torch.distributed import ddp, fsdp, parallelize
from tests.choosing.cases import FORMS, assert_close, layer_of, step, tokens, tuned
from tests.distributed.ranks import mesh_of, on_ranks

KEPT, GONE = [0, 2, 3, 4, 5, 7], [1, 6]
ADAPTERS = {
    "none": lambda layer: layer,
    "lora": lambda layer: tuned(add_lora(layer, 2, 4)),
    "chosen lora": lambda layer: tuned(add_lora(layer, 2, 4, experts={"": [1, 2, 7]})),
    "copies": lambda layer: tuned(train_experts(layer, {"": [1, 2, 7]})),
    "copies that go": lambda layer: tuned(train_experts(layer, {"": GONE})),
}


def masked(layer):
    layer = copy.deepcopy(layer)
    layer.gate.bias.data[GONE] = -torch.inf
    return layer


@pytest.mark.parametrize("adapter", ADAPTERS)
@pytest.mark.parametrize(
    ("form", "format"), [*((form, None) for form in FORMS), ("plain", "int4"), ("gpt_oss", "nvfp4")]
)
def test_it_equals_logits_at_minus_infinity(form, format, adapter):
    layer = layer_of(form) if format is None else quantize_experts(layer_of(form), format)
    layer, x = ADAPTERS[adapter](layer), tokens()
    expected = step(masked(layer), x)
    graph = layer(x)  # It keeps the parameters' old shapes alive.
    found = step(prune_experts(layer, {"": KEPT}), x)
    assert graph.requires_grad
    rows = {8: KEPT, 3: [1, 2]}
    expected = {k: v[rows.get(len(v), slice(None))] for k, v in expected.items() if k in found}
    assert_close(found, expected)
    assert (layer.experts.adapter is None) == (adapter in ("none", "copies that go"))
    assert (layer.gate.num_experts, layer.experts.num_experts) == (6, 6)


@pytest.mark.parametrize(
    "router", [{"zero_experts": 2}, {"groups": (2, 1)}, {"normalize": False}, {"bias_rate": 0.1}]
)
def test_each_kind_of_router_follows(router):
    layer, x = layer_of(**router).eval(), tokens()
    old = masked(layer)
    if "bias_rate" in router:
        old.gate.e_score_correction_bias[GONE] = -9
    assert_close(prune_experts(layer, {"": torch.tensor(KEPT)})(x), old(x))


@pytest.mark.parametrize("router", [{"bias_rule": "quantile"}, {"balance_scope": "global"}])
def test_the_counts_follow_and_training_goes_on(router):
    layer, x = layer_of(**router), tokens()
    moe_torch.with_aux_loss(layer(x).sum(), layer).backward()
    before = layer.gate.policy.ledger.counts.clone()
    with torch.inference_mode():
        prune_experts(layer, {"": KEPT})
    assert torch.equal(layer.gate.policy.ledger.counts, before[:, KEPT])
    moe_torch.with_aux_loss(layer(x).sum(), layer).backward()
    if "bias_rule" in router:
        moe_torch.update_bias(layer)
    assert layer.gate.weight.grad.shape == (6, 64)
    assert moe_torch.routing_stats(layer).flat()


def test_the_state_dict_is_that_of_a_smaller_layer_and_old_state_is_refused():
    layer, x = SparseMLP(8, 64, 16, 2), tokens()
    optimizer = torch.optim.AdamW(layer.parameters())
    with moe_torch.record_routing(layer) as record:
        step(layer, x)
    optimizer.step()
    (fresh := SparseMLP(6, 64, 16, 2)).load_state_dict(
        prune_experts(layer, {"": KEPT}).state_dict()
    )
    assert_close(step(layer, x), step(fresh, x))
    with pytest.raises(RuntimeError, match="size of tensor"):
        optimizer.step()
    with pytest.raises(ValueError, match="experts"), moe_torch.replay_routing(layer, record):
        layer(x)


class Hashed(Router):
    renumbering = {"table": "indices"}  # noqa: RUF012

    def __init__(self):
        super().__init__(64, 8, 2)
        self.register_buffer("table", torch.arange(8))


def sharing():
    first, second = layer_of(), layer_of()
    second.experts = first.experts
    return nn.Sequential(first, second)


def with_gate(gate):
    (layer := layer_of()).gate = gate
    return layer


@pytest.mark.parametrize(
    ("second", "chosen", "message"),
    [
        (layer_of, {"1": [3]}, "keeps 1 experts of 1, whose tokens each need top_k=2"),
        (layer_of, {"2": KEPT}, "'2', which is no sparse layer"),
        (layer_of, {"1": [0, 8]}, r"holds 8; expected 0\.\.7"),
        (layer_of, {"1": [0, 0, 1]}, "names an expert twice"),
        (layer_of, {"1": [0.0, 1.0]}, "must be the numbers of experts"),
        (
            lambda: layer_of(groups=(2, 1)),
            {"1": [0, 1, 2, 4]},
            r"keeps \[3, 1\] experts in the groups",
        ),
        (lambda: layer_of(groups=(2, 1)), {"1": [0, 4]}, "too few experts"),
        (lambda: with_gate(Hashed()), {"1": KEPT}, "names experts in table"),
        (lambda: with_gate(nn.Linear(64, 8)), {"1": KEPT}, "custom gate"),
        (sharing, {"1.0": KEPT}, "shares its router or its experts"),
    ],
)
def test_a_refusal_changes_nothing(second, chosen, message):
    model = nn.Sequential(layer_of(), second())
    before = copy.deepcopy(model.state_dict())
    with pytest.raises((ValueError, TypeError), match=message):
        prune_experts(model, {"0": KEPT} | chosen)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


@on_ranks(2)
def test_it_comes_before_sharding():
    for wrap in (lambda layer: parallelize(layer, mesh_of(ep=2)), ddp, fsdp):
        with pytest.raises(ValueError, match="prune before parallelize"):
            prune_experts(wrap(layer_of()), {"": KEPT})
        pruned = wrap(prune_experts(layer_of(), {"": KEPT}))
        assert_close(pruned(tokens()), masked(layer_of())(tokens()))
