"""Small layers with random biases, and what one step gives."""

import torch

from moe_torch import MLPExperts, Router, SharedExpert, SparseMLP

FORMS = {
    "plain": {},
    "gpt_oss": {"bias": True, "transposed": True, "interleaved": True},
    "ungated": {"gated": False, "activation": "gelu"},
}


def layer_of(form="plain", zero_experts=0, dtype=torch.float32, **router):
    torch.manual_seed(0)
    options = {"init_std": 0.15, "dtype": dtype}
    gate = Router(64, 8 + zero_experts, 2, bias=True, **router, **options)
    experts = MLPExperts(8, 64, 32, **FORMS[form], **options)
    shared = SharedExpert(64, 16, dtype=dtype)
    layer = SparseMLP.from_parts(gate, experts, shared, zero_experts=zero_experts)
    for name, tensor in layer.state_dict().items():
        if name.endswith("bias"):
            tensor.normal_(std=0.1)
    return layer


def tokens(count=24, seed=1, dtype=torch.float32):
    return torch.randn(count, 64, generator=torch.Generator().manual_seed(seed)).to(dtype)


def step(layer, x, call=None):
    """The output, and the gradients of the input and of all that trains."""
    layer.zero_grad()
    y = (layer if call is None else call)(x := x.clone().requires_grad_())
    y.square().sum().backward()
    found = {name: p.grad.clone() for name, p in layer.named_parameters() if p.requires_grad}
    return {"y": y.detach(), "x": x.grad} | found


@torch.no_grad()
def tuned(model):
    generator = torch.Generator().manual_seed(2)
    for parameter in (p for p in model.parameters() if p.requires_grad):
        parameter += 0.05 * torch.randn(parameter.shape, generator=generator).to(parameter)
    return model


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=2e-4)
