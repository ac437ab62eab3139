"""``replace_moe_layer(model, router=...)``."""

import copy
from functools import partial

import pytest
import torch

import moe_torch
from moe_torch import Router, add_lora, configure_routers, hf, update_bias, with_aux_loss
from moe_torch.hf.blocks.block import converted_blocks
from tests.distributed.ranks import mesh_of, on_ranks
from tests.hf.blocks.test_families import REFUSED
from tests.hf.discovery import FOUND, build
from tests.hf.folders.samples import logits, small
from tests.hf.models import assert_close, batch, tiny
from tests.layers.router.stateful import Centered, ExpertThresholdRouter
from tests.layers.toys import only

NO_PROJECTION = {"gemma4_text", "inkling_text", "zaya"}
SHORT = {"deepseek_v3", "ergo", "ernie4_5_moe", "jamba", "llama4_text", "longcat_flash", "zaya"}
FAMILIES = [
    pytest.param(family, marks=() if family in SHORT else pytest.mark.long)
    for family in sorted(FOUND.keys() - REFUSED)
]
BOTH = ["experts.gate_up_proj", "experts.down_proj"]


def gradients(model):
    """Of a loss on the real tokens, as padding has no experts under a router of one's own."""
    inputs = {key: value for key, value in batch().items() if key != "labels"}
    real = model(**inputs, use_cache=False).logits[inputs["attention_mask"] == 1]
    with_aux_loss(real.square().mean(), model).backward()
    return {name: p.grad for name, p in model.named_parameters() if p.grad is not None}


def tuned(model):
    gradients(model.train())
    torch.optim.SGD(model.parameters(), 0.1).step()
    model.zero_grad()
    update_bias(model)
    return model.eval()


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_starts_as_it_was_and_comes_back_from_a_folder(family, tmp_path):
    plain, model = (hf.replace_moe_layer(build(family)) for _ in range(2))
    if family in NO_PROJECTION:
        with pytest.raises(ValueError, match="more than a projection"):
            hf.replace_moe_layer(model, router=Centered)
        assert torch.equal(logits(model), logits(plain))
        return
    hf.replace_moe_layer(model, router=Centered)
    assert any(isinstance(module, Centered) for module in model.modules())
    if all(
        b._family.chooses
        for b in converted_blocks(plain).values()
        if not b._family.format.is_hashed
    ):
        assert_close(logits(model), logits(plain))
        expected, found = gradients(plain), gradients(model)
        assert_close({name: found[name] for name in expected}, expected)
    expected = logits(tuned(model))
    assert not expected.allclose(logits(plain), atol=1e-3)
    model.save_pretrained(tmp_path, allow_stock_mismatch=True)
    assert_close(logits(hf.from_pretrained(tmp_path, router=Centered)), expected)
    varying = tuned(hf.replace_moe_layer(build(family), router=ExpertThresholdRouter))
    assert logits(varying).isfinite().all()


def test_settings_come_from_the_call_then_the_class_then_the_family():
    make = partial(Centered, z_coef=0.001, scale=3.0, capacity_factor_eval=2.0)
    model = hf.replace_moe_layer(tiny("deepseek_v3"), router=make, capacity_factor_eval=4.0)
    router = model.model.layers[1].mlp.gate
    assert (router.score, router.groups, router.scale) == ("sigmoid", (4, 2), 3.0)
    assert (router.balance_coef, router.z_coef, router.capacity_factor_eval) == (0, 0.001, 4.0)
    hf.replace_moe_layer(model, bias_rate=0.1)
    before = router.e_score_correction_bias.clone()
    assert not tuned(model).model.layers[1].mlp.gate.e_score_correction_bias.equal(before)


def test_only_our_loading_with_the_class_takes_a_save(tmp_path):
    model = tuned(hf.replace_moe_layer(tiny(), router=ExpertThresholdRouter, bias_rate=0.1))
    configure_routers(model, scale=2.0, top_k=3, decay=0.5)
    for save in (partial(model.save_pretrained, tmp_path), partial(hf.named_weights, model)):
        with pytest.raises(ValueError, match="a router of your own"):
            save()
    model.save_pretrained(folder := tmp_path / "own", allow_stock_mismatch=True)
    for load in (
        hf.from_pretrained,
        partial(hf.from_pretrained, router=Centered),
        lambda path: hf.merge_adapter(path, None, tmp_path / "merged", allow_stock_mismatch=True),
    ):
        with pytest.raises(ValueError, match="router=ExpertThresholdRouter"):
            load(folder)
    again = hf.from_pretrained(folder, router=ExpertThresholdRouter)
    configure_routers(again, bias_rate=0.1)
    assert_close(logits(tuned(again)), logits(tuned(model)))
    assert_close(again.state_dict(), model.state_dict())


def with_peft(model, **options):
    peft = pytest.importorskip("peft")
    return peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=["q_proj"], **options))


WAYS = {
    "whole": ({}, lambda model: model),
    "packed": ({"quantize": "int4"}, lambda model: add_lora(model, 2, 4)),
    "chosen": (
        {"offload": True},
        lambda m: moe_torch.train_experts(m, {"model.layers.0.mlp": [1]}),
    ),
    "peft": ({"quantize": "int8"}, partial(with_peft, target_parameters=BOTH)),
    "peft on the router": ({}, partial(with_peft, target_parameters=["gate.weight"])),
    "peft's copy": ({}, partial(with_peft, modules_to_save=["gate"])),
}


