"""``attach`` in transformers' ``Trainer``."""

import os

import pytest
import torch
import torch.distributed as dist

from moe_torch import add_lora, merge_lora, update_bias, with_aux_loss
from moe_torch.distributed import parallelize
from moe_torch.hf import attach, from_pretrained, load_lora, replace_moe_layer, save_lora
from tests.distributed.ranks import Pool, mesh_of
from tests.hf.folders import samples
from tests.hf.models import assert_close, batch, tiny, transformers

pytest.importorskip("accelerate")
peft = pytest.importorskip("peft")

BOTH = ["experts.gate_up_proj", "experts.down_proj"]
ROWS = [
    {key: value[i] for key, value in batch(seed).items()} for seed in range(4) for i in range(3)
]


def trainer_for(model, folder, rows=ROWS, **settings):
    defaults = {
        "max_steps": 4,
        "per_device_train_batch_size": 2,
        "gradient_accumulation_steps": 2,
        "learning_rate": 0.02,
        "save_steps": 2,
        "logging_steps": 2,
        "use_cpu": True,
        "report_to": [],
        "disable_tqdm": True,
    }
    arguments = transformers.TrainingArguments(str(folder), **{**defaults, **settings})
    return transformers.Trainer(model, arguments, train_dataset=rows, eval_dataset=rows[:4])


def on_attention(model, **options):
    config = peft.LoraConfig(r=2, target_modules=["q_proj"], task_type="CAUSAL_LM", **options)
    return peft.get_peft_model(model, config)


def converted(family="mixtral"):
    return replace_moe_layer(tiny(family), bias_rate=0.02, balance_coef=0.1, noise="jitter")


def with_router():
    model = add_lora(converted(), 2, 4)
    model.model.layers[0].mlp.gate.requires_grad_()
    return model


def with_add_adapter():
    model = converted()
    model.add_adapter(peft.LoraConfig(r=2, target_modules=["q_proj"], target_parameters=BOTH))
    return model


def peft_with_router(model, **options):
    model = on_attention(model, **options)
    model.get_base_model().model.layers[0].mlp.gate.requires_grad_()
    return model


MODELS = {
    "add_adapter": with_add_adapter,
    "whole": converted,
    "native_bias": lambda: converted("deepseek_v3"),
    "lora": with_router,
    "peft": lambda: on_attention(converted()),
    "peft_on_experts": lambda: on_attention(converted("granitemoe"), target_parameters=BOTH),
    "dora_and_router": lambda: peft_with_router(converted(), use_dora=True),
}


@pytest.mark.parametrize("kind", MODELS)
def test_a_resumed_run_equals_an_unbroken_one(kind, tmp_path):
    unbroken = attach(trainer_for(MODELS[kind](), tmp_path / "unbroken"))
    unbroken.train()
    resumed = attach(trainer_for(MODELS[kind](), tmp_path / "resumed"))
    resumed.train(str(tmp_path / "unbroken" / "checkpoint-2"))
    final, start = unbroken.model.state_dict(), MODELS[kind]().state_dict()
    torch.testing.assert_close(resumed.model.state_dict(), final, rtol=0, atol=0)
    assert resumed.state.log_history[:2] == unbroken.state.log_history[:2]
    moving = [key for key in final if "correction" in key or ".adapter." in key]
    assert not any(torch.equal(final[key], start[key]) for key in moving)


@pytest.mark.parametrize("counts_tokens", [False, True])
def test_a_step_equals_that_of_a_plain_loop(counts_tokens, tmp_path):
    options = {"balance_coef": 0.5, "z_coef": 0.1, "bias_rate": 0.1}
    rows = [ROWS[0], ROWS[3], ROWS[6]]  # Of one length, so both ways of averaging agree.
    expected = replace_moe_layer(tiny(), **options).train()
    for row in rows:
        loss = expected(**{key: value[None] for key, value in row.items()}).loss
        (with_aux_loss(loss, expected) / 3).backward()
    torch.optim.SGD(expected.parameters(), 0.5).step()
    update_bias(expected)

    # The model's own loss is switched on, and must give way.
    model = replace_moe_layer(tiny(output_router_logits=True, router_aux_loss_coef=1.0), **options)
    settings = {"max_steps": 1, "per_device_train_batch_size": 1, "gradient_accumulation_steps": 3}
    settings.update(optim="sgd", learning_rate=0.5, max_grad_norm=0, save_strategy="no")
    rows = [{**row, "labels": torch.cat([torch.tensor([-100]), row["labels"][1:]])} for row in rows]
    trainer = attach(attach(trainer_for(model, tmp_path, rows, **settings)))
    trainer.model_accepts_loss_kwargs = counts_tokens
    trainer.train()
    assert_close(model.state_dict(), expected.state_dict())


