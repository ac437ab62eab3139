"""Refusing a state dict that holds another rank's shards."""

from collections.abc import Iterable
from typing import Any

import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor

from moe_torch.layers.common.init import box_at


def refuse_foreign_shards(modules: Iterable[nn.Module]) -> None:
    """Make ``load_state_dict`` check all that lies under each module before it copies any of it."""
    for module in set(modules):
        module.register_load_state_dict_pre_hook(_check)


def _check(module: nn.Module, state_dict: dict[str, Any], prefix: str, *_: Any) -> None:
    # No collective: ranks may load in turn, and the rank that saved holds the right shards.
    for key, value in state_dict.items():
        if key.startswith(prefix) and isinstance(value, DTensor) and _is_foreign(value):
            raise ValueError(
                f"state_dict[{key!r}] holds another rank's shard, not that of rank "
                f"{dist.get_rank()}: torch.save keeps only the shards of the rank that calls it. "
                "Use moe_torch.distributed.save_checkpoint and load_checkpoint on every rank, or "
                "let each rank save and load a file of its own"
            )


def _is_foreign(tensor: DTensor) -> bool:
    """A pickled mesh keeps the coordinate of the rank that saved it."""
    saver = tensor.device_mesh.get_coordinate()
    if saver is None:
        return False
    ours = (tensor.device_mesh.mesh == dist.get_rank()).nonzero().tolist()
    return not ours or box_at(tensor, saver) != box_at(tensor, ours[0])
