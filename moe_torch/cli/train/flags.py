"""The flags of ``train``."""

import argparse
from functools import partial
from pathlib import Path
from typing import Any

from moe_core.scores import SCORES
from moe_torch.cli.limits import MOST_CHUNKS, MOST_EXPERTS, MOST_LAYERS, positive
from moe_torch.ops.activations import NAMES
from moe_torch.ops.backend import BACKENDS


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = partial(_add, parser.add_argument_group("run"))
    add("--text", None, "a UTF-8 file, learnt as bytes; default: Python's reference", Path, "FILE")
    add("--steps", 1000, "optimizer steps, those before --resume included", positive)
    add("--seed", 0, "of the weights, the batches and the noise", int)
    add("--batch", 16, "sequences a step on each rank", positive)
    add("--context", 64, "bytes in a sequence", positive)
    add("--lr", 0.004, "peak learning rate", float)
    add(
        "--optimizer",
        "adamw",
        "muon trains the blocks' matrices, and AdamW the rest",
        ("adamw", "muon"),
    )
    add("--device", None, "default: a GPU if there is one", ("cpu", "cuda"))
    add("--autocast", False, "compute in bfloat16")
    add("--fp8", False, "run the experts' products in FP8; a CPU emulates it")
    add(
        "--save",
        None,
        "write a checkpoint here at the end; only a resumed one is replaced",
        Path,
        "DIR",
    )
    add("--save-every", None, "and every this many steps", positive)
    add("--resume", None, "go on from this checkpoint, with the same model flags", Path, "DIR")

    add = partial(_add, parser.add_argument_group("model"))
    add("--layers", 3, "transformer blocks", partial(positive, most=MOST_LAYERS))
    add("--hidden", 96, "hidden size", positive)
    add("--experts", 8, "experts in a layer", partial(positive, most=MOST_EXPERTS))
    add("--top-k", 2, "experts for each token", positive)
    add("--width", 96, "an expert's width", positive)
    add("--shared-width", None, "add a shared expert of this width", positive)
    add("--activation", "silu", "of the gated experts", NAMES)
    add("--dropout", 0.0, "after the activation", float)
    add("--recompute", None, "save only the input and the routing", ("full", "adaptive"))
    add("--recompute-threshold", 2.0, "the load over the mean at which adaptive does", float)
    add("--backend", "auto", "of the fused operation", BACKENDS)

    add = partial(_add, parser.add_argument_group("routing"))
    add("--policy", "top_k", "how experts are chosen", ("top_k", "sinkhorn", "expert_choice"))
    add("--score", "softmax", "of the logits", SCORES)
    add("--noise", None, "on the logits", ("jitter", "gaussian"))
    add("--capacity-factor", None, "in training; default: dropless", float)
    add("--balance", "loss", "what keeps the load even", ("loss", "bias", "none"))
    add("--balance-scope", "microbatch", "of the loss", ("microbatch", "sequence", "global"))
    add("--bias-rule", "sign", "of --balance bias", ("sign", "quantile"))
    add("--bias-rate", None, "its step; default: 0.002 for sign, and 1 for quantile", float)
    add("--skew", 0.0, "start the first expert's logit this far above the last one's", float)
    add("--replay", False, "route each batch without gradients first, and train on that routing")

    add = partial(_add, parser.add_argument_group("ranks, under torchrun"))
    add("--ep", 1, "ranks that share out the experts", positive)
    add("--tp", 1, "ranks that split each expert's width", positive)
    add("--dispatcher", "alltoall", "how tokens travel", ("alltoall", "hierarchical", "allgather"))
    add("--ranks-per-node", None, "of --ep, for hierarchical; default: from torchrun", positive)
    chunks = partial(positive, most=MOST_CHUNKS)
    add("--chunks", 1, "pieces in which tokens travel, behind compute", chunks)
    add("--fsdp", False, "use FSDP2 in place of DDP")
    add("--rebalance-every", None, "move experts between ranks every this many steps", positive)

    add = partial(_add, parser.add_argument_group("output"))
    add("--log", None, "write the loss and routing statistics as JSON lines", Path, "FILE")
    add("--log-every", 50, "steps in a window of the statistics", positive)
    add("--heat-map", None, "draw the final load", Path, "PNG")
    add("--profile", None, "write a Chrome trace of the last step", Path, "FILE")
    add("--record", None, "save the routing of some held-out text", Path, "FILE")


def _add(
    group: Any, flag: str, default: Any, about: str, kind: Any = None, metavar: str | None = None
) -> None:
    """``kind`` converts the value, lists its choices, or is None for a switch."""
    if kind is None:
        group.add_argument(flag, action="store_true", help=about)
        return
    about += "" if default is None else f" (default: {default})"
    if callable(kind):
        metavar = metavar or ("X" if kind is float else "N")
        group.add_argument(flag, default=default, type=kind, metavar=metavar, help=about)
    else:
        group.add_argument(flag, default=default, choices=kind, help=about)
