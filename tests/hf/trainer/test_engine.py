"""GRPO with ``use_vllm``. TRL's own code sends, and a stock model stands in for the engine."""

import tempfile
from pathlib import Path
from unittest import mock

import pytest
import torch

from moe_torch import add_lora, configure_routers, hf, quantize_experts, set_expert_precision
from tests.hf.folders import samples
from tests.hf.folders.samples import logits, small
from tests.hf.models import assert_close, save_with_tokenizer, transformers
from tests.hf.test_streaming import served
from tests.hf.trainer.test_trl import lora, trainer_for

from trl.generation.vllm_generation import VLLMGeneration  # isort: skip
from tests.layers.toys import paired


class Engine:
    """What TRL calls of a server's client, and of a model in its own process."""

    def __init__(self, folder):
        self.config = transformers.AutoConfig.from_pretrained(folder)
        self.weights, self.logits = {}, []
        self.llm_engine = self.model_executor = self.driver_worker = self.model_runner = self
        self.model = self

    def update_named_params(self, metadata, tensors):
        for described, (name, tensor) in zip(metadata, tensors, strict=True):
            assert described == (name, str(tensor.dtype).removeprefix("torch."), [*tensor.shape])
            self.load_weights([(name, tensor)])

    def load_weights(self, tensors):
        for name, tensor in tensors:
            assert tensor.is_contiguous()
            self.weights[name] = tensor.clone()

    def reload_weights(self, weights_iterator, is_checkpoint_format):
        assert is_checkpoint_format
        self.load_weights(weights_iterator)

    def reset_encoder_cache(self):
        """There is no encoder."""

    def reset_prefix_cache(self):
        with tempfile.TemporaryDirectory() as folder, torch.random.fork_rng():
            self.logits.append(served(self.weights.items(), self, Path(folder)))

    def generate(self, prompts, n, **_):
        ids = torch.randint(3, 28, (len(prompts) * n, 4)).tolist()
        return {"prompt_ids": prompts, "completion_ids": ids, "logprobs": [[[-3.0]] * 4] * len(ids)}


def prepared(model, folder):
    save_with_tokenizer(model, folder)
    options = {"pad_token": "<pad>", "eos_token": "<unk>"}
    transformers.AutoTokenizer.from_pretrained(folder, **options).save_pretrained(folder)
    return folder


def grpo(model, folder, config=None, mode="server"):
    engine = Engine(folder)

    def start(sender):
        sender.vllm_client = sender.llm = engine

    options = {"use_vllm": True, "vllm_mode": mode, "beta": 0.0, "max_steps": 2}
    options |= {"vllm_importance_sampling_correction": False, "save_strategy": "no"}
    with mock.patch.object(VLLMGeneration, "_init_vllm", start):
        return trainer_for("GRPO", model, folder, folder / "run", config, **options), engine


CASES = {
    "everything": ({}, lambda model: hf.replace_moe_layer(model, bias_rate=0.2), False),
    "add_lora": ({}, lambda model: add_lora(model, 2, 8), False),
    "add_lora over int4": ({"quantize": "int4"}, lambda model: add_lora(model, 2, 8), False),
    "PEFT for int4": ({"offload": True}, lambda model: set_expert_precision(model, "int4"), True),
}


def train_and_compare(folder, case, mode="server", **options):
    way, prepare, with_peft = CASES[case]
    torch.manual_seed(0)
    model = prepare(hf.from_pretrained(folder, **way | options))
    config = lora(target_modules=["o_proj"]) if with_peft else None
    trainer, engine = grpo(model, folder, config, mode)
    if mode == "server":
        hf.attach(trainer).train()
    else:  # Generating in this process needs vLLM itself.
        hf.attach(trainer).vllm_generation.sync_weights()
        for parameter in (p for p in model.parameters() if p.requires_grad):
            parameter.data += 0.02
    trainer.vllm_generation.sync_weights()
    expected = logits(trainer.model.eval())
    if mode == "colocate" or trainer.accelerator.is_main_process:
        assert_close(engine.logits[-1], expected)
        assert not torch.allclose(engine.logits[0], expected, atol=1e-3)


@pytest.mark.sampled(3)
@pytest.mark.parametrize(("case", "mode"), paired(CASES, ["server", "colocate"]))
def test_the_engine_gets_the_policy(case, mode, tmp_path):
    if "PEFT" in case:
        pytest.importorskip("peft", minversion="0.22")
    train_and_compare(prepared(small("deepseek_v3"), tmp_path), case, mode)


def test_an_engine_with_packed_experts_gets_them_packed_or_the_run_is_refused(tmp_path):
    folder = prepared(small("gpt_oss"), tmp_path)
    samples.gpt_oss(folder)
    trainer, engine = grpo(hf.from_pretrained(folder), folder, lora(target_parameters=None))
    with mock.patch.object(engine, "reset_prefix_cache"):
        hf.attach(trainer).vllm_generation.sync_weights()
    torch.testing.assert_close(engine.weights, samples.stored(folder), rtol=0, atol=0)
    with pytest.raises(ValueError, match=r"adapters on packed experts.*moe-torch merge"):
        hf.attach(grpo(add_lora(hf.from_pretrained(folder), 2, 4), folder)[0])
    samples.compressed_tensors(folder)
    with pytest.raises(ValueError, match=r"beside the experts are quantised.*moe-torch merge"):
        hf.attach(grpo(hf.from_pretrained(folder), folder, lora(target_parameters=None))[0])


def test_a_server_that_gets_only_the_adapter_must_hold_the_rest_of_the_policy(tmp_path):
    pytest.importorskip("trl", minversion="1.21")
    folder = prepared(small("deepseek_v3"), tmp_path)

    def attach(model):
        config = lora(target_modules=["o_proj"], target_parameters=None)
        trainer, _ = grpo(model, folder, config)
        trainer.vllm_generation.lora_sync = True  # As for a server with --enable-lora.
        hf.attach(trainer)

    attach(hf.from_pretrained(folder))
    for model, cause in [
        (hf.from_pretrained(folder, quantize="int4"), "packed"),
        (set_expert_precision(hf.from_pretrained(folder), "int4"), "rounded"),
        (hf.replace_moe_layer(hf.from_pretrained(folder), bias_rate=0.2), "biases"),
    ]:
        with pytest.raises(
            ValueError, match=f"only PEFT's adapter.*{cause}.*without --enable-lora"
        ):
            attach(model)


def test_an_engine_that_would_get_another_policy_is_refused(tmp_path):
    folder = prepared(small(), tmp_path)
    with pytest.raises(ValueError, match="routers lack bias_rate"):
        hf.attach(grpo(hf.replace_moe_layer(hf.from_pretrained(folder), bias_rate=0.1), folder)[0])
    configure_routers(model := hf.from_pretrained(folder), top_k=1)
    with pytest.raises(ValueError, match="routers lack top_k"):
        hf.attach(grpo(model, folder)[0])
    trainer, _ = grpo(add_lora(quantize_experts(hf.from_pretrained(folder), "int8"), 2, 4), folder)
    del trainer.vllm_generation  # Online DPO has code of its own.
    with pytest.raises(ValueError, match="would not send the adapters of add_lora"):
        hf.attach(trainer)


def test_a_trl_that_sends_in_another_way_is_refused(tmp_path):
    trainer, _ = grpo(hf.from_pretrained(folder := prepared(small(), tmp_path)), folder)
    with (
        mock.patch.object(VLLMGeneration, "sync_weights", VLLMGeneration.generate),
        pytest.raises(RuntimeError, match="attach with use_vllm"),
    ):
        hf.attach(trainer)
