"""Pretrained models on a GPU: graphs, offloading and the trainer. A CPU rehearses what it can."""

from unittest import mock

import pytest
import torch

from moe_torch import add_lora, hf, set_expert_precision
from moe_torch.formats import packed
from moe_torch.formats.rounded import Rounded
from moe_torch.ops import fused, grouped, offload
from tests.conftest import DEVICES
from tests.formats.cases import FORMATS
from tests.gpu.test_layer import assert_near, assert_same, capture
from tests.hf.folders.samples import small
from tests.hf.models import transformers
from tests.hf.test_streaming import BOTH, trained
from tests.layers.toys import compiled, only

DEVICE = DEVICES[-1]
needs_gpu = pytest.mark.skipif(DEVICE == "cpu", reason="needs a GPU")
rehearsed = pytest.mark.long if DEVICE == "cpu" else lambda test: test


def load(folder, family="qwen3_moe", layers=2, **options):
    if not (folder / "config.json").exists():
        small(family, 128, num_hidden_layers=layers, initializer_range=0.05).save_pretrained(folder)
    return hf.from_pretrained(folder, **options).to(DEVICE)


def adapted(model):
    torch.manual_seed(0)
    return trained(add_lora(model, 4, 8))


def with_peft(model):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(target_modules=["o_proj"], target_parameters=BOTH)
    return trained(hf.accelerate_lora(peft.get_peft_model(model, config)))


def ids(rows=2, length=24):
    generator = torch.Generator().manual_seed(0)
    return torch.randint(2, 40, (rows, length), generator=generator).to(DEVICE)


def step(model):
    model.zero_grad()
    output = model.train()(ids(), labels=ids(), use_cache=False)
    output.loss.backward()
    return [output.logits.detach(), *(p.grad for p in model.parameters() if p.requires_grad)]


KINDS = {
    "dense": load,
    "packed": lambda folder: load(folder, quantize="nvfp4"),
    "adapted and packed": lambda folder: adapted(load(folder, quantize="int4")),
    "PEFT": lambda folder: with_peft(load(folder)),
    "rounded": lambda folder: set_expert_precision(adapted(load(folder)), "int4"),
    "offloaded": lambda folder: adapted(load(folder, offload=True)),
    "torch backend": lambda folder: hf.replace_moe_layer(load(folder), backend="torch"),
}


@pytest.mark.parametrize("kind", KINDS if DEVICE == "cuda" else only(KINDS, "adapted and packed"))
def test_a_static_cache_generates_what_a_dynamic_one_does(kind, tmp_path):
    """On a GPU, ``generate`` then compiles the model and replays it in CUDA graphs."""
    torch.compiler.reset()
    model, static = KINDS[kind](tmp_path).eval(), {"cache_implementation": "static"}
    if DEVICE == "cpu":
        static["compile_config"] = transformers.CompileConfig(True, None, "aot_eager", None)
        static["compile_config"]._compile_all_devices = True
    options = {"max_new_tokens": 6, "return_dict_in_generate": True, "output_logits": True}
    for prompts in (ids(4, 5)[:2], ids(4, 5)[2:]):  # The second replays the first one's graphs.
        expected = model.generate(prompts, **options).logits
        assert_near(model.generate(prompts, **options, **static).logits, expected, 1e-3)
    assert any("_compiled_call" in vars(module) for module in model.modules())


@pytest.mark.sampled(3)
@pytest.mark.parametrize("is_fused", [True, False])
@pytest.mark.parametrize("cause", [None, "offloaded", "torch backend"])
def test_the_compiler_is_told_which_operators_need_the_host(cause, is_fused, tmp_path):
    from torch._dynamo.backends.common import aot_autograd

    options = {"offload": True, "quantize": "int8"} if cause == "offloaded" else {}
    model = adapted(load(tmp_path, layers=1, **options))
    block, found = hf.replace_moe_layer(model, fused=is_fused).model.layers[0].mlp, []

    def note(graph, inputs):
        names = ("expert_mlp", "frozen_product", "grouped_")
        ours = (n.target for n in graph.graph.nodes if any(name in str(n.target) for name in names))
        found.append({torch.Tag.cudagraph_unsafe in operator.tags for operator in ours})
        return graph.forward

    needs_host = {"needs_host": lambda *_: cause == "torch backend"}
    with mock.patch.multiple(fused, **needs_host), mock.patch.multiple(grouped, **needs_host):
        run = compiled(block, backend=aot_autograd(fw_compiler=note))
        run(torch.randn(1, 5, 128, device=DEVICE, requires_grad=True)).sum().backward()
    # The composed path's adapters stay on the device beside offloaded weights.
    expected = {True, False} if cause == "offloaded" and not is_fused else {cause is not None}
    assert found == [expected] * 2


