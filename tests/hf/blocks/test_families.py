"""Every MoE causal LM in the installed transformers converts, and is then the model that it was."""

import copy
import pickle
from contextlib import ExitStack

import pytest
import torch
from torch.overrides import TorchFunctionMode

from moe_torch import (
    RoutingRecord,
    record_routing,
    replay_routing,
    routing_stats,
    update_bias,
    with_aux_loss,
)
from moe_torch.hf import from_pretrained, replace_moe_layer
from moe_torch.training.gates import find_biases, find_gates
from tests.hf.discovery import FOUND, build, randomized, tiny_config, uses_experts_interface
from tests.hf.models import assert_close, batch, gradients, transformers

# The manual lists these exceptions.
LATE = {family for family in ("aria_text", "longcat_flash") if not uses_experts_interface(family)}
REFUSED = {"dbrx", "doge", "jetmoe"} | LATE
NO_REPLAY = {"inkling_text", "phimoe"}
NO_BIAS = NO_REPLAY | {"kolibri1", "kolibri1_1"}

NAMED = {"qwen3_5_moe_text", "qwen3_next", "gemma4_text", "glm4_moe_lite", "deepseek_v32"}
NAMED |= {"deepseek_v4", "granitemoehybrid", "minimax_m2", "kimi_linear", "nemotron_h"}
NAMED |= {"llama4_text"}
# One of each structure.
KINDS = ["gemma4_text", "llama4_text", "nemotron_h", "minimax_m2", "deepseek_v4", "ergo"]
KINDS = [family for family in KINDS if family in FOUND]

families = pytest.mark.parametrize("family", sorted(FOUND.keys() - REFUSED))


def run(model, seed=0, **inputs):
    torch.manual_seed(0)  # Phi-MoE samples its experts.
    return model(**batch(seed) | inputs, use_cache=False)


def counts(model):
    return {name: stats.counts for name, stats in routing_stats(model).items()}


def test_only_the_listed_families_are_refused_and_those_are_left_as_they_were():
    refused = set()
    for family in FOUND:
        model = build(family)
        before = list(model.modules())
        try:
            replace_moe_layer(model)
        except ValueError as error:
            refused.add(family)
            assert str(error).startswith("cannot convert")  # noqa: PT017
            assert list(model.modules()) == before
    assert refused == REFUSED & FOUND.keys()
    assert FOUND.keys() - refused >= NAMED


@pytest.mark.xfail(bool(LATE), reason=f"this transformers has older experts in {LATE}", strict=True)
def test_the_others_are_95_percent_of_all():
    assert len(FOUND.keys() - REFUSED) >= 0.95 * len(FOUND)


@families
def test_logits_gradients_and_files_are_the_stock_models(family, tmp_path):
    stock, ours = build(family).train(), build(family).train()
    parameters, random_state = list(ours.parameters()), torch.get_rng_state()
    replace_moe_layer(ours)
    assert torch.equal(torch.get_rng_state(), random_state)
    assert list(map(id, ours.parameters())) == list(map(id, parameters))
    assert list(ours.state_dict()) == list(stock.state_dict())
    outputs, files = [], []
    for name, model in (("ours", ours), ("stock", stock)):
        outputs.append(run(model, output_hidden_states=True))
        outputs[-1].loss.backward()
        model.save_pretrained(tmp_path / name)
        files.append({file.name: file.read_bytes() for file in (tmp_path / name).iterdir()})
    assert_close(outputs[0].logits, outputs[1].logits)
    assert_close(outputs[0].hidden_states, outputs[1].hidden_states)
    assert_close(gradients(ours), gradients(stock))
    assert files[0] == files[1]
    loaded = from_pretrained(tmp_path / "stock")
    assert_close(run(loaded).logits, run(stock.eval()).logits)
    if family == "exaone_moe" and transformers.__version__.startswith("5.17."):
        return  # There it gives the block's output as the router's logits.
    inputs = {"input_ids": batch()["input_ids"], "use_cache": False, "output_router_logits": True}
    assert_close(*(m.eval().model(**inputs).get("router_logits") for m in (ours, stock)))


@families
def test_statistics_count_the_real_tokens_under_checkpointing_too(family):
    other_mask = batch()["attention_mask"]
    other_mask[0, 2:] = 0
    results = []
    for reentrant in (None, False, True):
        model = replace_moe_layer(build(family), balance_coef=0.5).train()
        if reentrant is not None:
            if not model.supports_gradient_checkpointing:
                break
            model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        # Both forwards come before the backward, so each recomputation must find its own mask.
        with_aux_loss(
            run(model).loss + run(model, 1, attention_mask=other_mask).loss, model
        ).backward()
        results.append(counts(model))
        for name, (_, policy) in find_gates(model).items():
            assert results[-1][name].sum() == (16 + 11) * policy.rules.top_k
        assert_close(results[-1], results[0])


