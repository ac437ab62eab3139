"""Property tests for your own router, capacity rule, permutation or experts.

Each check runs a callable on generated inputs and tests named invariants. A failure is an
``AssertionError`` that names the invariant and shows a shrunk input. Runs are seeded.

Every check requires that your code raises nothing (``runs``), returns tensors of the right shape
and kind (``shapes``), and leaves its arguments alone (``inputs_unchanged``). Only the last can be
skipped. ``tolerance`` is a share of the largest expected value or of 1, with allowance for terms
that cancel. Its default is 3e-5 in fp32, 0.03 in bf16 and 0.004 in fp16.
"""

from importlib.util import find_spec

if find_spec("hypothesis") is None:
    raise ImportError("moe_core.testing needs Hypothesis; run `pip install hypothesis`")

from moe_core.testing import strategies
from moe_core.testing.capacity import check_capacity_rule
from moe_core.testing.experts import check_experts
from moe_core.testing.golden import check_golden, record_golden
from moe_core.testing.permutation import check_permutation
from moe_core.testing.router import check_router

__all__ = [
    "check_capacity_rule",
    "check_experts",
    "check_golden",
    "check_permutation",
    "check_router",
    "record_golden",
    "strategies",
]
