"""Files that earlier releases wrote must open whole. Never regenerate them; add new ones.

The adapter, the training checkpoint and the golden file are pinned beside their own tests.
"""

from pathlib import Path

import torch

from moe_torch import (
    GroupedLinear,
    MLPExperts,
    MoEBlock,
    Router,
    RoutingRecord,
    SharedExpert,
    SparseMLP,
    add_lora,
    quantize_experts,
    record_routing,
    replay_routing,
)

STORED = Path(__file__).parent / "stored"


def model_with_every_key():
    gate = Router(4, 4, 2, score="sigmoid", bias=True, bias_rate=0.1)
    shared = SharedExpert(4, 3, sigmoid_gate=True, bias=True)
    return torch.nn.ModuleDict(
        {
            "block": MoEBlock(SparseMLP.from_parts(gate, MLPExperts(4, 4, 3, bias=True), shared)),
            "plain": SparseMLP(4, 4, 3, mlp_gated=False),
            "adapted": add_lora(SparseMLP(4, 4, 3), 2, 4),
            "grouped": GroupedLinear(2, 4, 4, bias=True),
        }
    ).eval()


def run(model, x):
    y = model.adapted(model.plain(model.block(x)))
    return model.grouped(y.flatten(0, 1), torch.tensor([2, 4]))


def test_state_dict_of_version_1_computes_what_it_did():
    stored, model = torch.load(STORED / "state_dict_v1.pt"), model_with_every_key()
    model.load_state_dict(stored["state"])
    torch.testing.assert_close(run(model, stored["x"]), stored["y"])


def packed_model():
    formats = ("int8", "fp8", "int4", "mxfp4", "nvfp4")
    widths = {"fp8": (128, 128)}
    return torch.nn.ModuleDict(
        {f: quantize_experts(SparseMLP(1, *widths.get(f, (64, 32)), 1), f) for f in formats}
    ).eval()


def run_packed(model, x):
    return {name: layer(x[:, : layer.gate.hidden_size]) for name, layer in model.items()}


def test_packed_state_dict_of_version_1_computes_what_it_did():
    stored, model = torch.load(STORED / "packed_state_dict_v1.pt"), packed_model()
    model.load_state_dict(stored["state"])
    torch.testing.assert_close(run_packed(model, stored["x"]), stored["y"])


def test_routing_record_of_version_1_replays():
    stored, model = torch.load(STORED / "state_dict_v1.pt"), model_with_every_key()
    model.load_state_dict(stored["state"])
    record = RoutingRecord.load(STORED / "routing_record_v1.pt")
    with record_routing(model) as again:
        run(model, stored["x"])
    torch.testing.assert_close(record.indices, again.indices)
    with replay_routing(model, record):
        torch.testing.assert_close(run(model, stored["x"]), stored["y"])
