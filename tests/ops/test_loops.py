"""The generated loops, against the eager code that runs without a compiler."""

import copy
import logging

import pytest
import torch

from moe_core import route
from moe_torch import (
    ClampedSwiGLU,
    MLPExperts,
    add_lora,
    internals,
    merge_lora,
    quantize_experts,
    set_expert_precision,
)
from moe_torch.formats import packed
from moe_torch.formats.scratch import Scratch
from moe_torch.ops.torch_backend.loops import activation, compiling, products, unpacking, words
from moe_torch.ops.torch_backend.loops.combining import combining_loop
from tests.layers.toys import only

long = pytest.mark.long
FORMATS = ["int8", "fp8", "int4", "mxfp4", "nvfp4"]
CACHES = (products._loops, unpacking._loop, activation.forward_loop, activation.backward_loop)
CACHES += (combining_loop,)


@pytest.fixture(autouse=True)
def _small_layers_count_as_large(monkeypatch, caplog):
    monkeypatch.setattr(compiling, "LEAST_WEIGHTS", 0)
    yield
    assert not [r for r in caplog.get_records("call") if "without its loop" in r.getMessage()]


@pytest.fixture
def forgotten():
    for cache in CACHES:
        cache.cache_clear()
    yield
    for cache in CACHES:
        cache.cache_clear()


