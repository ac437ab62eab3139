"""``experts_implementation="moe_torch"`` against each family's own eager code."""

import importlib
import inspect
import re
import typing
from pathlib import Path

import pytest
import torch
from torch import nn

from moe_torch.hf import register
from tests.hf.models import assert_close, batch, gradients, tiny, transformers

# Families whose experts this test cannot build, with the reason.
UNBUILT: dict[str, str] = {}


def discover():
    """``(module, class)`` of all experts in the installed transformers that use the interface."""
    pattern = re.compile(r"^@use_experts_implementation.*\n(?:@.*\n)*class (\w+)", re.MULTILINE)
    for file in sorted(Path(transformers.__file__).parent.glob("models/*/modeling_*.py")):
        for name in pattern.findall(file.read_text(encoding="utf-8")):
            yield pytest.param(f"transformers.models.{file.parent.name}.{file.stem}", name, id=name)


FOUND = list(discover())


class Shrunk:
    """A family's default configuration, with small sizes and a limit that the inputs reach."""

    _experts_implementation = "eager"

    def __init__(self, configs):
        self.configs = configs

    def __getattr__(self, name):
        if re.fullmatch(r"(moe_)?(num|n)_(local_|routed_)?experts", name):
            return 5
        if re.search(r"intermediate_size|ffn_hidden_size|ffn_dim", name):
            return 6
        if re.search(r"hidden_size|latent_size|d_model", name):
            return 8
        if name == "swiglu_limit":
            return 0.7
        for config in self.configs:
            if hasattr(config, name):
                return getattr(config, name)
        raise AttributeError(name)


def build(module_name, name):
    module = importlib.import_module(module_name)
    kind = getattr(module, name)
    kinds = [typing.get_type_hints(inspect.unwrap(kind.__init__)).get("config")]
    kinds += [value for key, value in vars(module).items() if key.endswith("TextConfig")]
    kinds += [value for key, value in vars(module).items() if key.endswith("Config")]
    configs = [
        kind()
        for kind in kinds
        if isinstance(kind, type) and kind.__module__.startswith("transformers.models")
    ]
    parameters = list(inspect.signature(kind.__init__).parameters.values())[2:]
    extra = {p.name: 6 if "size" in p.name else 0 for p in parameters if p.default is p.empty}
    experts = kind(Shrunk(configs), **extra)
    torch.manual_seed(0)
    for parameter in experts.parameters():
        nn.init.normal_(parameter, std=0.5)
    if hasattr(experts, "limit"):
        experts.limit = 0.7
    return experts


def run(experts, implementation, indices):
    experts.config._experts_implementation = implementation
    torch.manual_seed(1)
    hidden = experts.down_proj.shape[2 if experts.is_transposed else 1]
    x = torch.randn(len(indices), hidden, requires_grad=True)
    weights = torch.rand(indices.shape, requires_grad=True)
    y = experts(x, indices, weights)
    return y, torch.autograd.grad(y.sin().sum(), [x, weights, *experts.parameters()])


@pytest.fixture(autouse=True)
def _registered():
    register()


def test_discovery_finds_the_families():
    assert len(FOUND) > 40
    assert UNBUILT.keys() <= {found.id for found in FOUND}


@pytest.mark.parametrize(("module", "name"), FOUND)
def test_outputs_and_gradients_match_the_eager_code(module, name):
    if name in UNBUILT:
        pytest.skip(UNBUILT[name])
    experts = build(module, name)
    indices = torch.rand(11, 4, generator=torch.Generator().manual_seed(2)).topk(2).indices
    assert_close(run(experts, "moe_torch", indices), run(experts, "eager", indices))


@pytest.mark.parametrize(
    ("activation", "fused"), [("silu", True), ("gelu_new", True), ("mish", False)]
)
def test_known_activations_are_fused_and_no_weight_is_copied(activation, fused):
    model = tiny(hidden_act=activation, num_local_experts=64, intermediate_size=64)
    expected = model(**batch()).logits
    model.set_experts_implementation("moe_torch")
    with torch.profiler.profile(profile_memory=True) as profile:
        actual = model(**batch()).logits
    assert_close(actual, expected)
    assert any(event.name == "_Experts" for event in profile.events()) == fused
    largest = max(event.self_cpu_memory_usage for event in profile.events())
    assert largest < model.model.layers[0].mlp.experts.down_proj.nbytes / 4


def test_an_index_past_the_last_expert_is_an_empty_slot():
    experts = tiny().model.layers[0].mlp.experts
    x, weights = torch.randn(2, 16), torch.tensor([[0.5, 0.5], [0.5, 0.5]])
    expected = experts(x, torch.tensor([[1], [2]]), weights[:, :1])
    experts.config._experts_implementation = "moe_torch"
    assert_close(experts(x, torch.tensor([[1, 5], [7, 2]]), weights), expected)


@pytest.mark.parametrize("family", ["gpt_oss", "phimoe"])
def test_a_whole_model_loads_with_it_and_compiles(family, tmp_path):
    stock = tiny(family, num_hidden_layers=1)
    stock.save_pretrained(tmp_path)
    ours = type(stock).from_pretrained(tmp_path, experts_implementation="moe_torch")
    for model in (stock, ours):
        model(**batch()).loss.backward()
    assert_close(gradients(ours), gradients(stock))
    experts = ours.model.layers[0].mlp.experts
    inputs = (torch.randn(3, 16), torch.tensor([[0, 1], [1, 2], [3, 0]]), torch.rand(3, 2))
    assert_close(torch.compile(experts, fullgraph=True, backend="eager")(*inputs), experts(*inputs))


def test_the_output_keeps_the_inputs_dtype_under_autocast():
    experts = tiny().model.layers[0].mlp.experts
    experts.config._experts_implementation = "moe_torch"
    inputs = (torch.randn(3, 16), torch.tensor([[0, 1], [1, 2], [3, 0]]), torch.rand(3, 2))
    with torch.autocast("cpu"):
        y = experts(*inputs)
    assert y.dtype == torch.float32
    assert 0 < (y - experts(*inputs)).norm() < 0.03 * y.norm()
