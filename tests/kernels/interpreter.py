"""Makes Triton's interpreter as strict as a GPU, for tests.

As shipped it computes garbage in bf16 and FP8, follows any pointer, reads a masked lane as zero,
and hides races by running one program after another.
"""

import contextlib
import dataclasses
import inspect
from unittest import mock

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.interpreter import GridExecutor, InterpreterBuilder, TensorHandle
from triton.tools.tensor_descriptor import TensorDescriptor

_extents = []  # The bytes [first, last) of each tensor argument of the running launch.
_observers = []


def mend():
    """Patch the interpreter for the rest of the process."""
    _mend_narrow_floats()
    _mend_memory()
    _hasten()


@contextlib.contextmanager
def watch_loads():
    """Yield a list that gains the addresses of each load."""
    _observers.append(loads := [])
    try:
        yield loads
    finally:
        _observers.pop()


def only_programs(wanted):
    """Run just the programs for which ``wanted(index, grid_size)`` holds, of a huge launch."""
    builder, original = interpreter.interpreter_builder, interpreter.InterpretedFunction.run

    def run(self, *args, **kwargs):
        body = self.rewrite()

        def program(**arguments):
            if wanted(builder.grid_idx[0], builder.grid_dim[0]):
                body(**arguments)

        def launch(executor, *args, **kwargs):
            program.__signature__ = inspect.signature(body)
            executor.fn = program
            return call(executor, *args, **kwargs)

        call = GridExecutor.__call__
        with mock.patch.object(GridExecutor, "__call__", launch):
            return original(self, *args, **kwargs)

    return mock.patch.object(interpreter.InterpretedFunction, "run", run)


def _wrap(owner, name):
    def install(wrapper):
        original = getattr(owner, name)
        setattr(owner, name, lambda *args, **kwargs: wrapper(original, *args, **kwargs))

    return install


def _widen(value):
    if value.dtype.scalar == tl.float8e4nv:
        codes = torch.from_numpy(np.array(value.data)).view(torch.float8_e4m3fn)
        return TensorHandle(codes.float().numpy(), tl.float32)
    if value.dtype.scalar != tl.bfloat16:
        return value
    return TensorHandle((value.data.astype(np.uint32) << 16).view(np.float32), tl.float32)


def _narrow(value):
    rounded = torch.from_numpy(np.array(value.data, np.float32)).bfloat16()
    return TensorHandle(rounded.view(torch.uint16).numpy(), tl.bfloat16)


def _mend_narrow_floats():
    @_wrap(InterpreterBuilder, "cast_impl")
    def _(original, self, source, target):
        source = _widen(source)
        return _narrow(source) if target.scalar == tl.bfloat16 else original(self, source, target)

    @_wrap(InterpreterBuilder, "create_fp_to_fp")
    def _(original, self, source, target, rounding):
        if target.scalar != tl.float8e4nv:
            return self.cast_impl(source, target)
        wide = torch.from_numpy(np.array(_widen(source).data, np.float32))
        codes = wide.clamp(-448, 448).to(torch.float8_e4m3fn)  # A GPU's conversion saturates.
        return TensorHandle(codes.view(torch.uint8).numpy(), tl.float8e4nv)

    @_wrap(InterpreterBuilder, "binary_op")
    def _(original, self, left, right, operation):
        result = original(self, _widen(left), _widen(right), operation)
        rounds = left.dtype.scalar == tl.bfloat16 and result.data.dtype != bool
        return _narrow(result) if rounds else result

    @_wrap(InterpreterBuilder, "create_dot")
    def _(original, self, left, right, *rest):
        return original(self, _widen(left), _widen(right), *rest)

    InterpreterBuilder.get_bf16 = lambda self, value: _narrow(self.get_fp32(value))


def _check(pointers, mask, verb):
    """Return the addresses that an access touches, and the argument that holds them all."""
    addresses = pointers.data[np.broadcast_to(mask.data, pointers.data.shape).astype(bool)]
    if not addresses.size:
        return addresses, None
    low, high = int(addresses.min()), int(addresses.max())
    for first, last in _extents:
        if first <= low and high < last:
            return addresses, first
    raise IndexError(f"a {verb} is out of bounds")


def _mend_memory():
    read, written, stores = set(), set(), []

    @_wrap(GridExecutor, "__call__")
    def _(original, self, *args, **kwargs):
        for record in (_extents, read, written, stores):
            record.clear()
        for t in (*args, *kwargs.values()):
            t = t.base if isinstance(t, TensorDescriptor) else t
            if isinstance(t, torch.Tensor) and t.numel():
                span = 1 + sum((n - 1) * step for n, step in zip(t.shape, t.stride(), strict=True))
                _extents.append((t.data_ptr(), t.data_ptr() + span * t.element_size()))
        with np.errstate(all="ignore"):  # A GPU overflows in silence.
            original(self, *args, **kwargs)
        # Without these two, the order in which threads and programs run cannot matter.
        if (read & written) - {None}:
            raise RuntimeError("a race: one launch both reads and writes a tensor")
        if stores and not np.diff(np.sort(np.concatenate(stores))).all():
            raise RuntimeError("a race: one launch writes an address twice")

    @_wrap(InterpreterBuilder, "create_masked_load")
    def _(original, self, pointers, mask, other, *rest, **kwargs):
        addresses, argument = _check(pointers, mask, "load")
        read.add(argument)
        for loads in _observers:
            loads.append(addresses)
        if other is None:
            dtype = pointers.get_element_ty()
            junk = np.full(pointers.data.shape, np.nan if dtype.is_floating() else -(2**30) - 1)
            other = self.create_fp_to_fp(TensorHandle(junk, tl.float64), dtype, None)
        return original(self, pointers, mask, other, *rest, **kwargs)

    @_wrap(InterpreterBuilder, "create_masked_store")
    def _(original, self, pointers, value, mask, *rest, **kwargs):
        addresses, argument = _check(pointers, mask, "store")
        written.add(argument)
        stores.append(addresses)
        return original(self, pointers, value, mask, *rest, **kwargs)


def _hasten():
    """Drop work without effect: overflow checks that never fire, and patching on every call."""
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)
    patch_language = interpreter._patch_lang
    patch_language(_hasten)
    patch_language(tl.standard.cdiv.fn)
    interpreter._patch_lang = lambda function: interpreter._LangPatchScope()
