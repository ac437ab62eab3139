"""A small transformer over bytes, with a sparse layer in every block."""

import argparse
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from moe_torch import MLPExperts, MoEBlock, Router, SharedExpert, SparseMLP
from moe_torch.cli.train.corpus import VOCABULARY
from moe_torch.precision import set_expert_precision

HEAD_SIZE = 32


class Block(nn.Module):
    def __init__(self, layer: SparseMLP, hidden: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(hidden)
        self.qkv = nn.Linear(hidden, 3 * hidden, bias=False)
        self.out = nn.Linear(hidden, hidden, bias=False)
        self.moe = MoEBlock(layer, pre_norm=True)

    def forward(self, x: Tensor, distance_bias: Tensor) -> Any:
        heads = self.qkv(self.norm(x)).unflatten(-1, (3, -1, HEAD_SIZE)).permute(2, 0, 3, 1, 4)
        q, k, v = heads.unbind()
        mixed = functional.scaled_dot_product_attention(q, k, v, distance_bias.to(q.dtype))
        return self.moe(x + self.out(mixed.transpose(1, 2).flatten(2)))


class LanguageModel(nn.Module):
    def __init__(self, args: argparse.Namespace) -> None:
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, args.hidden)
        nn.init.normal_(self.embedding.weight, std=0.3)
        blocks = (Block(_sparse_layer(args), args.hidden) for _ in range(args.layers))
        self.blocks = nn.ModuleList(blocks)
        self.norm = nn.LayerNorm(args.hidden)
        self.head = nn.Linear(args.hidden, VOCABULARY)

    def forward(self, tokens: Tensor) -> Any:
        x = self.embedding(tokens)
        # ALiBi (Press et al., 2021): each head looks back with its own decay.
        heads, places = x.shape[-1] // HEAD_SIZE, torch.arange(x.shape[1], device=x.device)
        slopes = torch.logspace(0.5, -4, heads, base=2, device=x.device)
        back = places[:, None] - places
        bias = (-slopes[None, :, None, None] * back).masked_fill(back < 0, -torch.inf)
        for block in self.blocks:
            x = block(x, bias)
        return self.head(self.norm(x))


def bias_rate(args: argparse.Namespace) -> float:
    default = 1.0 if args.bias_rule == "quantile" else 0.002
    return default if args.bias_rate is None else float(args.bias_rate)


def _sparse_layer(args: argparse.Namespace) -> SparseMLP:
    coefficient = None if args.balance == "loss" else 0.0
    gate = Router(
        args.hidden,
        args.experts,
        args.top_k,
        policy=args.policy,
        score=args.score,
        noise=args.noise,
        capacity_factor_train=args.capacity_factor,
        bias=args.skew != 0,
        bias_rate=bias_rate(args) if args.balance == "bias" else None,
        bias_rule=args.bias_rule,
        balance_coef=coefficient,
        z_coef=coefficient,
        balance_scope=args.balance_scope,
        backend=args.backend,
    )
    if gate.bias is not None:
        gate.bias.data = torch.linspace(args.skew / 2, -args.skew / 2, args.experts)
    mlp = {"activation": args.activation, "dropout": args.dropout}
    experts = MLPExperts(
        args.experts,
        args.hidden,
        args.width,
        recompute=args.recompute,
        recompute_threshold=args.recompute_threshold,
        backend=args.backend,
        **mlp,
    )
    shared = (
        None if args.shared_width is None else SharedExpert(args.hidden, args.shared_width, **mlp)
    )
    set_expert_precision(experts, "fp8" if args.fp8 else None)
    return SparseMLP.from_parts(gate, experts, shared)
