import json
import re
import subprocess
import sys

import pytest
import torch

from moe_torch import RoutingRecord
from moe_torch.cli import main
from moe_torch.cli.train.corpus import Corpus

TINY = ["--layers=2", "--hidden=32", "--width=16", "--experts=4", "--batch=4", "--context=16"]


def train(capsys, *flags):
    assert main(["train", "--device=cpu", *TINY, *map(str, flags)]) == 0
    return capsys.readouterr().out


def losses(output):
    found = re.search(r"([\d.]+) before, ([\d.]+) after \(bigram entropy ([\d.]+)", output)
    return [float(value) for value in found.groups()]


def test_learns_more_than_bigrams_from_the_default_text(capsys):
    output = train(capsys, "--layers=1", "--batch=32", "--lr=0.02", "--steps=400")
    before, after, bigram = losses(output)
    assert after < bigram < before
    for part in ("100%", "tokens a second", "layer 0", "max/mean", "Sample:"):
        assert part in output


def test_muon_and_the_quantile_rule_learn_balance_and_resume(capsys, tmp_path):
    flags = ("--optimizer=muon", "--balance=bias", "--bias-rule=quantile", "--skew=3", "--lr=0.02")
    log, saved = tmp_path / "log", tmp_path / "run"
    output = train(capsys, *flags, "--steps=40", "--log-every=20", "--log", log, "--save", saved)
    assert losses(output)[1] < 0.7 * losses(output)[0]
    assert (
        json.loads(log.read_text().splitlines()[1])["moe/blocks.0.moe.layer/max_over_mean"] < 1.25
    )  # From 2.
    assert losses(train(capsys, *flags, "--steps=41", "--resume", saved))[0] == losses(output)[1]
    for wrong, message in [
        ([*flags[1:], "--steps=41", f"--resume={saved}"], "another --optimizer"),
        (["--bias-rule=quantile"], "needs --balance bias"),
        ([*flags, "--bias-rate=2"], "--bias-rate=2.0 is a share"),
    ]:
        assert main(["train", "--device=cpu", *TINY, *wrong]) == 2
        assert message in capsys.readouterr().err


def test_bigram_entropy_of_a_known_text(tmp_path):
    (tmp_path / "text").write_text("abac" * 50 + "a")  # After a, a coin; after b or c, always a.
    assert Corpus(tmp_path / "text", 4).bigram_entropy() == pytest.approx(0.6931 / 2, abs=1e-4)


def test_layer_and_output_flags(capsys, tmp_path):
    pytest.importorskip("matplotlib")
    files = {flag: tmp_path / f"{flag}.png" for flag in ("log", "heat-map", "profile", "record")}
    output = train(
        capsys,
        *("--steps=4", "--log-every=2", "--balance=bias", "--score=sigmoid", "--skew=4"),
        *("--capacity-factor=1", "--noise=jitter", "--dropout=0.1", "--shared-width=8"),
        *("--recompute=adaptive", "--replay", "--autocast"),
        *(f"--{flag}={path}" for flag, path in files.items()),
    )
    assert "dropped 0.0%" not in output
    lines = [json.loads(line) for line in files["log"].read_text().splitlines()]
    assert [line["step"] for line in lines] == [2, 4]
    assert lines[0]["moe/blocks.0.moe.layer/max_over_mean"] > 1.5
    assert files["heat-map"].read_bytes().startswith(b"\x89PNG")
    assert "moe.experts.backward" in files["profile"].read_text()
    assert RoutingRecord.load(files["record"]).indices["blocks.1.moe.layer"].shape == (4, 16, 2)


def test_an_interrupted_run_resumes_to_the_same_result(capsys, tmp_path, monkeypatch):
    flags = ("--steps=6", "--dropout=0.2", "--balance=bias", "--save-every=3", "--lr=0.1")
    unbroken = train(capsys, *flags, "--save", tmp_path / "whole")
    batch = Corpus.batch

    def interrupted(self, size, seed, step, rank):
        if step == 4:
            raise KeyboardInterrupt
        return batch(self, size, seed, step, rank)

    with monkeypatch.context() as patch:
        patch.setattr(Corpus, "batch", interrupted)
        assert main(["train", "--device=cpu", *TINY, *flags, f"--save={tmp_path / 'cut'}"]) == 130
    resumed = train(capsys, *flags, "--save", tmp_path / "cut", "--resume", tmp_path / "cut")
    assert losses(resumed)[1] == losses(unbroken)[1]
    assert resumed.partition("Sample")[2] == unbroken.partition("Sample")[2]


