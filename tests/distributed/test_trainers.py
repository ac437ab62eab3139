"""transformers' and TRL's trainers on real ranks, against the same trainers on one process."""

import os

import pytest
import torch
import torch.distributed as dist
from torch.testing import assert_close

from moe_torch import add_lora, hf
from moe_torch import distributed as md
from tests.distributed.models import Setup, assert_same, gradients, whole
from tests.distributed.ranks import Pool, mesh_of
from tests.hf.folders.samples import small
from tests.hf.models import save_with_tokenizer, tiny, transformers
from tests.hf.trainer.test_engine import CASES, prepared, train_and_compare
from tests.hf.trainer.test_trl import (
    TEXTS,
    datasets,
    logged,
    logits,
    lora,
    peft,
    stock,
    trainer_for,
)
from tests.layers.toys import only

TENSOR = {"tensor_dim": "tp"}
CLOSE = {"rtol": 1e-3, "atol": 1e-5}
MICROBATCHES = 4  # In a step, over all ranks.
WORDS = " ".join(TEXTS).split()
ROWS = [" ".join(WORDS[i % 9 : i % 9 + 1 + i % 4]) for i in range(24)]
long = pytest.mark.long


def _as_under_torchrun():
    rank, size = str(dist.get_rank()), str(dist.get_world_size())
    os.environ.update(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE=size, LOCAL_WORLD_SIZE=size)
    os.environ.update(MASTER_ADDR="localhost", OMP_NUM_THREADS="1")
    transformers.logging.disable_progress_bar()


@pytest.fixture(scope="module")
def run():
    """On ranks of its own, as a trainer leaves global state behind."""
    pools = {}

    def run(size, function, /, **kwargs):
        try:
            if size not in pools:
                pools[size] = Pool(size)
                pools[size].run(_as_under_torchrun)
            return [value for _, value in pools[size].run(function, **kwargs)]
        except BaseException:
            pools.pop(size).close()
            raise

    yield run
    for pool in pools.values():
        pool.close()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = save_with_tokenizer(tiny("qwen3_moe", num_experts=8), tmp_path_factory.mktemp("model"))
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokenizer.pad_token, tokenizer.eos_token = "<pad>", "<unk>"
    tokenizer.save_pretrained(folder)
    return folder


def _model(folder, method, setup=None, **options):
    if setup is not None:
        layout = {k: v for k, v in setup._asdict().items() if k not in ("sizes", "wrapper")}
        options |= {"mesh": mesh_of(**setup.shape), "parallel_options": layout}
    model = hf.from_pretrained(folder, quantize="int8" if method == "packed" else None, **options)
    torch.manual_seed(0)
    return add_lora(model, 2, 8) if method == "add_lora" else model


