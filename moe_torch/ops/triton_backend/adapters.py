"""Adapters in the form that backward's kernels can pipeline: a rank that 16 divides."""

from torch.nn.functional import pad

from moe_torch.ops.projection import Projection, ProjectionGradients


def need_copies(*projections: Projection) -> bool:
    """Whether a rank needs padding, or a B lacks a unit stride, as PEFT's does."""
    return any(
        p.lora_b is not None and (p.lora_b.shape[2] % 16 or not p.lora_b.is_contiguous())
        for p in projections
    )


def padded(p: Projection, out: ProjectionGradients) -> tuple[Projection, ProjectionGradients]:
    """The same map with zeros added to the rank and a contiguous B, and destinations to match."""
    if p.lora_a is None or p.lora_b is None:
        return p, out
    if not (extra := -p.lora_a.shape[1] % 16):
        return p._replace(lora_b=p.lora_b.contiguous()), out
    a, b = pad(p.lora_a, (0, 0, 0, extra)), pad(p.lora_b.contiguous(), (0, extra))
    d_a = None if out.lora_a is None else a.new_empty(a.shape)
    d_b = None if out.lora_b is None else b.new_empty(b.shape)
    return p._replace(lora_a=a, lora_b=b), out._replace(lora_a=d_a, lora_b=d_b)


def unpad(wide: ProjectionGradients, out: ProjectionGradients) -> None:
    """Copy what ``padded``'s destinations received to the real ones."""
    for source, target in ((wide.lora_a, out.lora_a), (wide.lora_b, out.lora_b)):
        if source is not None and target is not None and source is not target:
            target.copy_(source[:, : target.shape[1], : target.shape[2]])
