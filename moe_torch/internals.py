"""Every use of a private part of torch, each with the reason that no public one serves.

``tests/test_internals.py`` tests them, and finds any that is added elsewhere.
"""

import gc
import inspect
import itertools
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, MutableMapping, Sequence
from types import FrameType
from typing import Any, NamedTuple, Self

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import Node
from torch.utils import checkpoint
from torch.utils._python_dispatch import TorchDispatchMode

__all__ = ["TorchDispatchMode"]  # Documented, but only under a private module's name.

Cast = Callable[[Tensor], Tensor]

# The autograd engine. It shows its state to DDP, FSDP and checkpoints, but under no public name.


def in_backward() -> bool:
    """Whether a backward pass is running on this thread."""
    return torch._C._current_graph_task_id() != -1


def keeps_graph() -> bool:
    """Whether the running backward pass was asked to ``retain_graph``."""
    return bool(torch._C._autograd._get_current_graph_task_keep_graph())


def after_backward(callback: Callable[[], None]) -> None:
    """From inside a backward pass, run ``callback`` when it ends. A failed pass only frees it."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def wanted_gradients(ctx: Node) -> list[bool]:
    """For each tensor input of a running Function, whether this pass uses its gradient.

    ``needs_input_grad`` says only which inputs require one, whatever ``backward(inputs=)`` asks.
    """

    def wanted(node: Node | None) -> bool:
        if node is None or not in_backward():
            return node is not None
        try:
            return torch._C._will_engine_execute_node(node)
        except RuntimeError:  # Its answer for a leaf whose gradient autograd.grad returns.
            return True

    return [wanted(node) for node, _ in ctx.next_functions]


def in_forward_mode() -> bool:
    """Whether a tensor can carry a tangent. A custom operator would drop it without a word."""
    return torch.autograd.forward_ad._current_level >= 0


def in_function_forward() -> bool:
    """Whether gradients are only paused, as by a reentrant checkpoint, and not off for good."""
    # A Function's forward also switches forward-mode derivatives off, which no_grad does not.
    return not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


def in_dispatch_mode() -> bool:
    """Whether something, such as ``FlopCounterMode``, is watching the operators that run."""
    return torch._C._len_torch_dispatch_stack() > 0


def is_profiling() -> bool:
    """A range costs microseconds even with no profiler to see it."""
    return torch._C._autograd._profiler_enabled()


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


_NODE_APPLY = tuple(f.__code__ for n, f in vars(BackwardCFunction).items() if n.startswith("apply"))
_MODULE_CALL = nn.Module._call_impl.__code__


def notes_of(owner: Any) -> dict[Any, Any]:
    """Storage that lives as long as a Function's node, or a checkpoint, does."""
    return _notes(vars(owner))


def running_nodes() -> list[Run]:
    """The Functions whose backward is running on this thread, innermost first.

    There are several inside a reentrant checkpoint, which starts a pass of its own.
    """
    return [Run(f.f_locals["self"], f) for f in _frames() if _is_node_frame(f)]


def recomputation() -> Run | None:
    """The innermost run that may be repeating a forward."""
    for frame in _frames() if in_backward() or _saved_tensor_hooks() else ():
        if _is_node_frame(frame):
            return Run(frame.f_locals["self"], frame)
        if frame.f_code.co_name == "unpack_hook" and frame.f_globals is vars(checkpoint):
            return Run(frame.f_locals["frame"], frame)
    return None


def open_checkpoints() -> list[Any]:
    """The owners that are running this code for the first time, and may run it again.

    Any Function counts, as other libraries have reentrant checkpoints of their own.
    """
    found: list[Any] = [
        cell.cell_contents
        for pack, _ in _saved_tensor_hooks()
        if getattr(pack, "__globals__", None) is vars(checkpoint)
        for cell in pack.__closure__ or ()
        if isinstance(cell.cell_contents, checkpoint._CheckpointFrame)
    ]
    for frame in _frames() if in_function_forward() else ():
        # Not a module's: reading a frame's locals keeps their present values alive.
        if frame.f_code.co_name == "forward" and frame.f_code.co_varnames[:1] not in (
            (),
            ("self",),
        ):
            ctx = frame.f_locals.get(frame.f_code.co_varnames[0])
            if isinstance(ctx, BackwardCFunction) and ctx not in found:
                found.append(ctx)
    return found


