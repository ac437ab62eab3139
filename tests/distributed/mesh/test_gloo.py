"""Two races of gloo's worker threads: between overlapping all-gathers, and with Python's exit."""

import subprocess
import sys

import pytest
import torch
import torch.distributed as dist

from moe_torch import internals
from moe_torch.distributed.mesh.traffic import Traffic
from tests.distributed.models import Model, Setup, backward, tokens
from tests.distributed.ranks import TIMEOUT, on_ranks


@pytest.mark.parametrize(
    "setup",
    [
        Setup("ep4", dispatcher="allgather", chunks=2),
        Setup("ep4", max_tokens=16),
        Setup("ep4", spare_experts=1),
        Setup("ep2 tp2", tensor_dim="tp", replicated_dim="tp"),
    ],
    ids=str,
)
@on_ranks(4)
def test_no_layout_calls_the_functional_all_gather(setup):
    model = setup.parallelize(Model())
    with Traffic() as traffic:
        backward(model, tokens(0, setup.batch))
    assert traffic.sent.total()
    assert traffic.calls["allgather_base"] == 0


# The functional all-gather ends a rank within about 10,000 calls.
@pytest.mark.parametrize("rounds", [1, pytest.param(8000, marks=pytest.mark.long)])
@on_ranks(2)
def test_gathers_under_way_together_give_the_rows_in_the_order_of_the_ranks(rounds):
    both = [torch.arange(6.0 * count).view(3, 2 * count).T for count in range(8)]
    own = [rows.tensor_split(2)[dist.get_rank()] for rows in both]
    for _ in range(rounds):
        pending = [internals.all_gather(rows, 2, dist.group.WORLD.group_name) for rows in own]
        for gathered, expected in zip(pending, both, strict=True):
            assert torch.equal(internals.wait_for(gathered), expected)


# The main thread keeps the GIL, so gloo's thread still waits for it at the end.
ENDS_ON_A_COLLECTIVE = """
import os, sys, time, torch, torch.distributed as dist
import moe_torch.distributed as md

os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
md.sync_parameters(torch.nn.Linear(1, 1))
sys.setswitchinterval(60)
dist.all_gather([torch.empty(1 << 22)], torch.ones(1 << 22), async_op=True)
end = time.monotonic() + 0.5
while time.monotonic() < end:
    pass
"""


def test_a_program_that_ends_on_a_collective_exits_cleanly():
    command = [sys.executable, "-c", ENDS_ON_A_COLLECTIVE]
    result = subprocess.run(command, capture_output=True, text=True, timeout=TIMEOUT)
    assert result.returncode == 0, result.stderr
