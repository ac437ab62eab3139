"""Converted models get what our routers have: documents, settings, rules and free zero experts."""

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from moe_torch import (
    Muon,
    configure_routers,
    record_routing,
    routing_stats,
    update_bias,
    with_aux_loss,
)
from moe_torch.hf import replace_moe_layer
from moe_torch.training.gates import find_biases, find_gates
from tests.hf.blocks.test_families import REFUSED, run
from tests.hf.discovery import FOUND, build, uses_experts_interface
from tests.hf.models import assert_close, batch, gradients, tiny, transformers

IDS = torch.arange(3, 15).view(2, 6)
PACKED = {"input_ids": IDS.view(1, 12), "position_ids": torch.arange(6).repeat(1, 2)}


def balance(model, call=None, **inputs):
    with_aux_loss(
        0 * (model if call is None else call)(**inputs, use_cache=False).logits.sum(), model
    ).backward()
    found = {n: p.grad for n, p in model.named_parameters() if p.grad is not None}
    model.zero_grad()
    return [stats.balance_loss for stats in routing_stats(model, reset=True).values()], found


@pytest.mark.parametrize(
    ("family", "how"),
    [
        ("qwen3_moe", "plain"),
        pytest.param("qwen3_moe", "compiled", marks=pytest.mark.long),
        ("minimax_m2", "checkpoint"),
        ("llama4_text", "reentrant"),
    ],
)
def test_documents_packed_by_position_ids_have_the_loss_that_they_have_apart(family, how):
    model = replace_moe_layer(build(family), balance_coef=1.0, balance_scope="sequence").train()
    expected, call = balance(model, input_ids=IDS), None
    if how != "plain":
        model.gradient_checkpointing_enable({"use_reentrant": how == "reentrant"})
    if how == "compiled":
        torch.compiler.reset()
        call = torch.compile(model, backend="aot_eager")
    torch.testing.assert_close(balance(model, call, **PACKED), expected, rtol=1e-4, atol=1e-5)


def test_padding_with_position_ids_makes_no_document():
    model = replace_moe_layer(
        build("qwen3_moe"), balance_coef=1.0, balance_scope="sequence"
    ).train()
    mask = torch.tensor([[0, 0, 1, 1, 1, 1], [1, 1, 0, 1, 1, 0]])
    positions = (mask.cumsum(1) - 1) * mask
    with record_routing(model) as record:
        found, _ = balance(model, input_ids=IDS, attention_mask=mask, position_ids=positions)
    rows = [
        balance(model, input_ids=ids[real > 0][None])[0]
        for ids, real in zip(IDS, mask, strict=True)
    ]
    torch.testing.assert_close(torch.stack(found), torch.tensor(rows).mean(0))
    assert all((indices[mask == 0] == -1).all() for indices in record.indices.values())


@pytest.mark.parametrize("family", sorted(FOUND.keys() - REFUSED))
def test_a_new_top_k_gives_the_stock_model_of_that_top_k_or_is_refused(family):
    model, stock = replace_moe_layer(build(family)).train(), build(family).train()
    k = next(iter(find_gates(model).values()))[1].rules.top_k
    try:
        configure_routers(model, top_k=k + 1)
    except ValueError as error:
        assert "has a fixed top_k" in str(error)  # noqa: PT017
        assert family in {"axk2", "deepseek_v4", "gemma4_text", "kolibri1", "kolibri1_1", "phimoe"}
        return
    for name, (gate, _) in find_gates(model).items():
        for module in (block := stock.get_submodule(name), *block.children()):
            if hasattr(module, "top_k") and (module is block or type(module) is type(gate)):
                module.top_k = k + 1
    with record_routing(model) as record:
        assert_close(run(model).loss, run(stock).loss)
    assert {indices.shape[-1] for indices in record.indices.values()} == {k + 1}


