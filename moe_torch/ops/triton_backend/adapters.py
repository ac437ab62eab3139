"""Adapters in the form that backward's kernels can pipeline: a rank that 16 divides."""

from torch.nn.functional import pad

from moe_torch.ops.projection import Projection, ProjectionGradients


def padded(p: Projection, out: ProjectionGradients) -> tuple[Projection, ProjectionGradients]:
    """The same map with zeros added to the rank, and destinations to match."""
    if p.lora_a is None or p.lora_b is None or not (extra := -p.lora_a.shape[1] % 16):
        return p, out
    a, b = pad(p.lora_a, (0, 0, 0, extra)), pad(p.lora_b, (0, extra))
    d_a = None if out.lora_a is None else a.new_empty(a.shape)
    d_b = None if out.lora_b is None else b.new_empty(b.shape)
    return p._replace(lora_a=a, lora_b=b), out._replace(lora_a=d_a, lora_b=d_b)


def unpad(wide: ProjectionGradients, out: ProjectionGradients) -> None:
    """Copy what ``padded``'s destinations received to the real ones."""
    for source, target in ((wide.lora_a, out.lora_a), (wide.lora_b, out.lora_b)):
        if source is not None and target is not None and source is not target:
            target.copy_(source[:, : target.shape[1], : target.shape[2]])
