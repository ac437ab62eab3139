"""Running a layer on a ``DTensor`` whose sequences are sharded."""

from typing import Any

from torch import Tensor
from torch.distributed.tensor import DTensor

from moe_core import scale_gradient


def run_on_pieces(
    forward: Any, x: DTensor, mask: Any, inputs: dict[str, Any], dims: tuple[str | None, str | None]
) -> Any:
    """``forward`` on this rank's pieces. ``dims`` are ``sequence_dim`` and ``replicated_dim``.

    A ``DTensor`` has one loss for all pieces, so their gradients add up, while ``ddp`` and ``fsdp``
    average over ranks. The gradient is therefore larger by their number inside the layer.
    """
    mesh, pieces = x.device_mesh, 1
    for name, size, cut in zip(
        mesh.mesh_dim_names or [""] * mesh.ndim, mesh.shape, x.placements, strict=True
    ):
        if name == dims[0] and cut.is_shard() and getattr(cut, "dim", 0) % x.dim() == x.dim() - 2:
            pieces = size
        elif size > 1 and not (name == dims[1] and cut.is_replicate()):
            raise ValueError(
                f"x is a DTensor with {cut} along {name!r}; a layer takes Shard({x.dim() - 2}) "
                "along the sequence_dim of parallelize, and Replicate() along its replicated_dim"
            )

    def local(value: Any) -> Any:
        if not isinstance(value, DTensor):
            return value
        part = value.redistribute(mesh, x.placements).to_local()
        return scale_gradient(part, 1 / pieces) if part.requires_grad else part

    def whole(part: Tensor) -> DTensor:
        part = scale_gradient(part, pieces) if part.requires_grad else part
        stride = [x.shape[dim + 1 :].numel() for dim in range(x.dim())]
        return DTensor.from_local(part, mesh, x.placements, shape=x.shape, stride=tuple(stride))

    y = forward(local(x), local(mask), **{name: local(value) for name, value in inputs.items()})
    if isinstance(y, tuple):
        raise ValueError(
            "a DTensor input does not work with return_gate_logits or return_bias; pass "
            "x.to_local()"
        )
    return whole(y)