def test_assignments_to_a_native_router_take_effect_and_are_saved(tmp_path):
    model = replace_moe_layer(build("qwen3_moe"), capacity_factor_train=9.0).train()
    for gate, _ in find_gates(model).values():
        gate.top_k, gate.z_coef = 3, 0.5
    with_aux_loss(run(model).loss, model).backward()
    for stats in routing_stats(model).values():
        assert stats.counts.sum() == 3 * batch()["attention_mask"].sum()
        assert stats.z_loss > 0
    model.save_pretrained(tmp_path)
    stock = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert_close(run(stock).logits, run(model.eval()).logits)


def test_what_a_family_cannot_follow_is_refused():
    model = replace_moe_layer(build("gemma4_text"))
    for settings, message in [
        ({"z_coef": 0.1}, "returns no logits"),
        ({"score": "sigmoid"}, "keeps its own router's score"),
        ({"bias_rate": 0.1}, "has no balancing bias"),
        ({"topk": 1}, r"\(Gemma4TextDecoderLayer\) has no setting 'topk'"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            configure_routers(model, **settings)
    block = replace_moe_layer(build("qwen3_moe")).model.layers[0].mlp
    with pytest.raises(TypeError, match="SparseMoeBlock got the unknown input 'token_ids'"):
        block(torch.randn(1, 2, block.experts.hidden_size), token_ids=IDS)


@pytest.mark.parametrize("family", ["qwen3_moe", "minimax_m2"])
def test_the_quantile_rule_evens_out_a_converted_model(family):
    model, loads = replace_moe_layer(build(family), bias_rule="quantile").train(), []
    next(iter(find_biases(model).values()))[0] += 0.5
    ids = torch.randint(3, 40, (8, 40))
    for _ in range(8):
        model(ids, use_cache=False).logits.sum().backward()
        loads.append(max(s.max_over_mean for s in routing_stats(model, reset=True).values()))
        update_bias(model)
    assert loads[-1] < 1.1 < 1.5 < loads[0]


@pytest.mark.skipif(not uses_experts_interface("longcat_flash"), reason="it does not convert")
def test_longcats_zero_experts_cost_no_product():
    model = replace_moe_layer(build("longcat_flash"))
    name, (_, policy) = next(iter(find_gates(model).items()))
    block = model.get_submodule(name)
    count, hidden, width = block.experts.down_proj.shape
    with FlopCounterMode(display=False) as counter, record_routing(block) as record:
        block(torch.randn(1, 50, hidden))
    real = int((record.indices[""] < count).sum())
    assert 0 < real < record.indices[""].numel()
    router = 2 * 50 * hidden * policy.rules.num_experts
    assert counter.get_total_flops() == router + real * 6 * hidden * width


def test_muon_takes_converted_experts_and_refuses_native_ones():
    model = build("gpt_oss")
    stacks = [p for p in model.parameters() if p.dim() == 3]
    with pytest.raises(ValueError, match="replace_moe_layer first"):
        Muon(stacks, model=model)
    optimizer = Muon(stacks, model=replace_moe_layer(model), lr=0.1, weight_decay=0)
    run(model).loss.backward()
    name = "model.layers.0.mlp.experts.gate_up_proj"
    gate = torch.nn.Parameter(model.get_parameter(name)[1, :, ::2].T.detach().contiguous())
    gate.grad = gradients(model)[name][1, :, ::2].T.contiguous()
    for each in (optimizer, torch.optim.Muon([gate], lr=0.1, weight_decay=0)):
        each.step()
    torch.testing.assert_close(model.get_parameter(name)[1, :, ::2].T, gate)


def test_a_compiled_model_follows_a_setting_that_is_assigned_to_a_native_router():
    torch.compiler.reset()
    model = replace_moe_layer(tiny(), balance_coef=0.1).train()
    block = model.model.layers[0].mlp
    call, x = torch.compile(block, backend="eager"), torch.randn(1, 4, model.config.hidden_size)
    call(x)
    block.gate.z_coef = 0.5
    call(x)
    assert block._policy.rules.z_coef == 0.5