@pytest.mark.parametrize("way", only(WAYS, "whole", "peft"))
def test_a_trainer_moves_saves_and_resumes_the_state(way, tmp_path):
    from tests.hf.trainer.test_attach import trainer_for

    if way == "peft":
        pytest.importorskip("peft", minversion="0.22")  # Older ones cannot wrap packed experts.
    small().save_pretrained(base := tmp_path / "base")
    options, adapt = WAYS[way]

    def trainer(name):
        torch.manual_seed(0)
        model = adapt(hf.from_pretrained(base, router=Centered, **options))
        return hf.attach(trainer_for(model, tmp_path / name, gradient_checkpointing=True))

    (whole := trainer("whole")).train()
    assert whole.state.log_history[0]["moe/experts_per_token"] == 2
    routers = [block._own_router for block in converted_blocks(whole.model).values()]
    assert all(router.center.any() and router.seen > 30 for router in routers)
    (resumed := trainer("resumed")).train(str(tmp_path / "whole" / "checkpoint-2"))
    expected = logits(whole.model.eval())
    assert torch.equal(logits(resumed.model.eval()), expected)
    with pytest.raises(ValueError, match="a router of your own"):
        whole.save_model(tmp_path / "out")
    whole.save_model(tmp_path / "out", allow_stock_mismatch=True)
    for folder in (tmp_path / "out", tmp_path / "whole" / "checkpoint-4"):
        assert_close(logits(hf.from_pretrained(folder, router=Centered).eval()), expected)
        with pytest.raises(ValueError, match="router=Centered"):
            hf.from_pretrained(folder)


def test_it_compiles_replays_generates_and_is_pruned(tmp_path):
    model = tuned(hf.replace_moe_layer(tiny("qwen2_moe"), router=ExpertThresholdRouter))
    ids, block = batch()["input_ids"], model.model.layers[0].mlp
    with moe_torch.record_routing(model) as record:
        expected = model(ids).logits
    with moe_torch.replay_routing(model, record):
        assert_close(model(ids).logits, expected)
    x, compiled = (
        torch.randn(2, 5, 16),
        torch.compile(copy.deepcopy(block), backend="aot_eager", fullgraph=True),
    )
    assert_close(compiled(x), block(x))
    texts = (model.generate(ids, max_new_tokens=4, use_cache=flag) for flag in (True, False))
    assert torch.equal(*texts)
    moe_torch.prune_experts(model, dict.fromkeys(converted_blocks(model), (0, 2, 3)))
    model.save_pretrained(tmp_path, allow_stock_mismatch=True)
    assert_close(logits(hf.from_pretrained(tmp_path, router=ExpertThresholdRouter)), logits(model))


@on_ranks(2)
def test_it_loads_and_saves_on_a_mesh(tmp_path):
    model = tuned(hf.replace_moe_layer(tiny("qwen3_moe"), router=Centered))
    model.save_pretrained(tmp_path / "a", allow_stock_mismatch=True)
    torch.distributed.barrier()
    sharded = hf.from_pretrained(tmp_path / "a", router=Centered, mesh=mesh_of(ep=2))
    assert_close(logits(sharded), logits(model))
    moe_torch.distributed.fsdp(sharded).save_pretrained(tmp_path / "b", allow_stock_mismatch=True)
    assert_close(logits(hf.from_pretrained(tmp_path / "b", router=Centered)), logits(model))
    with pytest.raises(ValueError, match="is sharded"):
        hf.replace_moe_layer(
            moe_torch.distributed.fsdp(hf.replace_moe_layer(tiny())), router=Centered
        )


class ByToken(Router):
    def choose(self, logits, mask, indices=None, *, token_ids):
        return super().choose(logits, mask, indices)


@pytest.mark.parametrize(
    ("router", "message"),
    [
        (Router(16, 5, 2), "router must be a subclass"),
        (lambda *sizes: torch.nn.Linear(2, 2), "must build a new moe_torch.Router"),
        (lambda *sizes, one=Router(16, 5, 2): one, "the same module"),  # noqa: B008
        (lambda *sizes: Router(16, 8, 2), "use the sizes"),
        (partial(Router, keep_fp32=True), "leave keep_fp32"),
        (ByToken, "needs the input 'token_ids'"),
    ],
)
def test_a_bad_router_changes_nothing(router, message):
    with pytest.raises((TypeError, ValueError), match=message):
        hf.replace_moe_layer(model := tiny(), router=router)
    assert not converted_blocks(model)


def test_other_ways_to_go_wrong_are_named():
    model = hf.replace_moe_layer(tiny())
    with pytest.raises(TypeError, match=r"replace_moe_layer\(model, router=Centered\)"):
        model.model.layers[0].mlp.gate = Centered(16, 5, 2)
    with pytest.raises(ValueError, match="before get_peft_model"):
        hf.replace_moe_layer(with_peft(tiny(), modules_to_save=["gate"]), router=Centered)
    hf.replace_moe_layer(model, router=Centered)
    with pytest.raises(ValueError, match="already has a Centered"):
        hf.replace_moe_layer(model, router=Router)
    with pytest.raises(ValueError, match="output_router_logits works only"):
        model(**batch(), output_router_logits=True)
