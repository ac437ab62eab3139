"""``attach`` under the ``Trainer``'s own DeepSpeed and FSDP2."""

import os
import runpy
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import moe_torch
from moe_torch import hf
from moe_torch.distributed import parallelize
from tests.distributed.ranks import Pool, mesh_of
from tests.hf.folders.samples import logits, small, stock
from tests.hf.models import save_with_tokenizer, transformers
from tests.integrations import cases
from tests.layers.router.stateful import Centered

accelerate = pytest.importorskip("accelerate")
peft = pytest.importorskip("peft")

long = pytest.mark.long
BOTH = ["experts.gate_up_proj", "experts.down_proj"]
IDS = torch.randint(2, 40, (24, 8), generator=torch.Generator().manual_seed(0))
ROWS = [{"input_ids": row, "labels": row} for row in IDS]


def with_peft(model):
    config = peft.LoraConfig(r=2, target_modules=["o_proj"], target_parameters=BOTH)
    return with_router(peft.get_peft_model(model, config))


def with_router(model):
    for name, parameter in model.named_parameters():
        if name.endswith("gate.weight"):
            parameter.requires_grad_()
        if name.endswith("model.norm.weight"):  # It is frozen, and must be saved all the same.
            parameter.data.mul_(1.5)
    return model


# The keywords of loading, and what is then done to the model.
KINDS = {
    "whole": ({}, lambda model: model),
    "own router": ({"router": Centered}, lambda model: model),
    "lora": ({}, lambda model: with_router(moe_torch.add_lora(model, 2, 4))),
    "peft": ({}, with_peft),
    "packed": ({"quantize": "int8"}, with_peft),
    "chosen": ({}, lambda model: moe_torch.train_experts(model, {"model.layers.1.mlp": [1, 2, 5]})),
}


def model_of(kind, base):
    options, change = KINDS[kind]
    model = hf.replace_moe_layer(
        hf.from_pretrained(base, **options), bias_rate=0.01, balance_coef=0.3
    )
    torch.manual_seed(0)
    return change(model)


def trainer_of(model, way, folder, ranks, **settings):
    """Each step sees the same microbatches, on any number of ranks."""
    size = dist.get_world_size() if way else 1
    settings |= {"use_cpu": not way.startswith("zero")}
    if way.startswith("zero"):
        auto = (
            "train_micro_batch_size_per_gpu",
            "gradient_accumulation_steps",
            "gradient_clipping",
        )
        zero = {"stage": int(way[-1]), "stage3_param_persistence_threshold": 0}
        settings["deepspeed"] = dict.fromkeys(auto, "auto") | {"zero_optimization": zero}
        settings["deepspeed"]["bf16"] = {"enabled": "auto"}
        transformers.training_args.is_torch_bf16_gpu_available = lambda: True
    arguments = transformers.TrainingArguments(
        str(folder),
        max_steps=3,
        per_device_train_batch_size=1,
        gradient_accumulation_steps=2 * ranks // size,
        learning_rate=0.02,
        adam_epsilon=0.01,
        optim="adamw_torch",
        max_grad_norm=0.05,
        save_steps=1,
        logging_steps=1,
        train_sampling_strategy="sequential",
        report_to=[],
        disable_tqdm=True,
        **settings,
    )
    trainer = transformers.Trainer(model, arguments, train_dataset=ROWS, eval_dataset=ROWS[:2])
    if way.startswith("fsdp"):
        use_fsdp(trainer, int(way[-1]))
    return hf.attach(trainer)


def use_fsdp(trainer, version):
    """accelerate switches FSDP on only for a GPU. From there on, all that runs is its own."""
    wrapping = {
        "auto_wrap_policy": "transformer_based_wrap",
        "sync_module_states": None if version == 2 else False,
    }
    plugin = accelerate.FullyShardedDataParallelPlugin(fsdp_version=version, **wrapping)
    state = trainer.accelerator.state
    if trainer.args.bf16:
        plugin.set_mixed_precision("bf16")
    state.distributed_type, state.fsdp_plugin = accelerate.DistributedType.FSDP, plugin
    accelerate.PartialState().distributed_type = accelerate.DistributedType.FSDP
    trainer.is_fsdp_enabled = True


def start(way):
    cases.as_under_torchrun()
    os.environ.update(DS_ACCELERATOR="cpu", ACCELERATE_USE_DEEPSPEED=str(way.startswith("zero")))
    # Without a GPU, accelerate would take each rank under DeepSpeed for the only one.
    accelerate.state.get_torch_accelerator_backend = lambda: ("cpu", torch.cpu)
    accelerate.state.get_distributed_backend = lambda device_type: "gloo"


def train(way, kind, home, resume):
    start(way)
    folder = home / ("resumed" if resume else "run")
    trainer = trainer_of(model_of(kind, home / "base"), way, folder, dist.get_world_size())
    trainer.train(resume and str(home / "run" / "checkpoint-1"))
    trainer.save_model(folder / "out", allow_stock_mismatch=True)
    return trainer.state.log_history[-2]


def cases_of(ways, short):
    every = [(way, kind, 2) for way in ways for kind in KINDS if (way, kind) != ("zero3", "packed")]
    every += [(way, "whole", 4) for way in ways]
    return [pytest.param(*case, marks=() if case in short else long) for case in every]