@families
def test_a_padded_rollout_is_stocks_and_records_its_real_tokens(family):
    prompts = {name: tensor[:2] for name, tensor in batch().items() if name != "labels"}
    settings = {"max_new_tokens": 3, "min_new_tokens": 3, "do_sample": False}
    expected, model = (
        build(family).generate(**prompts, **settings),
        replace_moe_layer(build(family)),
    )
    with record_routing(model) as record:
        assert torch.equal(model.generate(**prompts, **settings), expected)
    real = torch.nn.functional.pad(prompts["attention_mask"], (0, 2), value=1) == 1
    for indices in record.indices.values():
        assert torch.equal((indices >= 0).all(-1), real)


class ForcedChoice(TorchFunctionMode):
    """Makes a stock router's own last ``topk`` give other experts, on the tokens that have some."""

    def __init__(self, indices, num_experts):
        super().__init__()
        self.indices, self.num_experts = indices.flatten(0, 1), num_experts

    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        if func not in (torch.topk, torch.Tensor.topk) or args[0].shape[-1] != self.num_experts:
            return result
        forced = self.indices.view_as(result.indices)
        forced = torch.where(forced < 0, result.indices, forced)
        return torch.return_types.topk((args[0].gather(-1, forced), forced))


def forcing(stock, ours, indices):
    """Have the stock model's own code choose ``indices``."""
    stack = ExitStack()
    for name, (_, policy) in find_gates(ours).items():
        mode = ForcedChoice(indices[name], policy.rules.num_experts)
        block = stock.get_submodule(name)
        scope = block.router if hasattr(block, "self_attn") else block

        def enter(*_, mode=mode):
            mode.__enter__()

        def leave(*_, mode=mode):
            mode.__exit__(None, None, None)

        stack.enter_context(scope.register_forward_pre_hook(enter))
        stack.enter_context(scope.register_forward_hook(leave))
    return stack


@families
def test_another_record_gives_the_gradients_of_those_experts_or_is_refused(family):
    stock = build(family).train()
    ours = replace_moe_layer(copy.deepcopy(stock))
    with record_routing(ours) as own, torch.no_grad():
        before = run(ours).logits
    other = {}
    for name, (gate, policy) in find_gates(ours).items():
        indices = own.indices[name]
        assert indices.shape == (3, 7, policy.rules.top_k)
        shift = 0 if hasattr(gate, "tid2eid") else 3  # A hash router has no topk to force.
        other[name] = torch.where(indices < 0, -1, (indices + shift) % policy.rules.num_experts)
    if family in NO_REPLAY:
        refused = pytest.raises(ValueError, match=r"replay_routing cannot work.*rule of its own")
        with refused, replay_routing(ours, RoutingRecord(other)):
            pass
        return
    with replay_routing(ours, RoutingRecord(other)):
        actual = run(ours)
    with forcing(stock, ours, other):
        expected = run(stock)
    for output in (actual, expected):
        output.loss.backward()
    assert not torch.allclose(actual.logits, before)
    assert_close(actual.logits, expected.logits)
    assert_close(gradients(ours), gradients(stock))


@families
def test_the_balance_loss_trains_the_routers(family):
    found = []
    for coefficient in (0.0, 1.0):
        model = replace_moe_layer(build(family), balance_coef=coefficient).train()
        with_aux_loss(run(model).loss, model).backward()
        gates = [gate for gate, _ in find_gates(model).values()]
        found.append([next(p.grad for p in gate.parameters() if p.dim() == 2) for gate in gates])
    assert all(stats.balance_loss > 0 for stats in routing_stats(model).values())
    assert not any(torch.allclose(*pair) for pair in zip(*found, strict=True))


@families
def test_a_bias_moves_the_choice_as_it_would_in_stock_or_is_refused(family, tmp_path):
    stock, model = build(family).train(), build(family).train()
    if family in NO_BIAS:
        with pytest.raises(ValueError, match=r"bias_rate=0.3 cannot work on model\."):
            replace_moe_layer(model, bias_rate=0.3)
        return
    replace_moe_layer(model, bias_rate=0.3)
    before = run(model)
    assert_close(before.logits, run(stock).logits)
    before.loss.backward()
    old = {name: bias.flatten().clone() for name, bias in find_biases(model).items()}
    update_bias(model)
    for name, bias in find_biases(model).items():
        load = counts(model)[name].float()
        assert_close(bias.flatten() - old[name], 0.3 * (load.mean() - load).sign())
    after = run(model).logits
    assert not torch.allclose(after, before.logits)
    if model.state_dict().keys() == stock.state_dict().keys():  # The family has a bias of its own.
        stock.load_state_dict(model.state_dict())
        assert_close(after, run(stock).logits)
    else:
        with pytest.raises(ValueError, match="a balancing bias"):
            model.save_pretrained(tmp_path)


