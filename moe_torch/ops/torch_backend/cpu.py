"""What kind of CPU this is, as far as it decides how to multiply."""

import functools

import torch

from moe_torch.internals import onednn_multiplies


@functools.cache
def is_amd() -> bool:
    """MKL runs generic code there."""
    return bool(torch.cpu.get_capabilities().get("sse4a"))  # Only AMD has SSE4a.


@functools.cache
def onednn_beats_blas() -> bool:
    """In fp32 on AMD's CPUs with AVX-512, where MKL leaves about half of the speed unused."""
    available = torch.backends.mkl.is_available() and torch.backends.mkldnn.is_available()
    return bool(available and is_amd() and torch.cpu.get_capabilities().get("avx512_f"))


@functools.cache
def has_instructions(dtype: torch.dtype) -> bool:
    """With plain AVX-512, oneDNN takes bf16 too, but emulates it at a fraction of fp32's speed."""
    cpu = torch.cpu.get_capabilities()
    emulated = cpu.get("avx512_f") and not (cpu.get("avx512_bf16") or cpu.get("amx_bf16"))
    return onednn_multiplies(dtype) and not emulated


@functools.cache
def has_amx(dtype: torch.dtype) -> bool:
    """Intel's matrix units are so fast that laying operands out for them takes most of the time."""
    name = {torch.bfloat16: "amx_bf16", torch.float16: "amx_fp16"}.get(dtype, "")
    return bool(torch.cpu.get_capabilities().get(name)) and has_instructions(dtype)
