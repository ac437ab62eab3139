"""A device that is not the CPU, on whose fake tensors autograd and FSDP run.

Fake CUDA tensors will not do: in a build without CUDA, autograd aborts on them.
"""

import contextlib
import types
from unittest import mock

import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.distributed.device_mesh import DeviceMesh
from torch.utils._python_dispatch import _disable_current_modes

from moe_torch.internals import TorchDispatchMode

DEVICE = "standin"


def register():
    """For the rest of the process."""
    module = types.ModuleType(DEVICE)
    for name in ("Stream", "Event", "stream", "current_stream", "synchronize"):
        setattr(module, name, getattr(torch.cpu, name))
    # FSDP names a stream by these numbers, which a CPU's stream lacks.
    torch.cpu.Stream.stream_id = torch.cpu.Stream.device_index = torch.cpu.Stream.device_type = 0
    module.is_available = module.is_initialized = lambda: True
    module.get_amp_supported_dtype = lambda: [torch.bfloat16]
    module.device = lambda _: contextlib.nullcontext()
    module.get_rng_state, module.set_rng_state = lambda *_: None, lambda *_: None
    module._is_in_bad_fork = lambda: False
    module.current_device, module.device_count = lambda: 0, lambda: 1
    module.manual_seed_all = module.manual_seed = module.set_device = lambda _: None
    torch.utils.backend_registration._setup_privateuseone_for_python_backend(DEVICE, module)


class _Copies(TorchDispatchMode):
    """``FakeTensorMode`` would really copy a small tensor to the device."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if func is torch.ops.aten._to_copy.default and DEVICE in str(kwargs.get("device")):
            dtype = kwargs.get("dtype", args[0].dtype)
            return torch.empty(args[0].shape, dtype=dtype, device=DEVICE)
        return func(*args, **kwargs)


@contextlib.contextmanager
def fake_tensors():
    one_thread = torch.autograd.set_multithreading_enabled(False)
    build = DeviceMesh.__init__

    def really_build(*args, **kwargs):
        with _disable_current_modes():
            build(*args, **kwargs)

    meshes = mock.patch.object(DeviceMesh, "__init__", really_build)
    with one_thread, meshes, FakeTensorMode(allow_non_fake_inputs=True), _Copies():
        yield
