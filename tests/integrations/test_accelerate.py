"""``integrations.accelerate.prepare``."""

import runpy
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader

from moe_torch import MoEBlock, update_bias, with_aux_loss
from moe_torch.distributed import fsdp, parallelize
from tests.distributed.ranks import mesh_of, on_ranks, run
from tests.integrations import cases
from tests.integrations.cases import assert_close, plainly_trained, whole

accelerate = pytest.importorskip("accelerate")

from moe_torch.integrations.accelerate import prepare  # noqa: E402

long = pytest.mark.long


def accelerator_of(**options):
    cases.as_under_torchrun()
    accelerate.state.AcceleratorState._reset_state(True)
    return accelerate.Accelerator(cpu=True, **options)


def sharded():
    return parallelize(cases.Model(), mesh_of(dp=dist.get_world_size() // 2, ep=2))


def train(folder, shards=False, resumes=False, ranks=None, **options):
    size, ranks = dist.get_world_size(), ranks or dist.get_world_size()
    steps = cases.ACCUMULATION * ranks // size
    accelerator = accelerator_of(gradient_accumulation_steps=steps, **options)
    model = fsdp(sharded(), units=[MoEBlock]) if shards else sharded()
    loader = DataLoader(torch.cat(cases.batches(ranks)), cases.ROWS)
    model, optimizer, loader = prepare(accelerator, model, cases.optimizer_of(model), loader)
    if resumes:
        accelerator.load_state(folder)
    for number, x in enumerate(accelerator.skip_first_batches(loader, resumes * steps), 1):
        with accelerator.accumulate(model):
            accelerator.backward(with_aux_loss(model(x), model))
            if accelerator.sync_gradients:
                accelerator.clip_grad_norm_(model.parameters(), cases.CLIP)
                update_bias(model)
            optimizer.step()
            optimizer.zero_grad()
        if number == steps and not resumes:
            accelerator.save_state(folder)
    assert optimizer.state_dict()["state"]
    return whole(accelerator.unwrap_model(model))


@pytest.mark.parametrize("shards", [False, True])
@pytest.mark.parametrize("ranks", [2, pytest.param(4, marks=long)])
def test_it_equals_one_process_and_resumes_on_two_ranks(ranks, shards, tmp_path):
    state = run(ranks, train, folder=tmp_path, shards=shards)[0]
    assert_close(state, plainly_trained(ranks))
    resumed = run(2, train, folder=tmp_path, shards=shards, resumes=True, ranks=ranks)[0]
    assert_close(resumed, state)
    assert ranks > 2 or all(map(torch.equal, resumed.values(), state.values()))


@on_ranks(2)
def test_mixed_precision_stays_near_the_plain_loop_under_autocast(tmp_path):
    start, expected = cases.Model().state_dict(), plainly_trained(2, autocast=True)
    for name, value in train(tmp_path, mixed_precision="bf16").items():
        moved = (expected[name] - start[name]).float().norm()
        assert (value - expected[name]).float().norm() <= 0.05 * moved, name


@on_ranks(2)
def test_what_would_go_wrong_is_refused(tmp_path):
    for model in (sharded(), nn.Sequential(sharded()), fsdp(sharded())):
        with pytest.raises(ValueError, match=r"integrations\.accelerate\.prepare"):
            accelerator_of().prepare(model)
    early = cases.optimizer_of(model := cases.Model())
    with pytest.raises(ValueError, match="build it after parallelize"):
        prepare(accelerator_of(), parallelize(model, mesh_of(ep=2)), early)
    with pytest.raises(ValueError, match="parameter_groups"):
        prepare(accelerator_of(), model, torch.optim.AdamW(model.parameters(), foreach=True))
    model, _ = prepare(accelerator := accelerator_of(), model, cases.optimizer_of(model))
    with pytest.raises(ValueError, match="only the first rank's experts"):
        accelerator.save_model(model, tmp_path)


@on_ranks(2)
def test_the_example_learns(tmp_path):
    accelerator_of()
    main = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "in_accelerate.py"))["main"]
    assert main([str(tmp_path), "--steps", "100"]) < 0.3  # The best constant has 0.36.
