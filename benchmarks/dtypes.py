"""A training step's time in bf16 and fp16 over its time in fp32, on the CPU's shapes."""

import argparse
from functools import partial

import torch

from moe_torch.cli.bench.cases import SHAPES, Case
from moe_torch.cli.bench.measure import interleaved

CPU = torch.device("cpu")
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def step(layer: torch.nn.Module, x: torch.Tensor, dy: torch.Tensor) -> None:
    torch.autograd.grad(layer(x), [x, *layer.parameters()], dy)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=5)
    args = parser.parse_args()
    print("| Shape | bf16 | fp16 |\n|---|---|---|")
    for shape in SHAPES["cpu"]:
        steps = {}
        for name, dtype in DTYPES.items():
            case = Case(shape, False, "auto", CPU, dtype)
            x, dy = case.inputs(shape.tokens).requires_grad_(), case.inputs(shape.tokens)
            steps[name] = partial(step, case.layer, x, dy)
            steps[name]()
        wide, *narrow = interleaved(steps, args.repeats, CPU).values()
        print(f"| `{shape.name}` |", *(f"{time / wide:.2f} |" for time in narrow), flush=True)


if __name__ == "__main__":
    main()
