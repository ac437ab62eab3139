"""PEFT, ``Trainer``, TRL and ``generate`` over packed experts, against expanded ones."""

import copy

import pytest
import torch

from moe_torch import add_lora, dequantize_experts, quantize_experts
from moe_torch.hf import attach, from_pretrained, load_lora, save_lora
from tests.hf.folders import samples
from tests.hf.folders.samples import logits, small
from tests.hf.folders.test_loading import experts_of
from tests.hf.models import assert_close, batch, gradients, save_with_tokenizer, transformers
from tests.hf.peft.test_accelerate import config, peft, randomized, step
from tests.hf.trainer.test_attach import trainer_for
from tests.layers.toys import only

READS_PACKED = tuple(map(int, peft.__version__.split(".")[:2])) >= (0, 22)
new_peft = pytest.mark.skipif(not READS_PACKED, reason="needs PEFT 0.22")
published = pytest.mark.parametrize("publish", [samples.compressed_tensors, samples.gpt_oss])


def with_peft(model, **options):
    return randomized(peft.get_peft_model(model, config(**options))).train()


@new_peft
@published
@pytest.mark.parametrize("offload", [False, True])
@pytest.mark.parametrize("checkpointing", [None, False, True])
def test_pefts_lora_and_a_router_have_stocks_gradients(publish, offload, checkpointing, tmp_path):
    theirs, ours = publish(tmp_path), from_pretrained(tmp_path, offload=offload)
    models = [with_peft(model) for model in (ours, theirs)]
    for model in models:
        for name, parameter in model.named_parameters():
            if name.endswith(("gate.weight", "router.weight")):
                parameter.requires_grad_()
    if checkpointing is not None:
        ours.gradient_checkpointing_enable({"use_reentrant": checkpointing})
    (_, got), (_, expected) = map(step, models)
    assert len(got) == 14
    assert_close(got, expected)
    assert experts_of(ours)[0].down_proj.dtype == torch.uint8


@pytest.mark.skipif(READS_PACKED, reason="needs an older PEFT")
def test_an_older_peft_raises(tmp_path):
    samples.compressed_tensors(tmp_path)
    with pytest.raises(ValueError, match="dimensional Parameter"):
        with_peft(from_pretrained(tmp_path))


@new_peft
def test_packing_under_pefts_lora_equals_packing_before_it(tmp_path):
    small().save_pretrained(tmp_path)
    later = quantize_experts(with_peft(from_pretrained(tmp_path)), "int4")
    assert_close(step(later), step(with_peft(from_pretrained(tmp_path, quantize="int4"))))


@new_peft
@published
def test_adapters_pass_between_packed_and_stock_models(publish, tmp_path):
    twin = publish(tmp_path / "model")
    ours = with_peft(from_pretrained(tmp_path / "model"), target_modules=[]).eval()
    ours.save_pretrained(tmp_path / "peft")
    own = load_lora(from_pretrained(tmp_path / "model"), tmp_path / "peft")
    save_lora(own, tmp_path / "own")
    assert (logits(ours) - logits(twin)).abs().max() > 0.1
    for adapter in ("peft", "own"):
        for base in (copy.deepcopy(twin), from_pretrained(tmp_path / "model")):
            loaded = peft.PeftModel.from_pretrained(base, tmp_path / adapter)
            assert_close(logits(loaded), logits(ours))
    with ours.disable_adapter():
        assert_close(logits(ours), logits(twin))


@new_peft
@published
def test_pefts_merge_says_that_it_expands(publish, tmp_path):
    publish(tmp_path)
    model = with_peft(from_pretrained(tmp_path)).eval()
    expected = logits(model)
    with pytest.warns(UserWarning, match="expanded the packed experts"):
        model.merge_and_unload().save_pretrained(tmp_path / "merged")
    assert_close(logits(samples.stock(tmp_path / "merged")), expected)
    with pytest.raises(ValueError, match="is offloaded"):
        with_peft(from_pretrained(tmp_path, offload=True)).merge_and_unload()


@published
def test_generate_gives_stocks_text(publish, tmp_path):
    twin, inputs = publish(tmp_path), batch()
    options = {"attention_mask": inputs["attention_mask"][:2], "max_new_tokens": 8}
    got, mapped, expected = (
        model.generate(inputs["input_ids"][:2], do_sample=False, **options)
        for model in (from_pretrained(tmp_path), from_pretrained(tmp_path, offload=True), twin)
    )
    assert torch.equal(got, expected)
    assert torch.equal(mapped, expected)


@pytest.mark.long
@pytest.mark.parametrize("offload", [False, True])
def test_a_whole_model_compiles(offload, tmp_path):
    samples.compressed_tensors(tmp_path)
    torch.compiler.reset()
    model = add_lora(from_pretrained(tmp_path, offload=offload), 2, 4).train()
    expected = step(model)
    model.compile(fullgraph=True, backend="aot_eager")
    assert_close(step(model), expected)


ADAPTERS = {
    "none": lambda model: model,
    "add_lora": lambda model: add_lora(model, 2, 4),
    "peft": lambda model: peft.get_peft_model(model, config(task_type="CAUSAL_LM")),
}


@pytest.mark.sampled(3)
@pytest.mark.parametrize("offload", only([False, True], True))
@pytest.mark.parametrize("kind", ["none", "add_lora", pytest.param("peft", marks=new_peft)])
def test_trainer_follows_the_twin_and_resumes(kind, offload, tmp_path):
    samples.compressed_tensors(tmp_path / "model")

    def train(name, expand=False, checkpoint=None):
        model = from_pretrained(tmp_path / "model", offload=offload and not expand)
        transformers.set_seed(0)
        model = ADAPTERS[kind](dequantize_experts(model) if expand else model)
        attach(trainer_for(model, tmp_path / name, optim="sgd")).train(checkpoint)
        return {name: model.get_parameter(name) for name in gradients(model)}

    unbroken = train("unbroken")
    assert_close(unbroken, train("twin", expand=True))
    resumed = train("resumed", checkpoint=str(tmp_path / "unbroken" / "checkpoint-2"))
    torch.testing.assert_close(resumed, unbroken, rtol=0, atol=0)


@pytest.mark.sampled(3)
@new_peft
@pytest.mark.parametrize("kind", ["SFT", "DPO", "GRPO"])
def test_trls_trainers_follow_stock(kind, tmp_path):
    from tests.hf.trainer import test_trl as trl

    folder = save_with_tokenizer(small(), tmp_path)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokenizer.pad_token, tokenizer.eos_token = "<pad>", "<unk>"
    tokenizer.save_pretrained(folder)
    twin, runs = samples.compressed_tensors(tmp_path), []
    packed = from_pretrained(folder, offload=kind == "DPO")
    for model, prepare in ((packed, attach), (twin, lambda trainer: trainer)):
        settings = {"max_steps": 2, "optim": "sgd", "learning_rate": 0.5}
        prepare(
            trl.trainer_for(kind, model, folder, tmp_path / "out", trl.lora(), **settings)
        ).train()
        runs.append({name: model.get_parameter(name) for name in gradients(model)})
    assert_close(*runs)
    assert all(weight.any() for weight in runs[0].values())
