"""Balancing, statistics, recomputation and replay on converted models."""

import pytest
import torch

from moe_core import balance_loss, z_loss
from moe_torch import record_routing, replay_routing, routing_stats, update_bias, with_aux_loss
from moe_torch.hf import replace_moe_layer
from tests.hf.models import FAMILIES, assert_close, batch, gradients, tiny

CHECKPOINTING = [None, {"use_reentrant": False}, {"use_reentrant": True}]


def training(family="mixtral", checkpointing=None, **options):
    model = replace_moe_layer(tiny(family), **options).train()
    if checkpointing is not None:
        model.gradient_checkpointing_enable(checkpointing)
    return model


def step(model, *batches):
    """All forwards come before the backward, so each recomputation must find its own mask."""
    with_aux_loss(sum(model(**inputs).loss for inputs in batches), model).backward()
    return {name: stats.counts for name, stats in routing_stats(model).items()}


def prompts():
    return {name: tensor[:2] for name, tensor in batch().items() if name != "labels"}


@pytest.mark.parametrize("checkpointing", CHECKPOINTING)
def test_losses_and_counts_cover_the_real_tokens_once(checkpointing):
    batches = [batch(0), batch(1)]
    batches[1]["attention_mask"][0, 2:] = 0
    stock, expected = tiny(), 0
    for inputs in batches:
        output, real = stock(**inputs, output_router_logits=True), inputs["attention_mask"] == 1
        (stock(**inputs).loss).backward()
        chosen = [logits[real.flatten()] for logits in output.router_logits]
        losses = [0.5 * balance_loss(x, x.topk(2).indices) + 0.1 * z_loss(x) for x in chosen]
        sum(losses).backward()
        expected += torch.stack([x.topk(2).indices.flatten().bincount(minlength=5) for x in chosen])
    model = training(checkpointing=checkpointing, balance_coef=0.5, z_coef=0.1)
    assert torch.equal(torch.stack(list(step(model, *batches).values())), expected)
    assert_close(gradients(model), gradients(stock))


@pytest.mark.parametrize("family", ["mixtral", "deepseek_v3"])
def test_padding_changes_no_drop(family):
    ids, mask = batch()["input_ids"][:1], torch.tensor([[0, 0, 0, 1, 1, 1, 1]])
    options = {"capacity_factor_train": 0.5, "min_capacity": 0}
    padded, plain = training(family, **options), training(family, **options)
    positions = (mask.cumsum(1) - 1).clamp(min=0)
    actual, expected = padded(ids, mask, positions).logits[:, 3:], plain(ids[:, 3:]).logits
    assert_close(actual, expected)
    for logits in (actual, expected):
        logits.sum().backward()
    assert routing_stats(padded).flat() == routing_stats(plain).flat()
    assert all(stats.dropped_share > 0 for stats in routing_stats(plain).values())


@pytest.mark.parametrize("family", ["granitemoe", "deepseek_v3"])
def test_the_bias_evens_the_load(family):
    model = training(family, bias_rate=0.01)
    ids = torch.randint(2, 40, (8, 16), generator=torch.Generator().manual_seed(0))
    for name, buffer in model.named_buffers():
        if "correction" in name:
            buffer[0] = 0.3
    worst = []
    for _ in range(60):
        model(ids, labels=ids).loss.backward()
        update_bias(model)
        worst.append(max(s.max_over_mean for s in routing_stats(model, reset=True).values()))
    assert worst[0] > 1.5
    assert worst[-1] < 1.25


def test_a_moving_bias_stays_in_fp32():
    model = replace_moe_layer(tiny("deepseek_v3").bfloat16(), bias_rate=0.001)
    model.model.layers[1].mlp.gate.e_score_correction_bias.fill_(1.001)
    bias = model.bfloat16().model.layers[1].mlp.gate.e_score_correction_bias
    assert torch.equal(bias, torch.full((8,), 1.001))


