"""The busiest rank's load and a step's time, with one spare expert a rank and without.

    torchrun --standalone --nproc-per-node 4 benchmarks/spare_experts.py layer
    torchrun --standalone --nproc-per-node 2 benchmarks/spare_experts.py granite

A step is forward and backward in fp32. Its time shows the gain only with a core for each rank.
"""

import argparse
import contextlib
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
from ranks import CPU, expert_mesh, gathered, report
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor
from twins import GRANITE, check_equal

from moe_core import Routing, expert_counts, plan_replicas
from moe_torch import MLPExperts, SparseMLP, hf
from moe_torch import distributed as md
from moe_torch.cli.bench.measure import interleaved
from moe_torch.distributed.mesh.traffic import Traffic

EXPERTS, HIDDEN, WIDTH, HOT = 64, 512, 512, 5
CPU_COST = 80  # In slots: what parallelize takes a trained fp32 expert to cost over gloo.
MANUAL = Path(__file__).parents[1] / "docs"


class GivenGate(nn.Module):
    def forward(self, x: Tensor, mask: Tensor | None, *, indices: Tensor) -> tuple[Tensor, Routing]:
        return x[:, :EXPERTS], Routing(x[:, :2].softmax(1), indices)


def top_2(rank: int, tokens: int, share: float) -> Tensor:
    """Random pairs with ``share`` of the slots on one expert, or with none, an even load."""
    if not share:
        return torch.arange(2 * tokens).view(-1, 2) % EXPERTS
    scores = torch.rand(tokens, EXPERTS, generator=torch.Generator().manual_seed(rank))
    scores[:, HOT] = torch.where(torch.arange(tokens) < 2 * share * tokens, 2, -1)
    return scores.topk(2).indices


def planned(counts: Tensor) -> Tensor:
    """The busiest rank over the mean, without spares and with, for ``counts[ranks, experts]``."""
    ranks, held = len(counts), counts.shape[1] // len(counts)
    borrowed, slots = plan_replicas(counts, 1, cost=CPU_COST)
    before = counts.sum(0).view(ranks, held).sum(1)
    after = before + slots.sum((0, 2))
    after.index_add_(0, borrowed.flatten().clamp(min=0) // held, -slots.sum(0).flatten())
    return torch.stack([before, after]).amax(1) / before.float().mean()


@contextlib.contextmanager
def busiest_over_mean(model: nn.Module) -> Iterator[list[float]]:
    """On leaving, the list holds a figure for each layer, from the rows that its experts got."""
    rows: list[int] = []
    ratios: list[float] = []
    with contextlib.ExitStack() as hooks:
        for experts in (m for m in model.modules() if isinstance(m, MLPExperts)):
            hooks.enter_context(
                experts.register_forward_pre_hook(
                    lambda _, args: rows.append(int((args[1].indices >= 0).sum()))
                )
            )
        yield ratios
    loads = torch.tensor(gathered(rows)).float()
    ratios += (loads.amax(0) / loads.mean(0)).tolist()


def compare(models: list[nn.Module], loss: Callable[[nn.Module], Tensor], repeats: int) -> None:
    def step(model: nn.Module) -> None:
        for each in models:
            each.zero_grad()
        loss(model).backward()
        dist.barrier()  # The slowest rank sets the time.

    for spares, model in enumerate(models):
        with busiest_over_mean(model) as ratios, Traffic() as traffic:
            step(model)
        report(
            f"  spare_experts={spares}: busiest over mean {sum(ratios) / len(ratios):.3f}, "
            f"at worst {max(ratios):.3f}; {traffic.calls.total()} collectives, "
            f"{sum(gathered(traffic.sent.total())):,} bytes"
        )
    times = interleaved({str(n): partial(step, m) for n, m in enumerate(models)}, repeats, CPU)
    report(f"  a step takes {times['1'] / times['0']:.2f} of its {times['0']:.2f} s without")


def one_layer(mesh: DeviceMesh, tokens: int, repeats: int) -> None:
    def build() -> SparseMLP:
        torch.manual_seed(0)
        return SparseMLP.from_parts(GivenGate(), MLPExperts(EXPERTS, HIDDEN, WIDTH))

    def loss(layer: nn.Module, share: float, rank: int = dist.get_rank()) -> Tensor:
        x = torch.randn(tokens, HIDDEN, generator=torch.Generator().manual_seed(rank))
        return layer(x.requires_grad_(), indices=top_2(rank, tokens, share)).square().mean()

    layers = [md.ddp(md.parallelize(build(), mesh, spare_experts=n)) for n in (0, 1)]
    alone = build()
    for rank in range(mesh.size()):
        (loss(alone, 0.4, rank) / mesh.size()).backward()
    loss(layers[1], 0.4).backward()
    for (name, ours), theirs in zip(layers[1].named_parameters(), alone.parameters(), strict=True):
        whole = ours.grad.full_tensor() if isinstance(ours.grad, DTensor) else ours.grad
        check_equal(f"the gradient of {name}", whole, theirs.grad)
    for title, share in (("40% on one expert, with one process's gradients", 0.4), ("Even", 0)):
        report(title)
        compare(layers, partial(loss, share=share), repeats)
    counts = torch.stack([expert_counts(top_2(rank, tokens, 0.4), EXPERTS) for rank in range(64)])
    report("Planned for 64 ranks: {:.3f} without, {:.3f} with".format(*planned(counts)))


def granite(mesh: DeviceMesh, tokens: int, repeats: int) -> None:
    from transformers import AutoTokenizer

    text = "".join(page.read_text() for page in sorted(MANUAL.glob("*.md")))
    windows = AutoTokenizer.from_pretrained(GRANITE)(text, return_tensors="pt")["input_ids"][0]
    ids = windows.unfold(0, tokens, tokens)[dist.get_rank(), None]
    load = partial(hf.from_pretrained, GRANITE, mesh=mesh, dtype=torch.float32)
    models = [load(parallel_options={"spare_experts": n}).train() for n in (0, 1)]
    models[1].load_state_dict(models[0].state_dict(), assign=True)  # One copy in memory.
    with torch.no_grad():
        check_equal("spare_experts=1", *(model(ids).logits for model in models[::-1]))
    report(f"{GRANITE}, {tokens} tokens of the manual on each of {mesh.size()} ranks")
    compare(models, lambda model: model(ids, labels=ids).loss, repeats)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("case", choices=["layer", "granite"])
    parser.add_argument("--tokens", type=int, help="on each rank: 4096 for the layer, or 512")
    parser.add_argument("--repeats", type=int, default=5)
    args = parser.parse_args()
    measure, tokens = (one_layer, 4096) if args.case == "layer" else (granite, 512)
    with expert_mesh() as mesh:
        measure(mesh, args.tokens or tokens, args.repeats)


if __name__ == "__main__":
    main()
