"""A save that stops at any file operation leaves the old model or the new, and no mix."""

import pytest
import torch

from moe_torch import add_lora, configure_routers, hf
from tests.hf import disk
from tests.hf.folders.samples import contents, logits, small, stock
from tests.hf.models import assert_close, save_with_tokenizer
from tests.layers.toys import paired


def _shifted(model):
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 0.02 * parameter.requires_grad
    return model


def _is_one_of(actual, options):
    return any(torch.allclose(actual, each, atol=1e-5) for each in options)


@pytest.mark.sampled(3)
@pytest.mark.parametrize(
    ("sizes", "kind"),
    paired([("40KB", "40KB"), ("1GB", "40KB"), ("40KB", "1GB")], disk.KINDS),
    ids=str,
)
def test_a_stopped_save_leaves_one_whole_model(sizes, kind, tmp_path):
    before, after = sizes
    first = hf.replace_moe_layer(small(size=32, num_hidden_layers=1))
    second = _shifted(hf.replace_moe_layer(small(size=32, num_hidden_layers=1)))
    configure_routers(second, top_k=3)  # So the new weights are wrong under the old config.
    both, number = [logits(first), logits(second)], 0
    while True:
        first.save_pretrained(tmp_path, max_shard_size=before)
        assert not [path for path in tmp_path.iterdir() if path.name.startswith(".")]
        try:
            with disk.failing(kind, number) as done:
                second.save_pretrained(tmp_path, max_shard_size=after)
        except (OSError, disk.Stopped):
            pass
        if len(done) <= number:
            break
        if any(tmp_path.glob("model.safetensors*")):  # Stock transformers repairs nothing.
            assert _is_one_of(logits(stock(tmp_path)), both)
        assert _is_one_of(logits(hf.from_pretrained(tmp_path)), both)
        number += 1
    assert number > 10
    assert_close(logits(stock(tmp_path)), both[1])


@pytest.mark.sampled(3)
@pytest.mark.parametrize("kind", disk.KINDS)
def test_a_stopped_save_leaves_one_whole_adapter(kind, tmp_path):
    def base():
        return hf.replace_moe_layer(small(size=32, num_hidden_layers=1))

    first, second = (_shifted(add_lora(base(), 2, alpha)) for alpha in (2, 16))
    for number in range(40):
        hf.save_lora(first, tmp_path)
        try:
            with disk.failing(kind, number) as done:
                hf.save_lora(second, tmp_path)
        except (OSError, disk.Stopped):
            pass
        assert _is_one_of(logits(hf.load_lora(base(), tmp_path)), map(logits, (first, second)))
    assert 10 < len(done) < 40


def test_a_link_is_replaced_and_its_file_is_not_written(tmp_path):
    save_with_tokenizer(small(), blobs := tmp_path / "blobs")
    (snapshot := tmp_path / "snapshot").mkdir()
    for file in blobs.iterdir():
        (snapshot / file.name).symlink_to(file)
    before, model = contents(blobs), _shifted(hf.from_pretrained(snapshot))
    model.save_pretrained(snapshot)
    assert contents(blobs) == before
    assert_close(logits(stock(snapshot)), logits(model))


def test_a_model_and_an_adapter_do_not_share_a_folder(tmp_path):
    (model := hf.replace_moe_layer(small())).save_pretrained(tmp_path / "model")
    hf.save_lora(adapted := add_lora(hf.replace_moe_layer(small()), 2, 4), tmp_path / "adapter")
    with pytest.raises(ValueError, match="holds a model"):
        hf.save_lora(adapted, tmp_path / "model")
    with pytest.raises(ValueError, match="holds an adapter"):
        model.save_pretrained(tmp_path / "adapter")
