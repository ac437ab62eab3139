"""What users write programs against. Lines of stored/public_api.txt may grow, but never go."""

import argparse
import importlib
import inspect
import pydoc
import re
import subprocess
import sys
from pathlib import Path

STORED = Path(__file__).parent / "stored" / "public_api.txt"
MODULES = ["moe_core", "moe_core.reference", "moe_core.testing", "moe_core.testing.strategies"]
MODULES += ["moe_torch", "moe_torch.distributed", "moe_torch.hf", "moe_torch.testing"]
MODULES += ["moe_torch.integrations.accelerate", "moe_torch.integrations.lightning"]
# Types that users get back, and never import.
RESULTS = {
    "routing_stats()": "moe_torch.training.stats.RoutingStats",
    "routing_stats()[layer]": "moe_torch.training.stats.LayerStats",
    "LoadBalancer.step()[layer]": "moe_torch.distributed.balancer.Rebalance",
}
COMMANDS = ["train", "bench", "check", "inspect", "merge", "prune"]


def signature(function):
    full = inspect.signature(function)
    bare = [p.replace(annotation=p.empty) for n, p in full.parameters.items() if n[0] != "_"]
    return re.sub(r"<function (\w+) at \w+>", r"\1", str(inspect.Signature(bare)))


def describe(name, value):
    if not callable(value):
        yield name
        return
    yield name + signature(value)
    for member in sorted(vars(value)) if inspect.isclass(value) else ():
        if not member.startswith("_") and member != "extra_repr":
            yield from describe(f"{name}.{member}", getattr(value, member))


def public_api():
    for module in map(importlib.import_module, MODULES):
        for name in sorted(module.__all__):
            yield from describe(f"{module.__name__}.{name}", getattr(module, name))
    for name, kind in RESULTS.items():
        kind = pydoc.locate(kind)
        members = {*vars(kind), *inspect.get_annotations(kind)}
        for member in sorted(member for member in members if not member.startswith("_")):
            yield from describe(f"{name}.{member}", getattr(kind, member, None))
    for command in COMMANDS:
        parser = argparse.ArgumentParser(add_help=False)
        importlib.import_module(f"moe_torch.cli.{command}").add_arguments(parser)
        for action in parser._actions:
            flag = " ".join(action.option_strings) or action.dest
            choices = f" {{{','.join(action.choices)}}}" if action.choices else ""
            yield f"moe-torch {command} {flag}{choices}"


def test_names_signatures_and_flags_are_the_stored_ones():
    # After an addition: python -m tests.test_public_api
    assert list(public_api()) == STORED.read_text().splitlines()


def test_runs_without_any_optional_package():
    program = """
import sys
for name in ("triton", "transformers", "peft", "safetensors", "hypothesis", "matplotlib"):
    sys.modules[name] = None
import moe_core, moe_torch.cli
moe_torch.distributed.parallelize, moe_torch.hf.register
sizes = "--layers=1 --hidden=32 --context=8 --steps=2 --device=cpu".split()
print("status", moe_torch.cli.main(["train", *sizes]))
print("status", moe_torch.cli.main(["train", *sizes, "--backend=triton"]))
"""
    command = [sys.executable, "-c", program]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert done.stdout.count("status 0") == done.stdout.count("status 2") == 1, done.stderr
    assert "Triton is not installed" in done.stderr


if __name__ == "__main__":
    STORED.write_text("".join(f"{line}\n" for line in public_api()))
