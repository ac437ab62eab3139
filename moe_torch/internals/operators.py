"""Operators and parts of the compiler that have no public name."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from moe_torch.internals.trial import has, trial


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
    if not try_cpu_products.passed:
        try_cpu_products()
    operator = torch.ops.aten._embedding_bag_per_sample_weights_backward.default
    left_rows, right_rows = left_rows.contiguous(), right_rows.contiguous()
    dots: Tensor = operator(left, right, right_rows, left_rows, left_rows, 0)
    return dots


def onednn_linear(rows: Tensor, weight: Tensor) -> Tensor:
    """The operator that ``torch.compile`` uses; eager fp32 has no public way to oneDNN."""
    if not try_cpu_products.passed:
        try_cpu_products()
    result: Tensor = torch.ops.mkldnn._linear_pointwise.default(rows, weight, None, "none", [], "")
    return result


def onednn_multiplies(dtype: torch.dtype) -> bool:
    """Whether this CPU's products in a 16-bit type go to oneDNN, and not to torch's plain loops."""
    if not torch.backends.mkldnn.is_available():
        return False
    try_cpu_products()
    name = "bf16" if dtype == torch.bfloat16 else "fp16"
    return bool(getattr(torch.ops.mkldnn, f"_is_mkldnn_{name}_supported")())


# torch's products with integer weights on a CPU, which only torchao wraps.


def int4_layout(codes: Tensor) -> Tensor:
    """int32 ``[N, K]`` in 0..15, as the bytes that ``int4_linear`` reads on this CPU."""
    try_integer_products()
    return torch._convert_weight_to_int4pack_for_cpu(codes, 1)


def int4_linear(rows: Tensor, data: Tensor, group: int, scales_and_zeros: Tensor) -> Tensor:
    try_integer_products()
    return torch._weight_int4pack_mm_for_cpu(rows, data, group, scales_and_zeros)


def int8_linear(rows: Tensor, data: Tensor, scales: Tensor) -> Tensor:
    try_integer_products()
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


def norms(tensors: list[Tensor], order: float, dtype: torch.dtype) -> Sequence[Tensor]:
    """Each tensor's norm, in one launch. ``get_total_norm`` cannot widen half precision."""
    try_operators()
    return torch._foreach_norm(tensors, order, dtype=dtype)


def multiply_(tensors: list[Tensor], factor: Tensor) -> None:
    """Scale all in one launch. ``clip_grads_with_norm_`` takes parameters, not their shards."""
    torch._foreach_mul_(tensors, factor)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def mend_cpu_inductor() -> bool:
    """While compiling code that is not ours, keep Inductor's loops behind the writes they read.

    Up to torch 2.13, a loop that is rebuilt for a fusion on a CPU forgets those writes, and the
    gradient of a ``gather`` or a ``topk`` is then wrong (pytorch/pytorch, pull requests 177816 and
    185873). Our own code has ``moe_core.barrier``, which a user's router lacks.
    """
    if torch.__version__ < "2.14":
        _keep_dependencies()
    return True


@functools.cache
def _keep_dependencies() -> None:
    from torch._inductor.dependencies import MemoryDep
    from torch._inductor.scheduler import SchedulerNode
    from torch.utils._ordered_set import OrderedSet

    rebuild = SchedulerNode.recompute_size_and_body

    def rebuild_in_order(node: Any, *args: Any, **kwargs: Any) -> None:
        ordering = OrderedSet(d for d in node.read_writes.reads if not isinstance(d, MemoryDep))
        rebuild(node, *args, **kwargs)
        node.set_read_writes(node.read_writes.with_read(ordering).rename(node.mutation_renames))

    SchedulerNode.recompute_size_and_body = rebuild_in_order  # type: ignore[method-assign, assignment]


@trial("torch", "its layers")
def try_operators() -> bool:
    fresh = torch.ones(2, device="cpu", requires_grad=True) * 2
    shaped = reshape_without_view(fresh, (1, 2))
    is_no_view = shaped._base is None and shaped.data_ptr() == fresh.data_ptr()
    names = ("_assert_async", "_check", "_foreach_norm", "_foreach_mul_", "_subclasses.FakeTensor")
    return is_no_view and has(torch, *names)


@trial("torch", "its products on a CPU")
def try_cpu_products() -> bool:
    rows = torch.arange(6, dtype=torch.float32, device="cpu").view(3, 2)
    first, second = torch.tensor([[2, 0], [1, 1]], device="cpu")
    products = rows @ rows.T
    if torch.backends.mkldnn.is_available():
        onednn_multiplies(torch.bfloat16)
        if not torch.equal(onednn_linear(rows, rows), products):
            return False
    return torch.equal(gathered_dots(rows, rows, first, second), products[first, second])


@trial("torch", "int4 and int8 experts on a CPU")
def try_integer_products() -> bool:
    codes = torch.arange(64 * 32, dtype=torch.int32, device="cpu").view(64, 32) % 15
    rows = torch.eye(32, dtype=torch.bfloat16, device="cpu")
    weight, scales = (codes - 8).to(torch.int8), rows.new_full((64,), 2)
    pairs = torch.stack([scales, scales * 0], -1)[None]
    found = int4_linear(rows, int4_layout(codes), 32, pairs), int8_linear(rows, weight, scales)
    return all(torch.equal(product, weight.T.to(rows) * 2) for product in found)


@trial("torch", "compiling a router of your own, or the exchange")
def try_compiler() -> bool:
    import torch._dynamo.symbolic_convert
    import torch._library.fake_impl

    return has(
        torch,
        "_dynamo.utils._disable_side_effect_safety_checks_for_current_subtracer",
        "_dynamo.symbolic_convert.InstructionTranslator.current_tx",
        "_dynamo.output_graph.OutputGraph.is_root_tracer",
        "_library.fake_impl.allocate_size",
    )