def _train_on_two_ranks(folder, resume):
    rank = str(dist.get_rank())
    os.environ.update(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE="2", LOCAL_WORLD_SIZE="2")
    os.environ.update(MASTER_ADDR="127.0.0.1", OMP_NUM_THREADS="1")  # The group exists already.
    trainer = attach(trainer_for(_balanced(), folder, ROWS[::3], **_ONE_ROW, **_PLAIN_STEPS))
    trainer.train(resume)
    return {key: value.tolist() for key, value in trainer.model.state_dict().items()}


def _balanced():
    return add_lora(replace_moe_layer(tiny(), balance_coef=0.5, bias_rate=0.02), 2, 4)


_ONE_ROW = {"per_device_train_batch_size": 1}
_PLAIN_STEPS = {"optim": "sgd", "learning_rate": 0.2}


@pytest.fixture(scope="module")
def pool():
    with Pool(2) as ranks:  # Of its own, as a Trainer leaves global state behind.
        yield ranks


def _save_sharded_adapters(folder):
    model = parallelize(replace_moe_layer(tiny("granitemoe")), mesh_of(ep=2))
    torch.manual_seed(1)
    add_lora(model, 2, 4)
    with torch.no_grad():
        for layer in model.model.layers:
            layer.block_sparse_moe.experts.adapter.out_b.to_local().normal_().add_(dist.get_rank())
    save_lora(model, folder)
    with pytest.raises(ValueError, match="is sharded; load its checkpoint on one process"):
        merge_lora(model)
    with pytest.raises(ValueError, match="is sharded; call load_lora before"):
        load_lora(model, folder)
    return model(**batch()).logits.tolist()


def test_adapters_of_a_sharded_model_are_saved_whole(pool, tmp_path):
    (_, expected), _ = pool.run(_save_sharded_adapters, folder=tmp_path)
    loaded = peft.PeftModel.from_pretrained(tiny("granitemoe"), tmp_path)
    assert_close(loaded(**batch()).logits, torch.tensor(expected))


def test_two_ranks_train_and_resume_as_one_process_does(pool, tmp_path):
    settings = {"gradient_accumulation_steps": 4, **_ONE_ROW, **_PLAIN_STEPS}
    alone = attach(trainer_for(_balanced(), tmp_path / "alone", ROWS[::3], **settings))
    alone.train()
    unbroken = pool.run(_train_on_two_ranks, folder=tmp_path, resume=None)
    checkpoint = str(tmp_path / "checkpoint-2")
    resumed = pool.run(_train_on_two_ranks, folder=tmp_path / "resumed", resume=checkpoint)
    assert unbroken[0] == unbroken[1] == resumed[0] == resumed[1]
    state = {key: torch.tensor(value) for key, value in unbroken[0][1].items()}
    assert_close(state, alone.model.state_dict())


def test_statistics_are_logged(tmp_path):
    trainer = attach(trainer_for(converted(), tmp_path, save_strategy="no"), per_layer=True)
    trainer.train()
    log = trainer.state.log_history[1]
    layers = [log[f"moe/model.layers.{i}.mlp/max_over_mean"] for i in range(2)]
    assert log["moe/worst_max_over_mean"] == max(layers) > 1
    assert log["moe/max_over_mean"] == sum(layers) / 2
    assert log["moe/balance_loss"] > 0.5


def test_the_best_checkpoint_comes_back_with_adapters_and_biases(tmp_path):
    settings = {"eval_strategy": "steps", "eval_steps": 2, "load_best_model_at_end": True}
    settings.update(metric_for_best_model="loss", greater_is_better=True)
    trainer = attach(trainer_for(with_router(), tmp_path, **settings))
    trainer.train()
    first, last = (log["eval_loss"] for log in trainer.state.log_history if "eval_loss" in log)
    assert first > last
    assert trainer.evaluate()["eval_loss"] == first


