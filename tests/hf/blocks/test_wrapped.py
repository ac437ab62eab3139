"""Converted blocks whose router or experts PEFT has wrapped, before or after the conversion."""

import copy

import pytest
import torch

from moe_core import balance_loss
from moe_torch import (
    RoutingRecord,
    record_routing,
    replay_routing,
    routing_stats,
    update_bias,
    with_aux_loss,
)
from moe_torch.hf import replace_moe_layer
from moe_torch.training.gates import find_biases
from tests.hf.discovery import build
from tests.hf.models import assert_close, batch, gradients

peft = pytest.importorskip("peft")

EXPERTS = ["experts.gate_up_proj", "experts.down_proj"]
CASES = {
    "all-linear": ("qwen3_moe", {"target_modules": "all-linear"}),
    "router": ("deepseek_v3", {"target_modules": [], "target_parameters": ["gate.weight"]}),
    "saved router": (
        "deepseek_v3",
        {"target_modules": ["o_proj"], "modules_to_save": ["mlp.gate"]},
    ),
    "saved block": ("qwen3_moe", {"target_modules": ["o_proj"], "modules_to_save": ["mlp"]}),
    "own forward": ("minimax_m2", {"target_modules": "all-linear"}),
    "layer": ("gemma4_text", {"target_modules": "all-linear", "target_parameters": EXPERTS}),
}
cases = pytest.mark.parametrize("case", CASES)
orders = pytest.mark.parametrize("order", ["convert first", "PEFT first"])


def adapted(case, order=None, **options):
    """With adapters that differ from the base model. Without ``order`` it is stock."""
    family, settings = CASES[case]
    model = build(family)
    if order == "convert first":
        replace_moe_layer(model, **options)
    model = peft.get_peft_model(model, peft.LoraConfig(r=2, **copy.deepcopy(settings)))
    torch.manual_seed(0)
    for _, parameter in sorted(model.named_parameters()):
        if parameter.requires_grad:
            torch.nn.init.normal_(parameter, std=0.2)
    if order == "PEFT first":
        replace_moe_layer(model, **options)
    return model.train()


def logits(model):
    return model(**batch()).logits


def totals(model):
    return [int(stats.counts.sum()) for stats in routing_stats(model, reset=True).values()]


@cases
@orders
def test_gradients_switches_saving_and_merging_are_stocks(case, order, tmp_path):
    stock, ours = adapted(case), adapted(case, order)
    layers = len(routing_stats(replace_moe_layer(build(CASES[case][0]))))
    for model in (stock, ours):
        model(**batch()).loss.backward()
    assert_close(gradients(ours), gradients(stock))
    assert totals(ours) == [32] * layers
    expected, base = logits(stock), build(CASES[case][0])
    with ours.disable_adapter(), record_routing(ours) as record:
        assert_close(logits(ours), logits(base))
    assert [indices.shape for indices in record.indices.values()] == [(3, 7, 2)] * layers
    ours.save_pretrained(tmp_path)
    assert_close(logits(peft.PeftModel.from_pretrained(base, tmp_path)), expected)

    merged = ours.merge_and_unload().requires_grad_()
    assert_close(logits(merged), expected)
    totals(merged)
    merged(**batch()).loss.backward()
    assert totals(merged) == [32] * layers
    merged.save_pretrained(tmp_path / "merged")
    assert_close(logits(type(base).from_pretrained(tmp_path / "merged")), expected)


@cases
@orders
def test_replay_and_the_bias_reach_the_router_in_use(case, order):
    model = adapted(case, order, bias_rate=0.5)
    with record_routing(model) as record, torch.no_grad():
        before = logits(model)
    other = {name: torch.where(i < 0, i, (i + 1) % 8) for name, i in record.indices.items()}
    with replay_routing(model, RoutingRecord(other)):
        model(**batch()).loss.backward()
    for name, stats in routing_stats(model).items():
        assert torch.equal(stats.counts, other[name][other[name] >= 0].bincount(minlength=8))
    update_bias(model)
    assert find_biases(model).keys() == other.keys()
    assert not torch.allclose(logits(model), before)


@orders
@pytest.mark.parametrize("scope", ["microbatch", "global"])
@pytest.mark.parametrize("case", ["router", "saved router"])
def test_the_balance_loss_trains_the_adapted_router_step_by_step(case, scope, order):
    stock, ours = adapted(case), adapted(case, order, balance_coef=0.5, balance_scope=scope)
    seen = []
    router = stock.get_base_model().model.layers[1].mlp.gate
    router.register_forward_hook(lambda _, args, output: seen.append(output))
    for seed in range(2):
        inputs = batch(seed)
        real = inputs["attention_mask"].flatten() == 1
        loss, (scores, _, chosen) = stock(**inputs).loss, seen[-1]
        (loss + 0.5 * balance_loss(scores[real], chosen[real], score="sigmoid")).backward()
        with_aux_loss(ours(**inputs).loss, ours).backward()
        assert_close(gradients(ours), gradients(stock))
        for model in (stock, ours):
            torch.optim.SGD(model.parameters(), 0.01).step()
            model.zero_grad()


@orders
def test_adapters_with_routers_of_their_own_share_a_layers_statistics(order):
    model = adapted("saved router", order, bias_rate=0.5)
    model.add_adapter("second", peft.LoraConfig(**CASES["saved router"][1]))
    for name in ("default", "second"):
        model.set_adapter(name)
        model(**batch()).loss.backward()
    assert list(routing_stats(model)) == ["base_model.model.model.layers.1.mlp"]
    assert totals(model) == [64]
    gate = model.get_base_model().model.layers[1].mlp.gate
    update_bias(model)
    base = gate.original_module.e_score_correction_bias
    assert torch.equal(gate.modules_to_save["default"].e_score_correction_bias, base)
    assert not torch.equal(gate.modules_to_save["second"].e_score_correction_bias, base)
