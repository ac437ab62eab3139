"""TRL's trainers after ``attach``, against the same trainers on stock PEFT."""

import runpy
from pathlib import Path

import pytest
import torch

from moe_torch import add_lora, quantize_experts, record_routing, set_expert_precision
from moe_torch.hf import attach, from_pretrained, load_lora, replace_moe_layer
from tests.hf.folders.samples import small
from tests.hf.models import assert_close, batch, save_with_tokenizer, tiny, transformers
from tests.layers.router.stateful import Centered
from tests.layers.toys import only, paired

trl, peft, datasets = map(pytest.importorskip, ("trl", "peft", "datasets"))
pytestmark = pytest.mark.filterwarnings("error:row")

EXAMPLES = Path(__file__).parents[3] / "examples"
TEXTS = ["the quick brown fox", "jumps", "over the lazy dog", "and then it sleeps", "a b", "zebra"]
BOTH = ["experts.gate_up_proj", "experts.down_proj"]
KINDS = ["SFT", "DPO", "GRPO"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = save_with_tokenizer(tiny("qwen3_moe"), tmp_path_factory.mktemp("model"))
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokenizer.pad_token, tokenizer.eos_token = "<pad>", "<unk>"
    tokenizer.save_pretrained(folder)
    return folder


def stock(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, experts_implementation="eager")


def lora(**options):
    return peft.LoraConfig(
        **{"r": 2, "target_modules": ["q_proj"], "target_parameters": BOTH} | options
    )


def reward(completions, **_):
    return [float(sum(map(ord, text)) % 7) for text in completions]


def trainer_for(kind, model, folder, output, peft_config=None, sets=None, **settings):
    options = {"max_steps": 4, "learning_rate": 0.01, "per_device_train_batch_size": 2}
    options |= {"gradient_accumulation_steps": 2, "save_steps": 2, "logging_steps": 1}
    options |= {"use_cpu": True, "bf16": False, "disable_tqdm": True, "router_aux_loss_coef": 0.0}
    extra = {}
    if kind == "SFT":
        rows = {"text": TEXTS * 3}
        options |= {"packing": True, "max_length": 24}
    elif kind == "DPO":
        rows = {"prompt": TEXTS, "chosen": TEXTS[::-1], "rejected": TEXTS[1:] + TEXTS[:1]}
    else:
        rows, extra = {"prompt": TEXTS}, {"reward_funcs": reward}
        options |= {"num_generations": 2, "max_completion_length": 5, "beta": 0.1}
    transformers.set_seed(0)
    return getattr(trl, f"{kind}Trainer")(
        model=model,
        args=getattr(trl, f"{kind}Config")(str(output), **options | settings),
        processing_class=transformers.AutoTokenizer.from_pretrained(folder),
        peft_config=peft_config,
        **sets or {"train_dataset": datasets.Dataset.from_dict(rows)},
        **extra,
    )


def logged(trainer, key="loss"):
    return torch.tensor([entry[key] for entry in trainer.state.log_history if key in entry])


def logits(model):
    with torch.no_grad():
        return model.eval()(**batch()).logits


def weights(trainer):
    return {name: p for name, p in trainer.model.named_parameters() if p.requires_grad}


@pytest.mark.sampled(3)
@pytest.mark.parametrize(("kind", "form"), paired(KINDS, ["stock", "converted", "PeftModel"]))
def test_losses_equal_stock_pefts_and_the_export_and_a_resumed_run_agree(
    kind, form, folder, tmp_path
):
    def build(name, ours=True):
        model = replace_moe_layer(stock(folder)) if ours and form != "stock" else stock(folder)
        if form == "PeftModel":  # TRL then adds an adapter for the reference model.
            torch.manual_seed(0)
            trainer = trainer_for(kind, peft.get_peft_model(model, lora()), folder, tmp_path / name)
        else:
            trainer = trainer_for(kind, model, folder, tmp_path / name, lora())
        return attach(trainer) if ours else trainer

    (theirs := build("theirs", ours=False)).train()
    with torch.profiler.profile() as profile:
        logits((ours := build("ours")).model)
    assert not any("baddbmm" in e.name and e.name[-1] != "_" for e in profile.events())
    ours.train()
    assert len(logged(ours).unique()) == 4
    for key in ("loss", "grad_norm", *["kl"] * (kind == "GRPO")):
        torch.testing.assert_close(logged(ours, key), logged(theirs, key), rtol=1e-3, atol=1e-5)

    ours.save_model(tmp_path / "export")
    exported = peft.PeftModel.from_pretrained(stock(folder), tmp_path / "export")
    assert_close(logits(exported), logits(ours.model))
    assert not torch.allclose(logits(exported), logits(stock(folder)), atol=1e-2)

    (resumed := build("resumed")).train(str(tmp_path / "ours" / "checkpoint-2"))
    torch.testing.assert_close(weights(resumed), weights(ours), rtol=0, atol=0)


@pytest.mark.parametrize("kind", only(KINDS, "SFT"))
def test_our_balance_loss_takes_the_place_of_trls(kind, folder, tmp_path):
    def run(coef, **options):
        model = replace_moe_layer(stock(folder), **options)
        settings = {"router_aux_loss_coef": coef, "max_steps": 1, "save_strategy": "no"}
        attach(trainer := trainer_for(kind, model, folder, tmp_path, lora(), **settings)).train()
        return torch.cat([logged(trainer), logged(trainer, "grad_norm")])

    balanced, plain = run(0.0, balance_coef=1.0), run(0.0)
    assert torch.equal(run(1.0, balance_coef=1.0), balanced)
    assert balanced[1] != plain[1]
    assert run(1.0)[0] > plain[0] + 0.5  # With none of ours, TRL's stays.


@pytest.mark.sampled(3)
@pytest.mark.parametrize(("kind", "key", "idle"), [("DPO", "loss", 0.6931), ("GRPO", "kl", 0.0)])
def test_the_reference_model_has_the_policys_packed_experts(kind, key, idle, tmp_path):
    save_with_tokenizer(small(), folder := tmp_path / "model")
    tokenizer = transformers.AutoTokenizer.from_pretrained(
        folder, pad_token="<pad>", eos_token="<unk>"
    )
    tokenizer.save_pretrained(folder)

    def build(name):
        torch.manual_seed(0)
        model = add_lora(from_pretrained(folder, quantize="int4"), 2, 8)
        return trainer_for(kind, model, folder, tmp_path / name)

    (trainer := attach(build("whole"))).train()
    assert logged(trainer, key)[0] == pytest.approx(idle, abs=1e-4)
    assert abs(logged(trainer, key)[-1] - idle) > 1e-3
    (resumed := attach(build("resumed"))).train(str(tmp_path / "whole" / "checkpoint-2"))
    torch.testing.assert_close(weights(resumed), weights(trainer), rtol=0, atol=0)
    tuned = from_pretrained(tmp_path / "whole" / "checkpoint-4")
    with pytest.raises(ValueError, match=r"dense experts.*ref_model="):
        attach(again := trainer_for(kind, tuned, folder, tmp_path / "again", max_steps=1))
    quantize_experts(replace_moe_layer(again.ref_model), "int4")
    load_lora(again.ref_model, tmp_path / "whole" / "checkpoint-4")
    attach(again).train()
    assert logged(again, key)[0] == pytest.approx(idle, abs=1e-4)


def test_the_reference_model_is_rounded_as_the_policy_is(folder, tmp_path):
    model = set_expert_precision(add_lora(from_pretrained(folder), 2, 8), "int8")
    trainer = attach(trainer_for("DPO", model, folder, tmp_path))
    assert torch.equal(logits(trainer.ref_model), logits(model))
    trainer.train()
    assert torch.equal(logits(from_pretrained(tmp_path / "checkpoint-4")), logits(model))


def test_a_router_that_would_move_the_reference_model_is_refused(folder, tmp_path):
    trainer = trainer_for("DPO", from_pretrained(folder), folder, tmp_path, lora())
    trainer.model.get_base_model().model.layers[0].mlp.gate.requires_grad_()
    with pytest.raises(ValueError, match=r"gate trains beside.*modules_to_save"):
        attach(trainer)
    attach(
        trainer_for(
            "DPO", from_pretrained(folder), folder, tmp_path, lora(modules_to_save=["gate"])
        )
    )


@pytest.mark.parametrize("kind", ["DPO", "GRPO"])
def test_a_bias_that_would_move_the_reference_model_is_refused(kind, folder, tmp_path):
    model = replace_moe_layer(stock(folder), bias_rate=0.01)
    with pytest.raises(ValueError, match=r"bias_rate.*reference model"):
        attach(trainer_for(kind, model, folder, tmp_path, lora()))


def test_a_reference_model_that_would_route_otherwise_than_at_the_start_is_refused(
    folder, tmp_path
):
    def build(*adapter):
        return trainer_for(
            "DPO", from_pretrained(folder, router=Centered), folder, tmp_path, *adapter
        )

    with pytest.raises(ValueError, match=r"Centered.update would also move"):
        attach(build(lora()))
    with pytest.raises(
        ValueError, match=r"family's routers.*replace_moe_layer on trainer.ref_model"
    ):
        attach(trainer := build())
    replace_moe_layer((trainer := build()).ref_model, router=Centered)
    attach(trainer).train()
    assert logged(trainer, "loss")[0] == pytest.approx(0.6931, abs=1e-4)


def test_a_model_that_is_not_converted_resumes_with_its_experts(folder, tmp_path):
    whole, resumed = (attach(trainer_for("SFT", stock(folder), folder, tmp_path / n)) for n in "ab")
    whole.train()
    resumed.train(str(tmp_path / "a" / "checkpoint-2"))
    torch.testing.assert_close(weights(resumed), weights(whole), rtol=0, atol=0)


def test_the_sft_example_lowers_the_held_out_loss(folder, tmp_path):
    (text := tmp_path / "text.txt").write_text("the quick brown fox jumps over the lazy dog " * 8)
    main = runpy.run_path(str(EXAMPLES / "trl_sft.py"))["main"]
    flags = ["--model", folder, "--context", "32", "--lr", "0.02"]
    before, after = main([str(text), str(tmp_path / "out"), *flags])
    assert after < 0.9 * before
    assert (tmp_path / "out" / "adapter_config.json").exists()


def test_the_grpo_example_trains_on_the_rollouts_experts(folder, tmp_path):
    main = runpy.run_path(str(EXAMPLES / "trl_grpo.py"))["main"]
    trainer = main([str(tmp_path), "--model", folder, "--steps", "3", "--lr", "0.02"])
    model, (inputs, *_) = trainer.model.train(), trainer._buffered_inputs
    chosen = []
    for _ in range(2):
        with record_routing(model) as record:
            trainer.compute_loss(model, inputs)
        chosen.append(record[:, :-1].indices)
        for layer in model.get_base_model().model.layers:  # Which changes every free choice.
            layer.mlp.gate.weight.data.neg_()
    torch.testing.assert_close(*chosen)
