"""Each way to multiply by packed weights: in pairs, one at a time, and through scratch."""

import contextlib
from unittest import mock

import pytest
import torch

from benchmarks.kernel_report import only
from moe_torch.formats.scratch import Scratch
from moe_torch.ops.spec import Spec
from moe_torch.ops.triton_backend import grouped_product, launch, packed, product_plans, settings
from tests.formats.cases import FORMATS, dense, moved, random_stack
from tests.kernels.cases import DEVICE, tiles_of
from tests.layers import toys
from tests.ops.cases import assert_near
from tests.ops.test_packed import BLOCKS, expected, leaves_for, ours, results, stacks_of

HALVES = [torch.bfloat16, torch.float16]
# A class of load, and a candidate's place in it. The last of the larger two goes through scratch.
WAYS = [("few", 0), *(("some", n) for n in range(3)), ("many", 0), *(("most", n) for n in range(5))]
MAIN_WAYS = [("few", 0), ("some", 0), ("most", 1), ("most", 4)]


@contextlib.contextmanager
def taking(load, candidate):
    """Yields the tiles that packed weights took. Scratch holds two experts of these tests."""
    run_tiled, picked = launch.run_tiled, []

    def pick(plan, bind):
        tile = plan.tiles[min(candidate, len(plan.tiles) - 1)]
        picked.extend([tile] * bool(tile.unpacked or plan.options[tile].get("PACKING")))
        run_tiled(only(plan, tile), bind)

    product_plans.plan_product.cache_clear()
    with (
        mock.patch.object(launch, "run_tiled", pick),
        mock.patch.object(settings, "load_of", return_value=load),
        mock.patch.object(product_plans, "group_size", return_value=2),
    ):
        yield picked
    product_plans.plan_product.cache_clear()


def read_back(stack, dtype):
    """The weights that a product sees, as its results for the rows of an identity matrix."""
    count, _, depth = stack.shape
    rows = torch.eye(depth, dtype=dtype, device=DEVICE).repeat(count, 1)
    counts = torch.full((count,), depth, device=DEVICE)
    return grouped_product(rows, stack, counts, None).unflatten(0, (count, -1)).mT.cpu()


@pytest.mark.parametrize("dtype", HALVES, ids=str)
@pytest.mark.parametrize(
    ("format", "block", "scale_dtype"),
    [
        *((format, BLOCKS[format], torch.bfloat16) for format in FORMATS),
        ("int8", (1, 8), torch.float32),
        ("int4", (1, None), torch.float16),
        ("fp8", (64, 48), torch.float32),
    ],
    ids=str,
)
def test_pairs_are_rounded_as_unpacking_rounds_them(format, block, scale_dtype, dtype):
    stack = random_stack(1, 192, 96, format, block, scale_dtype)
    for transposed in (False, True):
        with taking("many", 1) as picked:
            got = read_back(moved(stack.mT if transposed else stack, DEVICE), dtype)
        assert torch.equal(got, (dense(stack).mT if transposed else dense(stack)).to(dtype))
        assert [tile.paired for tile in picked] == [not torch.version.hip]


@pytest.mark.parametrize("format", FORMATS)
def test_so_are_very_small_and_very_large_weights(format):
    stack = random_stack(1, 64, 64, format, BLOCKS[format])
    for power in (-60, 20):
        if format == "mxfp4":
            scaled = stack._replace(scale=stack.scale + power % 256)
        elif format == "nvfp4":
            scaled = stack._replace(global_scale=stack.global_scale * 2.0**-power)
        else:
            scaled = stack._replace(scale=stack.scale * 2.0**power)
        with taking("some", 0):
            got = read_back(moved(scaled, DEVICE), torch.bfloat16)
        assert torch.equal(got[0], scaled.unpack(0, torch.bfloat16, Scratch(torch.device("cpu"))))


@pytest.mark.sampled(3)
@pytest.mark.parametrize(
    ("format", "way"), toys.paired(FORMATS, toys.only(WAYS, *MAIN_WAYS)), ids=str
)
@pytest.mark.parametrize("gate", toys.only(["halves", "interleaved", "none"], "halves"))
def test_a_step_equals_the_reference(format, way, gate):
    # Neither width fills its last tile, and the last group of experts is smaller.
    stacks = stacks_of(format, 192, 64 if format == "int4" else 96, 3, gate != "none")
    leaves, indices = leaves_for(stacks, 50, True, 3)
    leaves = {name: tensor.bfloat16() for name, tensor in leaves.items()}
    spec = Spec("silu", gate != "none", gate == "interleaved", backend="triton")
    indices = indices.masked_fill(indices == 1, -1) if way[1] else indices
    with taking(*way) as picked:
        got = results(ours, stacks, leaves, indices, spec, torch.bfloat16, DEVICE)
    assert_near(
        got, results(expected, stacks, leaves, indices, spec, torch.float64), torch.bfloat16
    )
    assert len(picked) == 4
    assert DEVICE != "cpu" or {(t.paired, t.unpacked) for t in picked} == {
        (way[1] < 4, way[1] == 4)
    }


@pytest.mark.sampled(3)
@pytest.mark.parametrize("arch", [80, 120, "gfx942"])
@pytest.mark.parametrize("candidate", [0, 4])
def test_the_other_machines_tiles(arch, candidate):
    if DEVICE != "cpu":
        pytest.skip("a GPU has only its own")
    stacks = stacks_of("int4", 128, 192, 3)
    leaves, indices = leaves_for(stacks, 40, False, 0)
    leaves, spec = {k: t.half() for k, t in leaves.items()}, Spec(backend="triton")
    with tiles_of(arch), taking("most", candidate):
        got = results(ours, stacks, leaves, indices, spec, torch.float16)
    assert_near(got, results(expected, stacks, leaves, indices, spec, torch.float64), torch.float16)


def test_scratch_is_bounded():
    assert packed.group_size((128, 1536, 2048), torch.bfloat16) == 32
    assert packed.group_size((8, 28672, 8192), torch.bfloat16) == 1
    assert packed.group_size((4, 64, 64), torch.float32) == 4
