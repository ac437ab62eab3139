"""Replay on the batches that trainers make of a rollout."""

import pytest
import torch
from torch.nn.functional import pad

from moe_torch import RoutingRecord, record_routing, replay_routing
from moe_torch.hf import replace_moe_layer
from tests.hf.models import assert_close, batch, gradients, tiny

pytestmark = pytest.mark.filterwarnings("error:row")
NEW = 4


@pytest.fixture(scope="module")
def rollout():
    """A model that has changed since, its record, and each sequence's real tokens."""
    model, prompts = replace_moe_layer(tiny()), batch()
    mask = torch.arange(7) >= torch.tensor([[0], [3], [5]])
    with record_routing(model) as record:
        text = model.generate(prompts["input_ids"], attention_mask=mask.long(), max_new_tokens=NEW)
    for layer in model.model.layers:
        layer.mlp.gate.weight.data.neg_()
    mask = pad(mask, (0, NEW), value=True)
    return model, record, text, mask


def alone(rollout, row, cut=0):
    """One sequence's summed loss and its experts, by position, with no padding or last token."""
    model, record, text, mask = rollout
    ids = text[row, mask[row]][: int(mask[row].sum()) - cut]
    own = {name: t[row, mask[row, :-1]][None, : len(ids) - 1] for name, t in record.indices.items()}
    with replay_routing(model, RoutingRecord(own)):
        logits = model(ids[None, :-1]).logits[0]
    return ids, torch.nn.functional.cross_entropy(logits, ids[1:], reduction="sum")


def padded(sequences, left, right):
    longest = max(map(len, sequences))
    sides = [
        (left + (longest - len(s)) // 2, right + -((len(s) - longest) // 2)) for s in sequences
    ]
    mask = torch.stack([pad(torch.ones_like(s), p) for s, p in zip(sequences, sides, strict=True)])
    ids = torch.stack([pad(s, p) for s, p in zip(sequences, sides, strict=True)])
    counted = (mask * mask.cumsum(1)) > 1
    return {"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill(~counted, -100)}


def packed(sequences):
    ids, positions = torch.cat(sequences), torch.cat([torch.arange(len(s)) for s in sequences])
    labels = ids.masked_fill(positions == 0, -100)
    return {"input_ids": ids[None], "position_ids": positions[None], "labels": labels[None]}


@pytest.mark.parametrize("reentrant", [None, False, True])
@pytest.mark.parametrize("collate", [lambda s: padded(s, 0, 0), lambda s: padded(s, 2, 3), packed])
@pytest.mark.parametrize("rows", [[(0, 0), (1, 0), (2, 0)], [(2, 0), (0, 2), (2, 1), (1, 0)]])
def test_each_sequence_finds_its_record(rollout, rows, collate, reentrant, tmp_path):
    model, record = rollout[:2]
    model.gradient_checkpointing_disable()
    sequences, losses = zip(*(alone(rollout, *row) for row in rows), strict=True)
    model.zero_grad()
    sum(losses).backward()
    expected = gradients(model)
    model.zero_grad()
    if reentrant is not None:
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    record.save(tmp_path / "record.pt")
    with replay_routing(model.train(), RoutingRecord.load(tmp_path / "record.pt")):
        loss = model(**collate(sequences), use_cache=False, num_items_in_batch=1).loss
    loss.backward()
    model.eval()
    assert_close(loss, sum(losses))
    torch.testing.assert_close(gradients(model), expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("named", [False, True])
def test_the_token_past_an_engines_record_routes_by_itself(rollout, named):
    model, record, text, mask = rollout
    source = RoutingRecord(record.indices)
    source = source.with_tokens(text[:, :-1], mask[:, :-1]) if named else source
    order = [2, 0, 1] if named else [0, 1, 2]
    block, seen = model.model.layers[0].mlp, []
    with block.gate.register_forward_hook(lambda _, args, output: seen.append(output[2])):  # noqa: SIM117
        with replay_routing(model, source), record_routing(model) as again:
            model(text[order], attention_mask=mask[order])
    for name, indices in again.indices.items():
        assert torch.equal(indices[:, :-1], record.indices[name][order])
    assert torch.equal(again.indices["model.layers.0.mlp"][:, -1], seen[0].view(3, -1, 2)[:, -1])


def test_decoding_replays_piece_by_piece_and_refuses_other_rows(rollout):
    model, record, text, mask = rollout
    options = {"attention_mask": mask[:, :7].long(), "max_new_tokens": NEW}
    with replay_routing(model, record), record_routing(model) as again:
        model.generate(text[:, :7], **options)
    torch.testing.assert_close(again.indices, record.indices)
    options["attention_mask"] = options["attention_mask"].flip(0)
    with replay_routing(model, record), pytest.raises(ValueError, match="in their order"):
        model.generate(text[:, :7].flip(0), **options)


def test_a_sequence_that_was_not_recorded_is_named(rollout):
    model, record, text, mask = rollout
    other = text.clone()
    other[1, 5] += 1
    with replay_routing(model, record):
        with pytest.raises(ValueError, match="row 1 of input_ids"):
            model(other, attention_mask=mask)
        with pytest.raises(ValueError, match=r"row 1 .* RoutingRecord\(record.indices\)"):
            model(other[:, :-1], attention_mask=mask[:, :-1])
    with replay_routing(model, RoutingRecord(record.indices)), record_routing(model) as again:
        model(other[:, :-1], attention_mask=mask[:, :-1])
    torch.testing.assert_close(again.indices, record.indices)
    with pytest.raises(ValueError, match="input_ids has shape"):
        record.with_tokens(text)


def test_tokens_that_the_ids_do_not_describe_are_replayed_by_position_with_a_warning():
    peft = pytest.importorskip("peft")
    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    model, ids = peft.get_peft_model(replace_moe_layer(tiny()), config), batch()["input_ids"]
    with record_routing(model) as record:
        expected = model(ids).logits
    with replay_routing(model, record), pytest.warns(UserWarning, match="by position"):
        assert_close(model(ids).logits, expected)


@pytest.mark.parametrize("filler", [-1, 0])
@torch.no_grad()
def test_rows_that_an_engine_has_filled_choose_their_own_experts(filler):
    model, ids = replace_moe_layer(tiny()), batch()["input_ids"]
    with record_routing(model) as record:
        expected = model(ids).logits
    rows = torch.tensor([2, 3])
    indices = {name: each.index_fill(1, rows, filler) for name, each in record.indices.items()}
    with replay_routing(model, RoutingRecord(indices).with_tokens(ids)):
        assert_close(model(ids).logits, expected)