@pytest.mark.long
@pytest.mark.parametrize("ranks", [2, 4])
def test_trains_under_torchrun_and_resumes_on_one_process(ranks, capsys, tmp_path):
    launch = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]
    launch += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    flags = ["--device=cpu", "--ep=2", "--fsdp", "--skew=3", "--rebalance-every=2", "--steps=3"]
    command = [*launch, "-m", "moe_torch", "train", *TINY, *flags, f"--save={tmp_path / 'run'}"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=500)
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("Held-out loss") == 1
    assert re.search("Experts moved between ranks: [1-9]", done.stdout)
    resumed = train(capsys, "--skew=3", "--steps=4", "--resume", tmp_path / "run")
    assert losses(resumed)[0] == pytest.approx(losses(done.stdout)[1], abs=1e-4)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--text missing", "--text missing cannot be read"),
        ("--text .", "--text . cannot be read"),
        ("--text empty", "has 0 bytes"),
        ("--text short", "has 5 bytes, but --context 16 needs 170"),
        ("--top-k 9", "--top-k 9 is more than --experts 4"),
        ("--dropout 2", "--dropout=2.0"),
        ("--capacity-factor 0", "--capacity-factor=0.0"),
        ("--recompute-threshold 0.5", "--recompute-threshold=0.5"),
        ("--balance bias --bias-rate -1", "--bias-rate=-1.0"),
        ("--balance bias --policy sinkhorn", "--balance bias needs --policy top_k"),
        ("--skew nan", "--skew=nan"),
        ("--lr 1e300", "--lr=1e+300"),
        (f"--seed {2**64}", "--seed="),
        ("--ep 3", "--ep 3 must divide --experts 4"),
        ("--tp 3", "--tp 3 must divide --width 16"),
        ("--hidden 32000000", "--hidden 32000000 --experts 4 --width 16 needs at least"),
        ("--shared-width 999999999999999", "--shared-width 999999999999999 needs at least"),
        ("--batch 999999999999999", "--batch 999999999999999"),
        ("--context 99999999", "--context 99999999"),
        ("--log out --record ./out", "--record out would overwrite --log out"),
        ("--save out --log out", "--log out would overwrite --save out"),
        ("--hidden 33", "--hidden 33"),
        ("--ep 2", "torchrun --nproc-per-node 2"),
        ("--rebalance-every 2", "needs --ep"),
        ("--resume missing", "--resume missing"),
        ("--save short", "must name a directory"),
        ("--log missing/log", "--log"),
    ],
)
def test_bad_input_gets_one_line(flags, message, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "empty").touch()
    (tmp_path / "short").write_text("hello")
    assert main(["train", *TINY, *flags.split()]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


@pytest.mark.parametrize(
    "argv",
    [
        "train --layers=4097",
        "train --experts=65537",
        "train --chunks=1025",
        f"train --steps={2**63}",
        "bench --ranks=257",
        "bench --repeats=100001",
        "check --repeats=100001",
    ],
)
def test_a_count_past_its_limit_is_refused(argv, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(argv.split())
    flag, value = argv.split()[1].split("=")
    assert f"{flag}: expected at most {int(value) - 1}" in capsys.readouterr().err


def test_running_out_of_memory_gets_one_line(capsys, monkeypatch):
    monkeypatch.setattr(Corpus, "batch", lambda *_: torch.empty(2**58))
    assert main(["train", *TINY]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert "out of memory; lower --batch" in line


def test_a_text_from_windows_is_the_same_bytes(tmp_path):
    text = "déjà vu\n" * 20
    (tmp_path / "text").write_text(text, "utf-8-sig", newline="\r\n")
    assert bytes(Corpus(tmp_path / "text", 4).bytes.tolist()) == text.encode()


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-be", "utf-32"])
def test_a_text_in_wide_characters_is_refused(tmp_path, encoding):
    (tmp_path / "text").write_text("déjà vu\n" * 20, encoding)
    with pytest.raises(ValueError, match=r"UTF-16 .* save it as UTF-8"):
        Corpus(tmp_path / "text", 4)


def test_a_text_in_an_8_bit_encoding_is_learnt_as_it_is_with_a_warning(tmp_path):
    (tmp_path / "text").write_bytes(data := "déjà vu\n".encode("cp1252") * 20)
    with pytest.warns(UserWarning, match="is not UTF-8"):
        assert bytes(Corpus(tmp_path / "text", 4).bytes.tolist()) == data


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_a_missing_gpu_gets_one_line(capsys):
    assert main(["train", "--device=cuda"]) == 2
    assert "use --device cpu" in capsys.readouterr().err
