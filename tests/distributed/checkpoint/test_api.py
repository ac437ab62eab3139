"""Checkpoints: any layout to any other, atomic, and strict about what they are loaded into."""

import json
import os
import signal
from contextlib import nullcontext
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.testing import assert_close

from moe_torch import distributed as md
from moe_torch.distributed.checkpoint import storage
from moe_torch.layers.ledger.ledger import Window
from tests.distributed.models import (
    Model,
    Setup,
    adamw,
    assert_same,
    bare,
    one_process,
    tokens,
    toy,
    train_step,
    weights,
    whole,
)
from tests.distributed.ranks import Pool, everyones, on_ranks, run

STORED = Path(__file__).parents[1] / "stored"
TP = {"tensor_dim": "tp"}
SOURCES = {"deepseek": Setup("dp2 ep2", "fsdp"), "capacity": Setup("ep2 tp2", **TP)}


def start(setup, kind, seed=0):
    model = Model(kind, seed=seed) if setup is None else setup.apply(Model(kind, seed=seed))
    return model, adamw(model)


def advance(setup, model, optimizer, step):
    """The same eight microbatches, however many ranks share them."""
    mine = range(8) if setup is None else range(setup.batch, 8, setup.batches)
    train_step(model, optimizer, [tokens(step, batch) for batch in mine])


def save_two_steps(path, kind):
    model, optimizer = start(SOURCES[kind], kind)
    for step in range(2):
        advance(SOURCES[kind], model, optimizer, step)
    with torch.no_grad():  # FSDP leaves its root gathered after this.
        model(tokens(0, 0))
    md.save_checkpoint(path, model, optimizer, extra={"step": 2, "rank": dist.get_rank()})


def resume(path, setup, kind, expected):
    model, optimizer = start(setup, kind, seed=5)
    for group in optimizer.param_groups:
        group["lr"] = 9.0
    assert md.load_checkpoint(path, model, optimizer) == {"step": 2, "rank": 0}
    advance(setup, model, optimizer, 2)
    _, final, stats = expected
    assert_same(weights(model), final)
    ledger = bare(model).blocks[0].moe.gate.policy.ledger
    loads = ledger.dispatcher.sum_counts(ledger.counts[Window.BALANCER])
    assert_close(loads, stats["blocks.0.moe"].counts)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("saved")
    for kind in SOURCES:
        run(4, save_two_steps, path=folder / kind, kind=kind)
    return folder


@pytest.mark.sampled(4)
@pytest.mark.parametrize(
    ("setup", "kind"),
    [
        (None, "deepseek"),
        (None, "capacity"),
        (Setup("ep2", "fsdp"), "capacity"),
        (Setup("tp2", expert_dims=(), **TP), "deepseek"),
        (Setup("ep8"), "capacity"),
        (Setup("ep4 tp2", **TP, replicated_dim="tp"), "deepseek"),
    ],
    ids=str,
)
def test_a_run_saved_at_four_ranks_goes_on_in_any_layout(saved, setup, kind):
    job = {"path": saved / kind, "setup": setup, "kind": kind, "expected": one_process(kind, 8)}
    if setup is None:
        resume(**job)
    else:
        run(setup.ranks, resume, **job)


@on_ranks(8)
def test_shards_that_come_out_uneven_are_saved_and_loaded(tmp_path):
    def build(w):
        return Setup("dp4 ep2", "fsdp").apply(toy(w))

    md.save_checkpoint(tmp_path, build([0.0, 1.0, 2.0, 3.0, 4.0, 5.0]))
    for layer in (toy([9.0] * 6), build([9.0] * 6)):
        md.load_checkpoint(tmp_path, layer)
        with torch.no_grad():
            layer.gate.e_score_correction_bias[5] = 10
            assert layer(torch.ones(1, 1)).item() == 5
    md.load_checkpoint(tmp_path, layer := toy([9.0] * 6))
    assert layer.experts.down_proj.flatten().tolist() == [0, 1, 2, 3, 4, 5]


