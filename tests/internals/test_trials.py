"""A dependency that has changed a private part makes the feature raise, and names what works."""

import subprocess
import sys
import types
from unittest import mock

import pytest
import torch
import torch.distributed.fsdp
from torch import nn
from torch.utils import checkpoint

import moe_torch
from moe_torch import SparseMLP, internals, with_aux_loss
from moe_torch.internals import distributed, engine, modules, operators, stack
from moe_torch.internals.trial import Trial
from tests.renaming import renamed, untried

MODULES = (distributed, engine, modules, operators, stack)
TRIALS = {n: t for module in MODULES for n, t in vars(module).items() if isinstance(t, Trial)}
REFUSAL = r"torch .* has changed .* for {}.* It works with torch 2\.11 to 2\.16"


@pytest.mark.parametrize("name", TRIALS)
def test_each_trial_passes_wherever_it_is_first_needed_and_draws_no_number(name):
    state = torch.get_rng_state()
    hooks = torch.autograd.graph.save_on_cpu()
    with untried(TRIALS[name]), torch.inference_mode(), torch.device("meta"), hooks:
        TRIALS[name]()
        assert TRIALS[name].passed
    assert torch.equal(state, torch.get_rng_state())


def step(call=lambda layer, x: layer(x)):
    layer = SparseMLP(4, 8, 8)
    with_aux_loss(call(layer, torch.randn(3, 8, requires_grad=True)).sum(), layer).backward()


@pytest.mark.parametrize("name", ["unpack_hook", "frame"])
def test_a_checkpoint_whose_closure_has_other_names_is_refused(name):
    change = renamed(checkpoint._checkpoint_hook.__init__, name)
    with untried(stack.try_checkpoints), change:
        step()
        with pytest.raises(RuntimeError, match=REFUSAL.format("activation checkpointing")):
            step(lambda layer, x: checkpoint.checkpoint(layer, x, use_reentrant=False))


def test_a_module_call_with_other_locals_is_refused():
    with untried(stack.try_module_calls), renamed(nn.Module._call_impl, "kwargs"):
        layer = SparseMLP(4, 8, 8)
        with pytest.raises(RuntimeError, match=REFUSAL.format("recording")):  # noqa: SIM117
            with moe_torch.record_routing(layer):
                layer(torch.randn(1, 3, 8))


@pytest.mark.parametrize(
    ("trial", "name", "answer", "feature"),
    [
        (engine.try_modes, "_len_torch_dispatch_stack", 0, "telling eager"),
        (engine.try_modes, "_is_fwd_grad_enabled", True, "telling eager"),
        (engine.try_engine, "_will_engine_execute_node", True, "its backward pass"),
    ],
)
def test_a_question_that_torch_now_answers_wrongly_is_refused(trial, name, answer, feature):
    change = mock.patch.object(torch._C, name, return_value=answer)
    with untried(trial), change, pytest.raises(RuntimeError, match=REFUSAL.format(feature)):
        step()


def test_a_cast_that_no_longer_comes_through_its_method_is_refused():
    change = mock.patch.object(modules.CastAwareModule, "_apply", nn.Module._apply)
    with untried(modules.try_modules), change, pytest.raises(RuntimeError, match="its layers"):
        SparseMLP(4, 8, 8)


@pytest.mark.parametrize("name", ["_step_microbatches", "_prepare_forward_infra"])
def test_a_schedule_with_other_methods_is_refused_only_when_it_runs(name):
    from torch.distributed.pipelining import schedules

    kinds = (*schedules.PipelineScheduleSingle.__mro__[:2], schedules.PipelineScheduleMulti)
    inside = types.FunctionType((lambda run: run()).__code__, vars(schedules))
    with untried(stack.try_pipelines), renamed(kinds, name):
        assert internals.running_pipeline() is None
        with pytest.raises(RuntimeError, match=REFUSAL.format("pipeline schedules")):
            inside(internals.running_pipeline)


@pytest.mark.parametrize(
    ("trial", "owner", "name"),
    [
        (distributed.try_ddp, nn.parallel.DistributedDataParallel, distributed._IGNORED),
        (distributed.try_ddp, nn.parallel.DistributedDataParallel, "_active_ddp_module"),
        (distributed.try_fsdp, torch.distributed.fsdp.fully_shard, distributed._MANAGED),
    ],
)
def test_a_mark_that_ddp_or_fsdp_no_longer_uses_is_refused(trial, owner, name):
    with untried(trial), renamed(owner, name), pytest.raises(RuntimeError, match=name):
        trial()


IMPORTS = """
import atexit, os, sys, threading, warnings
import torch, torch._dynamo, torch.distributed.checkpoint, torch.distributed.fsdp
from torch.distributed.tensor import DTensor

def state():
    handlers = dict(DTensor._op_dispatcher._custom_op_handlers)
    owners = (torch.amp.GradScaler, torch.nn.Module, torch.optim.Optimizer)
    settings = dict(os.environ), list(warnings.filters), torch.get_rng_state().tolist()
    return atexit._ncallbacks(), threading.active_count(), handlers, settings, [
        dict(vars(owner)) for owner in owners
    ]

before = state()
import moe_torch, moe_torch.distributed, moe_torch.hf
sys.exit(state() != before)
"""


def test_importing_changes_nothing_in_the_process():
    result = subprocess.run([sys.executable, "-c", IMPORTS], capture_output=True, timeout=300)
    assert result.returncode == 0, result.stderr
