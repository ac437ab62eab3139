"""``offload=True``: experts that stay in a mapped file."""

import ctypes
import mmap
import re
import sys
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from unittest import mock

import pytest
import torch

from moe_torch import add_lora, dequantize_experts, merge_lora, quantize_experts, record_routing
from moe_torch.hf import from_pretrained
from moe_torch.hf.folders.reading import Reader
from moe_torch.ops import offload
from tests.hf.folders import samples
from tests.hf.folders.samples import contents, edit, logits, small
from tests.hf.folders.test_loading import experts_of
from tests.hf.models import assert_close, batch, gradients

linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
SOURCES = {
    "dense": (lambda folder: small().save_pretrained(folder), None),
    "stacked": (lambda folder: small("gpt_oss").save_pretrained(folder), None),
    "quantize": (lambda folder: small("granitemoe").save_pretrained(folder), "nvfp4"),
    "int4": (samples.compressed_tensors, None),
    "gpt_oss": (samples.gpt_oss, None),
}


def adapted(model):
    add_lora(model, 2, 4)
    torch.manual_seed(0)
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data.normal_(std=0.1)
    return model.train()


def step(model):
    model.zero_grad()
    output = model(**batch(), use_cache=False)
    output.loss.backward()
    return output.logits.detach(), gradients(model)


def file_of(tensor):
    for line in Path("/proc/self/maps").read_text().splitlines():
        low, high = (int(bound, 16) for bound in line.split()[0].split("-"))
        if low <= tensor.data_ptr() < high:
            return "".join(re.findall("/.*", line))
    return ""


@linux
@pytest.mark.parametrize("kept", [False, True])
@pytest.mark.parametrize("source", SOURCES)
def test_mapped_experts_train_adapters_as_loaded_ones_do(source, kept, tmp_path):
    write, quantize = SOURCES[source]
    write(tmp_path / "model")
    before = contents(tmp_path / "model")
    options = {"offload": True, "offload_folder": tmp_path / "copy" if kept else None}
    model = from_pretrained(tmp_path / "model", quantize=quantize, **options).float()
    is_own = source in ("stacked", "gpt_oss")
    for experts in experts_of(model):
        file = file_of(experts.down_proj)
        assert file.startswith(str(tmp_path / "copy")) == kept
        assert file.endswith(".pt" if kept else ".safetensors" if is_own else "(deleted)")
    loaded = from_pretrained(tmp_path / "model", quantize=quantize)
    assert_close(step(adapted(model)), step(adapted(loaded)))
    assert contents(tmp_path / "model") == before


def test_the_copy_is_written_once_for_each_checkpoint_and_format(tmp_path):
    small().save_pretrained(tmp_path / "model")

    def load(quantize="int4"):
        with mock.patch.object(Reader, "layer", autospec=True, side_effect=Reader.layer) as layer:
            options = {"offload": True, "offload_folder": tmp_path / "copy", "quantize": quantize}
            got = logits(from_pretrained(tmp_path / "model", **options))
        assert torch.equal(got, logits(from_pretrained(tmp_path / "model", quantize=quantize)))
        return layer.call_count

    assert [load(), load(), load("int8"), load()] == [2, 0, 2, 0]
    edit(tmp_path / "model", lambda tensors: [tensor.mul_(2) for tensor in tensors.values()])
    assert load() == 2
    for file in (tmp_path / "copy").rglob("*.pt"):
        file.write_bytes(file.read_bytes()[:-50])
    with pytest.raises(ValueError, match=r"experts\.pt"):
        load()


@linux
@pytest.mark.parametrize("quantize", [None, "int4", "mxfp4"])
def test_idle_experts_are_never_read(quantize, tmp_path):
    """Reading one would end the process, as its pages are closed."""
    small(size=128, num_experts=64).save_pretrained(tmp_path)
    model = adapted(from_pretrained(tmp_path, offload=True, quantize=quantize))
    ids = batch()["input_ids"][:1]
    with record_routing(model) as record:
        expected = model(ids, labels=ids).loss
    closed = 0
    with ExitStack() as stack:
        for experts, used in zip(experts_of(model), record.indices.values(), strict=True):
            for idle in set(range(64)) - set(used.flatten().tolist()):
                for weight in (experts.gate_up_proj, experts.down_proj):
                    closed += stack.enter_context(unreadable(weight[idle]))
        loss = model(ids, labels=ids).loss
        loss.backward()
        with torch.no_grad():
            assert_close(model(ids, labels=ids).loss, expected)
    assert loss == expected
    assert closed >= 2 * 50 * 2 * mmap.PAGESIZE


