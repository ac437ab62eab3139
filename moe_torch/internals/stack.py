"""What only the call stack tells: the checkpoint, the module call or the schedule that runs us.

A plain training step comes to none of this.
"""

import gc
import itertools
import sys
import threading
from collections.abc import Iterator, MutableMapping
from functools import partial
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.function import BackwardCFunction
from torch.utils import checkpoint

from moe_torch.internals.engine import in_backward, in_function_forward
from moe_torch.internals.trial import changed, has, mentions, trial

_NOTES = "_moe_torch_notes"
_SCHEDULES = "torch.distributed.pipelining.schedules"
_FINDING_SHAPES = ("_prepare_forward_infra", "_prepare_backward_infra")

# Activation checkpoints. torch does not tell a function which checkpoint runs it, or whether that
# is for the first time, so both are read from the call stack and from the saved-tensor hooks.


class Run(NamedTuple):
    """One execution of a Function's backward, or one recomputation of a checkpoint."""

    owner: Any  # The autograd node, or the non-reentrant checkpoint. It lives as long as its graph.
    frame: FrameType

    @property
    def notes(self) -> dict[Any, Any]:
        """Storage that ends with this run."""
        return _notes(self.frame.f_locals)


def notes_of(owner: Any) -> dict[Any, Any]:
    """Storage that lives as long as a Function's node, or a checkpoint, does."""
    notes: dict[Any, Any] = vars(owner).setdefault(_NOTES, {})
    return notes


def running_nodes() -> list[Run]:
    """The Functions whose backward is running on this thread, innermost first.

    There are several inside a reentrant checkpoint, which starts a pass of its own.
    """
    try_checkpoints()
    named = (frame for frame in _frames() if frame.f_code.co_name.startswith("apply"))
    return [Run(frame.f_locals["self"], frame) for frame in named if _runs_a_node(frame)]


def recomputation() -> Run | None:
    """The innermost run that may be repeating a forward."""
    if not try_checkpoints.passed:
        try_checkpoints()
    for frame in _frames() if in_backward() or _saved_tensor_hooks() else ():
        name = frame.f_code.co_name
        if name == "unpack_hook" and frame.f_globals is vars(checkpoint):
            return Run(frame.f_locals["frame"], frame)
        if name.startswith("apply") and _runs_a_node(frame):
            return Run(frame.f_locals["self"], frame)
    return None


def open_checkpoints() -> list[Any]:
    """The owners that are running this code for the first time, and may run it again.

    Any Function counts, as other libraries have reentrant checkpoints of their own.
    """
    if not try_checkpoints.passed:
        try_checkpoints()
    found: list[Any] = []
    for pack, _ in _saved_tensor_hooks():
        # Other libraries' hooks can be any callable.
        if isinstance(pack, type(_frames)) and pack.__globals__ is vars(checkpoint):
            for cell in pack.__closure__ or ():
                if isinstance(cell.cell_contents, checkpoint._CheckpointFrame):
                    found.append(cell.cell_contents)
    for frame in _frames() if in_function_forward() else ():
        # A module's forward is left alone, as reading a frame's locals keeps their values alive.
        first = frame.f_code.co_varnames[:1]
        if frame.f_code.co_name == "forward" and first not in ((), ("self",)):
            ctx = frame.f_locals.get(first[0])
            if isinstance(ctx, BackwardCFunction) and ctx not in found:
                found.append(ctx)
    return found


def in_unknown_checkpoint() -> bool:
    """Whether something may run this code again, and ``open_checkpoints`` cannot say what."""
    return (bool(_saved_tensor_hooks()) or in_function_forward()) and not open_checkpoints()


@trial("torch", "activation checkpointing")
def try_checkpoints() -> bool:
    """Each kind must show as one owner in its first run, and as the same in its recomputation."""

    def function(seen: list[Any], x: Tensor) -> Tensor:
        with torch.autograd.graph.saved_tensors_hooks(lambda t: t, lambda t: t):
            run = recomputation()
            seen.append((open_checkpoints(), run and run.owner, len(running_nodes())))
            if run is not None:
                run.notes["kept"] = True
                seen.append([again.notes for again in (recomputation(),) if again is not None])
        return x.sin()

    for reentrant in (False, True):
        seen: list[Any] = []
        x = torch.ones((), device="cpu", requires_grad=True)
        options: Any = {"use_reentrant": reentrant, "preserve_rng_state": False}
        checkpoint.checkpoint(partial(function, seen), x, **options).backward()
        owners = seen[0][0]
        if len(owners) != 1 or seen != [
            (owners, None, 0),
            ([], owners[0], int(reentrant)),
            [{"kept": True}],
        ]:
            return False
    return True


def _runs_a_node(frame: FrameType) -> bool:
    return frame.f_code.co_qualname.startswith("BackwardCFunction.apply")


