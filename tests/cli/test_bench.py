import json

import pytest
import torch

from moe_torch import MLPExperts
from moe_torch.cli import main
from moe_torch.cli.bench import limit

pytest.importorskip("transformers")


def bench(tmp_path, *flags):
    path = tmp_path / "bench.json"
    status = main(["bench", "--shape=64,32,16,8,2", "--repeats=1", f"--json={path}", *flags])
    return json.loads(path.read_text()) if status == 0 else status


def test_compares_every_backend_in_training_and_inference(tmp_path, capsys):
    results = bench(tmp_path, "--device=cpu", "--table", "training", "inference")
    even, skewed = results["training"]
    assert set(even["seconds"]) == {"ours", "dense", "grouped_mm", "eager", "batched_mm"}
    assert even["max_over_mean"] < skewed["max_over_mean"]
    assert even["saved_bytes"]["ours"] >= 4 * (64 * 32 + 2 * 64 * 2 * 16)
    assert even["saved_bytes"]["ours"] < even["saved_bytes"][even["peer"]]
    assert [row["shape"]["tokens"] for row in results["inference"]] == [1, 16, 128, 2048] * 2
    assert capsys.readouterr().out.count("geometric mean") == 2


def test_rehearses_the_gpu_run(tmp_path, target):
    flags = (f"--device={target.device}", f"--backend={target.backend}", "--dtype=bfloat16")
    (row,) = bench(tmp_path, *flags, "--routing=skewed")["training"]
    assert {"ours", "dense", "eager"} <= set(row["seconds"])


def test_a_wrong_gradient_is_never_timed(tmp_path, monkeypatch):
    forward = MLPExperts.forward

    def wrong(self, x, routing, **options):
        return forward(self, 2 * x - x.detach() if torch.is_grad_enabled() else x, routing)

    monkeypatch.setattr(MLPExperts, "forward", wrong)
    with pytest.raises(RuntimeError, match="and our layer differ"):
        bench(tmp_path, "--device=cpu")


@pytest.mark.parametrize(
    "flag",
    [
        "--shape=huge",
        "--shape=4,4,4,2,3",
        "--json=missing/out.json",
        "--shape=4,99999999,99999999,4,2",
        "--shape=4,1,1,9999999,2",
        "--tokens=999999999999999",
    ],
)
def test_bad_input_gets_one_line(flag, tmp_path, capsys):
    assert bench(tmp_path, flag) == 2
    assert flag.replace("=", " ") in capsys.readouterr().err


def test_ranks_that_do_not_divide_the_experts_are_refused_before_any_table(tmp_path, capsys):
    assert bench(tmp_path, "--table", "training", "distributed", "--ranks=3") == 2
    out, err = capsys.readouterr()
    assert "--ranks 3 must be 2 or more, and divide the 8 experts" in err
    assert not out


def test_the_limit_is_a_product_no_larger_than_the_step():
    flops, calls = limit.products(2 * 10**3 + 100, torch.device("cpu"), torch.bfloat16)
    assert flops == 2 * 10**3
    assert {call().shape for call in calls.values()} == {(10, 10)}
    assert torch.float32 in {call().dtype for call in calls.values()}