def may_be_checkpointed() -> bool:
    """A quick False where neither of the two above could find anything."""
    return in_backward() or in_function_forward() or bool(_saved_tensor_hooks())


def in_unknown_checkpoint() -> bool:
    """Whether something may run this code again, and ``open_checkpoints`` cannot say what."""
    return (bool(_saved_tensor_hooks()) or in_function_forward()) and not open_checkpoints()


class Call(NamedTuple):
    """A running call of a module. ``notes`` is storage that ends with it."""

    module: nn.Module
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    notes: dict[Any, Any]


def running_calls(modules: set[nn.Module]) -> list[Call]:
    """The calls of these modules that are running on this thread, innermost first.

    Hooks could tell the same, but would be copied and pickled along with the model.
    """
    scopes = (frame.f_locals for frame in _frames() if frame.f_code is _MODULE_CALL)
    return [
        Call(s["self"], s["args"], s["kwargs"], _notes(s)) for s in scopes if s["self"] in modules
    ]


def _frames(top: FrameType | None = None) -> Iterator[FrameType]:
    frame = top or inspect.currentframe()
    while frame is not None:
        yield frame
        frame = frame.f_back


def _is_node_frame(frame: FrameType) -> bool:
    return frame.f_code.co_name.startswith("apply") and frame.f_code in _NODE_APPLY


def _notes(namespace: MutableMapping[str, Any]) -> dict[Any, Any]:
    notes: dict[Any, Any] = namespace.setdefault("_moe_torch_notes", {})
    return notes


def _saved_tensor_hooks() -> list[tuple[Any, Any]]:
    """Innermost first. Only the top of their stack can be read."""
    engine: Any = torch._C._autograd
    hooks = []
    while (top := engine._top_saved_tensors_default_hooks(True)) is not None:
        hooks.append(top)
        engine._pop_saved_tensors_default_hooks()
    for pair in reversed(hooks):
        engine._push_saved_tensors_default_hooks(*pair)
    return hooks


# Operators.


def reshape_without_view(fresh: Tensor, shape: Sequence[int]) -> Tensor:
    """Reshape a tensor that nothing else uses, as ``matmul`` does its result, with no copy.

    FSDP loses its hook on an output that is a view, once that is changed in place.
    """
    if not fresh.requires_grad:
        return fresh.reshape(shape)
    result: Tensor = torch.ops.aten._unsafe_view.default(fresh.contiguous(), list(shape))
    return result


def gathered_dots(left: Tensor, right: Tensor, left_rows: Tensor, right_rows: Tensor) -> Tensor:
    """``left[i] @ right[j]`` for each pair of rows, summed in fp32 at least, on all threads.

    Only ``embedding_bag``'s backward does this without a copy of the rows.
    """
    operator = torch.ops.aten._embedding_bag_per_sample_weights_backward.default
    left_rows, right_rows = left_rows.contiguous(), right_rows.contiguous()
    dots: Tensor = operator(left, right, right_rows, left_rows, left_rows, 0)
    return dots


def onednn_linear(rows: Tensor, weight: Tensor) -> Tensor:
    """The operator that ``torch.compile`` uses; eager fp32 has no public way to oneDNN."""
    result: Tensor = torch.ops.mkldnn._linear_pointwise.default(rows, weight, None, "none", [], "")
    return result


def onednn_multiplies(dtype: torch.dtype) -> bool:
    """Whether this CPU's products in a 16-bit type go to oneDNN, and not to torch's plain loops."""
    if not torch.backends.mkldnn.is_available():
        return False
    name = "bf16" if dtype == torch.bfloat16 else "fp16"
    return bool(getattr(torch.ops.mkldnn, f"_is_mkldnn_{name}_supported")())


# torch's products with integer weights on a CPU, which only torchao wraps.


def int4_layout(codes: Tensor) -> Tensor:
    """int32 ``[N, K]`` in 0..15, as the bytes that ``int4_linear`` reads on this CPU."""
    return torch._convert_weight_to_int4pack_for_cpu(codes, 1)


