"""Running a test on real processes. They start once for each world size in a test module."""

import atexit
import faulthandler
import functools
import gc
import importlib
import multiprocessing
import os
import pickle
import tempfile
import time
import traceback
from datetime import timedelta
from multiprocessing.connection import wait

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

TIMEOUT = 240
# Forking from a server that has done the imports takes a hundredth of the time of spawning.
_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(
    ["torch._dynamo", "tests.distributed.models", "transformers.trainer", "trl.trainer.sft_trainer"]
)
_POOLS = {}


class Pool:
    """``size`` processes in one process group."""

    def __init__(self, size, backend="gloo"):
        self._folder = tempfile.TemporaryDirectory()
        self.pipes, self.processes = [], []
        for rank in range(size):
            ours, theirs = _CONTEXT.Pipe()
            args = (theirs, rank, size, backend, f"file://{self._folder.name}/store")
            self.processes.append(_CONTEXT.Process(target=_serve, args=args, daemon=True))
            self.processes[-1].start()
            self.pipes.append(ours)
            theirs.close()

    def run(self, function, *, until_error=True, **kwargs):
        """Each rank's ``(outcome, value)``, where outcome is "returned", "raised" or "died"."""
        job = pickle.dumps((function.__module__, function.__name__, kwargs))
        for pipe in self.pipes:
            pipe.send_bytes(job)
        results, deadline = {}, time.monotonic() + TIMEOUT
        while waiting := [pipe for rank, pipe in enumerate(self.pipes) if rank not in results]:
            if not (ready := wait(waiting, deadline - time.monotonic())):
                raise TimeoutError(f"only the ranks {sorted(results)} finished")
            for pipe in ready:
                rank = self.pipes.index(pipe)
                try:
                    results[rank] = pipe.recv()
                except (EOFError, ConnectionError):
                    self.processes[rank].join(10)
                    results[rank] = ("died", f"with exit code {self.processes[rank].exitcode}")
                if until_error and results[rank][0] != "returned":
                    pytest.fail(f"rank {rank} {' '.join(results[rank])}", pytrace=False)
        return [results[rank] for rank in sorted(results)]

    def close(self):
        for process in self.processes:
            process.kill()
            process.join()
        self._folder.cleanup()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()


def run(size, function, /, **kwargs):
    """Call a module's function on ``size`` ranks, and return what each returned."""
    if size not in _POOLS:
        _POOLS[size] = Pool(size)
    try:
        return [value for _, value in _POOLS[size].run(function, **kwargs)]
    except BaseException:
        _POOLS.pop(size).close()
        raise


def on_ranks(size):
    """Run the test's body on every rank."""

    def decorate(body):
        @functools.wraps(body)
        def test(**kwargs):
            run(size, body, **kwargs)

        return test

    return decorate


@atexit.register
def close_pools():
    while _POOLS:
        _POOLS.popitem()[1].close()


@functools.cache
def mesh_of(**sizes):
    device = "cuda" if dist.get_backend() == "nccl" else "cpu"
    return init_device_mesh(device, tuple(sizes.values()), mesh_dim_names=tuple(sizes))


def everyones(value):
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def _serve(pipe, rank, size, backend, address):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if os.uname().sysname == "Darwin" else "lo"
    # NCCL refuses two ranks on one GPU, unless it takes them for separate machines.
    os.environ.update(NCCL_HOSTID=f"rank{rank}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
    os.environ.update(NCCL_MAX_NCHANNELS="1")
    faulthandler.enable()
    gc.freeze()  # Or every collection would copy the pages shared with the server.
    torch.set_num_threads(1)
    if backend == "fake":
        from torch.testing._internal.distributed.fake_pg import FakeStore

        dist.init_process_group("fake", rank=77, world_size=256, store=FakeStore())
    else:
        timeout = timedelta(seconds=TIMEOUT)
        if backend == "nccl":  # Or a mesh would give each rank a GPU by its number.
            torch.cuda.set_device(0)
            torch.cuda.init()
        dist.init_process_group(backend, address, timeout, world_size=size, rank=rank)
    while True:
        try:
            module, name, kwargs = pipe.recv()
        except EOFError:
            return
        try:
            function = getattr(importlib.import_module(module), name)
            torch.manual_seed(0)
            pipe.send(("returned", getattr(function, "__wrapped__", function)(**kwargs)))
        except BaseException:
            pipe.send(("raised", traceback.format_exc()))
            return