def test_torchs_converter_gives_the_state_dict_of_one_process(saved, tmp_path):
    dcp_to_torch_save(saved / "capacity" / "save-1", tmp_path / "all.pt")
    found = torch.load(tmp_path / "all.pt")
    md.load_checkpoint(saved / "capacity", model := Model("capacity"))
    assert_close({key: found[f"model.{key}"] for key in model.state_dict()}, model.state_dict())


def test_names_do_not_depend_on_wrappers(tmp_path):
    model, other = Model(), Model(seed=1)
    other.blocks[0] = checkpoint_wrapper(other.blocks[0])
    other.blocks[1] = torch.compile(other.blocks[1])
    md.save_checkpoint(tmp_path, torch.compile(model), adamw(model))
    md.load_checkpoint(tmp_path, other, adamw(other))
    assert_close(list(other.parameters()), list(model.parameters()), rtol=0, atol=0)


@pytest.mark.parametrize("kind", [torch.optim.SGD, torch.optim.Adafactor, torch.optim.NAdam])
def test_other_optimizers_resume_on_one_process(tmp_path, kind):
    models = [Model(depth=1, seed=seed) for seed in range(2)]
    optimizers = [kind(model.parameters(), lr=0.01) for model in models]
    train_step(models[0], optimizers[0], [tokens(0, 0)])
    md.save_checkpoint(tmp_path, models[0], optimizers[0])
    md.load_checkpoint(tmp_path, models[1], optimizers[1])
    for model, optimizer in zip(models, optimizers, strict=True):
        train_step(model, optimizer, [tokens(0, 1)])
    assert_same(*map(weights, models), rtol=0, atol=0)


def save_and_die(path, moment):
    def die(*_, **__):
        os.kill(os.getpid(), signal.SIGKILL)

    layer = Setup("ep2").parallelize(toy([1.0, 2.0]))
    md.save_checkpoint(path, layer, extra={"step": 1})
    layer.experts.down_proj.data.add_(2)
    target = {"writing": (storage._Saver, "lookup_object"), "publishing": (Path, "replace")}
    if dist.get_rank() == (moment == "writing"):
        setattr(*target.get(moment, (Path, "unlink")), die)
    md.save_checkpoint(path, layer, extra={"step": 2})


@pytest.mark.parametrize(("moment", "step"), [("writing", 1), ("publishing", 1), ("tidying", 2)])
def test_a_killed_save_leaves_a_whole_checkpoint(tmp_path, moment, step):
    with Pool(2) as pool:
        results = pool.run(save_and_die, until_error=False, path=tmp_path, moment=moment)
    assert sorted(outcome for outcome, _ in results) == ["died", "raised"]
    layer = toy([0.0, 0.0])
    assert md.load_checkpoint(tmp_path, layer) == {"step": step}
    assert layer.experts.down_proj.flatten().tolist() == [2 * step - 1, 2 * step]
    (tmp_path / "notes.txt").touch()
    md.save_checkpoint(tmp_path, layer)
    folder = json.loads((tmp_path / "checkpoint.json").read_text())["folder"]
    assert sorted(os.listdir(tmp_path)) == ["checkpoint.json", "notes.txt", folder]


@on_ranks(2)
def test_a_full_disk_is_an_error_on_every_rank_and_keeps_the_old_checkpoint(tmp_path):
    layer = Setup("ep2").parallelize(toy([1.0, 2.0]))
    md.save_checkpoint(tmp_path, layer, extra={"step": 1})
    full = mock.patch.object(storage._Saver, "lookup_object", side_effect=OSError("No space"))
    with full if dist.get_rank() else nullcontext(), pytest.raises(OSError, match="No space"):
        md.save_checkpoint(tmp_path, layer, extra={"step": 2})
    assert md.load_checkpoint(tmp_path, layer) == {"step": 1}


