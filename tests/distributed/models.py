"""A small model, layouts for it, and the single process that every layout must equal."""

import contextlib
import functools
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import moe_torch
from moe_torch import MLPExperts, Router, SharedExpert, SparseMLP
from moe_torch import distributed as md
from tests.distributed.ranks import mesh_of

HIDDEN, WIDTH, EXPERTS = 8, 16, 8
EXACT = {"rtol": 1e-9, "atol": 1e-11}

# The router's and the experts' options.
KINDS = {
    "plain": ({}, {}),
    "top1": ({"top_k": 1}, {"gated": False, "activation": "gelu", "bias": True}),
    "capacity": ({"capacity_factor_train": 0.7, "min_capacity": 1}, {"bias": True}),
    "gpt_oss": (
        {"bias": True},
        {
            "activation": moe_torch.ClampedSwiGLU(1.702, 7.0),
            "bias": True,
            "transposed": True,
            "interleaved": True,
        },
    ),
    "deepseek": (
        {"top_k": 3, "score": "sigmoid", "groups": (4, 2), "bias_rate": 0.01},
        {"transposed": True, "recompute": "adaptive"},
    ),
    "one_expert": ({"top_k": 1, "bias_rate": 0.01}, {}),
    "sinkhorn": ({"policy": "sinkhorn"}, {"fused": False, "recompute": "full"}),
    "expert_choice": ({"policy": "expert_choice"}, {}),
}


class Block(nn.Module):
    def __init__(self, kind, **factory):
        super().__init__()
        router, experts = KINDS[kind] if isinstance(kind, str) else kind
        factory["init_std"] = 0.4
        gate = Router(HIDDEN, EXPERTS, **{"top_k": 2, **router}, **factory)
        experts = MLPExperts(EXPERTS, HIDDEN, WIDTH, **experts, **factory)
        self.moe = SparseMLP.from_parts(gate, experts, SharedExpert(HIDDEN, 4, **factory))
        self.reentrant = None
        if kind == "one_expert":
            steer(self.moe, 5)

    def forward(self, x):
        if self.reentrant is None:
            return self._run(x)
        return checkpoint(self._run, x, use_reentrant=self.reentrant)

    def _run(self, x):
        # Tokens mix, as in attention, so a gradient that is right only in sum would show.
        return x + self.moe(torch.tanh(x + 0.1 * x.cumsum(0)))


