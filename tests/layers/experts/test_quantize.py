"""``quantize_experts`` and ``dequantize_experts``, with the features that they meet."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrize
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from moe_torch import (
    ClampedSwiGLU,
    MLPExperts,
    Router,
    SparseMLP,
    add_lora,
    dequantize_experts,
    internals,
    merge_lora,
    quantize_experts,
    with_aux_loss,
)
from moe_torch import distributed as md
from tests.formats.cases import FORMATS
from tests.reference import saved_bytes

SIZE = 128
GPT_OSS = {"activation": ClampedSwiGLU(), "bias": True, "transposed": True, "interleaved": True}
formats = pytest.mark.parametrize("format", FORMATS)


def build(count=4, seed=0, width=SIZE, **options):
    torch.manual_seed(seed)
    experts = MLPExperts(count, SIZE, width, init_std=0.1, **options)
    return SparseMLP.from_parts(Router(SIZE, count, 2), experts)


def adapted(layer):
    """With B drawn, and a router that trains."""
    add_lora(layer, 2, 4).gate.requires_grad_()
    for name in ("in_b", "out_b"):
        nn.init.normal_(getattr(layer.experts.adapter, name), std=0.1)
    return layer


def tokens(count=11):
    return torch.randn(count, SIZE, generator=torch.Generator().manual_seed(count))


def step(layer, forward=None, count=11):
    x = tokens(count).requires_grad_()
    layer.zero_grad()
    y = (layer if forward is None else forward)(x)
    with_aux_loss(y.float().square().mean(), layer).backward()
    grads = {name: p.grad for name, p in layer.named_parameters() if p.requires_grad}
    return {"y": y.detach(), "x": x.grad, **grads}


def twin(layer):
    return dequantize_experts(copy.deepcopy(layer))


def state(module):
    return copy.deepcopy(module.state_dict())


def assert_same(got, expected):
    assert_close(got, expected, rtol=0, atol=0, equal_nan=True)


@formats
@pytest.mark.parametrize("options", [{}, GPT_OSS, {"gated": False, "activation": torch.tanh}])
def test_a_packed_layer_equals_its_twin_and_is_near_the_original(format, options):
    layer = adapted(build(**options))
    before = step(layer)
    got = step(quantize_experts(layer, format))
    assert_close(got, step(twin(layer)), rtol=1e-4, atol=1e-6)
    assert got.keys() == before.keys()
    bound = {"int8": 0.02, "fp8": 0.08}.get(format, 0.3)
    assert 0 < (got["y"] - before["y"]).norm() < bound * before["y"].norm()
    assert f"format={format!r}" in repr(layer)


@formats
@pytest.mark.parametrize("fused", [True, False])
def test_no_more_is_saved_than_for_dense_weights(format, fused):
    layer = quantize_experts(adapted(build(fused=fused)), format)
    x = tokens(50).requires_grad_()
    ours, dense = (saved_bytes(lambda m=m: m(x), m.parameters())[1] for m in (layer, twin(layer)))
    assert 0 < ours <= dense


@formats
def test_a_step_allocates_no_more_than_a_few_experts(format):
    class Largest(internals.TorchDispatchMode):
        size = 0

        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **kwargs or {})
            if isinstance(result, torch.Tensor) and not func.is_view:
                self.size = max(self.size, result.nbytes)
            return result

    layer = build(64)
    with Largest() as packing:
        quantize_experts(layer, format)
    assert packing.size == layer.experts.gate_up_proj.nbytes
    with torch.profiler.profile(profile_memory=True) as profile:
        step(layer)
    allocations = [event.self_cpu_memory_usage for event in profile.events()]
    assert 0 < max(allocations) <= 8 * (2 * SIZE * SIZE * 4)  # The tables count too.


@pytest.mark.parametrize("reentrant", [True, False])
def test_checkpointing_changes_nothing(reentrant):
    layer = quantize_experts(adapted(build()), "int4")
    got = step(layer, lambda x: checkpoint(layer, x, use_reentrant=reentrant))
    if reentrant:  # Its first pass has no gradients, and so takes the schedule for decoding.
        assert_close(got, step(layer))
    else:
        assert_same(got, step(layer))


@pytest.mark.parametrize(
    ("format", "fused", "backend"),
    [
        *(pytest.param(f, True, "aot_eager", marks=pytest.mark.long) for f in FORMATS[:4]),
        ("nvfp4", True, "aot_eager"),
        pytest.param("nvfp4", False, "aot_eager", marks=pytest.mark.long),
        pytest.param("int4", True, "inductor", marks=pytest.mark.long),
    ],
)
def test_it_compiles_to_one_graph(format, fused, backend):
    torch.compiler.reset()
    layer = quantize_experts(adapted(build(fused=fused)), format)
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend=backend)
    for count in (11, 23):
        assert_close(step(layer, compiled, count), step(layer, None, count), rtol=1e-4, atol=1e-6)


@formats
def test_casts_and_autocast_leave_the_bytes_alone(format):
    layer = quantize_experts(build(), format)
    before = state(layer.experts)
    with torch.autocast("cpu", torch.bfloat16), torch.no_grad():
        assert_close(layer(tokens()), twin(layer)(tokens()), rtol=0.03, atol=0.03)
    assert_same(state(layer.half().bfloat16().experts), before)
    assert layer(tokens().bfloat16()).dtype == twin(layer).experts.down_proj.dtype == torch.bfloat16
    assert dequantize_experts(layer, torch.float64).experts.down_proj.dtype == torch.float64


def test_expanded_experts_are_ordinary_again():
    layer = dequantize_experts(quantize_experts(build(**GPT_OSS, width=32), "nvfp4"))
    fresh = build(**GPT_OSS, width=32)
    assert [n for n, _ in layer.named_buffers()] == [n for n, _ in fresh.named_buffers()]
    fresh.load_state_dict(layer.state_dict())
    assert_same(step(layer.requires_grad_()), step(fresh))
    assert layer.experts.down_proj.is_contiguous()


@formats
def test_a_model_packed_on_the_meta_device_loads_a_state_dict_and_a_checkpoint(format, tmp_path):
    layer = quantize_experts(build(), format)
    md.save_checkpoint(tmp_path, layer)
    with torch.device("meta"):
        first, second = (quantize_experts(build(), format) for _ in range(2))
    first.load_state_dict(state(layer), assign=True)
    md.load_checkpoint(tmp_path, second.to_empty(device="cpu"))
    for other in (first, second, copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))):
        assert_same(step(other), step(layer))
        with pytest.raises(ValueError, match=r"experts.gate_up_proj is packed"):
            other.experts.requires_grad_()


@pytest.mark.parametrize(("saved", "own"), [("fp8", "int8"), (None, "int8"), ("mxfp4", "nvfp4")])
def test_weights_of_another_format_are_refused(saved, own, tmp_path):
    source, layer = build(seed=1), quantize_experts(build(), own)
    source = source if saved is None else quantize_experts(source, saved)
    before = state(layer.experts)
    with pytest.raises(ValueError, match=r"experts.gate_up_proj in another format"):
        layer.load_state_dict(source.state_dict(), strict=False)
    md.save_checkpoint(tmp_path, source)
    with pytest.raises(
        ValueError, match=rf"lacks experts.down_proj_.*{own}" if own == "int8" else "lacks"
    ):
        md.load_checkpoint(tmp_path, layer)
    assert_same(state(layer.experts), before)
    with pytest.raises(RuntimeError, match="size mismatch"):
        build().load_state_dict(layer.state_dict(), strict=False)


@formats
def test_merging_gives_dense_weights_or_packs_again_when_asked(format):
    layer = adapted(quantize_experts(build(**GPT_OSS), format)).eval()
    again, expected = copy.deepcopy(layer), layer(tokens())
    with pytest.warns(UserWarning, match="expanded the packed experts"):
        merge_lora(layer)
    assert_close(layer(tokens()), expected, rtol=1e-4, atol=1e-5)
    merge_lora(again, requantize=True)
    # It may keep the old scales, where those fit better than new ones.
    exact, fresh = state(layer), quantize_experts(copy.deepcopy(layer), format)
    for name in ("experts.gate_up_proj", "experts.down_proj"):
        ours, anew = (state(dequantize_experts(copy.deepcopy(m)))[name] for m in (again, fresh))
        assert (ours - exact[name]).norm() <= (anew - exact[name]).norm() * (1 + 1e-6)


@formats
def test_packing_again_moves_nothing_for_an_idle_adapter_and_refuses_to_erase_a_small_one(format):
    layer = quantize_experts(build(**GPT_OSS), format)
    before = state(layer)
    assert_same(state(merge_lora(add_lora(layer, 2, 2), requantize=True)), before)
    add_lora(layer, 2, 2).experts.adapter.in_b.data.fill_(1e-5)
    before = state(layer)
    with pytest.raises(ValueError, match=r"rounds away.*save_lora.*dense experts"):
        merge_lora(layer, requantize=True)
    assert_same(state(layer), before)


def test_a_diverged_adapter_is_not_packed():
    layer = adapted(quantize_experts(build(), "int4"))
    layer.experts.adapter.out_b.data[1, 2] = torch.nan
    before = state(layer)
    with pytest.raises(ValueError, match=r"experts.adapter.out_b holds NaN"):
        merge_lora(layer, requantize=True)
    assert_same(state(layer), before)


def poisoned(value):
    return lambda experts: experts.down_proj.data[3, 5].fill_(value)


@pytest.mark.parametrize(
    ("width", "change", "format", "message"),
    [
        (48, None, "int4", r"1.experts.gate_up_proj has .* 96 outputs.*fit: 'int8', 'mxfp4'"),
        (64, None, "fp8", "1.experts.down_proj .* multiples of 128"),
        (SIZE, poisoned(torch.nan), "int8", "1.experts.down_proj holds NaN"),
        (SIZE, poisoned(-torch.inf), "mxfp4", "1.experts.down_proj holds NaN or infinite"),
        (SIZE, None, "int3", "format='int3'"),
        (SIZE, lambda e: quantize_experts(e, "int8"), "int4", "gate_up_proj is packed"),
        (
            SIZE,
            lambda e: parametrize.register_parametrization(e, "down_proj", nn.Tanh()),
            "int4",
            "1.experts.down_proj is parametrized",
        ),
    ],
)
def test_what_cannot_be_packed_is_refused_with_nothing_changed(width, change, format, message):
    model = nn.Sequential(build(), build(width=width))
    if change is not None:
        change(model[1].experts)
    before = state(model)
    with pytest.raises(ValueError, match=message):
        quantize_experts(model, format)
    assert_same(state(model), before)


def test_packed_weights_say_why_they_cannot_change():
    model = quantize_experts(nn.Sequential(build()), "int4")
    before, experts = state(model), model[0].experts
    assert_same(state(quantize_experts(model, "int4")), before)
    for call in (model.requires_grad_, experts.down_proj.requires_grad_, experts.reset_parameters):
        with pytest.raises(ValueError, match=r"0\.experts\.\w+ is packed.*dequantize_experts"):
            call()
    assert_same(state(model.requires_grad_(False)), before)
    with pytest.raises(ValueError, match="under 16 bits"):
        dequantize_experts(model, torch.float8_e4m3fn)
    with pytest.raises(ValueError, match="no packed experts"):
        dequantize_experts(build())
    experts.down_proj = nn.Parameter(torch.zeros(4, SIZE, SIZE))
    with pytest.raises(TypeError, match="down_proj holds int4 bytes"):
        model(tokens())
