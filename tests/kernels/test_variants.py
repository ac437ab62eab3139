"""The tuning candidates with persistent programs and with tensor descriptors."""

import contextlib
from unittest import mock

import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st

from benchmarks.kernel_report import only
from moe_torch.ops.triton_backend import grouped_product, launch, settings
from moe_torch.ops.triton_backend.rows import Groups
from tests.kernels.cases import DEVICE, TRITON, examples, layouts, relaid, whole_numbers
from tests.ops.cases import compare, problem

pytestmark = pytest.mark.skipif(
    settings.family(launch.machine(torch.device(DEVICE)).arch) is not settings.FAMILIES["hopper"],
    reason="only sm_90 and sm_100 have these candidates",
)


@contextlib.contextmanager
def picking(persistent):
    """Take such a candidate at any load, on three processors. Yields the tiles that ran."""
    run_tiled, picked = launch.run_tiled, []

    def pick(plan, bind):
        tile = [plan.tiles[0], *(t for t in plan.tiles if t.persistent == persistent)][-1]
        picked.extend([tile] * (plan.kernel.__name__ != "outer"))
        run_tiled(only(plan, tile), bind)

    machine = launch.machine(torch.device(DEVICE))._replace(processors=3)
    with (
        mock.patch.multiple(launch, run_tiled=pick, machine=lambda _: machine),
        mock.patch.multiple(settings, SOME_ROWS=-1, MANY_ROWS=-1),
    ):
        yield picked


@examples(16)
@example([1200, 0, 3], 5, 272, 8, "dense", True)  # Two bands.
@example([130], 1, 272, 520, "transposed", False)  # The widest tile.
@example([0, 0], 20, 8, 8, "dense", True)
@given(
    st.lists(st.sampled_from([0, 1, 128, 129, 300]), min_size=1, max_size=4),
    st.sampled_from([1, 140]),
    *[st.sampled_from([3, 8, 72, 136])] * 2,
    *(layouts, st.booleans()),
)
def test_each_group_meets_its_own_matrix(sizes, tail, width, depth, layout, persistent):
    rows = whole_numbers(sum(sizes) + tail, depth, dtype=torch.half)
    weight = whole_numbers(len(sizes), width, depth, dtype=torch.half, seed=1)
    groups = zip(rows.double().split([*sizes, tail]), weight.double(), strict=False)
    expected = torch.cat([*(r @ w.T for r, w in groups), rows.new_zeros(tail, width)])
    with picking(persistent) as picked:
        got = grouped_product(rows, relaid(weight, layout), rows.new_tensor(sizes).long(), None)
    assert torch.equal(got, expected.half())
    aligned = width % 8 == 0 and layout != "stepped" and (depth % 8 == 0 or layout == "transposed")
    assert [(tile.persistent, tile.described) for tile in picked] == [(persistent, aligned)]


@pytest.mark.parametrize(
    ("persistent", "width", "gate", "transposed", "described"),
    [
        (True, 128, "halves", False, 4),
        (False, 72, "interleaved", True, 4),
        (False, 136, "none", False, 4),
        (True, 72, "halves", False, 2),  # The gate's columns end inside a tile.
        (True, 128, "halves", True, 3),
    ],
)
def test_the_epilogues_equal_the_reference(persistent, width, gate, transposed, described):
    leaves, indices = problem(150, 40, width, 3, gated=gate != "none", bias=transposed)
    if transposed:
        leaves |= {name: relaid(leaves[name], "transposed") for name in ("w_in", "w_out")}
    options = {"gated": gate != "none", "interleaved": gate == "interleaved"}
    with picking(persistent) as picked:
        compare(TRITON, leaves, indices, torch.float16, **options)
    assert sum(tile.described for tile in picked) == described
    assert {tile.persistent for tile in picked} == {persistent}


def test_a_pass_builds_its_table_once_and_wild_counts_stay_inside_the_rows():
    groups = Groups(
        torch.tensor([130, -4, 2**40, 7], device=DEVICE), 300, torch.ones(0, device=DEVICE)
    )
    table = groups.table(128)
    assert groups.table(128) is table
    assert table[0, :2].tolist() == [4, 300]
    assert table[1:5].tolist() == [[0, 0, 130, 0]] * 2 + [[2, 130, 300, 2]] * 2
