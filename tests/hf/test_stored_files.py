"""Folders that only we can read, and a record with its tokens. Never regenerate them."""

from pathlib import Path

import torch

from moe_torch import RoutingRecord, record_routing, replay_routing
from moe_torch.hf import from_pretrained, load_lora, merge_adapter
from tests.hf.folders.samples import logits
from tests.hf.models import assert_close, batch
from tests.layers.router.stateful import Centered

STORED = Path(__file__).parent / "stored"


def stored():
    inputs = torch.load(STORED / "packed_outputs.pt")
    return from_pretrained(STORED / "packed"), inputs, inputs.pop("logits")


@torch.no_grad()
def test_a_packed_folder_computes_what_it_did():
    model, inputs, expected = stored()
    real = inputs["attention_mask"] == 1
    torch.testing.assert_close(model(**inputs).logits[real], expected[real])


@torch.no_grad()
def test_a_record_with_tokens_finds_its_rows_in_another_order():
    model, inputs, _ = stored()
    record = RoutingRecord.load(STORED / "packed_routing_record.pt")
    model.model.layers[0].block_sparse_moe.router.weight.neg_()
    with replay_routing(model, record), record_routing(model) as again:
        model(**{name: rows.flip(0) for name, rows in inputs.items()})
    real = inputs["attention_mask"] == 1
    for name, indices in record.indices.items():
        assert torch.equal(again.indices[name].flip(0)[real], indices[real])


@torch.no_grad()
def test_an_adapter_and_an_export_with_a_trained_router_and_other_routing_compute_what_they_did():
    folder, base = STORED / "with_changes", from_pretrained(STORED / "beside_peft" / "base")
    for model in (load_lora(base, folder / "adapter"), from_pretrained(folder / "export")):
        assert_close(model(**batch()).logits, torch.load(folder / "logits.pt"))


def test_an_adapter_that_trained_for_a_format_loads_and_merges(tmp_path):
    base, adapter = STORED / "beside_peft" / "base", STORED / "tuned" / "for_int8"
    merge_adapter(base, adapter, tmp_path / "merged")
    for model in (load_lora(from_pretrained(base), adapter), from_pretrained(tmp_path / "merged")):
        assert_close(logits(model.eval()), torch.load(STORED / "tuned" / "logits.pt")["for_int8"])


def test_a_folder_with_a_router_of_ones_own_computes_what_it_did():
    model = from_pretrained(STORED / "tuned" / "own_router", router=Centered)
    assert_close(logits(model), torch.load(STORED / "tuned" / "logits.pt")["own_router"])