def int4_linear(rows: Tensor, data: Tensor, group: int, scales_and_zeros: Tensor) -> Tensor:
    return torch._weight_int4pack_mm_for_cpu(rows, data, group, scales_and_zeros)


def int8_linear(rows: Tensor, data: Tensor, scales: Tensor) -> Tensor:
    return torch._weight_int8pack_mm(rows, data, scales)


def assert_on_device(holds: Tensor, message: str) -> None:
    """Fail unless ``holds``, inside a graph too. Reading it would make the host wait."""
    torch._assert_async(holds, message)


def with_side_effects(function: Callable[..., None], *args: Any) -> None:
    """Call a function that changes state, which a checkpoint in a compiled graph would refuse.

    Only for changes that are undone before that checkpoint ends.
    """
    if torch.compiler.is_compiling():
        torch._dynamo.utils._disable_side_effect_safety_checks_for_current_subtracer(
            function, *args
        )
    else:
        function(*args)


def unknown_size() -> Any:
    """In a fake operator, a size that depends on values.

    ``new_dynamic_size`` refuses without ``fullgraph=True``, and a checkpoint around the break would
    then not be compiled at all.
    """
    return torch._library.fake_impl.allocate_size(torch.library.get_ctx()._shape_env)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def needs_one_graph() -> bool:
    """While compiling, whether a break here is an error, or would leave a checkpoint uncompiled."""
    from torch._dynamo.symbolic_convert import InstructionTranslator

    tracer = InstructionTranslator.current_tx()
    return bool(tracer.one_graph or not tracer.output.is_root_tracer())


def assume(holds: bool) -> None:
    """Tell the compiler a fact about sizes that depend on values."""
    torch._check(holds)


def is_fake(tensor: Tensor) -> bool:
    return isinstance(tensor, torch._subclasses.FakeTensor)


def version_of(tensor: Tensor) -> int:
    """Counts the writes in place, as autograd does. Inference tensors have no count."""
    return 0 if tensor.is_inference() else tensor._version


def norms(tensors: list[Tensor], order: float, dtype: torch.dtype) -> Sequence[Tensor]:
    """Each tensor's norm, in one launch. ``get_total_norm`` cannot widen half precision."""
    return torch._foreach_norm(tensors, order, dtype=dtype)


def multiply_(tensors: list[Tensor], factor: Tensor) -> None:
    """Scale all in one launch. ``clip_grads_with_norm_`` takes parameters, not their shards."""
    torch._foreach_mul_(tensors, factor)


# Modules.

# What torch.compile and checkpoint_wrapper add in the middle of a name.
_COMPILED, _CHECKPOINTED = "_orig_mod", "_checkpoint_wrapped_module"


def plain_name(name: str) -> str:
    """A module's or a parameter's name as it was before any wrapper."""
    return ".".join(part for part in name.split(".") if part not in (_COMPILED, _CHECKPOINTED))


def uncompiled(module: nn.Module) -> nn.Module:
    """The module that ``torch.compile`` was given, or any other module itself."""
    inner = child(module, _COMPILED)
    return module if inner is None else inner


def unwrapped_by_torch(module: nn.Module) -> nn.Module:
    """The module inside ``torch.compile``'s and ``checkpoint_wrapper``'s wrappers."""
    inner = child(module, _COMPILED) or child(module, _CHECKPOINTED)
    return module if inner is None else unwrapped_by_torch(inner)


def child(module: nn.Module, name: str) -> nn.Module | None:
    """A module's own child. ``getattr`` would also find one that a wrapper passes through."""
    return module._modules.get(name)


def children(module: nn.Module) -> dict[str, nn.Module]:
    """Unlike ``named_children``, with a shared child under each of its names."""
    return {name: value for name, value in module._modules.items() if value is not None}


def is_persistent(module: nn.Module, buffer: str) -> bool:
    """Whether a buffer is saved. ``state_dict`` would tell, but runs hooks that can gather."""
    return buffer not in module._non_persistent_buffers_set


