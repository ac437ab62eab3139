"""Real models, which are downloaded: ``make test-pretrained``."""

import copy
from pathlib import Path

import pytest
import torch

from moe_torch.hf import from_pretrained, register, replace_moe_layer, upcycle
from tests.hf.folders.samples import stored
from tests.hf.models import transformers

pytestmark = pytest.mark.pretrained

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS = ["The three largest cities of France are", "def fibonacci(n):"]


def load(name):
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side="left")
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    return model, tokenizer(PROMPTS, return_tensors="pt", padding=True)


@torch.no_grad()
def behaviour(model, inputs):
    # At padding, SmolLM2's own fp32 logits are 2e-5 from its fp64 ones; elsewhere 1e-6.
    logits = model(**inputs).logits[inputs["attention_mask"] == 1]
    return logits, model.generate(**inputs, max_new_tokens=24, do_sample=False)


def assert_same(actual, expected):
    error = float((actual[0] - expected[0]).abs().max() / expected[0].abs().max())
    print(f"largest error in the logits, over the largest logit: {error:.1e}")
    assert error < 1e-5
    assert torch.equal(actual[1], expected[1])


@pytest.fixture(scope="module")
def granite():
    model, inputs = load(GRANITE)
    return model, inputs, behaviour(model, inputs)


@pytest.mark.parametrize("way", ["register", "replace_moe_layer"])
def test_granite_keeps_its_logits_and_greedy_text(granite, way):
    stock, inputs, expected = granite
    model = copy.deepcopy(stock, {id(parameter): parameter for parameter in stock.parameters()})
    if way == "register":
        register()
        model.set_experts_implementation("moe_torch")
    else:
        replace_moe_layer(model)
    assert_same(behaviour(model, inputs), expected)


def test_upcycled_smollm_keeps_its_logits_also_in_stock_transformers(tmp_path):
    dense, inputs = load(SMOLLM)
    torch.manual_seed(0)
    expected, sparse = behaviour(dense, inputs), upcycle(dense, num_experts=4, top_k=2)
    assert_same(behaviour(sparse, inputs), expected)
    sparse.save_pretrained(tmp_path)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert_same(behaviour(loaded, inputs), expected)


def test_granite_is_saved_as_it_was_loaded(tmp_path):
    from huggingface_hub import snapshot_download

    from_pretrained(GRANITE).save_pretrained(tmp_path)
    source = Path(snapshot_download(GRANITE, allow_patterns=["model*.safetensors*"]))
    torch.testing.assert_close(stored(tmp_path), stored(source), rtol=0, atol=0)
    tokenizers = [transformers.AutoTokenizer.from_pretrained(each) for each in (tmp_path, GRANITE)]
    assert tokenizers[0].chat_template == tokenizers[1].chat_template is not None
