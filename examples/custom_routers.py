"""ReLU, top-p, hash and threshold routing, each trained on the text of ``moe-torch train``.

python examples/custom_routers.py relu
"""

import argparse
import re
from pydoc_data import topics
from typing import ClassVar

import torch
from torch import nn
from torch.nn import functional

from moe_core import Routing
from moe_torch import (
    MLPExperts,
    MoEBlock,
    Router,
    SparseMLP,
    configure_routers,
    profile_experts,
    routing_stats,
    update_bias,
    with_aux_loss,
)

BYTES, HIDDEN, EXPERTS, TOP_K, CONTEXT = 256, 64, 8, 2, 32


class ReLURouter(Router):
    """Every expert with a positive logit, kept few by an L1 loss (ReMoE; Wang et al., 2024)."""

    def __init__(self, *args, penalty=1e-4, **options):
        super().__init__(*args, **{"balance_coef": 0.0, "z_coef": 0.0} | options)
        self.penalty = penalty  # The training loop moves it, until tokens average top_k experts.

    def choose(self, logits, mask, indices=None):
        gates = logits.relu() * mask[..., None]
        if indices is None:
            indices = torch.where(gates > 0, torch.arange(self.num_experts, device=mask.device), -1)
        rows, tokens = gates.flatten(0, -2), mask.sum().clamp(min=1)
        load = (rows > 0).sum(0) * self.num_experts / (self.top_k * tokens)
        self.add_loss("sparsity", self.penalty * (load * rows).sum() / tokens)
        return Routing(gates.gather(-1, indices.clamp(min=0)), indices)


class TopPRouter(Router):
    """The fewest experts whose probabilities reach p, and at most top_k (Huang et al., 2024)."""

    def __init__(self, *args, p=0.5, **options):
        super().__init__(*args, **options)
        self.p = p

    def choose(self, logits, mask, indices=None):
        probs = logits.softmax(-1)
        if indices is None:
            best, indices = probs.topk(self.top_k)
            indices = indices.masked_fill(best.cumsum(-1) - best >= self.p, -1)
        entropy = -(probs * logits.log_softmax(-1)).sum(-1)
        self.add_loss("entropy", 1e-4 * (entropy * mask).sum() / mask.sum().clamp(min=1))
        return Routing(probs.gather(-1, indices.clamp(min=0)), indices)


class HashRouter(Router):
    """A fixed table picks each token's experts (Roller et al., 2021), and the logits weigh them."""

    renumbering: ClassVar = {"table": "indices"}

    def __init__(self, *args, vocabulary=BYTES, **options):
        super().__init__(*args, **{"balance_coef": 0.0} | options)
        table = torch.rand(vocabulary, self.num_experts).topk(self.top_k).indices
        self.register_buffer("table", table)

    def choose(self, logits, mask, indices=None, *, token_ids):
        return super().choose(logits, mask, self.table[token_ids] if indices is None else indices)


class ExpertThresholdRouter(Router):
    """An expert takes each token whose score is above its threshold (Sun et al., 2026).

    The threshold is a moving average of the cutoff that would have given it an even share.
    """

    renumbering: ClassVar = {"threshold": "rows", "steps": "unchanged"}

    def __init__(self, *args, decay=0.9, **options):
        defaults = {"score": "sigmoid", "normalize": False, "balance_coef": 0.0, "z_coef": 0.0}
        super().__init__(*args, **defaults | options)
        self.decay = decay
        self.register_buffer("threshold", torch.zeros(self.num_experts))
        self.register_buffer("steps", torch.tensor(0))

    def choose(self, logits, mask, indices=None):
        scores = logits.log_softmax(-1) if self.score == "softmax" else logits
        if indices is None:
            every = torch.arange(self.num_experts, device=mask.device)
            indices = torch.where(scores > self.threshold, every, -1)
        if self.training and mask.numel():
            real = scores.detach().masked_fill(~mask[..., None], torch.nan).flatten(0, -2)
            self.add_statistic("cutoff", real.nanquantile(1 - self.top_k / self.num_experts, 0))
        return super().choose(logits, mask, indices)

    def update(self, statistics):
        self.steps += 1  # At first it is a plain mean, which forgets the zeros at once.
        self.threshold.lerp_(statistics["cutoff"], max(1 - self.decay, 1 / int(self.steps)))