class Model(nn.Module):
    def __init__(self, kind="plain", dtype=torch.float64, depth=2, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.embed = nn.Linear(3, HIDDEN, dtype=dtype)
        self.blocks = nn.ModuleList(Block(kind, dtype=dtype) for _ in range(depth))
        for name, parameter in self.named_parameters():
            if name.endswith("bias"):
                nn.init.normal_(parameter, std=0.3)

    def forward(self, x):
        x = self.embed(x)
        for block in self.blocks:
            x = block(x)
        return x


class Setup(NamedTuple):
    """A mesh as ``"dp2 ep4"``, a wrapper, and the arguments of ``parallelize``."""

    sizes: str
    wrapper: str = "ddp"
    expert_dims: tuple = ("ep",)
    tensor_dim: str | None = None
    replicated_dim: str | None = None
    dispatcher: str = "alltoall"
    chunks: int = 1
    max_tokens: int | None = None
    spare_experts: int = 0
    flops_per_byte: float | None = None

    def __str__(self):
        changed = [(k, v) for k, v in self._asdict().items() if v != self._field_defaults.get(k)]
        words = (v if k in ("sizes", "wrapper") else f"{k}={v}" for k, v in changed)
        return "-".join(words).replace(" ", "")

    @property
    def shape(self):
        return {word[:-1]: int(word[-1]) for word in self.sizes.split()}

    @property
    def ranks(self):
        return torch.Size(self.shape.values()).numel()

    @property
    def batches(self):
        return self.ranks // self.shape.get(self.replicated_dim, 1)

    @property
    def batch(self):
        """The number of this rank's batch."""
        number = 0
        for name, size in self.shape.items():
            if name != self.replicated_dim:
                number = number * size + mesh_of(**self.shape).get_local_rank(name)
        return number

    def parallelize(self, model):
        options = {k: v for k, v in self._asdict().items() if k not in ("sizes", "wrapper")}
        return md.parallelize(model, mesh_of(**self.shape), **options)

    def wrap(self, model, **kwargs):
        if self.wrapper == "ddp":
            return md.ddp(model, **kwargs)
        return md.fsdp(model, **{"units": getattr(model, "blocks", ()), **kwargs})

    def apply(self, model, **kwargs):
        return self.wrap(self.parallelize(model), **kwargs)


def tokens(step, batch, dtype=torch.float64):
    """Uneven batches. At step 1 the first is empty, and at step 2 all tokens are the same."""
    count = 0 if (step, batch) == (1, 0) else 1 + (3 * batch + 6 * step + 6) % 10
    x = torch.randn(count, 3, generator=torch.Generator().manual_seed(100 * step + batch))
    return (torch.ones_like(x) if step == 2 else x).to(dtype)


def backward(model, x, share=1.0):
    y = model(x)
    (moe_torch.with_aux_loss(y.square().sum() / 8, model) * share).backward()
    return y.detach()


def adamw(model):
    return torch.optim.AdamW(md.parameter_groups(model), lr=0.02, eps=1e-4)


def held_back(model, hold):
    """The wrapper's own switch for accumulation."""
    if hasattr(model, "set_requires_gradient_sync"):
        model.set_requires_gradient_sync(not hold)
    return model.no_sync() if hold and hasattr(model, "no_sync") else contextlib.nullcontext()


def whole(tensor):
    return (tensor.full_tensor() if isinstance(tensor, DTensor) else tensor).detach().clone()


def bare(model):
    return getattr(model, "module", model)


def gradients(model):
    return {n: whole(p.grad) for n, p in bare(model).named_parameters() if p.requires_grad}


def weights(model):
    return {name: whole(tensor) for name, tensor in bare(model).state_dict().items()}


def assert_same(actual, expected, **tolerance):
    """Under tensor_dim some tensors have one dimension more."""
    assert actual.keys() == expected.keys()
    assert_close(
        {k: v.reshape(expected[k].shape) for k, v in actual.items()}, expected, **tolerance or EXACT
    )


def train_step(model, optimizer, microbatches, clip=md.clip_grad_norm_):
    """Accumulate, clip and step. Returns the outputs, the gradients and their norm."""
    outputs = []
    for number, x in enumerate(microbatches, 1):
        with held_back(model, number < len(microbatches)):
            outputs.append(backward(model, x, 1 / len(microbatches)))
    grads = gradients(model)
    norm = clip(model.parameters(), 0.5)
    optimizer.step()
    optimizer.zero_grad()
    if any(name.endswith("correction_bias") for name, _ in model.named_buffers()):
        moe_torch.update_bias(model)
    return outputs, grads, norm


@functools.cache
def one_process(kind, batches):
    """Three steps without any parallelism, with torch's own clipping."""
    model = Model(kind)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.02, eps=1e-4)
    steps = [
        train_step(
            model, optimizer, [tokens(s, b) for b in range(batches)], nn.utils.clip_grad_norm_
        )
        for s in range(3)
    ]
    return steps, weights(model), moe_torch.routing_stats(model)


def check_contract(setup, kind, expected, model=None):
    steps, final, stats = expected
    model = model or setup.apply(Model(kind, seed=dist.get_rank()))
    optimizer = adamw(model)
    for step, (outputs, grads, norm) in enumerate(steps):
        found = train_step(model, optimizer, [tokens(step, setup.batch)])
        assert_close(found[0][0], outputs[setup.batch], **EXACT)
        assert_same(found[1], grads)
        assert_close(found[2], norm, **EXACT)
        assert norm > 0.5 or not any(map(len, outputs)), "nothing was clipped"
    assert_same(weights(model), final)
    for name, layer in moe_torch.routing_stats(bare(model), all_ranks=True).items():
        assert_close(layer.counts, stats[name].counts)
        assert_close(layer.dropped_share, stats[name].dropped_share)


def toy(w, top_k=1, **router):
    """Expert ``e`` computes ``w[e] * x``; ``steer`` chooses among them."""
    options = {"normalize": True, "bias_rate": 0.001, **router}
    gate = Router(1, len(w), top_k, **options)
    layer = SparseMLP.from_parts(gate, MLPExperts(len(w), 1, 1, activation="relu", gated=False))
    with torch.no_grad():
        gate.weight.zero_()
        layer.experts.up_proj.fill_(1)
        layer.experts.down_proj.copy_(torch.tensor(w).view(-1, 1, 1))
    return layer


def steer(layer, expert):
    layer.gate.e_score_correction_bias.zero_()[expert] = 10