def _saved_tensor_hooks() -> list[tuple[Any, Any]]:
    """The hooks that are on, innermost first. Only the top of their stack can be read."""
    engine: Any = torch._C._autograd
    hooks = []
    while (top := engine._top_saved_tensors_default_hooks(True)) is not None:
        hooks.append(top)
        engine._pop_saved_tensors_default_hooks()
    for pair in reversed(hooks):
        engine._push_saved_tensors_default_hooks(*pair)
    return hooks


# Module calls.


class ModuleCall(NamedTuple):
    """A running call of a module. ``notes`` is storage that ends with it."""

    module: nn.Module
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    notes: dict[Any, Any]


def running_calls(modules: set[nn.Module]) -> list[ModuleCall]:
    """The calls of these modules that are running on this thread, innermost first.

    Hooks could tell the same, but a compiled model would not run those that were added later.
    """
    try_module_calls()
    code = nn.Module._call_impl.__code__
    scopes = (frame.f_locals for frame in _frames() if frame.f_code is code)
    return [
        ModuleCall(s["self"], s["args"], s["kwargs"], _notes(s))
        for s in scopes
        if s["self"] in modules
    ]


def callers_in(packages: tuple[str, ...]) -> list[Any]:
    """The objects of the running methods whose module's name starts with one of these."""
    frames = (
        frame for frame in _frames() if frame.f_globals.get("__name__", "").startswith(packages)
    )
    return [frame.f_locals["self"] for frame in frames if "self" in frame.f_code.co_varnames[:1]]


@trial("torch", "recording and replaying")
def try_module_calls() -> bool:
    class Watched(nn.Module):
        def forward(self, *args: Any, **kwargs: Any) -> list[ModuleCall]:
            running_calls({self})[0].notes["kept"] = True
            return running_calls({self})

    module = Watched()
    return bool(module(1, two=2) == [(module, (1,), {"two": 2}, {"kept": True})])


# Pipeline schedules, which tell a stage's module nothing about themselves.


class Pipeline(NamedTuple):
    ranks: int
    splits_backward: bool
    infers_shapes: bool  # This pass is no microbatch.


def running_pipeline() -> Pipeline | None:
    """The schedule that is running this code. The stack is read only once torch has loaded them."""
    if (module := sys.modules.get(_SCHEDULES)) is None:
        return None
    # Backward on a GPU has a thread of its own.
    is_aside = in_backward() and threading.current_thread() is not threading.main_thread()
    infers = is_inside = False
    for frame in itertools.chain(_frames(), _frames(_main_frame()) if is_aside else ()):
        name = frame.f_code.co_name
        infers |= name in _FINDING_SHAPES
        is_inside |= frame.f_globals is vars(module)
        if name == "_step_microbatches" and frame.f_globals is vars(module):
            try_pipelines()
            try:
                return _pipeline_of(frame.f_locals["self"], module, infers)
            except (AttributeError, KeyError) as error:
                raise changed("torch", try_pipelines.feature, repr(error)) from error
    if is_inside:
        try_pipelines()
    return None


@trial("torch", "pipeline schedules")
def try_pipelines() -> bool:
    """A schedule needs other ranks to run, so this reads its code for the names that we use."""
    from torch.distributed import pipelining

    schedules: Any = sys.modules[_SCHEDULES]
    single, multiple = schedules.PipelineScheduleSingle, schedules.PipelineScheduleMulti
    finders = [
        function
        for kind in {*single.__mro__, *multiple.__mro__}
        for name, function in vars(kind).items()
        if name.startswith("_initialize")
        and set(_FINDING_SHAPES) <= set(function.__code__.co_names)
    ]
    return (
        bool(finders)
        and has(pipelining.PipelineStage, *_FINDING_SHAPES)
        and has(schedules, "BACKWARD_WEIGHT", "_Action.computation_type")
        and all(mentions(kind.step, "_step_microbatches") for kind in (single, multiple))
    )


def _pipeline_of(schedule: Any, schedules: Any, infers_shapes: bool) -> Pipeline:
    is_single = isinstance(schedule, schedules.PipelineScheduleSingle)
    stage = schedule._stage if is_single else schedule._stages[0]
    actions = (schedule.pipeline_order or {}).get(stage.group_rank, ())
    splits = any(a and a.computation_type == schedules.BACKWARD_WEIGHT for a in actions)
    return Pipeline(stage.group_size, splits, infers_shapes)


def _main_frame() -> FrameType | None:
    collects = gc.isenabled()
    gc.disable()  # In Python 3.11 a collection can start while this call holds the threads' lock.
    try:
        return sys._current_frames().get(threading.main_thread().ident or 0)
    finally:
        if collects:
            gc.enable()


def _frames(top: FrameType | None = None) -> Iterator[FrameType]:
    frame: FrameType | None = top or sys._getframe()
    while frame is not None:
        yield frame
        frame = frame.f_back


def _notes(namespace: MutableMapping[str, Any]) -> dict[Any, Any]:
    notes: dict[Any, Any] = namespace.setdefault(_NOTES, {})
    return notes
