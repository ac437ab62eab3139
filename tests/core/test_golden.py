"""Golden files say exactly which tokens changed, and their format stays readable."""

import json
import math
from pathlib import Path

import pytest
import torch

from moe_core import route
from moe_core.testing import check_golden, record_golden

PINNED = Path(__file__).with_name("golden_v1.json")
LOGITS = torch.tensor([[0, 0, 0], [0.5, -math.inf, -math.inf], [-1.5, 2, 2], [math.nan] * 3])


def test_the_committed_file_still_passes():
    check_golden(route, PINNED)


def test_the_format_is_that_of_the_committed_file(tmp_path):
    record_golden(route, tmp_path / "new" / "router.json", LOGITS.bfloat16(), 2)
    text = (tmp_path / "new" / "router.json").read_text()
    assert text == PINNED.read_text()
    json.loads(text, parse_constant=pytest.fail)  # No Infinity or NaN, which JSON lacks.


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16, torch.float16])
def test_the_logits_come_back_bit_for_bit(dtype, tmp_path, device):
    logits, seen = torch.randn(2, 5, 4, generator=torch.manual_seed(0), dtype=dtype), []
    record_golden(route, tmp_path / "router.json", logits, 2)
    check_golden(
        lambda x, k: seen.append(x) or route(x, k), tmp_path / "router.json", device=device
    )
    torch.testing.assert_close(seen[0], logits.flatten(0, 1).to(device), rtol=0, atol=0)


def test_every_changed_token_is_named(tmp_path):
    def refactored(logits, k):
        weights, indices = route(logits, k)
        indices[10:25, 1] = 3
        indices[4] = indices[4].flip(0)
        weights[7, 0] += 1e-3
        weights[8, 0] += 1e-6
        return weights, indices

    record_golden(route, tmp_path / "router.json", torch.zeros(30, 4), 2)
    with pytest.raises(AssertionError, match=r"^17 of 30 tokens differ") as failure:
        check_golden(refactored, tmp_path / "router.json")
    lines = str(failure.value).splitlines()
    assert [line for line in lines[1:] if not line.startswith(" ")] == [
        f"moved to other experts: tokens {list(range(10, 25))}",
        "same experts, in another order: tokens [4]",
        "same experts, other weights: tokens [7]",
    ]
    assert "  token 10: experts [0, 1] -> [0, 3], weights [0.5, 0.5] -> [0.5, 0.5]" in lines


def test_a_record_is_replaced_only_on_request_and_never_by_a_failure(tmp_path):
    path = tmp_path / "router.json"
    record_golden(route, path, LOGITS, 2)
    before = path.read_text()
    with pytest.raises(FileExistsError, match="overwrite=True"):
        record_golden(route, path, LOGITS, 1)
    with pytest.raises(AssertionError, match="'shapes'"):
        record_golden(lambda logits, k: logits, path, LOGITS, 1, overwrite=True)
    assert path.read_text() == before
    record_golden(route, path, LOGITS, 1, overwrite=True)
    assert json.loads(path.read_text())["k"] == 1
    assert list(tmp_path.iterdir()) == [path]


def test_a_missing_file_is_an_error_and_no_pass(tmp_path):
    with pytest.raises(FileNotFoundError, match="record_golden"):
        check_golden(route, tmp_path / "router.json")


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"version": 1', '"version": 3', "version=3 is not one of 1, 2"),
        ("moe_core.golden", "other", "format='other'"),
        ('"k": 2', '"k": 3', "expected \\(4, 3\\)"),
        ('"tokens"', '"rows"', "'tokens'"),
        ("\n]}", "", "line 6"),
    ],
)
def test_a_damaged_or_newer_file_is_refused(old, new, message, tmp_path):
    (tmp_path / "router.json").write_text(PINNED.read_text().replace(old, new))
    with pytest.raises(ValueError, match=f"router.json is not a golden file.*{message}"):
        check_golden(route, tmp_path / "router.json")