def test_the_saved_model_is_an_adapter_that_peft_loads(tmp_path):
    model = add_lora(replace_moe_layer(tiny()), 2, 4)
    model.model.layers[0].mlp.gate.requires_grad_()
    trainer = attach(trainer_for(model, tmp_path, save_strategy="no"))
    trainer.train()
    trainer.save_model()
    loaded = peft.PeftModel.from_pretrained(tiny(), tmp_path)
    assert_close(loaded(**batch()).logits, model.eval()(**batch()).logits)


def test_saving_a_foreign_bias_must_be_asked_for(tmp_path):
    trainer = attach(trainer_for(converted(), tmp_path))
    with pytest.raises(ValueError, match="allow_stock_mismatch"):
        trainer.save_model()
    trainer.save_model(allow_stock_mismatch=True)
    assert (tmp_path / "model.safetensors").exists()
    with pytest.raises(ValueError, match="allow_stock_mismatch"):
        trainer.model.save_pretrained(tmp_path)


def test_a_checkpoint_of_other_adapters_is_refused(tmp_path):
    attach(trainer_for(add_lora(converted(), 2, 4), tmp_path, max_steps=2)).train()
    with pytest.raises(ValueError, match=r"in_a is \(5, 3, 16\) in the model but \(5, 2, 16\)"):
        attach(trainer_for(add_lora(converted(), 3, 4), tmp_path)).train(True)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: tiny("llama"), "no moe_torch router.*replace_moe_layer"),
        (
            lambda: add_lora(converted(), 2, 4).requires_grad_(False),
            "frozen.*add_lora or train_experts again",
        ),
        (lambda: replace_moe_layer(tiny(output_router_logits=True)), "pass balance_coef"),
    ],
)
def test_a_model_that_would_train_wrongly_is_refused(build, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        attach(trainer_for(build(), tmp_path))


def test_without_attach_a_peft_model_resumes_with_its_router(tmp_path):
    def build(name):
        torch.manual_seed(0)
        return trainer_for(peft_with_router(replace_moe_layer(tiny())), tmp_path / name)

    (whole := build("whole")).train()
    (resumed := build("resumed")).train(str(tmp_path / "whole" / "checkpoint-2"))
    torch.testing.assert_close(resumed.model.state_dict(), whole.model.state_dict(), rtol=0, atol=0)


def test_without_attach_the_first_checkpoint_of_add_lora_names_it(tmp_path):
    with pytest.raises(ValueError, match=r"moe_torch\.hf\.attach"):
        trainer_for(add_lora(replace_moe_layer(tiny()), 2, 4), tmp_path).train()


def test_what_no_checkpoint_could_hold_is_refused_before_the_first_step(tmp_path):
    model = replace_moe_layer(tiny("qwen3_moe"))
    model.model.layers[0].mlp.gate.norm_topk_prob = False
    with pytest.raises(ValueError, match="norm_topk_prob"):
        (trainer := attach(trainer_for(model, tmp_path))).train()
    assert trainer.state.global_step == 0


@pytest.mark.parametrize("source", ["fp8", "multimodal"])
def test_a_run_resumes_although_its_checkpoints_are_laid_out_as_its_source(source, tmp_path):
    if source == "fp8":
        samples.block_fp8(tmp_path / "in", "qwen3_moe")
    else:
        samples.multimodal("qwen3_5_moe").save_pretrained(tmp_path / "in")

    def build(name):
        model = from_pretrained(tmp_path / "in")
        for layer in model.model.layers:  # Frozen layers stay quantised in a checkpoint.
            layer.self_attn.requires_grad_(False)
        return attach(trainer_for(model, tmp_path / name))

    (whole := build("whole")).train()
    (resumed := build("resumed")).train(str(tmp_path / "whole" / "checkpoint-2"))
    torch.testing.assert_close(resumed.model.state_dict(), whole.model.state_dict(), rtol=0, atol=0)
    loaded = from_pretrained(tmp_path / "whole" / "checkpoint-4")
    assert_close(samples.logits(loaded), samples.logits(whole.model.eval()))


def test_all_linear_without_the_experts_is_pointed_out(tmp_path):
    config = peft.LoraConfig(target_modules="all-linear")
    with pytest.warns(UserWarning, match="no expert.*target_parameters"):
        attach(trainer_for(peft.get_peft_model(converted("granitemoe"), config), tmp_path))
