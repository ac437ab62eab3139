"""Expert, tensor and data parallelism, with the gradients of a single process."""

from moe_torch.distributed.balancer import LoadBalancer
from moe_torch.distributed.checkpoint.api import load_checkpoint, save_checkpoint
from moe_torch.distributed.ddp import ddp
from moe_torch.distributed.fsdp import fsdp
from moe_torch.distributed.gradients import clip_grad_norm_, parameter_groups
from moe_torch.distributed.mesh.layout import node_mesh
from moe_torch.distributed.mesh.sync import sync_parameters
from moe_torch.distributed.parallelize import parallelize

__all__ = [
    "LoadBalancer",
    "clip_grad_norm_",
    "ddp",
    "fsdp",
    "load_checkpoint",
    "node_mesh",
    "parallelize",
    "parameter_groups",
    "save_checkpoint",
    "sync_parameters",
]