@on_ranks(2)
def test_a_wrong_model_or_optimizer_is_refused_before_anything_changes(saved):
    def refused(match, model, make=adamw, path=saved / "capacity", kind=ValueError):
        stale = adamw(model)
        Setup("ep2").parallelize(model)
        optimizer, before = stale if make is None else make(model), weights(model)
        with pytest.raises(kind, match=match) as caught:
            md.load_checkpoint(path, model, optimizer)
        assert len(set(everyones(str(caught.value)))) == 1
        assert_same(weights(model), before, rtol=0, atol=0)
        assert not optimizer.state

    refused("it lacks blocks.2", Model("capacity", depth=3))
    refused("this one lacks blocks.1", Model("capacity", depth=1))
    wider = Model("capacity")
    wider.embed = torch.nn.Linear(4, 8)
    refused(r"embed.weight has shape \(8, 3\), not \(8, 4\)", wider)
    refused("is SGD, but .* AdamW", Model("capacity"), lambda m: torch.optim.SGD(m.parameters()))
    refused("trains blocks.0", Model("capacity"), lambda m: adamw(m.embed))
    refused("build it after parallelize", Model("capacity"), None)
    lost = saved / ["capacity", "nowhere"][dist.get_rank()]
    refused("on rank 1: .* no checkpoint", Model("capacity"), path=lost, kind=FileNotFoundError)


def test_a_damaged_or_newer_checkpoint_is_refused(tmp_path):
    md.save_checkpoint(tmp_path, layer := toy([1.0, 2.0]))
    with pytest.raises(ValueError, match="has no optimizer"):
        md.load_checkpoint(tmp_path, layer, adamw(layer))
    with pytest.raises(ValueError, match="to_empty"):
        md.load_checkpoint(tmp_path, toy([1.0, 2.0]).to("meta"))
    os.truncate(next(tmp_path.glob("*/*.distcp")), 100)
    with pytest.raises(ValueError, match=r"damaged: .*distcp"):
        md.load_checkpoint(tmp_path, layer)
    for text, match in ((json.dumps({"version": 3}), "format version 3"), ("{", "damaged")):
        (tmp_path / "checkpoint.json").write_text(text)
        with pytest.raises(ValueError, match=match):
            md.load_checkpoint(tmp_path, layer)


def test_extra_that_could_not_be_loaded_is_refused_when_saving(tmp_path):
    for extra in ({"folder": tmp_path}, {"schedule": lambda step: 1}, 7):
        with pytest.raises(TypeError, match="extra"):
            md.save_checkpoint(tmp_path, toy([1.0]), extra=extra)
    assert not os.listdir(tmp_path)


def test_groups_with_different_settings_are_not_merged(tmp_path):
    optimizer = adamw(layer := toy([1.0, 2.0]))
    optimizer.param_groups[1]["lr"] = 0.5
    md.save_checkpoint(tmp_path, layer, optimizer)
    with pytest.raises(ValueError, match="saved with different settings"):
        md.load_checkpoint(tmp_path, layer, torch.optim.AdamW(layer.parameters()))


def write_stored(path):
    """How ``STORED`` was filled, on two ranks. A new format gets a new folder beside it."""
    layer = Setup("ep2").parallelize(toy([1.0, 2.0, 3.0, 4.0]))
    optimizer = torch.optim.SGD(md.parameter_groups(layer), lr=0.5, momentum=0.5)
    layer(torch.ones(1, 1)).sum().backward()
    optimizer.step()
    layer.register_buffer("angles", torch.tensor([0.5, 0.25]), persistent=False)  # From version 2.
    layer.gate.policy.ledger.numbering = 3
    md.save_checkpoint(path, layer, optimizer, extra={"step": 1})


@pytest.mark.parametrize("version", [1, 2])
def test_a_checkpoint_of_every_format_version_loads(version):
    layer = toy([0.0] * 4)
    optimizer = torch.optim.SGD(layer.parameters(), lr=9.0)
    assert md.load_checkpoint(STORED / f"version-{version}", layer, optimizer) == {"step": 1}
    assert layer.gate.policy.ledger.counts[Window.BIAS].tolist() == [2, 0, 0, 0]
    assert whole(layer.experts.down_proj).flatten().tolist() == [0.5, 2, 3, 4]
    layer.experts.down_proj.grad = torch.zeros(4, 1, 1)
    optimizer.step()
    assert whole(layer.experts.down_proj).flatten().tolist() == [0.25, 2, 3, 4]
