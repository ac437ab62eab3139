"""Count the Python calls that a layer makes around its kernels, and time them. It needs no GPU.

On a GPU, a small step lasts as long as the host needs to launch it.

    python -m benchmarks.host_calls                       # Triton's launcher is a stub
    TRITON_INTERPRET=1 python -m benchmarks.host_calls    # it runs, but for the kernels

With the stub, the layer takes this CPU for an H100, tunes, and trains on enough tokens for that.
"""

import argparse
import contextlib
import inspect
import json
import os
import statistics
import sys
import tempfile
import time
from unittest import mock

import torch
import triton
from torch.utils.checkpoint import checkpoint
from triton.runtime.interpreter import InterpretedFunction

from benchmarks.kernel_report import StandInDriver
from moe_core import checks
from moe_torch import SparseMLP, add_lora, quantize_experts, with_aux_loss
from moe_torch.ops import triton_backend
from moe_torch.ops.triton_backend import launch


def count_calls(step):
    """The Python functions that a warm step calls. A generator that resumes is no call."""
    total = 0

    def note(frame, event, _):
        nonlocal total
        total += event == "call" and not frame.f_code.co_flags & inspect.CO_GENERATOR

    for _ in range(2):
        step()
    sys.setprofile(note)
    try:
        step()
    finally:
        sys.setprofile(None)
    return total


def microseconds(step, repeats=200):
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        step()
        times.append(time.perf_counter() - start)
    return round(statistics.median(times) * 1e6)


@contextlib.contextmanager
def kernels_uncounted():
    run = InterpretedFunction.run

    def unseen(*args, **kwargs):
        profile = sys.getprofile()
        sys.setprofile(None)
        try:
            return run(*args, **kwargs)
        finally:
            sys.setprofile(profile)

    with mock.patch.object(InterpretedFunction, "run", unseen):
        yield


@contextlib.contextmanager
def launches_stubbed():
    driver, h100 = StandInDriver("sm_90", "sm_90"), launch.Machine(90, 132)
    driver.get_benchmarker = lambda: lambda call, **options: 1.0
    triton.runtime.driver.set_active(driver)

    def nothing(*args, **kwargs):
        """A mock would add calls of its own."""

    with (
        tempfile.TemporaryDirectory() as cache,
        mock.patch.dict(os.environ, TRITON_CACHE_DIR=cache, MOE_TORCH_TUNE="1"),
        mock.patch.object(triton.JITFunction, "run", nothing),
        mock.patch.object(launch, "machine", {torch.device("cpu"): h100}.get),
        mock.patch.object(triton_backend, "obstacle", nothing),
        mock.patch.object(checks, "is_readable", nothing),
    ):
        yield


def steps(tokens):
    """The four steps, by name."""

    def build():
        return SparseMLP(8, 64, 64, 2, backend="triton", dtype=torch.float16)

    layer, packed = build(), add_lora(quantize_experts(build(), "int4"), 16, 16)
    served, x = build().eval(), torch.randn(tokens, 64, dtype=torch.float16, requires_grad=True)
    token = x[:1].detach()[None]

    def decode():
        with torch.inference_mode():
            served(token)

    return {
        "training": lambda: with_aux_loss(layer(x).sum(), layer).backward(),
        "checkpointed": lambda: with_aux_loss(
            checkpoint(layer, x, use_reentrant=False).sum(), layer
        ).backward(),
        "packed with LoRA": lambda: with_aux_loss(packed(x).sum(), packed).backward(),
        "decoding": decode,
    }


def deep_model(layers):
    """A converted Qwen3 MoE of this many narrow layers, and a batch for it."""
    from transformers import AutoConfig, AutoModelForCausalLM

    from moe_torch.hf import replace_moe_layer

    sizes = {"hidden_size": 16, "moe_intermediate_size": 8, "head_dim": 4, "vocab_size": 32}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "num_hidden_layers": layers}
    config = AutoConfig.for_model("qwen3_moe", num_experts=4, num_experts_per_tok=2, **sizes)
    model = replace_moe_layer(AutoModelForCausalLM.from_config(config), balance_coef=0.01)
    ids = torch.arange(8)[None]
    return model.train(), {"input_ids": ids, "labels": ids}


def aux_loss_calls(layers):
    """The calls that ``with_aux_loss`` adds to a step whose losses train at a fixed scale."""
    from moe_torch import set_aux_loss_scale

    model, batch = deep_model(layers)
    set_aux_loss_scale(model, 1.0)
    plain = count_calls(lambda: model(**batch).loss.backward())
    return count_calls(lambda: with_aux_loss(model(**batch).loss, model).backward()) - plain


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--layers", type=int, help="also count with_aux_loss on so many layers")
    layers = parser.parse_args().layers
    torch.set_num_threads(1)
    results = {} if layers is None else {"with_aux_loss": aux_loss_calls(layers)}
    if launch.INTERPRETED:
        with kernels_uncounted():
            results["calls"] = {name: count_calls(step) for name, step in steps(8).items()}
    else:
        with launches_stubbed():
            results["calls"] = {name: count_calls(step) for name, step in steps(2048).items()}
            # Few tokens are timed, as torch's own operations run here and would not on a GPU.
            results["microseconds"] = {name: microseconds(step) for name, step in steps(8).items()}
    print(json.dumps(results))


if __name__ == "__main__":
    main()