@pytest.mark.parametrize(
    ("way", "kind", "ranks"),
    cases_of(
        ["fsdp2", "zero1", "zero2", "zero3"],
        [("fsdp2", "peft", 2), ("zero3", "whole", 2), ("zero2", "packed", 2)],
    ),
)
def test_it_equals_one_process_resumes_and_exports(way, kind, ranks, tmp_path):
    if way.startswith("zero"):
        pytest.importorskip("deepspeed")
    base = small("deepseek_v3", 32, num_hidden_layers=2)
    base.save_pretrained(tmp_path / "base")
    (plain := trainer_of(model_of(kind, tmp_path / "base"), "", tmp_path / "plain", ranks)).train()
    expected, logged = logits(plain.model.eval()), plain.state.log_history[-2]
    assert logged["grad_norm"] > 0.05
    assert not expected.allclose(logits(model_of(kind, tmp_path / "base").eval()), atol=1e-3)
    found = []
    for resume in (False, True):
        with Pool(ranks) as pool:  # DeepSpeed and accelerate keep state in the process.
            log = pool.run(train, way=way, kind=kind, home=tmp_path, resume=resume)[0][1]
        for key in ("grad_norm", "moe/max_over_mean"):
            assert log[key] == pytest.approx(logged[key], rel=1e-3)
        folder = tmp_path / ("resumed" if resume else "run") / "out"
        found.append(logits(hf.from_pretrained(folder, router=KINDS[kind][0].get("router")).eval()))
        cases.assert_close(found[-1], expected)
    assert torch.equal(*found)
    if kind == "whole":
        cases.assert_close(logits(stock(folder)), expected)
    elif kind != "own router":
        saved = Path(folder, "adapter_model.safetensors").stat().st_size
        assert saved < 0.5 * Path(tmp_path, "base", "model.safetensors").stat().st_size


def refuses(way, home):
    start(way)
    base, models = home / "base", {}
    models["leave parallelize out"] = parallelize(hf.from_pretrained(base), mesh_of(ep=2))
    models["is offloaded"] = moe_torch.add_lora(hf.from_pretrained(base, offload=True), 2, 4)
    if way == "zero3":
        models["cannot partition packed"] = moe_torch.add_lora(
            hf.from_pretrained(base, quantize="int8"), 2, 4
        )
    if way == "fsdp1":
        models = {"FSDP 1": hf.from_pretrained(base)}
    for message, model in models.items():
        with pytest.raises(ValueError, match=message) as kept:
            trainer_of(model, way, home, 2)
        accelerate.state.AcceleratorState._reset_state(True)
    if way == "zero3":  # The error keeps the arguments, and so their config, alive.
        assert kept
        for load in (hf.from_pretrained, lambda path: hf.replace_moe_layer(stock(path))):
            with pytest.raises(ValueError, match="before you make the TrainingArguments"):
                load(base)


@pytest.mark.parametrize("way", ["fsdp2", pytest.param("fsdp1", marks=long), "zero3"])
def test_what_cannot_work_is_refused(way, tmp_path):
    if way.startswith("zero"):
        pytest.importorskip("deepspeed")
    small().save_pretrained(tmp_path / "base")
    with Pool(2) as pool:
        pool.run(refuses, way=way, home=tmp_path)


def run_example(arguments):
    start("zero")
    runpy.run_path(str(Path(__file__).parents[2] / "examples" / "in_deepspeed.py"))["main"](
        arguments
    )


@long
def test_the_example_writes_a_folder_that_stock_transformers_loads(tmp_path):
    pytest.importorskip("deepspeed")
    base, text, out = (
        save_with_tokenizer(small(), tmp_path / "base"),
        tmp_path / "text",
        tmp_path / "out",
    )
    text.write_text("the quick brown fox " * 8)
    with Pool(2) as pool:
        pool.run(run_example, arguments=[str(text), str(out), "--model", base, "--context", "8"])
    assert not logits(stock(out)).allclose(logits(stock(base)), atol=1e-3)
    assert (out / "tokenizer.json").exists()


def train_in_bf16(way, home):
    start(way)
    arguments = {
        "bf16": True,
        "load_best_model_at_end": True,
        "eval_strategy": "steps",
        "eval_steps": 1,
    }
    trainer = trainer_of(
        model := model_of("own router", home / "base"), way, home / "run", 2, **arguments
    )
    trainer.train()
    trainer.save_model(home / "out", allow_stock_mismatch=True)
    state = {
        name: t.clone() for name, t in model.named_buffers() if name.endswith(("center", "bias"))
    }
    return state, trainer.state.best_model_checkpoint


@long
@pytest.mark.parametrize("way", ["fsdp2", "zero2", "zero3"])
def test_in_bf16_the_routers_state_stays_wide_and_the_best_model_comes_back(way, tmp_path):
    if way.startswith("zero"):
        pytest.importorskip("deepspeed")
    small("deepseek_v3", 32, num_hidden_layers=2).save_pretrained(tmp_path / "base")
    with Pool(2) as pool:
        state, best = pool.run(train_in_bf16, way=way, home=tmp_path)[1][1]
    assert all(t.dtype == torch.float32 and t.ne(t.bfloat16()).any() for t in state.values())
    loaded = [
        hf.from_pretrained(path, router=Centered).state_dict() for path in (best, tmp_path / "out")
    ]
    torch.testing.assert_close(*loaded, rtol=0, atol=0)
    torch.testing.assert_close({name: loaded[0][name] for name in state}, state, rtol=0, atol=0)
