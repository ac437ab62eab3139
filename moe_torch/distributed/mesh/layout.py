"""The roles of a device mesh's dimensions."""

import math
import os
from collections.abc import Collection, Sequence

import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from moe_core import checks
from moe_torch import internals
from moe_torch.distributed.mesh.agreement import check_same, together


class Layout:
    """The submeshes that follow from ``parallelize``'s arguments. Building one is a collective.

    Attributes:
        mesh: The ranks of this pipeline stage, which are all without a ``pipeline_dim``.
        whole: The ranks of all stages, in one dimension.
        pipeline: Ranks with different layers; None without a ``pipeline_dim``.
        everyone: The ranks of ``mesh``, in one dimension.
        batches: Ranks with different tokens, one for each batch; None if there is one batch.
        experts: Ranks with different experts; None without ``expert_dims``.
        replicas: Ranks with the same part of the same experts; None if there is only this one.
        weights: The mesh of the experts' parameters: ``experts``, then ``tensor_dim``.
        gradient_ratio: The fraction that turns the replicas' mean gradient into the mean over
            distinct batches.
    """

    def __init__(
        self,
        mesh: DeviceMesh,
        expert_dims: tuple[str, ...],
        tensor_dim: str | None,
        replicated_dim: str | None,
        pipeline_dim: str | None = None,
        sequence_dim: str | None = None,
    ) -> None:
        self.whole = merge(mesh, mesh.mesh_dim_names or ())
        self.pipeline = None if pipeline_dim is None else mesh[pipeline_dim]
        mesh, self.sequence_dim = without(mesh, pipeline_dim), sequence_dim
        self.mesh, self.expert_dims = mesh, expert_dims
        self.tensor_dim, self.replicated_dim = tensor_dim, replicated_dim
        names = mesh.mesh_dim_names or ()
        self.everyone = merge(mesh, names)
        self.batches = self._several([name for name in names if name != replicated_dim])
        self.replicas = self._several([n for n in names if n not in (*expert_dims, tensor_dim)])
        self.experts = merge(mesh, expert_dims) if expert_dims else None
        parts = [] if self.experts is None else [self.experts]
        parts += [] if tensor_dim is None else [mesh[tensor_dim]]
        self.weights = parts[0] if len(parts) == 1 else internals.join_meshes(parts)
        self.gradient_ratio = size_of(mesh, [replicated_dim]), self.weights.size()

    def _several(self, names: Sequence[str]) -> DeviceMesh | None:
        return merge(self.mesh, names) if size_of(self.mesh, names) > 1 else None


def size_of(mesh: DeviceMesh, names: Collection[str | None]) -> int:
    """The number of ranks that these dimensions span."""
    dims = zip(mesh.mesh_dim_names or (), mesh.shape, strict=True)
    return math.prod(size for name, size in dims if name in names)


def without(mesh: DeviceMesh, name: str | None) -> DeviceMesh:
    """The submesh of all other dimensions, if there are any."""
    names = mesh.mesh_dim_names or ()
    others = tuple(other for other in names if other != name)
    return mesh[others] if 0 < len(others) < len(names) else mesh


def merge(mesh: DeviceMesh, names: Sequence[str]) -> DeviceMesh:
    """These dimensions as one, in the mesh's order. The mesh caches the new process group."""
    wide = tuple(n for n in mesh.mesh_dim_names or () if n in names and size_of(mesh, [n]) > 1)
    if len(wide) <= 1:
        return mesh[(wide or names)[0]]
    flat: DeviceMesh = internals.flatten_mesh(mesh[wide], "+".join(wide))
    return flat


def check_mesh(mesh: DeviceMesh) -> None:
    """Checks that every rank passes or fails alike, and that come before any collective."""
    if not isinstance(mesh, DeviceMesh):
        raise TypeError(f"mesh must be a DeviceMesh, got {type(mesh).__name__}")
    if not mesh.mesh_dim_names:
        raise ValueError("mesh has no dimension names; pass mesh_dim_names to init_device_mesh")
    ranks = mesh.mesh.flatten().tolist()
    # A process group sorts its ranks, which would then disagree with the mesh's coordinates.
    if ranks != sorted(ranks):
        raise ValueError(f"mesh has the ranks {ranks}; they must ascend, as init_device_mesh's do")
    if dist.get_rank() not in ranks:
        raise ValueError(f"rank {dist.get_rank()} is not among the mesh's ranks {ranks}")


def node_mesh(
    device_type: str, *, replicas: int = 1, ranks_per_node: int | None = None
) -> DeviceMesh:
    """Build the mesh ``("dp", "node", "local")`` for the hierarchical dispatcher.

    Args:
        device_type: ``"cuda"`` or ``"cpu"``.
        replicas: The size of ``"dp"``: that many sets of nodes each hold all the experts.
        ranks_per_node: The size of ``"local"``. Default: torchrun's ``LOCAL_WORLD_SIZE``.

    Example::

        parallelize(model, node_mesh("cuda"), expert_dims=("node", "local"),
                    dispatcher="hierarchical")
    """
    if not dist.is_initialized():
        raise ValueError("there is no process group; call torch.distributed.init_process_group")
    world = dist.get_world_size()
    init_device_mesh(device_type, (world,))  # Selects this rank's GPU, before any collective.
    with together(dist.group.WORLD):
        if ranks_per_node is None and "LOCAL_WORLD_SIZE" not in os.environ:
            raise ValueError("LOCAL_WORLD_SIZE is not set; use torchrun, or pass ranks_per_node")
        local = int(os.environ["LOCAL_WORLD_SIZE"]) if ranks_per_node is None else ranks_per_node
        checks.check_int("ranks_per_node", local)
        checks.check_int("replicas", replicas)
        if world % (replicas * local):
            raise ValueError(
                f"replicas={replicas} times ranks_per_node={local} does not divide {world} ranks"
            )
    check_same({"ranks_per_node": str(local), "replicas": str(replicas)}, dist.group.WORLD)
    shape = (replicas, world // (replicas * local), local)
    return init_device_mesh(device_type, shape, mesh_dim_names=("dp", "node", "local"))
