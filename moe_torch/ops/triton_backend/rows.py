"""Rows in expert order, and the groups that they form, as the launches take them."""

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from moe_torch.kernels.scheduling import list_tiles
from moe_torch.ops.tensors import power_of_two
from moe_torch.ops.triton_backend import launch
from moe_torch.ops.triton_backend.settings import ceil_div


class Quantized(NamedTuple):
    """Rows or weights in FP8."""

    values: Tensor
    scale: Tensor


class Rows(NamedTuple):
    """``matrix[tokens]``, or ``matrix`` itself.

    With ``fp8``, wide products read that, and ``matrix`` holds its values if anything reads them.
    """

    matrix: Tensor
    tokens: Tensor | None = None
    fp8: Quantized | None = None


class Groups:
    """Each expert's rows in one pass, of a buffer of ``rows``. The counts stay on the device.

    ``like`` has the device and the dtype of the pass.
    """

    def __init__(self, counts: Tensor, rows: int, like: Tensor) -> None:
        self.counts, self.rows, self.num_experts = counts, rows, counts.shape[0]
        self.conditions = launch.conditions(like, rows / self.num_experts)
        self._tables: dict[int, Tensor] = {}

    def most_tiles(self, height: int) -> int:
        """A bound on the rows of tiles, with a ragged one for each group."""
        return (self.rows + min(self.num_experts, self.rows) * (height - 1)) // height

    def table(self, height: int) -> Tensor:
        """The list of tiles for persistent programs, which a pass builds once."""
        if height not in self._tables:
            most, num_experts = self.most_tiles(height), self.num_experts
            self._tables[height] = table = self.counts.new_empty(most + 1, 4, dtype=torch.int32)
            lanes = expert_lanes(num_experts)
            block = max(4096 // lanes, 1)
            arguments = (self.counts, table, self.rows, num_experts)
            sizes = {"EXPERTS": lanes, "BLOCK_M": height, "BLOCK": block}
            launch.run(list_tiles, ceil_div(most, block), *arguments, **sizes)
        return self._tables[height]


@functools.cache
def expert_lanes(num_experts: int) -> int:
    """The length of a kernel's vector of counts. Up to 128 experts, one variant serves all."""
    return max(power_of_two(num_experts), 128)
