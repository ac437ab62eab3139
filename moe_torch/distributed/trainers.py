"""What any trainer must get right for a parallelized model, and refusing those that would not."""

import functools
import sys
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from moe_torch import internals
from moe_torch.distributed.mesh.layout import Layout
from moe_torch.distributed.mesh.sharding import ExpertSharding, sharded_experts

WAYS_OUT = (
    "wrap the model with moe_torch.distributed.ddp or fsdp. In a trainer, use moe_torch.hf.attach, "
    "moe_torch.integrations.lightning.ExpertParallelStrategy or "
    "moe_torch.integrations.accelerate.prepare"
)
PLAIN_DDP = f"DistributedDataParallel does not reduce sharded experts; {WAYS_OUT}"
# A model has this attribute while ``ddp`` wraps it.
BEING_WRAPPED = "_moe_torch_is_being_wrapped"

_TRAINERS = ("lightning.pytorch.strategies.", "pytorch_lightning.strategies.", "deepspeed.runtime.")
_PACKAGES = frozenset(name.partition(".")[0] for name in _TRAINERS)


@functools.cache
def refuse_plain_ddp() -> None:
    """Its constructor would fail on the experts of a parallelized submodule, and not say why."""

    def check(module: nn.Module, name: str, child: nn.Module | None) -> None:
        is_wrapping = isinstance(module, DistributedDataParallel) and name == "module"
        if (
            is_wrapping
            and child is not None
            and BEING_WRAPPED not in vars(child)
            and sharded_experts(child)
        ):
            raise ValueError(PLAIN_DDP)

    nn.modules.module.register_module_module_registration_hook(check)


def check_running_trainer(sharding: ExpertSharding) -> None:
    """In a forward, refuse one that would take each rank's experts for copies of the first's."""
    if not (torch.is_grad_enabled() and any(name in sys.modules for name in _PACKAGES)):
        return
    for caller in internals.callers_in(_TRAINERS):
        kinds = {kind.__name__ for kind in type(caller).__mro__}
        if kinds.isdisjoint(("Strategy", "DeepSpeedEngine")):
            continue
        is_right = "ExpertParallelStrategy" in kinds or sharding.layout.whole.size() == 1
        if not (is_right or ("ModelParallelStrategy" in kinds and sharding.wrapper == "fsdp")):
            raise ValueError(
                f"{type(caller).__name__} would neither reduce nor save sharded experts; {WAYS_OUT}"
            )


def check_one_batch_each(layout: Layout, ranks: int) -> None:
    """Require the layout of a trainer that gives each of its ``ranks`` a batch of its own."""
    if layout.everyone.size() != ranks:
        raise ValueError(
            f"the model's layers span {layout.everyone.size()} ranks, and the trainer {ranks}; "
            "start with torchrun, and give parallelize a mesh of all ranks and no pipeline_dim"
        )
    for role in ("replicated_dim", "sequence_dim"):
        if getattr(layout, role) is not None:
            raise ValueError(f"the trainer gives each rank a batch of its own; leave {role} out")


def check_holds_own(optimizer: Any, model: nn.Module) -> None:
    known = set(model.parameters())
    if any(p not in known for group in optimizer.param_groups for p in group["params"]):
        raise ValueError(
            "the optimizer holds a parameter that the model does not; build it after parallelize "
            "and fsdp"
        )


def step_apart(optimizers: Iterable[Any]) -> None:
    """A GPU's default, ``foreach``, cannot take a group whose parameters lie on several meshes."""
    for group in (group for optimizer in optimizers for group in optimizer.param_groups):
        is_mixed = len({getattr(p, "device_mesh", None) for p in group["params"]}) > 1
        if is_mixed and (group.get("fused") or group.get("foreach")):
            raise ValueError(
                "a fused or foreach optimizer cannot mix the experts with other parameters; build "
                "it from moe_torch.distributed.parameter_groups(model)"
            )
        if is_mixed and "foreach" in group:
            group["foreach"] = False