@torch.no_grad()
def test_a_capture_refuses_offloaded_experts(tmp_path):
    block = load(tmp_path, offload=True).eval().model.layers[0].mlp
    x = torch.randn(1, 600, 128, device=DEVICE)
    with pytest.raises(RuntimeError, match="cannot hold offloaded experts"):  # noqa: PT012
        if DEVICE == "cuda":
            capture(lambda: block(x))
        with mock.patch.multiple(offload, is_capturing=lambda _: True, _is_there=lambda *_: False):
            block(x)


@rehearsed
@pytest.mark.parametrize(("family", "quantize"), [("gpt_oss", None), ("qwen3_moe", "int8")])
def test_a_mapped_file_trains_as_resident_weights_do_behind_a_slow_stream(
    family, quantize, tmp_path
):
    expected = step(adapted(load(tmp_path, family, 4, quantize=quantize)))
    model = adapted(load(tmp_path, quantize=quantize, offload=True))
    for layer in model.model.layers if DEVICE == "cuda" else ():
        layer.mlp.experts.register_forward_pre_hook(lambda *_: torch.cuda._sleep(20_000_000))
    for checkpoints in (False, False, True):
        if checkpoints:
            model.gradient_checkpointing_enable()
        assert_near(step(model), expected, 1e-3)


@rehearsed
def test_offloaded_experts_take_16_bit_rows_under_autocast(tmp_path):
    blocks = [load(tmp_path, offload=offloaded).model.layers[0].mlp for offloaded in (True, False)]
    x = torch.randn(1, 40, 128, device=DEVICE, dtype=torch.bfloat16)
    with torch.autocast(DEVICE, torch.bfloat16):
        assert_near(*([block(x)] for block in blocks))


@rehearsed
def test_the_trainer_leaves_offloaded_experts_in_their_file(tmp_path):
    pytest.importorskip("peft", minversion="0.22")
    model = with_peft(load(tmp_path / "model", quantize="int4", offload=True))
    options = {"max_steps": 2, "save_strategy": "no", "bf16": True, "use_cpu": DEVICE == "cpu"}
    arguments = transformers.TrainingArguments(tmp_path / "run", report_to=[], **options)
    rows = [{"input_ids": row, "labels": row} for row in ids(16).cpu()]
    (trainer := hf.attach(transformers.Trainer(model, arguments, train_dataset=rows))).train()
    trainer.save_model()
    assert all(p.is_cpu for p in model.parameters() if p.dtype == torch.uint8)


@needs_gpu
@pytest.mark.parametrize("format", FORMATS)
def test_a_gpu_packs_and_rounds_as_a_cpu_does(format):
    torch.manual_seed(0)
    weight, a, b = (torch.randn(s) / 50 for s in [(4, 1024, 1024), (4, 8, 1024), (4, 1024, 8)])
    ours, theirs = (packed.pack(weight[0].to(device), format) for device in (DEVICE, "cpu"))
    assert_same([t if t is None else t.cpu() for t in ours], list(theirs))
    if format != "fp8":
        stacks = (
            Rounded(weight.to(d, torch.bfloat16), a.to(d), b.to(d), 2, format)
            for d in (DEVICE, "cpu")
        )
        assert_same(*(stack.dense(torch.bfloat16).cpu() for stack in stacks))


@rehearsed
@pytest.mark.parametrize(("family", "format"), [("gpt_oss", "mxfp4"), ("qwen3_moe", "fp8")])
@torch.no_grad()
def test_a_packed_folder_goes_to_the_device_and_back(family, format, tmp_path):
    model = load(tmp_path / "a", family, quantize=format, device_map={"": DEVICE})
    model.save_pretrained(tmp_path / "b")
    assert torch.equal(
        load(tmp_path / "b", device_map={"": DEVICE})(ids()).logits, model(ids()).logits
    )