def _trainer(kind, method, model, folder, output, ranks=1, **settings):
    options = {"max_steps": 3, "gradient_accumulation_steps": MICROBATCHES // ranks}
    options |= {"adam_epsilon": 1e-3, "max_grad_norm": 0.1, "weight_decay": 0.1, "warmup_steps": 1}
    options |= {"eval_strategy": "steps", "eval_steps": 3, "per_device_eval_batch_size": 1}
    rows = {"prompt": ROWS, "chosen": ROWS[::-1], "rejected": ROWS[1:] + ROWS[:1]}
    if kind == "GRPO":
        rows = {"prompt": ROWS}
        options |= {"eval_strategy": "no"}
    elif kind == "SFT":
        rows, options["packing"] = {"text": ROWS}, False
    data = datasets.Dataset.from_dict(rows)
    # The last batch of the evaluation is short, and trainers fill it.
    sets = {"train_dataset": data, "eval_dataset": data.select([3] * 5)}
    adapter = lora() if method in ("peft", "packed") else None
    return trainer_for(kind, model, folder, output, adapter, sets, **options | settings)


def _ours(kind, method, folder, output, setup=None, **settings):
    model, ranks = _model(folder, method, setup), setup.ranks if setup else 1
    trainer = _trainer(kind, method, model, folder, output, ranks, **settings)
    if setup and setup.wrapper == "fsdp":
        md.fsdp(trainer.model, units=model.model.layers)
    return hf.attach(trainer)


def _finish(trainer, resume=None, export=None):
    trainer.train(resume and str(resume))
    if export:
        trainer.save_model(str(export))
    logs = {key: logged(trainer, key)[-1 if resume else 0 :] for key in ("loss", "grad_norm")}
    logs["eval_loss"] = logged(trainer, "eval_loss")
    for module in trainer.model.modules():
        getattr(module, "reshard", lambda: None)()
    trained = {n: whole(p) for n, p in trainer.model.named_parameters() if p.requires_grad}
    return [{key: value.numpy() for key, value in each.items()} for each in (logs, trained)]


def _train(resume=None, export=None, **arguments):
    return _finish(_ours(**arguments), resume, export)


def _assert_same_run(found, expected, steps=slice(None)):
    (logs, trained), (expected_logs, expected_trained) = (
        [{key: torch.from_numpy(value) for key, value in each.items()} for each in run]
        for run in (found, expected)
    )
    assert_close(logs, {key: value[steps] for key, value in expected_logs.items()}, **CLOSE)
    assert_same(trained, expected_trained, **CLOSE)


def _exported(method, folder, export):
    if method == "full":
        return stock(export)
    base = _model(folder, method) if method == "packed" else stock(folder)
    return peft.PeftModel.from_pretrained(base, export)


SPARE = {"spare_experts": 1, "flops_per_byte": 0}


@pytest.mark.filterwarnings("ignore:FSDP of torch")
@pytest.mark.parametrize(
    ("kind", "method", "first", "second"),
    [
        ("SFT", "peft", Setup("ep2", **SPARE), Setup("tp2", "fsdp", (), **TENSOR)),
        *(
            pytest.param(*case, marks=long)
            for case in [
                ("SFT", "full", Setup("ep2"), Setup("tp2", "fsdp", (), **TENSOR)),
                ("SFT", "packed", Setup("ep2", "fsdp"), Setup("ep2", **SPARE)),
                ("SFT", "full", Setup("ep4"), Setup("ep2", "fsdp")),
                ("SFT", "peft", Setup("ep2 tp2", "fsdp", **TENSOR), Setup("ep2", **SPARE)),
                ("SFT", "packed", Setup("dp2 ep2"), Setup("ep2", "fsdp")),
                ("SFT", "full", Setup("dp2 ep2", "fsdp"), Setup("tp2", "ddp", (), **TENSOR)),
                ("SFT", "peft", Setup("ep2 tp2", **TENSOR), Setup("ep2", "fsdp", **SPARE)),
                ("SFT", "packed", Setup("ep2", "fsdp", **SPARE), Setup("ep4", **SPARE)),
                ("SFT", "add_lora", Setup("ep2 tp2", **TENSOR), Setup("ep2", "fsdp")),
                ("SFT", "add_lora", Setup("dp2 ep2", "fsdp"), Setup("ep2")),
                ("DPO", "peft", Setup("ep2", "fsdp"), Setup("ep4")),
                ("DPO", "peft", Setup("ep2"), Setup("dp2 ep2", "fsdp")),
                ("DPO", "full", Setup("ep2"), Setup("dp2 ep2", "fsdp")),
            ]
        ),
    ],
    ids=str,
)
def test_three_steps_equal_one_processs_and_resume_on_other_ranks(
    kind, method, first, second, folder, run, tmp_path
):
    if method == "peft" and (first.tensor_dim or second.tensor_dim):
        pytest.importorskip("peft", "0.22")
    common = {"kind": kind, "method": method, "folder": folder}
    if method in ("full", "peft"):  # Which stock transformers and PEFT can run.
        one = _trainer(model=stock(folder), output=tmp_path / "one", **common)
    else:
        one = _ours(output=tmp_path / "one", **common)
    expected = _finish(one)
    assert (expected[0]["grad_norm"] > 0.1).all(), "nothing was clipped"

    paths = {"output": tmp_path / "first", "export": tmp_path / "export"}
    for found in run(first.ranks, _train, setup=first, **paths, **common):
        _assert_same_run(found, expected)
    assert_close(logits(_exported(method, folder, paths["export"])), logits(one.model), **CLOSE)

    paths = {"output": tmp_path / "second", "resume": tmp_path / "first" / "checkpoint-2"}
    for found in run(second.ranks, _train, setup=second, **paths, **common):
        _assert_same_run(found, expected, slice(-1, None))
    _assert_same_run(_train(**paths, **common), expected, slice(-1, None))


def _plain(folder, output, setup=None):
    """transformers' own trainer, with our losses and bias, checkpointing and the best model."""
    model = hf.replace_moe_layer(_model(folder, "full", setup), balance_coef=0.1, bias_rate=0.01)
    ids = torch.randint(2, 40, (24, 6), generator=torch.Generator().manual_seed(0)).tolist()
    data = datasets.Dataset.from_dict({"input_ids": ids, "labels": ids})
    options = {"max_steps": 3, "learning_rate": 0.01, "adam_epsilon": 1e-3, "logging_steps": 1}
    options |= {"per_device_train_batch_size": 2, "per_device_eval_batch_size": 1}
    options |= {"gradient_accumulation_steps": MICROBATCHES // (setup.ranks if setup else 1)}
    options |= {"eval_strategy": "steps", "save_steps": 1, "use_cpu": True, "disable_tqdm": True}
    # The highest loss, so that the best model is not the last.
    options |= {"load_best_model_at_end": True, "greater_is_better": True, "save_total_limit": 1}
    arguments = transformers.TrainingArguments(str(output), gradient_checkpointing=True, **options)
    trainer = transformers.Trainer(model, arguments, train_dataset=data, eval_dataset=data)
    if setup and setup.wrapper == "fsdp":
        md.fsdp(model, units=model.model.layers)
    logs, trained = _finish(hf.attach(trainer))
    assert trainer.state.best_model_checkpoint.endswith("checkpoint-1")
    assert trainer.evaluate()["eval_loss"] == pytest.approx(logs["eval_loss"][0])
    logs["load"] = logged(trainer, "moe/max_over_mean").numpy()
    return logs, trained | {n: b.numpy() for n, b in model.named_buffers() if "bias" in n}


@pytest.mark.parametrize("wrapper", ["ddp", pytest.param("fsdp", marks=long)])
def test_the_plain_trainer_balances_and_goes_back_to_its_best_model(wrapper, folder, run, tmp_path):
    expected = _plain(folder, tmp_path / "one")
    for found in run(2, _plain, folder=folder, output=tmp_path, setup=Setup("ep2", wrapper)):
        _assert_same_run(found, expected)


def _grpo(folder, output, setup):
    """Against transformers' own DDP, in which each rank samples the same completions."""
    common = {"kind": "GRPO", "method": "peft", "folder": folder, "output": output}
    common |= {"save_strategy": "no"}
    expected = _finish(_trainer(model=stock(folder), ranks=2, **common))
    _assert_same_run(_train(setup=setup, **common), expected)


@long
@pytest.mark.parametrize("wrapper", ["ddp", "fsdp"])
def test_grpo_generates_and_trains_as_without_expert_parallelism(wrapper, folder, run, tmp_path):
    run(2, _grpo, folder=folder, output=tmp_path, setup=Setup("ep2", wrapper))


def _refuse(folder, output):
    def build(method="full", setup=Setup("ep2"), change=lambda model: model, **settings):  # noqa: B008
        model = change(_model(folder, method, setup))
        return _trainer("SFT", method, model, folder, output, 2, **settings)

    def sharded(model):
        return md.fsdp(model, units=model.model.layers)

    for message, options in {
        "optim='adafactor'": {"optim": ["adamw_torch", "adafactor"][dist.get_rank()]},
        "save_on_each_node": {"save_on_each_node": True},
        "leave even_batches on": {"accelerator_config": {"even_batches": False}},
        "leave replicated_dim out": {"setup": Setup("ep2", replicated_dim="ep")},
        "FSDP does not cover": {"method": "peft", "change": sharded},
    }.items():
        trainer = build(**options)
        with pytest.raises(ValueError, match=message):
            hf.attach(trainer)
    trainer = build()
    wrapper = md.ddp(trainer.model)
    with pytest.raises(ValueError, match="leave ddp out"):
        hf.attach(trainer)
    del wrapper
    with pytest.raises(ValueError, match="cannot resume from it"):
        hf.attach(build()).train(str(output / "checkpoint-2"))
    with pytest.raises((ValueError, RuntimeError), match="attach"):
        build().train()


def test_what_we_cannot_drive_is_refused_on_every_rank(folder, run, tmp_path):
    _ours("SFT", "full", folder, tmp_path, max_steps=2).train()
    run(2, _refuse, folder=folder, output=tmp_path)


def _by_transformers(folder, sizes):
    hf.register()
    config = transformers.distributed.DistributedConfig(ep_implementation="moe_torch", **sizes)
    load = transformers.AutoModelForCausalLM.from_pretrained
    batches = dist.get_world_size() // sizes.get("tp_size", 1)
    ids = torch.randint(2, 40, (batches, 2, 5), generator=torch.Generator().manual_seed(0))
    alone, own = stock(folder).train(), ids[dist.get_rank() * batches // dist.get_world_size()]
    (sum(alone(each, labels=each).loss for each in ids) / batches).backward()
    for experts in ("eager", "grouped_mm", "moe_torch"):
        model = load(folder, distributed_config=config, experts_implementation=experts).train()
        with torch.profiler.profile() as profile:
            model(own, labels=own).loss.backward()
        assert "moe.dispatch" in {event.name for event in profile.events()}
        assert_same(gradients(model), gradients(alone), rtol=1e-4, atol=1e-5)


@pytest.mark.sampled(2)
@pytest.mark.parametrize(
    "sizes",
    [
        {"fsdp_size": 2, "ep_size": 2},
        {"tp_size": 2, "ep_size": 2},
        pytest.param({"fsdp_size": 2, "tp_size": 2, "ep_size": 4}, marks=long),
        pytest.param({"fsdp_size": 4, "ep_size": 2}, marks=long),
    ],
    ids=str,
)
def test_distributed_config_takes_our_exchange_by_name(sizes, folder, run):
    pytest.importorskip("transformers.distributed.expert_parallel")
    ranks = sizes.get("fsdp_size", 1) * sizes.get("tp_size", 1)
    run(ranks, _by_transformers, folder=folder, sizes=sizes)


def _feed_an_engine(folder, case):
    train_and_compare(folder, case, mesh=mesh_of(ep=2), offload=False)


@pytest.mark.sampled(2)
@pytest.mark.parametrize("case", only(CASES, "add_lora over int4", "everything"))
def test_the_engine_gets_whole_weights(case, run, tmp_path):
    run(2, _feed_an_engine, folder=prepared(small("deepseek_v3"), tmp_path), case=case)