@pytest.mark.parametrize("family", KINDS)
def test_a_meta_model_in_bf16_converts_and_then_loads(family):
    stock = build(family).bfloat16()
    model = copy.deepcopy(stock).to("meta")
    with torch.device("meta"), torch.autocast("cpu", torch.bfloat16):
        replace_moe_layer(model)
    model.to_empty(device="cpu").load_state_dict(stock.state_dict())
    for name, buffer in stock.named_buffers():
        model.get_buffer(name).copy_(buffer)
    assert torch.equal(run(model).logits, run(replace_moe_layer(stock)).logits)


@pytest.mark.sampled(3)
@pytest.mark.parametrize("family", KINDS)
def test_copies_capacities_and_compilation_keep_the_logits(family):
    expected, model = run(build(family)).logits, replace_moe_layer(build(family))
    assert_close(run(pickle.loads(pickle.dumps(copy.deepcopy(model)))).logits, expected)
    name = list(find_gates(model))[-1]
    model.get_submodule(name).compile(fullgraph=True, backend="aot_eager")
    assert_close(run(model).logits, expected)
    if family != "deepseek_v4":
        roomy = replace_moe_layer(build(family), capacity_factor_eval=100.0)
        plain = {"attention_mask": None}
        assert_close(run(roomy, **plain).logits, run(build(family), **plain).logits)


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("gemma4_text", {"z_coef": 0.1}),
        ("gemma4_text", {"noise": "jitter"}),
        ("deepseek_v4", {"capacity_factor_train": 1.0}),
        ("phimoe", {"policy": "sinkhorn"}),
    ],
)
def test_an_option_that_a_family_cannot_honour_changes_nothing(family, options):
    model = build(family)
    before = list(model.modules())
    with pytest.raises(ValueError, match=f"{next(iter(options))}=.* cannot work on model.layers"):
        replace_moe_layer(model, **options)
    assert list(model.modules()) == before


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_compiled_block_in_a_checkpointed_layer_sees_each_mask(reentrant):
    other_mask = batch()["attention_mask"]
    other_mask[0, 2:] = 0
    plain, model = (replace_moe_layer(build("minimax_m2"), balance_coef=0.5) for _ in range(2))
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    for layer in model.model.layers:
        layer.mlp.compile(fullgraph=True, backend="aot_eager")
    for each in (plain.train(), model.train()):
        loss = run(each).loss + run(each, 1, attention_mask=other_mask).loss
        with_aux_loss(loss, each).backward()
    assert_close(counts(model), counts(plain))
    assert_close(gradients(model), gradients(plain))


def test_a_block_that_computes_something_else_is_refused():
    model = build("gpt_oss")
    model.model.layers[1].mlp.experts.is_transposed = False
    before = list(model.modules())
    with pytest.raises(ValueError, match=r"cannot convert model.layers.1.mlp.*on random weights"):
        replace_moe_layer(model)
    assert list(model.modules()) == before


@pytest.mark.parametrize("family", ["qwen3_5_moe_text", "minimax_m2", "gemma4_text"])
def test_init_weights_reaches_what_the_family_initialises_through_its_block(family):
    model = replace_moe_layer(build(family))
    for tensor in model.state_dict().values():
        tensor.fill_(torch.nan)
    for module in model.modules():
        module._is_hf_initialized = False
    model.init_weights()
    assert all(tensor.isfinite().all() for tensor in model.state_dict().values())


def test_a_decoder_layer_that_is_a_block_keeps_its_recorded_outputs():
    model = build("gemma4_text")
    expected = run(model, output_hidden_states=True).hidden_states
    assert_close(run(replace_moe_layer(model), output_hidden_states=True).hidden_states, expected)


@pytest.mark.parametrize("name", ["Gemma4", "Qwen3_5Moe", "Qwen3VLMoe", "Llama4"])
def test_a_multimodal_models_text_tower_converts_and_sees_the_mask(name):
    kind = getattr(transformers, f"{name}ForConditionalGeneration")
    parts = kind.config_class.sub_configs
    small = {"depth": 1, "num_heads": 2, "deepstack_visual_indexes": [0]} if "Qwen" in name else {}
    config = kind.config_class(
        text_config=tiny_config(parts["text_config"]).to_dict(),
        vision_config=tiny_config(parts["vision_config"], **small).to_dict(),
        experts_implementation="eager",
    )
    stock = randomized(kind(config)).train()
    ours = replace_moe_layer(copy.deepcopy(stock))
    ours.gradient_checkpointing_enable({"use_reentrant": False})
    for model in (stock, ours):
        run(model).loss.backward()
    assert_close(gradients(ours), gradients(stock))
    assert [int(each.sum()) for each in counts(ours).values()] == [32, 32]