@contextmanager
def unreadable(tensor):
    """Closes the pages that lie wholly within a tensor, and gives their size."""
    start = tensor.data_ptr() + -tensor.data_ptr() % mmap.PAGESIZE
    size = max(tensor.data_ptr() + tensor.nbytes - start, 0) // mmap.PAGESIZE * mmap.PAGESIZE
    protect = partial(ctypes.CDLL(None).mprotect, ctypes.c_void_p(start), ctypes.c_size_t(size))
    assert protect(0) == 0
    try:
        yield size
    finally:
        protect(mmap.PROT_READ | mmap.PROT_WRITE)


@pytest.fixture
def copies():
    """Takes the CPU for another device, and lists the layers that are copied to it."""
    layers, original = [], offload.Prefetcher._copy

    def copy(self, layer, device):
        layers.append(layer)
        return original(self, layer, device)

    def is_there(tensor, device):
        return not hasattr(tensor.untyped_storage(), offload._PLACE)

    with (
        mock.patch.object(offload.Prefetcher, "_copy", copy),
        mock.patch.object(offload, "_is_there", is_there),
    ):
        yield layers


@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize("source", [("gpt_oss", None), ("qwen3_moe", "nvfp4")])
def test_each_pass_copies_a_layer_once_and_one_ahead(source, checkpointing, copies, tmp_path):
    small(source[0], num_hidden_layers=4).save_pretrained(tmp_path)
    expected = step(adapted(from_pretrained(tmp_path, quantize=source[1])))
    model = adapted(from_pretrained(tmp_path, offload=True, quantize=source[1]))
    if checkpointing:
        model.gradient_checkpointing_enable()
    prefetcher, held = experts_of(model)[0].storage.prefetcher, []
    for experts in experts_of(model):
        experts.register_forward_hook(lambda *_: held.append({k[1] for k in prefetcher._copies}))
    assert_close(step(model), expected)
    assert held[:4] == [{0, 1}, {1, 2}, {2, 3}, {3}]
    assert copies == [0, 1, 2, 3, 2, 1, 0]


def test_decoding_copies_only_the_chosen_experts(copies):
    stack, prefetcher = torch.randn(6, 4, 8), offload.Prefetcher()
    prefetcher.add_layer([stack])
    (got,) = offload.on_device([stack.mT], stack.device, torch.tensor([[4, -1, 1]]))
    assert got.data_ptr() != stack.data_ptr()
    assert torch.equal(got[[1, 4]], stack.mT[[1, 4]])
    assert not copies


def test_offloaded_experts_say_why_they_cannot_change(tmp_path):
    small().save_pretrained(tmp_path)
    model = adapted(from_pretrained(tmp_path, offload=True)).eval()
    packed = from_pretrained(tmp_path, offload=True, quantize="int4")
    expected = logits(model)
    for call in (
        experts_of(model)[0].down_proj.requires_grad_,
        lambda: quantize_experts(model, "int4"),
        lambda: merge_lora(model),
        lambda: dequantize_experts(packed),
    ):
        with pytest.raises(ValueError, match=r"layers\.0\.mlp\.experts\.\w+ is offloaded"):
            call()
    assert torch.equal(logits(model), expected)


def test_pefts_factors_are_made_where_offloaded_experts_compute(tmp_path):
    peft = pytest.importorskip("peft", minversion="0.22")
    small().save_pretrained(tmp_path)
    model = from_pretrained(tmp_path, offload=True).to("meta")  # It stands for a GPU.
    config = peft.LoraConfig(r=2, target_modules=[], target_parameters=["experts.down_proj"])
    model = peft.get_peft_model(model, config)
    assert {p.device.type for p in model.parameters() if p.requires_grad} == {"meta"}


def test_autocast_neither_copies_nor_saves_a_stack(tmp_path):
    small(num_experts=32).save_pretrained(tmp_path)
    loaded, mapped = (add_lora(from_pretrained(tmp_path, offload=o), 2, 4) for o in (False, True))
    mapped.load_state_dict(
        {k: v for k, v in loaded.state_dict().items() if "adapter" in k}, strict=False
    )
    x, results = torch.randn(1, 3, 64, requires_grad=True), []
    for model in (loaded, mapped):
        block = model.model.layers[0].mlp
        with torch.profiler.profile(profile_memory=True) as profile:
            with torch.autocast("cpu", torch.bfloat16):
                y = block(x)
            results.append(
                (y, *torch.autograd.grad(y.float().square().sum(), (x, block.experts.adapter.in_b)))
            )
    torch.testing.assert_close(*results, rtol=2**-6, atol=2**-6)
    assert (
        max(event.self_cpu_memory_usage for event in profile.events())
        < block.experts.down_proj.nbytes / 4
    )
