"""A property test for your own layer: any history of a training loop gives the plain result."""

from importlib.util import find_spec

if find_spec("hypothesis") is None:
    raise ImportError("moe_torch.testing needs Hypothesis; run `pip install hypothesis`")

from moe_torch.testing.layer import check_layer

__all__ = ["check_layer"]
