import argparse
import itertools

import pytest
import torch

from moe_torch.cli import check
from tests.conftest import ON_HARDWARE, TARGETS
from tests.layers.toys import only


def run(*flags):
    parser = argparse.ArgumentParser()
    check.add_arguments(parser)
    return check.run(parser.parse_args(flags))


@pytest.mark.parametrize("dtype", only(["bfloat16", "float32", "float16"], "bfloat16"))
@pytest.mark.parametrize("target", only(TARGETS, *ON_HARDWARE), ids="-".join)
def test_a_sound_backend_passes(target, dtype, capsys):
    flags = ("--device", target.device, "--backend", target.backend, "--dtype", dtype)
    assert run(*flags, "--repeats", "1") == 0
    out = capsys.readouterr().out
    assert f"torch {torch.__version__}" in out
    assert "PASSED: all" in out.splitlines()[-1]
    assert f"{target.backend} backend" in out.splitlines()[-1]


@pytest.mark.parametrize("factor", [1.001, torch.nan])
def test_a_wrong_gradient_fails_by_name(monkeypatch, capsys, factor):
    def faulty(*args, w_out, **options):
        w_out.register_hook(lambda grad: grad * factor)
        return original(*args, w_out=w_out, **options)

    original = check.expert_mlp
    monkeypatch.setattr(check, "expert_mlp", faulty)
    assert run("--device", "cpu", "--dtype", "float32") == 1
    out = capsys.readouterr().out
    assert out.count("wrong w_out.grad") == len(check.CASES)
    assert "FAILED" in out


def test_a_result_that_varies_in_its_last_bit_fails(monkeypatch, capsys):
    original, factors = check.expert_mlp, itertools.cycle([1, 1, 1 + 2**-23])
    monkeypatch.setattr(check, "expert_mlp", lambda *a, **k: original(*a, **k) * next(factors))
    assert run("--device", "cpu", "--dtype", "float32") == 1
    assert "output varies" in capsys.readouterr().out


def test_a_tie_that_goes_to_another_expert_fails(monkeypatch, capsys):
    def mirrored(logits, k, *, backend, **rules):
        weights, indices = check.route(logits.flip(-1), k)
        return check.Routing(weights, logits.shape[-1] - 1 - indices)

    monkeypatch.setattr(check, "route_logits", mirrored)
    assert run("--device", "cpu", "--dtype", "float32") == 1
    assert capsys.readouterr().out.count("wrong output") == len(check.ROUTERS)


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_a_missing_gpu_is_refused():
    with pytest.raises(ValueError, match="--device cpu"):
        run("--device", "cuda")