def hooks_of(module: nn.Module) -> list[Callable[..., Any]]:
    """Every hook that runs around a module's call or its backward. Nothing public lists them."""
    forward = (*module._forward_pre_hooks.values(), *module._forward_hooks.values())
    return [*forward, *module._backward_pre_hooks.values(), *module._backward_hooks.values()]


class CastAwareModule(nn.Module):
    """Sees ``to``, ``half``, ``to_empty`` and their kin, for which modules have no hook."""

    def _intercept_cast(self, cast: Cast) -> Cast:
        """Return what to apply to this module's tensors in place of ``cast``."""
        return cast

    def _after_cast(self) -> None:
        """A cast can have replaced the parameters with plain new ones."""

    def _apply(self, fn: Cast, recurse: bool = True) -> Self:
        super()._apply(self._intercept_cast(fn), recurse)  # type: ignore[no-untyped-call]
        self._after_cast()
        return self


# DDP, FSDP and device meshes.


def active_ddp() -> nn.Module | None:
    """The ``DistributedDataParallel`` whose forward is running; a module cannot see its wrapper."""
    return nn.parallel.DistributedDataParallel._get_active_ddp_module()  # type: ignore[no-any-return]


def hide_from_ddp(model: nn.Module, names: Iterable[str]) -> None:
    """Have DDP neither broadcast nor reduce these parameters, for which it has no argument."""
    hidden = {*getattr(model, "_ddp_params_and_buffers_to_ignore", ()), *names}
    vars(model)["_ddp_params_and_buffers_to_ignore"] = sorted(hidden)


def ddp_outputs(output: Any) -> list[Tensor]:
    """The tensors that DDP itself finds in a model's output."""
    return list(nn.parallel.distributed._find_tensors(output))


def is_fsdp_managed(module: nn.Module) -> bool:
    """Also true inside a unit, where ``isinstance(module, FSDPModule)`` is not."""
    return bool(getattr(module, "_is_fsdp_managed_module", False))


def fsdp_holds_gradients(unit: Any) -> bool:
    """Whether an ``FSDPModule`` is accumulating gradients, which no parameter's ``grad`` shows."""
    state = unit._get_fsdp_state()
    groups = getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group]
    return any(
        getattr(getattr(parameter, "_unsharded_param", None), "grad", None) is not None
        or parameter.unsharded_accumulated_grad is not None
        for group in groups
        if group is not None
        for parameter in group.fsdp_params
    )


def move_fsdp_hooks(unit: Any, host: nn.Module) -> None:
    """Gather and reduce an ``FSDPModule`` around the calls of ``host``, which holds it.

    Its hooks would break a graph that ``host`` is compiled to. Call this before sharding ``host``.
    """
    state = unit._get_fsdp_state()
    state._pre_forward_hook_handle.remove()
    state._post_forward_hook_handle.remove()
    host.register_forward_pre_hook(state._pre_forward, with_kwargs=True)
    host.register_forward_hook(state._post_forward)


def unscale_mixed_gradients() -> None:
    """Let ``GradScaler`` take plain tensors beside ``DTensor``s, and those of several meshes.

    It hands all to one operator, which raises for a mix, and reduces over the first mesh alone.
    """
    from torch.distributed.tensor import DTensor

    operator = torch.ops.aten._amp_foreach_non_finite_check_and_unscale_.default
    handlers: Any = DTensor._op_dispatcher._custom_op_handlers
    if (torchs := handlers[operator]).__module__ == __name__:
        return

    def by_mesh(call: Any, args: Any, kwargs: Any) -> None:
        lists: dict[Any, list[Tensor]] = {None: []}
        for grad in args[0]:
            key = (grad.device_mesh, grad.placements) if isinstance(grad, DTensor) else None
            lists.setdefault(key, []).append(grad)
        if plain := lists.pop(None):
            call(plain, *args[1:], **kwargs)
        for grads in lists.values():
            torchs(call, (grads, *args[1:]), kwargs)

    handlers[operator] = by_mesh


def flatten_mesh(mesh: Any, name: str) -> Any:
    """A ``DeviceMesh``'s dimensions as one that stays related to its root, as FSDP requires."""
    return mesh._flatten(name)