def test_stock_transformers_follows_a_native_bias_that_has_moved(tmp_path):
    model = training("deepseek_v3", bias_rate=0.3)
    step(model, batch())
    update_bias(model)
    model.eval().save_pretrained(tmp_path)
    loaded = type(model).from_pretrained(tmp_path, experts_implementation="eager")
    assert_close(loaded(**batch()).logits, model(**batch()).logits)
    assert not torch.allclose(loaded(**batch()).logits, tiny("deepseek_v3")(**batch()).logits)


@pytest.mark.parametrize("family", ["qwen2_moe", "gpt_oss"])
@pytest.mark.parametrize("recompute", ["full", "adaptive"])
def test_recomputation_keeps_the_gradients_with_noise_and_dropout(family, recompute):
    options = {"noise": "jitter", "dropout": 0.2, "balance_coef": 0.1, "recompute_threshold": 1}
    results = []
    for mode, checkpointing in ((None, None), (recompute, None), (recompute, CHECKPOINTING[1])):
        model = training(family, checkpointing, recompute=mode, **options)
        results.append((step(model, batch()), gradients(model)))
    assert_close(results[1], results[0])
    assert_close(results[2], results[0])


@pytest.mark.parametrize(
    "options",
    [
        {"balance_coef": 0.1, "balance_scope": "sequence", "noise": "gaussian"},
        {"balance_coef": 0.1, "balance_scope": "global", "capacity_factor_train": 1.0},
        {"bias_rate": 0.0},
        {"policy": "sinkhorn"},
    ],
)
def test_generation_after_training_with_balancing_is_plain(options):
    model = training(**options)
    step(model, batch())
    settings = {"max_new_tokens": 3, "do_sample": False}
    expected = tiny().generate(**prompts(), **settings)
    assert torch.equal(model.eval().generate(**prompts(), **settings), expected)
    static = model.generate(**prompts(), **settings, cache_implementation="static")
    assert torch.equal(static, expected)


def test_expert_choice_trains():
    model = training(policy="expert_choice", min_capacity=0)
    assert all(counts.tolist() == [7] * 5 for counts in step(model, batch()).values())


@pytest.mark.parametrize("family", FAMILIES)
def test_replaying_a_models_own_choices_keeps_its_gradients(family):
    plain, replaying = training(family), training(family)
    with record_routing(plain) as record:
        step(plain, batch())
    with replay_routing(replaying, record):
        step(replaying, batch())
    assert_close(gradients(replaying), gradients(plain))


@pytest.mark.parametrize("checkpointing", CHECKPOINTING)
def test_training_uses_the_experts_of_a_padded_rollout(checkpointing):
    model = training(checkpointing=checkpointing).eval()
    with record_routing(model) as record:
        text = model.generate(**prompts(), max_new_tokens=4)[:, :-1]
    mask = torch.nn.functional.pad(prompts()["attention_mask"], (0, 3), value=1)
    for indices in record.indices.values():
        assert torch.equal((indices >= 0).all(-1), mask == 1)
    with torch.no_grad():
        for layer in model.model.layers:
            layer.mlp.gate.weight.neg_()
    with replay_routing(model.train(), record):
        counts = step(model, {"input_ids": text, "attention_mask": mask, "labels": text})
    for name, indices in record.indices.items():
        assert torch.equal(counts[name], indices[indices >= 0].bincount(minlength=5))


@pytest.mark.long
def test_a_checkpointed_model_compiles_to_one_graph_that_sees_each_mask():
    # Most families' own attention changes state, which a compiled checkpoint forbids.
    plain, model = (training("deepseek_v2", c, balance_coef=0.5) for c in CHECKPOINTING[:2])
    compiled, batches = (
        torch.compile(model, fullgraph=True, backend="aot_eager"),
        [batch(), batch()],
    )
    batches[1]["attention_mask"][0, 2:] = 0
    batches = [{**inputs, "use_cache": False} for inputs in batches]
    assert_close(list(step(compiled, *batches).values()), list(step(plain, *batches).values()))
    assert_close(gradients(model), gradients(plain))


def test_a_mask_does_not_outlive_its_forward():
    model = training()
    model(**batch())
    ids = batch()["input_ids"]
    assert all(c.sum() == 42 for c in step(model, {"input_ids": ids, "labels": ids}).values())
