"""A model in stages, torch's schedules around it, and the one process that both must equal."""

from typing import NamedTuple

import torch
from torch import nn
from torch.distributed import pipelining
from torch.distributed.fsdp import MixedPrecisionPolicy
from torch.utils.checkpoint import checkpoint

import moe_core
import moe_torch
from moe_torch import MLPExperts, MoEBlock, Router, SharedExpert, SparseMLP
from moe_torch import distributed as md
from tests.distributed.models import bare, whole
from tests.distributed.ranks import mesh_of

HIDDEN, EXPERTS, LAYERS, MICROBATCHES, LENGTH = 4, 8, 4, 4, 6
GLOBAL, SEQUENCE = 0.5, 0.3
SCHEDULES = {
    "gpipe": pipelining.ScheduleGPipe,
    "1f1b": pipelining.Schedule1F1B,
    "interleaved": pipelining.ScheduleInterleaved1F1B,
    "zero-bubble": pipelining.ScheduleInterleavedZeroBubble,
    "zbv": pipelining.ScheduleZBVZeroBubble,
}
SPLIT = ("zero-bubble", "zbv")


class Run(NamedTuple):
    """A mesh as ``"pp2 ep2"``, of pp, dp, sp (the sequence), ep and tp, and how it is used."""

    sizes: str
    schedule: str | None = None
    wrapper: str = "fsdp"
    dense: tuple = ()  # The layers without experts.
    dispatcher: str = "alltoall"
    checkpoint: bool | None = None  # Whether it is reentrant.
    mixed: bool = False
    uneven: bool = False
    spares: int = 0
    lora: bool = False

    @property
    def shape(self):
        return {word[:-1]: int(word[-1]) for word in self.sizes.split()}

    @property
    def ranks(self):
        return torch.Size(self.shape.values()).numel()

    @property
    def batches(self):
        """Of whole sequences."""
        return self.ranks // self.shape.get("pp", 1) // self.shape.get("sp", 1)

    def __str__(self):
        changed = [(k, v) for k, v in self._asdict().items() if v != self._field_defaults.get(k)]
        return "-".join(v if isinstance(v, str) else f"{k}={v}" for k, v in changed).replace(
            " ", ""
        )

    def data(self, step, batch):
        """Inputs and targets. If uneven, the first batch has no tokens, and the others differ."""
        length = LENGTH * batch // 2 if self.uneven and self.batches > 1 else LENGTH
        generator = torch.Generator().manual_seed(100 * step + batch)
        return torch.randn(2, 2 * MICROBATCHES, length, HIDDEN, generator=generator).double()

    def pieces(self, tensor):
        cuts = [tensor.shape[-2] // (3 if self.uneven else 2)] * (self.shape.get("sp", 1) - 1)
        return [piece.contiguous() for piece in tensor.tensor_split(cuts, -2)]


class Stage(nn.Module):
    """Some of the layers, under the names that they have in the whole model."""

    def __init__(self, run, numbers=range(LAYERS), **losses):
        super().__init__()
        losses = {"balance_coef": GLOBAL, "sequence_balance_coef": SEQUENCE} | losses
        layers = {str(n): layer_of(n, n in run.dense, losses) for n in numbers}
        self.reentrant, self.layers = run.checkpoint, nn.ModuleDict(layers).double()
        for number, layer in self.layers.items() if run.lora else ():
            torch.manual_seed(int(number))
            moe_torch.add_lora(layer, 2, 4).requires_grad_()

    def forward(self, x):
        for layer in self.layers.values():
            if self.reentrant is None or not x.requires_grad:
                x = layer(x).tanh()
            else:
                x = checkpoint(layer, x, use_reentrant=self.reentrant).tanh()
        return x


def layer_of(number, is_dense, losses):
    torch.manual_seed(number)
    if is_dense:
        return nn.Linear(HIDDEN, HIDDEN)
    gate = Router(
        HIDDEN, EXPERTS, 2, bias_rate=0.05, balance_scope="global", init_std=0.7, **losses
    )
    parts = gate, MLPExperts(EXPERTS, HIDDEN, 4, init_std=0.5), SharedExpert(HIDDEN, 2)
    return MoEBlock(SparseMLP.from_parts(*parts), pre_norm=True)


def loss_of(y, target):
    return (y - target).square().sum() / 8


def optimizer_of(model):
    return torch.optim.AdamW(md.parameter_groups(model), lr=0.02, eps=1e-4)


def finish_step(stages, optimizers, clip):
    """Return the gradients, their norm, and then the counts and the biases, by their names."""
    found = {n: whole(p.grad) for stage in stages for n, p in bare(stage).named_parameters()}
    found["norm"] = clip([p for stage in stages for p in stage.parameters()], 0.5)
    for optimizer in optimizers:
        optimizer.step()
        optimizer.zero_grad()
    moe_torch.update_bias(stages)
    for stage in map(bare, stages):
        stats = moe_torch.routing_stats(stage, reset=True, all_ranks=True)
        found |= {f"{name}.counts": layer.counts for name, layer in stats.items()}
        found |= {name: bias.clone() for name, bias in stage.named_buffers()}
    return found


class OneProcess:
    """Runs whole sequences, and takes both losses itself, from the routers' logits."""

    def __init__(self, run):
        self.run, self.routed = run, []
        self.model = Stage(run._replace(checkpoint=None), balance_coef=0, sequence_balance_coef=0)
        self.optimizer = optimizer_of(self.model)
        for gate in (m for m in self.model.modules() if isinstance(m, Router)):
            gate.register_forward_hook(lambda _, args, out: self.routed[-1].append(out))

    def step(self, number):
        run, loads, total = self.run, 0, 0
        batches = [run.data(number, batch).chunk(MICROBATCHES, 1) for batch in range(run.batches)]
        for microbatches in zip(*batches, strict=True):
            self.routed = []
            for x, target in microbatches:
                self.routed.append([])
                total += loss_of(self.model(x), target) / run.shape.get("sp", 1)
            counts = [
                [moe_core.expert_counts(r.indices, EXPERTS) for _, r in b] for b in self.routed
            ]
            loads = loads + sum(map(torch.stack, counts))
            for layers in self.routed:
                for (logits, (_, indices)), load in zip(layers, loads, strict=True):
                    total += SEQUENCE * moe_core.balance_loss(logits, indices, per_sequence=True)
                    pieces = list(zip(run.pieces(logits), run.pieces(indices), strict=True))
                    total += (
                        GLOBAL
                        * sum(moe_core.balance_loss(*p, counts=load) for p in pieces)
                        / len(pieces)
                    )
        (total / run.batches / MICROBATCHES).backward()
        return finish_step([self.model], [self.optimizer], nn.utils.clip_grad_norm_)


class OneRank:
    def __init__(self, run):
        self.run, shape = run, run.shape
        self.mesh = mesh = mesh_of(**shape)
        rank, ranks = (mesh.get_local_rank("pp"), shape["pp"]) if run.schedule else (0, 1)
        self.numbers = {
            None: [0],
            "gpipe": [rank],
            "1f1b": [rank],
            "zbv": [rank, 2 * ranks - 1 - rank],
        }.get(run.schedule, [rank, rank + ranks])
        self.count = ranks * len(self.numbers)
        self.stages = [self._stage(number) for number in self.numbers]
        self.optimizers = [optimizer_of(stage) for stage in self.stages]
        moe_torch.set_aux_loss_scale(self.stages, 1.0 if run.schedule else 1 / MICROBATCHES)
        self.batch = 0
        for name in (name for name in shape if name not in ("pp", "sp")):
            self.batch = self.batch * shape[name] + mesh.get_local_rank(name)
        if run.schedule:
            group, cpu = mesh.get_group("pp"), torch.device("cpu")
            stages = [
                pipelining.PipelineStage(stage, number, self.count, cpu, group=group)
                for number, stage in zip(self.numbers, self.stages, strict=True)
            ]
            self.schedule = SCHEDULES[run.schedule](
                stages if stages[1:] else stages[0], MICROBATCHES, loss_fn=loss_of
            )

    def _stage(self, number):
        run, size = self.run, LAYERS // self.count
        roles = {"pipeline_dim": "pp", "sequence_dim": "sp", "tensor_dim": "tp"}
        stage = md.parallelize(
            Stage(run, range(number * size, (number + 1) * size)),
            self.mesh,
            dispatcher=run.dispatcher,
            spare_experts=run.spares,
            flops_per_byte=0,
            **{role: name for role, name in roles.items() if name in run.shape},
        )
        if run.wrapper == "ddp":
            return md.ddp(stage)
        # Any param_dtype gives routers a unit of their own, and this one keeps the numbers exact.
        options = (
            {"mp_policy": MixedPrecisionPolicy(torch.float64, torch.float64)} if run.mixed else {}
        )
        return md.fsdp(stage, units=[MoEBlock], **options)

    def step(self, number):
        run, pipeline = self.run, self.mesh["pp"] if self.run.schedule else None
        piece = self.mesh.get_local_rank("sp") if "sp" in run.shape else 0
        x, target = run.pieces(run.data(number, self.batch))[piece]
        if run.schedule:
            ends = {"target": target} if self.count - 1 in self.numbers else {}
            self.schedule.step(*[x] * (0 in self.numbers), **ends)
        for x_part, part in (
            () if run.schedule else zip(*(t.chunk(MICROBATCHES) for t in (x, target)), strict=True)
        ):
            (loss_of(self.stages[0](x_part), part) / MICROBATCHES).backward()
        return finish_step(
            self.stages,
            self.optimizers,
            lambda *args: md.clip_grad_norm_(*args, pipeline_mesh=pipeline),
        )