ROUTERS = {
    "top-k": lambda: Router(HIDDEN, EXPERTS, TOP_K),
    "relu": lambda: ReLURouter(HIDDEN, EXPERTS, TOP_K),
    "top-p": lambda: TopPRouter(HIDDEN, EXPERTS, 2 * TOP_K),
    "hash": lambda: HashRouter(HIDDEN, EXPERTS, TOP_K),
    "threshold": lambda: ExpertThresholdRouter(HIDDEN, EXPERTS, TOP_K),
}


class LanguageModel(nn.Module):
    """Predicts the next byte. A causal convolution mixes tokens before each sparse layer."""

    def __init__(self, make_router):
        super().__init__()
        self.embedding, self.head = nn.Embedding(BYTES, HIDDEN), nn.Linear(HIDDEN, BYTES)
        self.mixers = nn.ModuleList(nn.Conv1d(HIDDEN, HIDDEN, 4, padding=3) for _ in range(2))
        layers = (
            SparseMLP.from_parts(make_router(), MLPExperts(EXPERTS, HIDDEN, 64)) for _ in range(2)
        )
        self.blocks = nn.ModuleList(MoEBlock(layer, pre_norm=True) for layer in layers)

    def forward(self, windows):
        tokens = windows[:, :-1]
        x = self.embedding(tokens)
        for mixer, block in zip(self.mixers, self.blocks, strict=True):
            inputs = {"token_ids": tokens} if isinstance(block.layer.gate, HashRouter) else {}
            x = block(x + mixer(x.mT)[..., :-3].mT, **inputs)
        return functional.cross_entropy(self.head(x).mT, windows[:, 1:])


def demo_text():
    """Python's language reference, as windows to train on and windows to hold out."""
    parts = (part.strip("\n") for text in topics.topics.values() for part in text.split("\n\n"))
    data = torch.tensor(list(re.sub(" +", " ", "\n\n".join(dict.fromkeys(parts))).encode()))
    split = len(data) - len(data) // 10
    return data[:split].unfold(0, CONTEXT + 1, 1), data[split:].unfold(0, CONTEXT + 1, CONTEXT)


def train(router, steps):
    """Return the held-out loss, and each expert's share of the training text, by layer."""
    torch.manual_seed(0)
    model, (windows, held_out), penalty = LanguageModel(ROUTERS[router]), demo_text(), 1e-4
    optimizer = torch.optim.AdamW(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, total_steps=steps)
    for _ in range(steps):
        batch = windows[torch.randint(len(windows), (32,))]
        with_aux_loss(model(batch), model).backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        if router == "threshold":
            update_bias(model)
        if router == "relu":
            layers = routing_stats(model, reset=True).values()
            slots = sum(layer.experts_per_token for layer in layers) / len(layers)
            penalty *= 1.2 if slots > TOP_K else 1 / 1.2
            configure_routers(model, penalty=penalty)
    sample = windows[:: 8 * CONTEXT]
    with torch.no_grad():
        loss = float(model.eval()(held_out))
        with profile_experts(model) as profile:
            model(sample)
    return loss, torch.stack([usage.counts for usage in profile.values()]) / sample[:, 1:].numel()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("router", choices=ROUTERS)
    parser.add_argument("--steps", type=int, default=600)
    args = parser.parse_args()
    loss, shares = train(args.router, args.steps)
    print(f"held-out loss {loss:.3f} nats a byte, with {shares.sum(1).mean():.2f} experts a token")
    print(f"an expert takes {shares.min():.1%} to {shares.max():.1%} of the tokens")


if __name__ == "__main__":
    main()
