"""Any history of a training loop leaves the gradients, counts and bias of a plain model.

The histories are those of ``check_layer``, and the reference shares no code with the library.
``HISTORIES=5000 pytest -m '' tests/training/test_histories.py`` is a long run with fresh numbers.
"""

import os
from functools import partial

import pytest
import torch

from moe_core.testing.trial import Trial
from moe_torch import MLPExperts, Router, SparseMLP
from moe_torch.testing.layer import INVARIANTS, play
from moe_torch.testing.subject import Subject
from tests.layers.toys import paired
from tests.training.plain import BALANCE, RATE, WIDTH, E, H, K, Plain, Z

LONG = int(os.environ.get("HISTORIES", 0))


def make_layer(scope, recompute):
    losses = {"balance_coef": BALANCE, "z_coef": Z, "bias_rate": RATE, "balance_scope": scope}
    gate = Router(H, E, K, score="sigmoid", init_std=0.5, **losses)
    return SparseMLP.from_parts(gate, MLPExperts(E, H, WIDTH, recompute=recompute, init_std=0.5))


@pytest.mark.sampled(3)
@pytest.mark.parametrize(
    ("scope", "recompute"), paired(["microbatch", "global"], [None, "full", "adaptive"])
)
def test_any_history_equals_the_plain_model(scope, recompute):
    trial = Trial(INVARIANTS, (), 1e-11)
    subject = Subject(partial(make_layer, scope, recompute), None, trial, (1.0, torch.nan))
    plain = partial(Plain, is_global=scope == "global")
    play(subject, plain, LONG or 35, moves=40, seeded=not LONG)
