"""A disk that fails, and a process that is interrupted or killed, at a chosen file operation."""

import errno
import io
import os
from contextlib import ExitStack, contextmanager
from unittest import mock

import safetensors.torch

KINDS = ("full disk", "Ctrl-C", "kill")
_CHANGES = ("replace", "rename", "remove", "unlink", "rmdir", "mkdir", "fsync")


class Stopped(BaseException):
    """Like ``KeyboardInterrupt``, which would stop pytest too."""


@contextmanager
def failing(kind, number):
    """Yields the operations so far. After a kill none works, so nothing can clean up."""
    done = []

    def guarded(function, changes=lambda *args, **kwargs: True):
        def call(*args, **kwargs):
            # The system frees a dead process's lock, and here only its own code can.
            if changes(*args, **kwargs) and not str(args[0]).endswith(".lock"):
                done.append(function.__name__)
                if len(done) == number + 1 or (kind == "kill" and len(done) > number):
                    raise OSError(errno.ENOSPC, "full") if kind == "full disk" else Stopped()
            return function(*args, **kwargs)

        return call

    opens = guarded(open, lambda file, mode="r", *args, **kwargs: "w" in mode)
    with ExitStack() as stack:
        for name in _CHANGES:
            stack.enter_context(mock.patch.object(os, name, guarded(getattr(os, name))))
        stack.enter_context(mock.patch.object(io, "open", opens))
        stack.enter_context(mock.patch("builtins.open", opens))
        writes = guarded(safetensors.torch.serialize_file)
        stack.enter_context(mock.patch.object(safetensors.torch, "serialize_file", writes))
        yield done