def join_meshes(meshes: list[Any]) -> Any:
    """Submeshes of one root as the dimensions of a new one. Indexing cannot mix in a flat one."""
    return type(meshes[0])._concatenate(meshes)


# Functional collectives, which compile. Their module is private, and wraps results in a subclass.


def all_to_all(rows: Tensor, send_counts: list[int], recv_counts: list[int], group: str) -> Tensor:
    operator = torch.ops._c10d_functional.all_to_all_single.default
    result: Tensor = operator(rows.contiguous(), recv_counts, send_counts, group)
    return result


def all_gather(rows: Tensor, ranks: int, group: str) -> Tensor:
    """All ranks' rows. On a CPU an all-to-all sends the same bytes, as gloo's gather is unsafe.

    gloo's two threads write the name of each finished call to one string, without a lock. This
    operator's name is long enough to lie on the heap, which is then now and again corrupted.
    """
    # Under torch 2.11 the fake group's all-to-all leaves its result unwritten.
    if rows.is_cpu and (torch.compiler.is_compiling() or not moves_nothing(group)):
        counts = [rows.shape[0]] * ranks
        return all_to_all(torch.cat([rows] * ranks), counts, counts, group)
    operator = torch.ops._c10d_functional.all_gather_into_tensor.default
    result: Tensor = operator(rows.contiguous(), ranks, group)
    return result


def reduce_scatter(rows: Tensor, ranks: int, group: str) -> Tensor:
    operator = torch.ops._c10d_functional.reduce_scatter_tensor.default
    result: Tensor = operator(rows.contiguous(), "sum", ranks, group)
    return result


def wait_for(result: Tensor) -> Tensor:
    """The result of one of the three, once it can be read."""
    ready: Tensor = torch.ops._c10d_functional.wait_tensor.default(result)
    return ready


def abandon(result: Tensor) -> None:
    """Wait for a result that nothing will read, unseen by any mode that counts operators."""
    if not is_fake(result):
        with torch._C._DisableTorchDispatch():
            wait_for(result)


def collectives() -> list[Any]:
    """The operators of the three."""
    names = ("all_to_all_single", "all_gather_into_tensor", "reduce_scatter_tensor")
    return [getattr(torch.ops._c10d_functional, name).default for name in names]


def group_named(name: str) -> dist.ProcessGroup:
    return dist.distributed_c10d._resolve_process_group(name)  # type: ignore[attr-defined, arg-type]


def moves_nothing(name: str) -> bool:
    """Whether a group is the fake one, whose results hold no other rank's values."""
    return "fake" in dist.get_backend(group_named(name))


# Pipeline schedules, which tell a stage's module nothing about themselves.


class Pipeline(NamedTuple):
    ranks: int
    splits_backward: bool
    infers_shapes: bool  # This pass is no microbatch.


def running_pipeline() -> Pipeline | None:
    """The schedule that is running this code."""
    if (module := sys.modules.get("torch.distributed.pipelining.schedules")) is None:
        return None
    # Backward on a GPU has a thread of its own.
    is_aside = in_backward() and threading.current_thread() is not threading.main_thread()
    infers = False
    for frame in itertools.chain(_frames(), _frames(_main_frame()) if is_aside else ()):
        name = frame.f_code.co_name
        infers |= name in ("_prepare_forward_infra", "_prepare_backward_infra")
        if name == "_step_microbatches" and frame.f_globals is vars(module):
            schedule = frame.f_locals["self"]
            stage = schedule._stage if hasattr(schedule, "_stage") else schedule._stages[0]
            actions = (getattr(schedule, "pipeline_order", None) or {}).get(stage.group_rank, ())
            splits = any(a and a.computation_type == module.BACKWARD_WEIGHT for a in actions)
            return Pipeline(stage.group_size, splits, infers)
    return None


def _main_frame() -> FrameType | None:
    collects = gc.isenabled()
    gc.disable()  # In Python 3.11 a collection can start while this call holds the threads' lock.
    try:
        return sys._current_frames().get(threading.main_thread().ident or 0)
    finally:
        if collects:
            gc.enable()
