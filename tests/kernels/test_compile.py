"""What Triton's compiler makes of the kernels, for GPUs that need not be present."""

import itertools
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from unittest import mock

import pytest
import torch

from benchmarks.kernel_report import ARCHITECTURES, CANDIDATES, SHAPES, packed_loops
from moe_torch import ClampedSwiGLU
from moe_torch.ops.triton_backend import launch, obstacle, product_plans
from tests.formats.cases import FORMATS
from tests.kernels import compiler
from tests.layers.toys import only

EPILOGUES = {"project_and_activate", "project_and_differentiate"}
MATRIX = {"product", "outer", *EPILOGUES}
OTHERS = {"top_k", "count_slots", "place_slots", "unpack_order", "combine", "add_partials"}
OTHERS |= {"list_pieces", "add_pieces", "router_product", "add_parts", "differentiate_top_k"}
OTHERS |= {"measure_chunks", "add_chunks", "differentiate_losses"}
PRODUCTS = {"sm_90": "wgmma", "sm_100": "tcgen05.mma", "gfx942": "v_mfma"}


@pytest.fixture(scope="module")
def call():
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        with mock.patch.dict(os.environ, TRITON_INTERPRET="0"):
            pool.submit(int).result(60)
        yield lambda function, *args, **kwargs: pool.submit(function, *args, **kwargs).result(900)


def assert_fit(variants, arch):
    assert variants
    for variant in variants:
        assert variant.shared_kib <= ARCHITECTURES[arch].shared_kib, variant


@pytest.mark.long
@pytest.mark.parametrize("arch", ARCHITECTURES)
def test_the_benchmark_shapes_use_tensor_cores_and_pipelines_without_spilling(call, arch):
    names = list(SHAPES) if arch == "sm_90" else ["qwen3-32k"]
    variants = call(compiler.benchmark_shapes, arch, names, [0])
    assert {variant.kernel for variant in variants} == MATRIX | OTHERS
    assert_fast(variants, arch)


@pytest.mark.long
@pytest.mark.parametrize("candidate", range(CANDIDATES))
@pytest.mark.parametrize("arch", ARCHITECTURES)
def test_so_do_the_tuning_candidates(call, arch, candidate):
    names = ["fine"] if (arch, candidate) == ("sm_90", 3) else list(SHAPES)
    variants = call(compiler.benchmark_shapes, arch, names, [candidate])
    assert_fast(variants, arch)
    tiles = [v.tile for v in variants if v.kernel in MATRIX - {"outer"} and v.tile[:3] == "128"]
    has_them = arch in ("sm_90", "sm_100")
    assert {"persistent" in tile for tile in tiles} == {has_them and candidate == 3}
    assert {"descriptors" in tile for tile in tiles} == {has_them and candidate >= 3}


def assert_fast(variants, arch):
    assert_fit(variants, arch)
    for variant in variants:
        assert variant.spilled == 0 or arch not in ("sm_80", "sm_90"), variant
        assert variant.product or variant.kernel != "router_product", variant
        if variant.kernel in MATRIX:
            decoding = variant.tile.startswith("16x")  # Bound by memory, on any instruction.
            assert variant.product == PRODUCTS.get(arch, "mma.sync") or decoding, variant
            assert variant.product, variant
            assert variant.buffers >= 2, variant


@pytest.mark.parametrize("arch", only(["sm_90", "sm_100", "sm_120"], "sm_90"))
def test_fp8_products_use_fp8_tensor_cores(call, arch):
    kernels = MATRIX - {"outer"} | {"quantize_rows", "quantize_weights"}
    variants = call(compiler.variation, arch, 24576, kernels, fp8=True)
    assert {variant.kernel for variant in variants} == kernels
    assert_fit(variants, arch)
    for variant in (v for v in variants if v.kernel in MATRIX):
        assert variant.product == PRODUCTS.get(arch, "mma.sync") + " FP8", variant
        assert variant.buffers >= 2, variant
        assert not variant.spilled, variant


@pytest.mark.long
@pytest.mark.parametrize(
    "options", [{"dropout": 0.1}, {"dtype": torch.float32, "tf32": True}], ids=str
)
@pytest.mark.parametrize("arch", ["sm_90", "sm_80"])
def test_dropout_and_tf32_do_not_spill(call, arch, options):
    assert_fast(call(compiler.variation, arch, 24576, EPILOGUES, **options), arch)