def every_code(format, block=None, bands=1):
    """Three experts of 128 by 256, with random bytes and with scales of both signs of exponent."""
    torch.manual_seed(0)
    weights = torch.randn(3, 128, 256) * torch.randn(3, 128, 1).exp()
    if format == "bf16":
        return weights.bfloat16()
    stack = packed.stack((packed.pack(weight, format) for weight in weights), 3, format)
    values, scale = torch.randint(256, stack.values.shape, dtype=torch.uint8), stack.scale
    if format == "fp8":
        values[values & 127 == 127] = 0  # These stand for NaN.
    if block is not None:
        scale = torch.rand(3, 128 // block[0], 256 // block[1], dtype=torch.float16) + 0.5
        scale = scale.mT.contiguous() if format == "int4" else scale
    global_scale = torch.rand(3, bands) + 0.5 if format == "nvfp4" else None
    return stack._replace(values=values, scale=scale, global_scale=global_scale)


STACKS = [
    ("nvfp4", {"bands": 2}),
    *(pytest.param(format, {}, marks=long) for format in FORMATS[:4]),
    pytest.param("int8", {"block": (1, 64)}, marks=long),
    pytest.param("fp8", {"block": (1, 256)}, marks=long),
    pytest.param("fp8", {"block": (32, 32)}, marks=long),
    pytest.param("int4", {"block": (1, 128)}, marks=long),
]


@pytest.fixture(params=only([8, 16], 8))
def lanes(request, monkeypatch):
    """Either width is right on any CPU."""
    monkeypatch.setattr(compiling, "lanes", lambda: request.param)
    products._loops.cache_clear()
    unpacking._loop.cache_clear()
    yield
    products._loops.cache_clear()
    unpacking._loop.cache_clear()


@pytest.mark.parametrize(("format", "options"), [*STACKS, pytest.param("bf16", {}, marks=long)])
def test_products_equal_those_with_the_unpacked_weights(format, options, lanes, monkeypatch):
    monkeypatch.setattr(products, "_MOST_SUMS", 1 << 13)
    stack, scratch = every_code(format, **options), Scratch(torch.device("cpu"))
    dense = [
        (stack[e] if format == "bf16" else stack.unpack(e, torch.float32, scratch)).double()
        for e in range(3)
    ]
    for height in products.HEIGHTS:
        for chosen in ([1], [2, 0, 0, 1, 2]):
            experts = torch.tensor(chosen).repeat_interleave(height)
            x = torch.randn(len(experts), 256)
            expected = torch.stack(
                [dense[e] @ row.double() for e, row in zip(experts, x, strict=True)]
            )
            error = products.linear(x, experts, stack, height) - expected
            assert error.norm() < 2e-6 * expected.norm()


@pytest.mark.parametrize(("format", "options"), STACKS)
@pytest.mark.parametrize("dtype", only([torch.bfloat16, torch.float32], torch.bfloat16), ids=str)
def test_unpacking_gives_the_same_bits_and_layout(format, options, dtype, lanes):
    stack, device = every_code(format, **options), torch.device("cpu")
    for side in (stack, stack.mT):
        expected = side.unpack(2, dtype, Scratch(device))
        actual = unpacking.unpack(side, 2, dtype, Scratch(device))
        torch.testing.assert_close(actual, expected, rtol=0, atol=0, check_stride=True)


@pytest.mark.parametrize("format", ["fp8", "mxfp4"])
def test_the_smallest_codes_survive_flushing_subnormals(format):
    codes = torch.arange(127 if format == "fp8" else 8, dtype=torch.uint8)
    sizes = codes.view(torch.float8_e4m3fn) if format == "fp8" else [0, 0.5, 1, 1.5, 2, 3, 4, 6]
    torch.set_flush_denormal(True)
    try:
        actual = words.small_float(codes.int() << 32 - words.BITS[format], format)
    finally:
        torch.set_flush_denormal(False)
    assert torch.equal(actual, torch.as_tensor(sizes).float())


@pytest.mark.parametrize(
    ("k", "dtype"), [(3, torch.bfloat16), pytest.param(1, torch.float16, marks=long)], ids=str
)
def test_a_token_sums_its_filled_slots_alone(k, dtype):
    torch.manual_seed(0)
    out = torch.randint(-8, 8, (9, 40)).to(dtype)
    out[0] = torch.nan
    for tokens in (1, 20):
        rows, weights = torch.randint(1, 9, (tokens, k)), torch.randint(4, (tokens, k)) / 4
        filled = torch.rand(tokens, k) < 0.7
        expected = torch.einsum("tkh,tk->th", out[rows].float(), weights * filled).to(dtype)
        (actual,) = combining_loop(k, 40, dtype)(out, rows.where(filled, -1), weights)
        assert torch.equal(actual, expected)


def layer(dtype=torch.float32, **options):
    torch.manual_seed(0)
    experts = MLPExperts(6, 128, 64, dtype=dtype, **options)
    for parameter in experts.parameters():
        torch.nn.init.normal_(parameter, std=0.1)
    return experts


def adapted(experts):
    for parameter in add_lora(experts, 2, 3).parameters():
        if parameter.requires_grad:
            torch.nn.init.normal_(parameter, std=0.1)
    return experts


def inputs(tokens, dtype=torch.float32):
    torch.manual_seed(tokens)
    routing = route(torch.randn(tokens, 6), 3, mask=torch.arange(tokens) != 2)
    return torch.randn(tokens, 128, dtype=dtype), routing


def step(experts, tokens, dtype=torch.float32):
    x, routing = inputs(tokens, dtype)
    leaves = [x.requires_grad_(), routing.weights.requires_grad_()]
    y = experts(x, routing)
    trained = [parameter for parameter in experts.parameters() if parameter.requires_grad]
    return y.detach(), *torch.autograd.grad(y, [*leaves, *trained], torch.randn_like(y))


def both_ways(monkeypatch, function, dtype):
    results = []
    for setting in "10":
        monkeypatch.setenv("MOE_TORCH_LOOPS", setting)
        results.append(function())
    for actual, expected in zip(*results, strict=True):
        error = (actual.double() - expected.double()).norm()
        assert error <= 4 * torch.finfo(dtype).eps * expected.double().norm()
    return results


@pytest.mark.parametrize(
    ("dtype", "options"),
    [
        (torch.float32, {}),
        (torch.float32, {"bias": True}),
        pytest.param(torch.bfloat16, {}, marks=long),
        pytest.param(torch.float16, {"activation": "gelu_tanh"}, marks=long),
        pytest.param(torch.float32, {"activation": "gelu"}, marks=long),
        pytest.param(torch.float32, {"activation": "relu2", "gated": False}, marks=long),
        pytest.param(torch.float32, {"activation": "relu", "gated": False}, marks=long),
        pytest.param(torch.float32, {"activation": ClampedSwiGLU(limit=1.0)}, marks=long),
    ],
    ids=str,
)
def test_training_equals_the_eager_codes_and_repeats(dtype, options, monkeypatch):
    experts = layer(dtype, **options)
    for tokens in (1, 50):
        ours, eager = both_ways(monkeypatch, lambda n=tokens: step(experts, n, dtype), dtype)
    assert not all(map(torch.equal, ours, eager))
    monkeypatch.setenv("MOE_TORCH_LOOPS", "1")
    assert all(map(torch.equal, ours, step(experts, 50, dtype)))


@long
@pytest.mark.parametrize("format", ["bf16", "int4", "mxfp4"])
def test_a_layer_decodes_and_trains_adapters_with_one_set_of_loops(format, monkeypatch, caplog):
    experts = layer(torch.bfloat16, bias=True)
    experts = adapted(experts if format == "bf16" else quantize_experts(experts, format))
    both_ways(monkeypatch, lambda: step(experts, 40, torch.bfloat16), torch.bfloat16)
    for tokens in (1, 2, 7, 30, 200):
        with torch.inference_mode():
            given = inputs(tokens, torch.bfloat16)
            both_ways(monkeypatch, lambda given=given: [experts(*given)], torch.bfloat16)
        assert tokens == 1 or "preparing" not in caplog.text
        caplog.clear()


@long
@torch.no_grad()
def test_merging_and_packing_changes_no_output_of_a_layer_that_trained_for_it():
    experts = adapted(layer(torch.bfloat16))
    set_expert_precision(experts, "mxfp4")
    shipped = quantize_experts(merge_lora(copy.deepcopy(experts)), "mxfp4")
    for tokens in (1, 30, 200, 400):
        given = inputs(tokens, torch.bfloat16)
        assert torch.equal(experts(*given), shipped(*given))


def test_a_loop_compiles_inside_a_compiled_checkpoint_and_leaves_the_seed(forgotten):
    experts, (x, routing) = layer(), inputs(20)

    def checkpointed(x):
        return torch.utils.checkpoint.checkpoint(experts, x, routing, use_reentrant=False)

    state, grads = torch.get_rng_state(), []
    for function in (
        torch.compile(checkpointed, backend="aot_eager"),
        lambda x: experts(x, routing),
    ):
        grads.append(torch.autograd.grad(function(x).square().sum(), list(experts.parameters())))
    assert activation.backward_loop.cache_info().currsize == 1
    assert torch.equal(state, torch.get_rng_state())
    torch.testing.assert_close(*grads, rtol=0, atol=0)


def test_a_small_layer_waits_for_no_compiler(forgotten, monkeypatch):
    monkeypatch.undo()
    step(experts := quantize_experts(layer(), "mxfp4"), 4000)
    with torch.no_grad():
        experts(*inputs(1))
    assert not any(cache.cache_info().currsize for cache in CACHES)


def test_without_a_compiler_the_eager_code_runs_and_says_so(forgotten, monkeypatch, caplog):
    monkeypatch.setenv("CXX", "no-such-compiler")
    experts = layer()
    assert all(map(torch.equal, *both_ways(monkeypatch, lambda: step(experts, 9), torch.float32)))
    assert "with no-such-compiler installed" in caplog.text


def test_a_miscompiled_loop_is_not_used(monkeypatch):
    monkeypatch.setattr(internals, "compile_loop", lambda *_: lambda x: (x * 2.001,))
    monkeypatch.setattr(compiling, "_LOG", log := logging.Logger("test"))
    monkeypatch.setattr(log, "warning", lambda *parts: said.append(str(parts)))
    said = []
    assert compiling.compiled("", lambda x: (x * 2,), lambda _: [torch.ones(3)], 0) is None
    assert "wrong result" in said[-1]


def test_a_bad_setting_is_refused(monkeypatch):
    monkeypatch.setenv("MOE_TORCH_LOOPS", "off")
    with pytest.raises(ValueError, match="MOE_TORCH_LOOPS='off' is not one of"):
        step(layer(), 3)
