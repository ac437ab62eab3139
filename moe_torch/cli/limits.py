"""Refusing sizes that cannot work, before anything is allocated."""

import argparse
import os

import torch

# Past these, a command would spend hours in Python's loops, however little memory it needs.
MOST_LAYERS, MOST_EXPERTS, MOST_CHUNKS, MOST_REPEATS, MOST_RANKS = 4096, 65536, 1024, 100_000, 256
LARGEST_INT = 2**63 - 1
_OUT_OF_MEMORY = ("DefaultCPUAllocator", "out of memory", "MemoryError", "bad_alloc")


def positive(text: str, most: int = LARGEST_INT) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"expected a whole number above 0, got {text!r}")
    if int(text) > most:
        raise argparse.ArgumentTypeError(f"expected at most {most}, got {text}")
    return int(text)


def check_memory(flags: str, needed: int, device: torch.device) -> None:
    """``needed`` is a lower bound in bytes, so that nothing that fits is refused."""
    if needed > (total := _total_memory(device)):
        raise ValueError(
            f"{flags} needs at least {needed >> 20:,} MiB, and the memory of the "
            f"{'GPU' if device.type == 'cuda' else 'machine'} is {total >> 20:,} MiB; ask for less"
        )


def is_out_of_memory(error: Exception) -> bool:
    """Only its text tells an error of torch's CPU allocator, or of another process."""
    kinds = (MemoryError, torch.OutOfMemoryError)
    return isinstance(error, kinds) or any(words in str(error) for words in _OUT_OF_MEMORY)


def _total_memory(device: torch.device) -> int:
    if device.type == "cuda":
        return int(torch.cuda.get_device_properties(device).total_memory)
    if not hasattr(os, "sysconf"):  # Windows, whose address space is the only bound that we know.
        return 1 << 47
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
