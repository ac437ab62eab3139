"""Routers with state: the example's, and one that uses every part of the mechanism."""

from typing import ClassVar

import torch
from torch import nn

from examples.custom_routers import ExpertThresholdRouter
from moe_torch import MLPExperts, Router, SparseMLP

__all__ = ["Centered", "ExpertThresholdRouter", "layer_with"]


class Centered(Router):
    """Takes a moving mean off the logits, and adds a trained term of the hidden state."""

    renumbering: ClassVar = {"center": "rows", "seen": "unchanged", "extra": "rows"}

    def __init__(self, *args, rate=0.5, **options):
        super().__init__(*args, **options)
        self.rate = rate
        self.register_buffer("center", torch.zeros(self.num_experts))
        self.register_buffer("seen", torch.zeros(()))
        self.extra = nn.Linear(self.hidden_size, self.num_experts, bias=False)
        nn.init.zeros_(self.extra.weight)

    def choose(self, logits, mask, indices=None, *, hidden_states):
        total = torch.where(mask[..., None], logits, 0).flatten(0, -2).sum(0)
        self.add_statistic("mean", total / mask.sum())
        self.add_statistic("tokens", mask.sum())
        return super().choose(logits - self.center + self.extra(hidden_states), mask, indices)

    def update(self, statistics):
        self.center.lerp_(statistics["mean"], self.rate)
        self.seen = self.seen + statistics["tokens"]


def layer_with(kind, **options):
    return SparseMLP.from_parts(kind(16, 8, 2, init_std=0.5, **options), MLPExperts(8, 16, 8))
