"""Letting gloo's threads finish before Python exits.

A thread of gloo needs the GIL to free the last collective's tensors, and aborts the process if
Python is shutting down by then. ``destroy_process_group`` does not end it while a mesh is cached.
"""

import atexit
import functools
import time

import torch.distributed as dist


def pause_at_exit_for(group: dist.ProcessGroup) -> None:
    """Have the program pause as it exits, if gloo serves this group."""
    if "gloo" in dist.get_backend_config(group):
        _pause_at_exit()


@functools.cache
def _pause_at_exit() -> None:
    atexit.register(time.sleep, 0.1)
