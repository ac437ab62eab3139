"""The state of autograd and of the dispatcher, which DDP and FSDP read under private names too."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from types import NoneType
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.autograd.graph import Node
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from moe_torch.internals.trial import trial

_C: Any = torch._C


def is_plain(first: Tensor, *others: Tensor | None) -> bool:
    """Whether code may work on these tensors' memory, in place of calling an operator.

    It may not where a compiler, a mode, a transform or a tensor subclass has to see the operator.
    """
    if torch.compiler.is_compiling():
        return False
    if not try_modes.passed:
        try_modes()
    for kind in set(map(type, (first, *others))):
        if not (kind is Tensor or kind is NoneType or issubclass(kind, nn.Parameter)):
            return False
    return not (
        _C._len_torch_dispatch_stack()
        or _C._are_functorch_transforms_active()
        or forward_ad._current_level >= 0
        or _C._dynamo.eval_frame.get_eval_frame_callback()  # It would compile what we call.
        or _C._is_tracing()
        or first.is_meta
        or first.is_neg()
    )


def without_modes() -> AbstractContextManager[Any]:
    """Hide the block's operations from dispatch modes, such as a selective checkpoint's."""
    try_modes()
    return _disable_current_modes()


def in_forward_mode() -> bool:
    """Whether a tensor can carry a tangent. A custom operator would drop it without a word."""
    return forward_ad._current_level >= 0


def in_function_forward() -> bool:
    """Whether gradients are only paused, as by a reentrant checkpoint, and not off for good."""
    # A Function's forward also switches forward-mode derivatives off, which no_grad does not.
    return not (_C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


def may_be_checkpointed() -> bool:
    """False where no checkpoint can be running this code, for the first time or again."""
    return (
        _C._current_graph_task_id() != -1
        or _C._autograd._top_saved_tensors_default_hooks(True) is not None
        or not (_C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())
    )


# A range costs microseconds even with no profiler to see it. The compiler must not trace this.
is_profiling: Callable[[], bool] = torch.autograd._profiler_enabled  # type: ignore[attr-defined]


def backward_pass() -> int:
    """The number of the backward pass that is running on this thread, or -1."""
    number: int = _C._current_graph_task_id()
    return number


def in_backward() -> bool:
    """Whether a backward pass is running on this thread."""
    return bool(_C._current_graph_task_id() != -1)


def keeps_graph() -> bool:
    """Whether the running backward pass was asked to ``retain_graph``."""
    return bool(_C._autograd._get_current_graph_task_keep_graph())


def after_backward(callback: Callable[[], None]) -> None:
    """From inside a backward pass, run ``callback`` when it ends. A failed pass only frees it."""
    try_engine()
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def wanted_gradients(ctx: Any) -> list[bool]:
    """For each input of a running Function, whether this pass uses its gradient.

    ``needs_input_grad`` says only which inputs require one, whatever ``backward(inputs=)`` asks.
    """
    if not try_engine.passed:
        try_engine()
    wanted = list(ctx.needs_input_grad)
    if _C._current_graph_task_id() == -1:
        return wanted
    position = -1
    for node, _ in ctx.next_functions:
        if node is not None:  # The inputs that require a gradient have a node each, in their order.
            position = wanted.index(True, position + 1)
            try:  # noqa: SIM105
                wanted[position] = _C._will_engine_execute_node(node)
            except RuntimeError:  # It raises for a leaf whose gradient autograd.grad returns.
                pass
    return wanted


def earlier_nodes(node: Node) -> list[tuple[int, Node]]:
    """The nodes that ``node`` hands its gradients to, each after its ``creation_number``."""
    found = []
    for earlier, _ in node.next_functions:
        if earlier is not None:
            found.append((earlier._sequence_nr(), earlier))
    return found


def creation_number(node: Node) -> int:
    """The place of a node among those that its thread has made."""
    return node._sequence_nr()


def version_of(tensor: Tensor) -> int:
    """The count of a tensor's writes in place, as autograd keeps it. Inference tensors have 0."""
    return 0 if tensor.is_inference() else tensor._version


@trial("torch", "telling eager code from traced code")
def try_modes() -> bool:
    """This runs no backward pass, whose threads would keep a program with a GPU from forking."""
    x, inside = torch.ones((), device="cpu"), []

    class Paused(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any) -> None:
            inside.append(in_function_forward() and may_be_checkpointed())

    def transformed(y: Tensor) -> Tensor:
        inside.append(not is_plain(x))
        return y

    Paused.apply()  # type: ignore[no-untyped-call]
    torch.func.vmap(transformed)(x[None])
    with TorchDispatchMode():
        inside.append(not is_plain(x))
        with _disable_current_modes():
            inside.append(not _C._len_torch_dispatch_stack())
    with torch.autograd.graph.saved_tensors_hooks(lambda t: t, lambda t: t):
        inside.append(may_be_checkpointed())
    if not in_forward_mode():  # Its level belongs to the process, so the caller may be inside one.
        with forward_ad.dual_level():
            inside.append(in_forward_mode())
        inside.append(is_plain(x))
    with torch.no_grad():
        inside.append(not (may_be_checkpointed() or in_function_forward()))
    counts_writes = version_of(x) != version_of(x.add_(1))
    return all(inside) and counts_writes


@trial("torch", "its backward pass")
def try_engine() -> bool:
    seen: list[Any] = []

    class Watched(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, _: None, a: Tensor, b: Tensor) -> Tensor:
            return a + b

        @staticmethod
        def backward(ctx: Any, grad: Tensor) -> tuple[None, Tensor, Tensor]:
            after_backward(lambda: seen.append("end"))
            seen.append((in_backward(), keeps_graph(), wanted_gradients(ctx)))
            return None, grad, grad

    a, b = (torch.ones((), device="cpu", requires_grad=True) for _ in range(2))
    y = Watched.apply(None, a, 2 * b)  # type: ignore[no-untyped-call]
    torch.autograd.grad(y, a, retain_graph=True)
    y.backward(inputs=[b])
    passes = [(True, True, [False, True, False]), "end", (True, False, [False, False, True]), "end"]
    is_ordered = earlier_nodes(y.grad_fn)[1][0] < creation_number(y.grad_fn)
    return seen == passes and is_ordered and not in_backward()