def test_a_width_of_1000_fits_in_shared_memory(call):
    sizes = {"hidden": 1000, "width": 768}
    assert_fit(call(compiler.variation, "sm_90", 24576, {"outer"}, sizes=sizes), "sm_90")


@pytest.mark.long
@pytest.mark.parametrize(("hidden", "width"), [(1000, 768), (2048, 1000), (1001, 777), (72, 40)])
@pytest.mark.parametrize("arch", ARCHITECTURES)
def test_every_candidate_fits_at_widths_that_are_not_aligned(call, arch, hidden, width):
    sizes = {"hidden": hidden, "width": width}
    for candidate in range(CANDIDATES):
        assert_fit(call(compiler.variation, arch, 24576, MATRIX, candidate, sizes), arch)


@pytest.mark.long
@pytest.mark.parametrize("candidate", [3, 4])
@pytest.mark.parametrize("arch", ["sm_90", "sm_100"])
@pytest.mark.parametrize(
    "options",
    [{"rank": 8}, {"interleaved": True, "transposed": True, "bias": True}, {"dropout": 0.1}],
    ids=str,
)
def test_persistent_tiles_and_descriptors_compile_with_each_option(call, options, arch, candidate):
    assert_fit(
        call(compiler.variation, arch, 24576, MATRIX - {"outer"}, candidate, **options), arch
    )


@pytest.mark.long
def test_gpt_oss_layout_keeps_the_fast_path(call):
    options = {"activation": ClampedSwiGLU(), "interleaved": True, "transposed": True, "bias": True}
    variants = call(compiler.variation, "sm_90", 24576, EPILOGUES, **options)
    assert_fit(variants, "sm_90")
    assert [(v.product, v.buffers >= 3, v.spilled) for v in variants] == [("wgmma", True, 0)] * 2


@pytest.mark.long
@pytest.mark.parametrize(
    ("arch", "tokens", "options"),
    [
        ("sm_120", 4096, {"dtype": torch.float32, "activation": "gelu", "gated": False}),
        ("sm_120", 512, {"dtype": torch.float16, "activation": "gelu_tanh", "transposed": True}),
        ("sm_120", 16, {"activation": "relu2", "dropout": 0.1}),
    ],
)
def test_other_dtypes_loads_and_activations_compile(call, arch, tokens, options):
    assert_fit(call(compiler.variation, arch, tokens, EPILOGUES, **options), arch)


@pytest.mark.parametrize("rank", only([1, 16], 16))
def test_an_adapters_products_use_tensor_cores(call, rank):
    variants = call(compiler.adapter, "sm_90", rank)
    assert_fit(variants, "sm_90")
    assert all(variant.product and not variant.spilled for variant in variants), variants


@pytest.mark.long
@pytest.mark.parametrize(("arch", "rank"), [("sm_90", 8), ("sm_90", 64), ("sm_80", 16)])
def test_a_fused_adapter_keeps_the_fast_path(call, arch, rank):
    variants = call(compiler.variation, arch, 24576, MATRIX, rank=rank)
    assert_fit(variants, arch)
    assert all(v.product and v.buffers >= 2 and not v.spilled for v in variants), variants


@pytest.mark.parametrize("format", only(FORMATS, "int4"))
@pytest.mark.parametrize("arch", only(ARCHITECTURES, "sm_90", "gfx942"))
def test_packed_weights_are_unpacked_in_the_loop_of_a_tensor_core_product(call, arch, format):
    variants = call(compiler.variation, arch, 24576, MATRIX, format=format)
    assert {variant.kernel for variant in variants} == MATRIX - {"outer"}
    assert_fit(variants, arch)
    for variant in variants:
        assert variant.product == PRODUCTS.get(arch, "mma.sync"), variant
        assert variant.spilled == 0 or arch not in ("sm_80", "sm_90"), variant
        assert variant.buffers >= 2 or arch != "sm_90", variant


@pytest.mark.long
@pytest.mark.parametrize("format", FORMATS)
def test_a_candidate_decodes_in_half_of_the_tensor_cores_time_and_beside_them(call, format):
    loops = call(packed_loops, "sm_90", format, 0 if "int" in format else 1)
    assert len(loops) == 4
    assert all(loop.overlaps and loop.issue <= 0.5 for loop in loops), loops


