"""What a sparse layer of torchtitan's debug models saves, with our experts and without.

python examples/in_torchtitan.py
"""

import argparse
import importlib
from functools import partial

import torch
from torchtitan.config.override import OverrideConfig, apply_overrides
from torchtitan.config.parallelism import ParallelismConfig
from torchtitan.models.common.moe import MoE

from moe_torch.cli.bench.measure import saved_bytes

FLAVORS = {"qwen3": "debugmodel_moe", "deepseek_v3": "debugmodel", "gpt_oss": "debugmodel"}


def saved(family, overrides, tokens):
    build = importlib.import_module(f"torchtitan.models.{family}").build_model_config
    config = build(FLAVORS[family], parallelism=ParallelismConfig())
    apply_overrides(OverrideConfig(imports=overrides), config)  # This is what --override does.
    layer = next(config.traverse(MoE.Config))[1].build().bfloat16()
    for parameter in layer.parameters():
        torch.nn.init.normal_(parameter, std=0.05)
    x = torch.randn(tokens, config.dim).bfloat16().requires_grad_()
    return saved_bytes(
        partial(layer, x, aux_loss_denominator=torch.tensor(tokens)), layer.parameters()
    )


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=512)
    args = parser.parse_args(argv)
    for family in FLAVORS:
        theirs = saved(family, [], args.tokens)
        ours = saved(family, ["moe_torch.integrations.torchtitan.experts"], args.tokens)
        print(f"{family}: {theirs / 2**20:.1f} MiB without, {ours / 2**20:.1f} MiB with ours")


if __name__ == "__main__":
    main()
