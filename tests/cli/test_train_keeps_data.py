"""``train`` loses no checkpoint, text or log, however a run ends."""

import json
import os
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from moe_torch.cli import main
from moe_torch.cli.train.loop import Trainer
from moe_torch.cli.train.ranks import Ranks
from moe_torch.distributed.checkpoint import storage
from tests.distributed.ranks import close_pools, run

TINY = ["--layers=1", "--hidden=32", "--width=8", "--experts=4", "--batch=2", "--context=8"]


def train(flags):
    return main(["train", "--device=cpu", "--text=text", *TINY, *flags.split()])


def contents():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


@pytest.fixture(autouse=True)
def _a_saved_run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(Trainer, "sample", lambda self: "")  # It would take most of the time.
    Path("text").write_text("the quick brown fox jumps over the lazy dog\n" * 5)
    assert train("--steps=2 --save=run") == 0
    assert not capsys.readouterr().err


@pytest.mark.parametrize("flags", ["--steps=9", "--steps=9 --save-every=1", "--steps=3"])
def test_a_diverged_run_stops_and_keeps_the_checkpoint(flags, capsys):
    before = contents()
    assert train(f"{flags} --resume=run --save=run --lr=1e30") == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert "is not finite; lower --lr. --save run is unchanged" in line
    assert contents() == before


def test_a_last_step_that_diverges_is_reported_without_save(capsys):
    assert train("--steps=1 --lr=1e30") == 1
    assert "after step 1 is not finite" in capsys.readouterr().err


def test_a_weight_that_no_loss_shows_is_not_saved_if_it_is_not_finite(monkeypatch, capsys):
    def ruinous(self):
        loss = step(self)
        if self.steps_done == 2:
            self.model.embedding.weight.data[255] = torch.inf  # The text lacks this byte.
        return loss

    step = Trainer.step
    monkeypatch.setattr(Trainer, "step", ruinous)
    assert train("--steps=3 --save=other --save-every=1") == 1
    assert "--save other holds step 1" in capsys.readouterr().err


def diverge_on_rank_1(folder):
    def losses(self, *args):
        values = original(self, *args)
        ruined = dist.get_rank() == 1 and self.steps_done == 3
        return values + torch.inf if ruined else values  # The gradients stay finite.

    os.chdir(folder)
    original = Trainer.losses
    launch = {"RANK": str(dist.get_rank()), "WORLD_SIZE": "2", "TORCHELASTIC_RUN_ID": "test"}
    with (
        mock.patch.dict(os.environ, launch),
        mock.patch.object(Ranks, "connected"),
        mock.patch.object(Trainer, "losses", losses),
        mock.patch("sys.stderr") as stderr,
    ):
        Ranks.connected.return_value.__exit__.return_value = False
        return train("--steps=9 --ep=2 --resume=run --save=run"), str(stderr.write.call_args)


def test_every_rank_stops_when_one_ranks_loss_is_not_finite(tmp_path, monkeypatch):
    before = contents()
    monkeypatch.undo()  # The ranks' server imports from the directory in which it starts.
    results = run(2, diverge_on_rank_1, folder=tmp_path)
    close_pools()
    for status, message in results:
        assert status == 1
        assert "the loss or its gradient at step 4 is not finite" in message
    monkeypatch.chdir(tmp_path)
    assert contents() == before


def test_ctrl_c_during_a_save_exits_as_an_interrupt_and_keeps_the_checkpoint(capsys):
    before = contents()
    with mock.patch.object(storage._Saver, "lookup_object", side_effect=KeyboardInterrupt):
        assert train("--steps=3 --resume=run --save=run") == 130
    assert not capsys.readouterr().err
    assert contents() == before


def test_a_run_does_not_replace_another_runs_checkpoint(capsys):
    assert train("--steps=3 --resume=./run/ --save=run") == 0
    assert train("--steps=1 --save=other") == 0
    assert not capsys.readouterr().err
    before = contents()
    for flags in ("--save=run", "--save=run --resume=other"):
        assert train(flags) != 0
        (line,) = capsys.readouterr().err.splitlines()
        assert "--save run holds another run's checkpoint; add --resume run" in line
    assert contents() == before


@pytest.mark.parametrize("flag", ["--log", "--profile", "--record", "--heat-map"])
def test_an_output_that_names_an_input_is_refused(flag, capsys):
    pytest.importorskip("matplotlib")
    Path("soft.png").symlink_to("text")
    Path("hard.png").hardlink_to("text")
    Path("state.png").symlink_to("run/save-1/state.pt")
    names = {"soft.png": "--text", "hard.png": "--text", "state.png": "--resume"}
    if flag != "--heat-map":
        names |= {"run/../text": "--text", "run/checkpoint.json": "--resume"}
    before = contents()
    for name, victim in names.items():
        assert train(f"--steps=3 --resume=run {flag}={name}") == 2
        (line,) = capsys.readouterr().err.splitlines()
        assert f"{flag} {name}" in line
        assert victim in line
    assert contents() == before


def test_a_resumed_log_has_each_step_once():
    log = Path("run/log")
    lines = ["# a note\n", *(json.dumps({"step": step}) + "\n" for step in (1, 2, 3)), '{"step": 4']
    log.write_text("".join(lines))
    assert train("--steps=4 --resume=run --save=run --log=run/log --log-every=1") == 0
    note, *entries = log.read_text().splitlines()
    assert note == "# a note"
    assert [json.loads(entry)["step"] for entry in entries] == [1, 2, 3, 4]


def test_resuming_with_other_model_flags_names_them(capsys):
    assert train("--steps=3 --resume=run --top-k=3 --activation=relu") == 0
    (line,) = capsys.readouterr().err.splitlines()
    assert "--top-k 3, but was saved with 2" in line
    assert "--activation relu, but was saved with silu" in line
    assert train("--steps=3 --resume=run --width=16") == 2
    assert "repeat the saved run's --layers, --hidden, --experts" in capsys.readouterr().err