@pytest.mark.long
@pytest.mark.parametrize("tokens", [1, 512, 2048, 8192])
@pytest.mark.parametrize("format", [None, *FORMATS])
@pytest.mark.parametrize("arch", ARCHITECTURES)
def test_every_candidate_for_an_adapters_step_fits_without_spilling(call, arch, format, tokens):
    sizes, kernels = {"hidden": 2048, "width": 768}, {*MATRIX, "unpack"}
    for candidate in range(CANDIDATES):
        variants = call(
            compiler.variation, arch, tokens, kernels, candidate, sizes, format=format, rank=16
        )
        assert_fit(variants, arch)
        assert not any(v.spilled for v in variants) or arch not in ("sm_80", "sm_90"), variants


@pytest.mark.parametrize("score", ["sigmoid", "sqrt_softplus"])
@pytest.mark.long
def test_routing_in_groups_compiles(call, score):
    assert {variant.spilled for variant in call(compiler.grouped_router, "sm_90", score)} == {0}


@pytest.mark.parametrize(
    ("experts", "k"), [(128, 8), *(pytest.param(e, 2, marks=pytest.mark.long) for e in (8, 2))]
)
def test_new_token_counts_add_at_most_one_variant_to_a_launch(call, experts, k):
    known, new = call(compiler.new_variants, experts, k, range(1, 65), range(65, 201))
    assert 21 <= known <= 35
    assert max(new.values(), default=0) <= 1


def test_large_token_counts_add_no_variant(call):
    assert not call(compiler.new_variants, 128, 8, [24576], range(20000, 40000, 1001))[1]


def test_tuning_runs_once_whatever_the_token_count_says_so_and_is_kept_on_disk(call):
    steps = [(8000, ""), (9001, ""), (50000, "capturing"), (7000, "restarted")]
    results, (message,) = call(compiler.tuning, steps)
    assert results == [(5, 4), (0, 4), (0, 4), (0, 4)]
    assert "product for 8x512x1024 at 256 or more rows an expert" in message
    assert "MOE_TORCH_TUNE=0" in message


def test_the_loads_of_fine_tuning_are_tuned_too(call):
    results, messages = call(compiler.tuning, [(8 * 16, ""), (8 * 64, ""), (8 * 128, "")])
    assert [timed for timed, _ in results] == [5, 0, 5]
    assert len(messages) == 2


def test_tuning_stays_off_when_asked_in_a_capture_and_for_decoding(call):
    steps = [(8000, "off"), (8000, "deterministic"), (8000, "capturing"), (100, "")]
    assert call(compiler.tuning, steps) == ([(0, 8)] * 3 + [(0, 4)], [])


def test_a_rank_never_waits_for_the_candidates_to_compile(call):
    assert call(compiler.tuning_on_a_rank) == [0, 0, 5, 5]


def test_threads_compile_the_very_variants_that_are_then_timed(call):
    assert call(compiler.compiled_by_tuning) == (5, 0)


@pytest.mark.parametrize("format", [None, "nvfp4"])
def test_tuning_times_the_very_launches_that_it_chooses_among(call, format):
    timed, launched = call(compiler.tuned_launches, format)
    assert len(timed) > 20
    assert timed == launched


def test_a_misspelt_tuning_switch_is_refused(monkeypatch):
    monkeypatch.setenv("MOE_TORCH_TUNE", "off")
    with pytest.raises(ValueError, match="MOE_TORCH_TUNE='off'"):
        launch._may_tune()


def test_tuning_leaves_the_number_of_partial_sums_alone():
    cases = itertools.product(
        [80, 90, 120, "gfx942"], ["some", "many", "most"], [None, False, True]
    )
    for arch, load, can_pair in cases:
        conditions = launch.Conditions(None, launch.Machine(arch, 1), torch.half, "", load, True)
        tiles = product_plans.row_tiles(conditions, (8, 768, 2048), can_pair, False, True)
        assert len({tile.n for tile in tiles}) == 1


def test_an_obstacle_names_its_reason(call):
    assert "need a GPU" in call(compiler.obstacle, "cpu")
    assert "has 7.5" in call(compiler.obstacle, "cuda", 75)
    assert "gfx1100" in call(compiler.obstacle, "cuda", "gfx1100")
    assert "float64" in obstacle(torch.device("cuda"), torch.float64)
    for target, *_ in ARCHITECTURES.values():
        assert call(compiler.obstacle, "cuda", target.arch) is None


def test_without_a_c_compiler_auto_takes_torch_and_warns_once(call):
    backends, warnings, error = call(compiler.without_a_c_compiler)
    assert backends == ["moe_torch.ops.torch_backend"] * 2
    assert len(warnings) == 1
    assert all("Failed to find C compiler" in text for text in (*warnings, error))
